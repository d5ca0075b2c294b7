"""No tool's definition keeps an official client, or a model vendor, from the other tools."""

import json
import re
import subprocess
from functools import partial, reduce

import jsonschema
import pytest
from mcp import Client

from tests.support.harness import puppet
from tests.support.mcp_over_http import MODERN, Wire
from tests.support.odd_definitions import OddDefinitions
from tests.support.programs import NODE, NODE_PROJECT
from tests.support.servers.puppet import TOOLS, Puppet
from tests.support.servers.remote import Handler, Local, serving
from tests.support.waiting import PATIENCE
from toolq_core.schemas.reading import resolve, walk

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def of(**properties):
    return {"type": "object", "properties": properties}


def nested(levels):
    return reduce(lambda inner, _: of(a=inner), range(levels), TEXT)


def header(name, schema=TEXT):
    return schema | {"x-mcp-header": name}


DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
SOUND = DRAFT_7 | of(a={"$ref": "#/definitions/a"}, b={"pattern": r"^(?!\.)[\w\-.]+$"}) | {"definitions": {"a": TEXT}}
# A field, what the server lists in it, and what the gateway does. None is for a field that it omits.
MENDED = {
    "empty_list": ("inputSchema", {"type": "object", "properties": []}, of()),
    "nested_empty_list": ("inputSchema", of(a={"properties": []}, b=[]), of(a={"properties": {}}, b={})),
    "booleans": ("inputSchema", of(a=True, b=False), of(a={}, b={"not": {}})),
    "nulls": ("inputSchema", {"type": None, "properties": None, "required": None}, {"type": "object"}),
    "no_input": ("inputSchema", None, {"type": "object"}),
    "two_types": ("inputSchema", {"type": ["object", "null"]}, {"type": "object"}),
    "bare_type": ("inputSchema", of(a="string"), of(a=TEXT)),
    "draft_3": ("inputSchema", of(a=TEXT | {"required": True}), of(a=TEXT) | {"required": ["a"]}),
    "sound_input": ("inputSchema", SOUND, SOUND),
    "nested": ("inputSchema", nested(48), nested(48)),
    "no_annotations": ("annotations", None, None),
    "bad_hint": ("annotations", {"readOnlyHint": "no", "title": "T"}, {"title": "T"}),
    "icon": ("icons", [{"src": "data:,", "sizes": "48x48"}, {}], [{"src": "data:,", "sizes": ["48x48"]}]),
    "sound_output": ("outputSchema", SOUND, SOUND),
    "dangling": ("outputSchema", of(a={"$ref": "#/$defs/gone"}), None),
    "circle": ("outputSchema", of(a={"$ref": "#/$defs/a"}) | {"$defs": {"a": {"$ref": "#/$defs/a"}}}, None),
    "same_id_1": ("outputSchema", of(name=TEXT) | {"$id": "urn:one"}, of(name=TEXT)),
    "same_id_2": (
        "outputSchema",
        of(a=TEXT | {"nullable": True}) | {"$id": "urn:one"},
        of(a={"type": ["string", "null"]}),
    ),
}
LEFT_OUT = {
    "array": {"type": "array"},
    "deep": nested(120),
    "header_name": of(a=header("Two words")),
    "header_type": of(a=header("A", {"type": "number"})),
    "header_twice": of(a=header("A"), b=of(c=header("a"))),
    "header_in_items": of(a={"type": "array", "items": header("A")}),
}
FOR_VENDORS = {
    "union": {
        "oneOf": [
            {"$ref": "#/$defs/a"},
            of(kind={"const": "b"}, n={"$ref": "#/oneOf/1/properties/m"}, m=NUMBER) | {"required": ["kind", "n"]},
        ],
        "$defs": {"a": of(kind={"const": "a"}) | {"required": ["kind"]}},
    },
    "letters": of(a=TEXT | {"pattern": r"^\p{L}+$"}),
    "odata": {"type": "object", "properties": {"$top": NUMBER}},
    "header": of(a=of(b=header("B"))),
}
GENERATED = [OddDefinitions(seed).definition(f"tool{seed}") for seed in range(120)]
NAMED = [{"name": name, field: given} for name, (field, given, _) in MENDED.items()]
NAMED += [{"name": name, "inputSchema": schema} for name, schema in (LEFT_OUT | FOR_VENDORS).items()]
DEFINITIONS = {"named": NAMED, "random": GENERATED}
PATHS = ["/mcp", "/mcp/random"]


@pytest.fixture(scope="module")
def servers():
    own = {"excludeTools": [tool["name"] for tool in TOOLS], "validate": "off"}
    return {name: puppet(script={"tools": tools}, **own) for name, tools in DEFINITIONS.items()}


@pytest.fixture(scope="module")
def gateway(running):
    return running.start_gateway()


def can_be_mended(definition):
    schema = definition.get("inputSchema")
    if not isinstance(definition.get("description") or "", str) or definition["name"] in LEFT_OUT:
        return False
    if not isinstance(schema, dict):
        return schema is None or schema is True or schema == []
    return (schema.get("type") or "object") in ("object", "OBJECT", ["object", "null"])


def expected_at(path):
    """The names that a client should see, each with the server's own."""
    names = {server: [each["name"] for each in tools if can_be_mended(each)] for server, tools in DEFINITIONS.items()}
    if path == "/mcp":
        return {f"mcp__{server}__{name}": name for server in names for name in names[server]}
    return {name: name for name in names["random"]}


@pytest.mark.exhaustive
@pytest.mark.parametrize("path", PATHS)
def test_the_typescript_client_lists_and_calls_every_tool(gateway, path):
    command = [NODE, NODE_PROJECT / "every_tool.mjs", gateway.url + path]
    assert json.loads(subprocess.check_output(command, timeout=2 * PATIENCE)) == expected_at(path)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_python_client_lists_and_calls_every_tool(gateway, mode, path):
    async with Client(gateway.url + path, mode=mode) as client:
        names = [tool.name for tool in (await client.list_tools()).tools]
        outcomes = {name: (await client.call_tool(name, {})).structured_content["name"] for name in names}
    assert outcomes == expected_at(path)


@pytest.fixture(scope="module", params=["2025-11-25", MODERN])
def listed(request, gateway):
    with Wire(f"{gateway.url}/mcp/named", request.param) as wire:
        return {tool["name"]: tool for tool in wire.ask("tools/list")["tools"]}


@pytest.mark.parametrize("name", MENDED)
def test_a_field_is_mended_to_what_it_meant(listed, name):
    field, _, mended = MENDED[name]
    assert listed[name].get(field) == mended


def test_the_catalog_keeps_each_definition_as_it_was_listed(running):
    kept = [tool.definition for tool in running.client.tools() if tool.server == "random"]
    assert kept == list(filter(can_be_mended, GENERATED))


@pytest.mark.parametrize("name", LEFT_OUT)
def test_a_tool_that_cant_be_mended_is_left_out_and_reported(running, listed, name):
    assert name not in listed
    assert any(f"'{name}' is left out" in warning for warning in running.server("named")["warnings"])


def test_a_stdio_tool_with_a_bad_header_still_serves_other_callers(running):
    assert running.client.call("mcp__named__header_name", {"a": "b"}).structured["arguments"] == {"a": "b"}


class StatelessPuppet(Handler):
    def do_GET(self):
        self.reply(405)

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "id" not in message:
            return self.reply(202)
        tools = [tool for tool in NAMED if tool["name"].startswith("header")]
        return Puppet({"tools": tools}, partial(self.reply, 200)).answer(message)


def test_an_http_tool_with_a_bad_header_is_left_out_of_the_catalog(fleet):
    with serving(Local(StatelessPuppet)) as server:
        names = {tool.remote_name for tool in fleet.start({"web": {"url": server.url}}).client.tools()}
    assert {name for name in names if name.startswith("header")} == {"header"}


def for_openai(fleet):
    return {tool["name"]: tool["parameters"] for tool in fleet.client.tools().for_openai("responses")}


def for_anthropic(fleet):
    return {tool["name"]: tool["input_schema"] for tool in fleet.client.tools().for_anthropic()}


@pytest.mark.parametrize("vendor", [for_openai, for_anthropic])
def test_a_vendor_gets_valid_schemas_of_one_plain_object(running, vendor):
    for schema in vendor(running).values():
        jsonschema.Draft202012Validator.check_schema(schema)
        assert schema["type"] == "object"
        assert schema.keys().isdisjoint({"anyOf", "oneOf", "allOf", "enum", "const", "not", "$ref"})
        assert all(resolve(part["$ref"], schema) is not None for part in walk(schema) if "$ref" in part)


def test_openai_gets_properties_items_and_no_lookaround(running):
    for part in (part for schema in for_openai(running).values() for part in walk(schema)):
        assert "object" not in part.get("type", ()) or "properties" in part
        assert "array" not in part.get("type", ()) or "items" in part
        assert not re.search(r"\(\?<?[=!]", part.get("pattern", ""))


def test_anthropic_gets_an_odd_property_name_as_a_pattern(running):
    assert for_anthropic(running)["mcp__named__odata"] == of() | {"patternProperties": {r"^\$top$": NUMBER}}


@pytest.mark.parametrize("vendor", [for_openai, for_anthropic])
def test_a_union_at_the_top_becomes_one_object(running, vendor):
    schema = vendor(running)["mcp__named__union"]
    assert schema["required"] == ["kind"]
    assert schema["properties"]["kind"] == {"anyOf": [{"const": "b"}, {"const": "a"}]}
    assert resolve(schema["properties"]["n"]["$ref"], schema) == NUMBER


def test_a_pattern_that_a_vendor_refuses_moves_to_the_description(running):
    described = {"description": r'Must also fit this JSON Schema: {"pattern":"^\\p{L}+$"}'}
    assert for_openai(running)["mcp__named__letters"] == of(a=TEXT | described)
