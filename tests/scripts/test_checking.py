"""The check before a script's first step, and what the tool's description claims."""

import re

import pytest

from tests.support.harness import Fleet, puppet
from tests.support.scripts import failure_of, run, start_with_scripts, value_of
from toolq_core.names import RUN_SCRIPT

LINE = {"type": "object", "properties": {"sku": {"type": "string"}, "count": {"type": "integer"}}, "required": ["sku"]}
ORDER = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["sale", "gift"]},
        "price": {"type": "number"},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/Line"}, "maxItems": 2},
        "spare": {"anyOf": [{"$ref": "#/$defs/Line"}, {"type": "null"}]},
        "rush": {"type": "boolean", "default": False},
    },
    "required": ["kind", "rush"],
    "additionalProperties": False,
    "if": {"properties": {"kind": {"const": "gift"}}},
    "else": {"required": ["price"]},
    "$defs": {"Line": LINE},
}
FIRST = 'import asyncio; one, gift, more = 1, "gift", {"kind": "gift"}\nawait call("mcp__p__echo")\n'


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    servers = {
        "p": puppet(script={"tools": [{"name": "order", "inputSchema": ORDER}]}),
        "strict": puppet(validate="strict"),
        "off": puppet(validate="off"),
        "shaped": puppet(tools={"typed": {"fixed": {"count": 2}}}),
    }
    agents = {"default": {"allow": ["*"], "deny": ["*__crash"]}}
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as shared:
        yield start_with_scripts(shared, servers, agents=agents)
        shared.check_logs()


@pytest.fixture(scope="module")
def description(running):
    return running.client.tools()[RUN_SCRIPT].definition["description"]


def refusal_of(fleet, line):
    """The error of a script that has this as its third line. The step before that must not run."""
    before = len(fleet.journal("tools/call"))
    failure = failure_of(run(fleet.client, FIRST + line))
    assert (failure["line"], failure["steps"], len(fleet.journal("tools/call"))) == (3, [], before), failure
    return failure["error"]


def ordering(arguments):
    return f'await call("mcp__p__order", {arguments})'


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("x = = 1", "SyntaxError"),
        ('await call("mcp__p__ecko")', "Did you mean mcp__p__echo"),
        ('await try_call(name="echo")', "No tool is named 'echo'"),
        ('await call("mcp__p__typed", count=1)', "a dict of its arguments"),
        ('await call("mcp__p__typed")', '"count" is a required property'),
        ('await call("mcp__p__typed", {"count": -1})', "`count`: the value is less than the minimum"),
        ('await call("mcp__strict__typed", {"count": "5"})', "`count`"),
        ('await call("mcp__shaped__typed", {"loud": "very"})', "`loud`"),
        (ordering('{"kind": "sale"}'), '"price" is a required property'),
        (ordering('{"kind": gift, "colour": one}'), "'colour' was unexpected"),
        (ordering('{"price": one}'), '"kind" is a required property'),
        (ordering('{**more, "price": "much"}'), "`price`"),
        (ordering('{"kind": gift, "price": [one]}'), "`price`"),
        (ordering('{"kind": gift, "lines": [{"count": one}]}'), '`lines.0`: "sku" is a required property'),
        ('print(f"{more["kind"]:>{one}} {{ \\" #"); await call("nothing")', "No tool is named 'nothing'"),
        ('call("mcp__p__echo")', "`call(...)` lacks its `await`"),
        ('await call("mcp__p__echo")["text"]', "lacks its `await`"),
        ('reply = call("mcp__p__echo"); reply.get("text")', "lacks its `await`"),
        ('asyncio.gather(call("mcp__p__echo"))', "`asyncio.gather(...)` lacks its `await`"),
        ("main()\nasync def main(): pass", "`main(...)` lacks its `await`"),
        ("onr + 1\nonr", "NameError: name 'onr' is not defined."),
        ("json.dumps(one)", "Did you forget to import 'json'?"),
        ('{"done": true}', "Write `True`."),
        ("await mcp__p__echo(tag=one)", 'Write `await call("mcp__p__echo", {...})`.'),
        ('await asyncio.gather(call("mcp__p__echo"), return_exceptions=True)', "Gather `try_call`s"),
    ],
)
def test_a_mistake_is_found_before_any_step(running, line, told):
    assert told in refusal_of(running, line)


@pytest.mark.parametrize(
    "line",
    [
        'await call("mcp__p__typed", {"count": "5", "tags": ("a",)})',
        'await call("mcp__p__typed", {"count": one, "loud": "yes"})',
        'await call("mcp__off__typed", {"count": "many"})',
        'await call("mcp__shaped__typed")',
        'await call("mcp__shaped__typed", {"count": 2})',
        'await call("mcp__p__" + "echo")',
        'await call(*["mcp__p__typed", {"count": 1}])',
        ordering("more"),
        ordering('{"kind": gift}'),
        ordering('{"kind": "neither", **more}'),
        ordering('{"ki" + "nd": "gift"}'),
        ordering('{"kind": gift, "spare": {"sku": gift, "count": "2"}, "lines": [*[]]}'),
        'pending = call("mcp__p__echo"); await pending',
        'pending = call("mcp__p__echo"); {"is_error": f"{(await pending)["is_error"]}" == "True"}',
        'pending = [call("mcp__p__echo")]; (await asyncio.gather(*pending))[0]',
        'reply = call("mcp__p__echo"); reply = await reply; reply["text"]; reply',
        'def f(x: List[int]) -> Reply: return {"is_error": __name__ != "__main__"}\nf(1)',
        'import os.path\nos\nmatch [more, 2]:\n    case [{**rest}, *others]: rest, others\n{"is_error": False}',
        'f"{(found := more["kind"])}"\n{"is_error": found != gift}',
        'try: missing\nexcept NameError: pass\n{"is_error": False}',
        'def twice(call): return call("nothing")\n{"is_error": twice(len) != 7}',
    ],
)
def test_a_script_that_would_work_isnt_refused(running, line):
    assert value_of(run(running.client, FIRST + line))["is_error"] is False


def test_a_long_script_is_checked_too(running):
    assert "`price`" in refusal_of(running, ordering('{**more, "price": "é"}') + "\nx = 1" * 5000)


def test_several_mistakes_are_told_at_once(running):
    error = refusal_of(running, 'await call("nothing")\ncall("mcp__p__echo")')
    assert re.fullmatch(r"No tool is named 'nothing'.*\nLine 4: `call\(...\)` lacks its `await`.*", error)


def test_a_hidden_tool_is_told_from_no_tool_by_nothing(running):
    hidden, missing = (refusal_of(running, f'await call("mcp__p__{name}")') for name in ("crash", "crask"))
    assert (hidden.partition(" Did")[0], "mcp__p__crash" in re.findall(r"\w+", missing)) == (
        missing.partition(" Did")[0].replace("crask", "crash"),
        False,
    )


def test_a_script_may_be_written_to_handle_a_denial(running):
    assert value_of(run(running.client, '(await try_call("mcp__p__crash"))["error"]["code"]')) == "denied"


@pytest.mark.parametrize(
    ("code", "told"),
    [("x = 1\n" * 500_000, "100,000 bytes long"), ("[" * 40_000, "nested"), ("1" + "+1" * 40_000, "nested")],
    ids=["long", "deep", "chained"],
)
def test_hostile_source_is_refused_and_the_next_script_runs(running, code, told):
    assert told in failure_of(run(running.client, code))["error"]
    assert value_of(run(running.client, "1 + 1")) == 2


def test_a_failure_has_only_the_ends_of_long_output(running):
    printed = failure_of(run(running.client, "print('first' + '.' * 29_990 + 'last')\n1 / 0"))["printed"]
    assert printed.replace(".", "") == "first\n[10,000 characters left out]\nlast\n"


def test_the_descriptions_example_runs(running, description):
    example = description.split("\n\n")[1].replace("SERVER__TOOL", "p__echo")
    assert value_of(run(running.client, example)) == ['{"id": 1}', '{"id": 2}']


def test_what_the_description_offers_works(running, description):
    modules = re.search(r"can be imported: (.*)\.", description)[1]
    code = f"""
        import {modules}
        class Box:
            def size(self):
                return sum([n for n in range(3)])
        try:
            1 / 0
        except ZeroDivisionError:
            match Box().size():
                case 3:
                    found = f"{{3:02}}"
        found
    """
    assert value_of(run(running.client, code)) == "03"


LACKING = {
    "files": 'open("/etc/hostname").read()',
    "network": "import socket",
    "environment": 'import os; os.environ["PATH"]',
    "yield": "def f(): yield",
    "del": "x = [1]; del x[0]",
    "async for": "async def f(x):\n    async for _ in x: pass",
    "@property": "class A:\n    @property\n    def x(self): pass",
    "built-in types": "class A(dict): pass",
    "exceptions": "class A(Exception): pass",
    "TypedDict": "from typing import TypedDict",
    "time.sleep": "import time; time.sleep(0.001)",
    "asyncio.Semaphore": "import asyncio; asyncio.Semaphore()",
    "return_exceptions": "import asyncio; await asyncio.gather(return_exceptions=True)",
}


@pytest.mark.parametrize("feature", LACKING)
def test_what_the_description_rules_out_fails(running, description, feature):
    assert feature in description.partition("It has no")[2]
    assert "SyntaxError" not in failure_of(run(running.client, LACKING[feature]))["error"]
