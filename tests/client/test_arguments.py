"""What becomes of a call's arguments on their way to the server."""

import json
import os
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import msgspec
import pydantic
import pytest

import toolq
from tests.support.harness import ROOT, Fleet, puppet
from tests.support.mcp_over_http import Wire
from tests.support.producers import USES_CELERY, producer
from tests.support.programs import PATH_WITH_NODE, debian_program
from tests.support.waiting import PATIENCE, until
from toolq.celery import signature

pytestmark = USES_CELERY

INTEGER, TEXT, BOOLEAN, NULL = ({"type": kind} for kind in ("integer", "string", "boolean", "null"))
INTEGERS = {"type": "array", "items": INTEGER}


def of(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


DEFINITIONS = {
    "point": of("x", x=INTEGER, next={"$ref": "#/$defs/point"}),
    "cat": of("kind", "lives", kind={"const": "cat"}, lives=INTEGER | {"default": 9}),
    "dog": of("kind", kind={"const": "dog"}, lives=BOOLEAN),
}
POINT, CAT, DOG = ({"$ref": f"#/$defs/{name}"} for name in DEFINITIONS)
# A value's schema, what the caller gives, and what the server gets.
CONVERTED = {
    "integer": (INTEGER, "5", 5),
    "padded": (INTEGER, " +5.0 ", 5),
    "big": (INTEGER, str(10**30 + 1), 10**30 + 1),
    "big_number": ({"type": "number"}, "9007199254740993", 9007199254740993),
    "fraction": ({"type": "number"}, "-2.5e-1", -0.25),
    "boolean": (BOOLEAN, "False", False),
    "yes": (BOOLEAN, "yes", True),
    "one": (BOOLEAN, 1, True),
    "enum": ({"enum": [1, 2]}, "2", 2),
    "list": (INTEGERS, '[1, "2", 9007199254740993]', [1, 2, 9007199254740993]),
    "object": (POINT, '{"x": "1", "next": "{\\"x\\": \\"2\\"}"}', {"x": 1, "next": {"x": 2}}),
    "optional": ({"anyOf": [INTEGERS, NULL]}, ["1"], [1]),
    "null_text": ({"anyOf": [INTEGER, NULL]}, "null", None),
    "nullable": (TEXT | {"nullable": True, "enum": ["a"]}, None, None),
    "nullable_ref": ({"allOf": [POINT], "nullable": True}, None, None),
    "null_default": (of(a=TEXT | {"default": None}), {"a": None}, {}),
    "default": (of("a", a=TEXT | {"default": "png"}, b=TEXT | {"default": "unsent"}), {}, {"a": "png"}),
    "split_default": ({"allOf": [of(a=INTEGER | {"default": 1}), of("a")]}, {}, {"a": 1}),
    "tagged": ({"oneOf": [CAT, DOG]}, {"kind": "dog", "lives": "1"}, {"kind": "dog", "lives": True}),
    "tagged_default": ({"oneOf": [CAT, DOG]}, {"kind": "cat"}, {"kind": "cat", "lives": 9}),
    "tuple": ({"prefixItems": [TEXT, INTEGER], "items": BOOLEAN}, ["1", "1", "1"], ["1", 1, True]),
    "map": (
        {"patternProperties": {"^s": TEXT}, "additionalProperties": INTEGER},
        {"s": "1", "n": "1"},
        {"s": "1", "n": 1},
    ),
    "condition": ({"if": of("a"), "then": of(b=INTEGER)}, {"a": 0, "b": "1"}, {"a": 0, "b": 1}),
    "odd_names": (of(**{"a/b ~%41é": INTEGER}), {"a/b ~%41é": "1"}, {"a/b ~%41é": 1}),
    "valid_neighbour": (of(a={"type": ["string", "integer"]}, b=INTEGER), {"a": "5", "b": "5"}, {"a": "5", "b": 5}),
}
REFUSED = {
    "word": (INTEGER, "five", "not of type"),
    "half": (INTEGER, "5.5", "not of type"),
    "lost_half": (INTEGER, "9007199254740993.5", "not of type"),
    "nan": ({"type": "number"}, "NaN", "not of type"),
    "empty": (INTEGER, "", "not of type"),
    "true": (INTEGER, True, "not of type"),
    "two": (BOOLEAN, 2, "not of type"),
    "number_for_text": (TEXT, 1.10, "not of type"),
    "lone_item": (INTEGERS, 1, "not of type"),
    "null": (of(dry_run=BOOLEAN | {"default": False}), {"dry_run": None}, "not of type"),
    "two_meanings": ({"type": ["integer", "boolean"]}, "1", "not of type"),
    "two_branches": ({"anyOf": [of(a=INTEGER), of(a=BOOLEAN)]}, {"a": "1"}, "anyOf"),
    "misspelt": (of(dry_run=BOOLEAN) | {"additionalProperties": False}, {"dryrun": True}, "dryrun"),
    "too_small": (INTEGER | {"minimum": 1}, "0", "minimum"),
    "bad_item": (INTEGERS, '["1", "x"]', r"`value\.1`"),
}
SHAPED = [
    {"name": name, "inputSchema": of(value=schema) | {"$defs": DEFINITIONS}}
    for name, (schema, _, _) in (CONVERTED | REFUSED).items()
]
OTHERS = [
    {"name": "purge", "inputSchema": of(dryRun=BOOLEAN, within={"type": "object"})},
    {"name": "padded_rows", "inputSchema": of(rows={"items": of("a", a={"default": "x" * 10_000})})},
    {"name": "bare", "inputSchema": of()},
    {"name": "dangling", "inputSchema": of(a={"$ref": "#/$defs/gone"})},
    {"name": "broken", "inputSchema": of(a={"type": "strnig"})},
    {
        "name": "old_draft",
        "inputSchema": {"$schema": "http://json-schema.org/draft-07/schema#"}
        | of(a={"items": [INTEGER]}, b={"$ref": "#/properties/a/items/0"}),
    },
]
HOOKS = {"use": "tests.support.servers.extensions:hooks", "config": {"name": "h"}}
AGENTS = {
    "default": {"allow": ["*"]},
    "careful": {"allow": ["*"], "requireApproval": ["*"]},
    "open": {"allow": ["*"], "token": "token-of-open"},
    "searcher": {"allow": ["*"], "token": "token-of-searcher", "discovery": "search"},
}


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server, collect_celerys_sockets):
    script = {"tools": SHAPED + OTHERS}
    servers = {"p": puppet(script=script), **{mode: puppet(script=script, validate=mode) for mode in ("strict", "off")}}
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet, producer(fleet) as fleet.celery:
        fleet.env["PYTHONPATH"] = str(ROOT)
        fleet.gateway = fleet.start(servers, plugins=[HOOKS], agents=AGENTS).start_gateway()
        yield fleet
        fleet.check_logs()
    del fleet.celery


def received(result):
    """As text, since in Python `1 == True` and `5 == 5.0`."""
    return json.dumps(result.structured["arguments"])


@pytest.mark.parametrize("name", CONVERTED)
def test_a_value_with_one_meaning_is_converted(running, name):
    _, given, converted = CONVERTED[name]
    assert received(running.client.call(f"mcp__p__{name}", {"value": given})) == json.dumps({"value": converted})


def test_an_older_draft_is_converted_too(running):
    assert received(running.client.call("mcp__p__old_draft", {"a": ["1", "2"], "b": "3"})) == '{"a": [1, "2"], "b": 3}'


@pytest.mark.parametrize("name", REFUSED)
def test_a_value_without_one_meaning_is_refused(running, name):
    _, given, complaint = REFUSED[name]
    with pytest.raises(toolq.InvalidArguments, match=complaint):
        running.client.call(f"mcp__p__{name}", {"value": given})


@pytest.mark.parametrize("name", ["integer", "list", "nullable", "default"])
def test_strict_converts_nothing(running, name):
    with pytest.raises(toolq.InvalidArguments, match="`value"):
        running.client.call(f"mcp__strict__{name}", {"value": CONVERTED[name][1]})


def test_off_passes_anything_on(running):
    given = {"count": "5", "loud": "very"}
    assert received(running.client.call("mcp__off__typed", given)) == json.dumps(given)


def test_json_text_cant_get_round_the_nesting_limit(running):
    with pytest.raises(toolq.TooLarge, match="nesting"):
        running.client.call("mcp__p__purge", {"within": '{"a":' * 150 + "1" + "}" * 150})


def test_a_conversion_that_would_grow_without_bound_is_given_up(running):
    with pytest.raises(toolq.InvalidArguments, match="required"):
        running.client.call("mcp__p__padded_rows", {"rows": [{}] * 100_000})


def test_an_approver_sees_what_the_server_gets(running):
    call = running.client_of("careful").submit(
        "mcp__p__typed", {"count": "1", "loud": "no", "hook": "rewrite", "to": "7"}
    )
    until(lambda: call.state() == "held")
    shown = json.dumps(call.arguments())
    call.approve()
    assert shown == received(call.result()) == '{"count": 7, "loud": false, "hook": "rewrite"}'


def test_a_schema_that_doesnt_compile_shows_in_status(running):
    dangling, broken = running.server("p")["warnings"]
    assert "'dangling' runs unchecked, since its schema doesn't compile: Pointer '/$defs/gone'" in dangling
    assert "'broken' runs unchecked, since its schema doesn't compile: `properties.a.type`" in broken
    assert not running.server("off")["warnings"]


@pytest.mark.exhaustive
def test_playwright_takes_a_screenshot_on_its_defaults(fleet):
    launch = {"executablePath": debian_program("chromium"), "chromiumSandbox": os.geteuid() != 0}
    launch["args"] = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]  # or Chromium would call its makers
    (settings := fleet.folder / "playwright.json").write_text(
        json.dumps({"browser": {"browserName": "chromium", "launchOptions": launch}})
    )
    args = ["--headless", "--isolated", "--config", str(settings)]
    fleet.start({"browser": {"command": "playwright-mcp", "args": args, "env": {"PATH": PATH_WITH_NODE}}})
    assert fleet.client.tools()["mcp__browser__browser_take_screenshot"].input_schema["required"]
    assert "[image: image/png" in fleet.client.call("mcp__browser__browser_take_screenshot", {}).text
    fleet.workers[0].stop()


class Model(pydantic.BaseModel):
    dry_run: bool = pydantic.Field(True, alias="dryRun")


@dataclass
class Dataclass:
    dryRun: float = True  # noqa: N815


class Struct(msgspec.Struct, rename="camel"):
    dry_run: bool = True


class Named(NamedTuple):
    dryRun: bool = True  # noqa: N815


DRY_RUN = '{"dryRun": true}'
OBJECTS = [Model(), Dataclass(), Struct(), Named(), MappingProxyType({"dryRun": True})]
OBJECTS += [DRY_RUN.encode(), bytearray(DRY_RUN.encode("utf-8-sig"))]


@pytest.mark.parametrize("given", OBJECTS, ids=lambda given: type(given).__name__)
def test_an_object_in_another_form_keeps_its_fields(running, given):
    assert received(running.client.call("mcp__p__purge", given)) == DRY_RUN


def test_a_model_may_be_one_argument(running):
    assert received(running.client.call("mcp__p__purge", {"within": Model()})) == f'{{"within": {DRY_RUN}}}'


def test_a_signature_takes_a_model(running):
    result = signature("mcp__p__purge", Model(), app=running.celery).delay().get(PATIENCE)
    assert result["structuredContent"]["arguments"] == {"dryRun": True}


@pytest.mark.parametrize(
    "given", [object(), Model, b"\xff", {"dryRun"}, Dataclass(float("nan")), {"a": Dataclass(float("inf"))}]
)
def test_what_json_cant_hold_is_refused(running, given):
    with pytest.raises(toolq.InvalidArguments, match="Give one JSON object"):
        running.client.call("mcp__p__purge", given)


def send(fleet, way_in, tool, given):
    """The arguments that the server got, or the message with which they were refused."""
    if way_in == "cli":
        done = fleet.run("call", tool, "--args", given if isinstance(given, str) else json.dumps(given))
        return done.stderr or json.loads(done.stdout)
    if way_in in ("open", "searcher"):
        params = {"name": tool, "arguments": given}
        params = params if way_in == "open" else {"name": "call_tool", "arguments": json.dumps(params)}
        with Wire(f"{fleet.gateway.url}/mcp", headers={"Authorization": f"Bearer token-of-{way_in}"}) as wire:
            result = wire.ask("tools/call", **params)
        return result["content"][0]["text"] if result.get("isError") else result["structuredContent"]["arguments"]
    try:
        if way_in == "client":
            call = fleet.client.submit(tool, given)
        else:
            plain = fleet.celery.signature("toolq.call", [tool, given], queue="toolq.p")
            task = (plain if way_in == "message" else signature(tool, given, app=fleet.celery)).delay()
            task.get(PATIENCE, propagate=False)
            call = fleet.client.get(task.id)
        return call.result().structured["arguments"]
    except toolq.InvalidArguments as error:
        return error.message


def cases(values, for_the_cli):
    """The CLI is slow to start, so it gets one value."""
    ways_in = ("client", "message", "signature", "open", "searcher")
    return [*((way_in, value) for way_in in ways_in for value in values), ("cli", for_the_cli)]


NOT_OBJECTS = [[True], "dryRun=true", '{"dryRun": tr', "[true]", 0, False]


@pytest.mark.parametrize(("way_in", "given"), cases([DRY_RUN, json.dumps(DRY_RUN)], json.dumps(DRY_RUN)))
def test_json_text_is_read_however_often_it_was_encoded(running, way_in, given):
    assert send(running, way_in, "mcp__p__purge", given) == {"dryRun": True}


@pytest.mark.parametrize(("way_in", "given"), cases([None, "", " ", [], "[]", "null"], []))
def test_nothing_means_no_arguments(running, way_in, given):
    assert send(running, way_in, "mcp__p__purge", given) == {}


@pytest.mark.parametrize(("way_in", "given"), cases(NOT_OBJECTS, [True]))
def test_a_tool_never_runs_on_its_defaults_in_place_of_what_was_given(running, way_in, given):
    assert "Give one JSON object" in send(running, way_in, "mcp__p__purge", given)


@pytest.mark.parametrize(("way_in", "given"), cases(NOT_OBJECTS, [True]))
def test_a_tool_without_parameters_takes_anything(running, way_in, given):
    assert send(running, way_in, "mcp__p__bare", given) == {}
