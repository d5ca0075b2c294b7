"""The schema that callers get for a tool with fixed arguments and defaults."""

import json

import jsonschema_rs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolq_core.schemas.headers import header_fault
from toolq_core.schemas.narrowing import narrow

FIXED, DEFAULTS = {"currency": "EUR"}, {"notify": True}
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
WHOLE = {
    "type": "object",
    "properties": {"order": NUMBER, "currency": TEXT, "notify": {"type": "boolean"}},
    "required": ["order", "currency", "notify"],
    "additionalProperties": False,
}


def in_currency(currency, argument):
    return {"properties": {"currency": {"const": currency}, argument: NUMBER}, "required": ["currency", argument]}


FORMS = {
    "plain": WHOLE,
    "$ref": {"$ref": "#/$defs/Refund", "$defs": {"Refund": WHOLE}},
    "allOf": {
        "allOf": [{"$ref": "#/definitions/Refund"}, {"required": ["currency"]}],
        "definitions": {"Refund": WHOLE},
    },
    "own definition": WHOLE
    | {"properties": WHOLE["properties"] | {"currency": {"$ref": "#/$defs/currency"}}, "$defs": {"currency": TEXT}},
    "oneOf": {"oneOf": [in_currency("EUR", "order"), in_currency("USD", "invoice")]},
    "if": {"if": in_currency("USD", "order"), "then": {"required": ["tax"]}, "else": {"required": ["order"]}},
    "dependent": {"dependentRequired": {"currency": ["order"], "order": ["currency"]}, "minProperties": 3},
    "examples": WHOLE | {"examples": [{"order": 1, "currency": "USD"}]},
    "malformed": {"properties": {"currency": "string", "order": {"required": True}}, "required": "currency"},
}


@pytest.mark.parametrize("form", FORMS)
def test_a_fixed_argument_leaves_the_schema_and_the_others_stay_required(form):
    narrowed = narrow(FORMS[form], FIXED, DEFAULTS)
    assert "currency" not in json.dumps(narrowed)
    assert jsonschema_rs.is_valid(narrowed, {"order": 17})
    assert not jsonschema_rs.is_valid(narrowed, {})


def test_a_reference_to_a_fixed_argument_keeps_its_meaning():
    properties = {"currency": TEXT | {"x-mcp-header": "Currency"}, "payout": {"$ref": "#/properties/currency"}}
    narrowed = narrow({"properties": properties}, FIXED, {})
    assert [jsonschema_rs.is_valid(narrowed, {"payout": value}) for value in ("USD", 1)] == [True, False]
    assert header_fault(narrowed) is None


def test_a_nested_use_of_the_whole_schema_keeps_the_argument():
    narrowed = narrow({"properties": {"currency": TEXT, "next": {"$ref": "#"}}, "required": ["currency"]}, FIXED, {})
    assert jsonschema_rs.is_valid(narrowed, {"next": {"currency": "USD"}})
    assert not jsonschema_rs.is_valid(narrowed, {"next": {}})


def test_references_that_loop_or_fan_out_come_to_an_end():
    parts = {f"d{level}": {"allOf": [{"$ref": f"#/$defs/d{level + 1}"}] * 2} for level in range(40)}
    schema = {"$ref": "#/$defs/d0", "$defs": parts | {"d40": {"$ref": "#", "required": ["currency"]}}}
    assert len(json.dumps(narrow(schema, FIXED, {}))) < 100_000


NAMES = st.sampled_from(["order", "currency", "notify", "other"])
SOME_NAMES = st.lists(NAMES, unique=True, max_size=2)
LEAVES = st.fixed_dictionaries(
    {},
    optional={
        "properties": st.dictionaries(
            NAMES, st.sampled_from([TEXT, NUMBER, {"const": "EUR"}, {"enum": ["USD"]}, True])
        ),
        "required": SOME_NAMES,
        "minProperties": st.integers(0, 3),
        "dependentRequired": st.dictionaries(NAMES, SOME_NAMES, max_size=1),
    },
) | st.sampled_from([{"maxProperties": 2}, {"propertyNames": {"maxLength": 6}}, {"additionalProperties": NUMBER}])
SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: (
        st.dictionaries(st.sampled_from(["allOf", "anyOf", "oneOf"]), st.lists(inner, min_size=1, max_size=3))
        | st.dictionaries(st.sampled_from(["if", "then", "else", "not"]), inner)
        | st.fixed_dictionaries({"dependentSchemas": st.dictionaries(NAMES, inner, max_size=2)})
    ),
    max_leaves=5,
)
CALLS = [{}, {"order": 1}, {"order": "a"}, {"other": 1}, {"notify": 1}, {"order": 1, "other": "EUR", "notify": "a"}]


@given(SCHEMAS)
def test_callers_may_send_whatever_the_server_would_take(schema):
    schema = {"allOf": [{"$ref": "#/$defs/Part"}], "$defs": {"Part": schema}}
    before = json.dumps(schema)
    servers, callers = map(jsonschema_rs.validator_for, (schema, narrow(schema, FIXED, DEFAULTS)))
    assert [each for each in CALLS if servers.is_valid(DEFAULTS | each | FIXED) and not callers.is_valid(each)] == []
    assert json.dumps(schema) == before
