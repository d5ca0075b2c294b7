"""The Python that stands for a tool's schemas."""

import ast

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.odd_definitions import OddDefinitions
from toolq_core.schemas.signatures import signature
from toolq_core.tools import Tool

NAME = "mcp__shop__refund"


def written(schema, most=3000, **definition):
    tool = Tool(
        NAME, "shop", "stdio", "write", "config", False, {"name": "refund", "inputSchema": schema, **definition}
    )
    return signature(NAME, tool.mended_definition, most)


def arguments_in(text):
    """It also checks that the text is one call of the tool."""
    [statement] = ast.parse(text).body
    name, arguments = statement.value.value.args
    assert (statement.value.value.func.id, name.value) == ("call", NAME)
    return arguments


def test_a_signature_is_the_call_with_types_for_values():
    line = {"type": "object", "properties": {"sku": {"type": "string"}}, "required": ["sku"]}
    properties = {
        "notify": {"type": "boolean", "default": True},
        "order": {"type": "integer", "minimum": 1, "description": "Its number"},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/Line"}, "description": "What goes back"},
    }
    schema = {"properties": properties, "required": ["order"], "$defs": {"Line": line}}
    output = {"type": "object", "properties": {"amount": {"type": "number"}}, "required": ["amount"]}
    assert written(schema, description="Refunds\none order.", outputSchema=output).splitlines() == [
        "# Refunds one order.",
        'reply = await call("mcp__shop__refund", {',
        '    "order": int,  # Its number (minimum=1)',
        '    "notify": NotRequired[bool],  # (default=True)',
        "    # What goes back",
        '    "lines": NotRequired[list[{',
        '        "sku": str,',
        "    }]],",
        "})",
        'reply["structured"]: {',
        '    "amount": float,',
        "}",
    ]


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"anyOf": [{"type": "null"}, {"type": "string"}]}, "str | None"),
        ({"type": "string", "nullable": True}, "str | None"),
        ({"type": ["INTEGER", "string"]}, "int | str"),
        ({"enum": ["a", 1, True, None]}, "Literal['a', 1, True] | None"),
        ({"allOf": [{"type": "number"}, {"type": "integer"}]}, "int"),
        ({"type": "array", "items": [{"type": "number"}, {"type": "string"}]}, "[float, str]"),
        ({"type": "object", "properties": [], "required": None}, "dict"),
        ({"additionalProperties": {"type": "integer"}}, "dict[str, int]"),
        ({"$ref": "https://example.com/other.json"}, "Any"),
        ({"$ref": "#"}, "dict"),
        ({"properties": {"gone": False, "a b": {}}}, "{'a b': NotRequired[Any]}"),
        (
            {"properties": {"a": {"const": 1}}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            "{'a': Literal[1]} | {'b': Any, 'a': NotRequired[Literal[1]]}",
        ),
    ],
)
def test_the_type_of_a_schema(schema, expected):
    [value] = arguments_in(written({"properties": {"x": schema}, "required": ["x"]})).values
    assert ast.unparse(value) == expected


def test_references_that_multiply_are_cut_short():
    levels = {f"n{n}": {"properties": {k: {"$ref": f"#/$defs/n{n + 1}"} for k in "abcdefghij"}} for n in range(40)}
    text = written({"$ref": "#/$defs/n0", "$defs": levels})
    assert (len(text) <= 3000, len(arguments_in(text).keys)) == (True, 10)
    assert text.endswith("# This is shortened.")


def test_a_shortened_signature_keeps_the_required_arguments():
    properties = {f"p{n}": {"type": "string", "description": "word " * 100} for n in range(2000)}
    text = written({"properties": properties, "required": ["p1999"]})
    assert (len(text) <= 3000, arguments_in(text).keys[0].value) == (True, "p1999")


TEXTS = st.text(st.sampled_from("ab \"'\\#\n\r\0\x1b\x85\u2028\u202e{}é😀"), max_size=8)
KINDS = st.sampled_from(["string", "integer", "number", "object", "array", "null", "odd"])
SCHEMAS = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXTS | KINDS | st.just({"$ref": "#"}),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(TEXTS, inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                [
                    "type",
                    "properties",
                    "items",
                    "prefixItems",
                    "anyOf",
                    "oneOf",
                    "allOf",
                    "enum",
                    "const",
                    "default",
                    "description",
                    "required",
                    "additionalProperties",
                    "patternProperties",
                    "pattern",
                    "nullable",
                ]
            ),
            inner,
            max_size=4,
        )
    ),
    max_leaves=12,
)


@given(TEXTS, TEXTS, SCHEMAS)
def test_whatever_a_server_says_stays_text(description, name, schema):
    text = written({"properties": {name: {"allOf": [schema]}}, "required": [name]}, description=description)
    assert [key.value for key in arguments_in(text).keys] == [name]
    assert text.replace("\n", "").isprintable()


def test_any_odd_definition_has_a_signature_that_is_python():
    for seed in range(500):
        tool = Tool(NAME, "shop", "stdio", "write", "config", False, OddDefinitions(seed).definition("refund"))
        text = signature(NAME, tool.mended_definition, 3000)
        assert (len(text) <= 3000, ast.parse(text).body[0].value.value.args[0].value) == (True, NAME), seed
