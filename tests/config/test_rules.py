"""Which conditions a config may have, and what they say about arguments."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.rules import at_most, having, rule
from toolq_config.documents import ConfigError
from toolq_config.loading import load
from toolq_core.policy import Rule
from toolq_core.rules.judging import judge
from toolq_core.rules.mismatches import rule_mismatches
from toolq_core.tools import Tool

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
FORCED = having(force={"type": "boolean", "const": True})


@pytest.fixture(scope="module")
def load_agents(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rules")

    def write_and_load(*blocks):
        paths = [folder / f"{number}.json" for number in range(len(blocks))]
        for path, agents in zip(paths, blocks, strict=True):
            path.write_text(json.dumps({"mcpServers": {"p": {"command": "p"}}, "agents": agents}))
        return load(paths)

    return write_and_load


@pytest.fixture(scope="module")
def rules_of(load_agents):
    return lambda **conditions: load_agents({"a": {"rules": [rule(**conditions)]}}).policy.of("a").rules


def ruling_on(rules, arguments):
    return asyncio.run(judge(rules, arguments))


def passes(rules, arguments):
    return not ruling_on(rules, arguments).denials


UNSAFE = {
    "no required": ({"properties": {"n": NUMBER | {"maximum": 5}}}, r"Add `required: \[n\]`"),
    "no type": (having(n={"maximum": 5}), "`n`. Add `type: number`"),
    "no type for an enum": (having(n={"enum": [1]}), "Add its `type`"),
    "another type": (having(n=TEXT | {"maximum": 5}), "`maximum` holds only for `type: number`"),
    "two types": (having(n={"type": ["number", "string"], "maximum": 5}), "isn't the one type of `n`"),
    "contradicting types": (having(n=TEXT | {"allOf": [NUMBER]}), "no value has all the types"),
    "nested, no type": (having(a=at_most(5)), "`a`. Add `type: object`"),
    "nested, no required": (having(a={"type": "object", "properties": {"b": TEXT}}), "without `a.b`"),
    "allOf": ({"allOf": [at_most(5), {"properties": {"b": TEXT}}]}, "without `b`"),
    "anyOf": ({"anyOf": [{"required": ["b"]}, {"properties": {"b": TEXT}}]}, "without `b`"),
    "oneOf": ({"oneOf": [at_most(5), FORCED]}, "Use `anyOf`"),
    "an empty branch": ({"anyOf": [at_most(5), {}]}, "a part of `anyOf` constrains nothing"),
    "not": ({"not": having(force={"const": True})}, "Add its `type`"),
    "if": ({"if": {"properties": {"b": TEXT}}, "then": at_most(5)}, "without `b`"),
    "then alone": (at_most(5) | {"then": {"required": ["b"]}}, "`if` needs `then`"),
    "items": (having(a={"type": "array", "items": {"pattern": "^a"}}), r"`a\[\]`. Add `type: string`"),
    "items of no list": (having(a={"items": TEXT}), "Add `type: array`"),
    "prefixItems": (having(a={"type": "array", "prefixItems": [TEXT]}), "Add `minItems: 1`"),
    "additionalProperties": ({"additionalProperties": {"maximum": 5}}, "Add `type: number`"),
    "a reference": (having(n={"$ref": "#/$defs/n"}) | {"$defs": {"n": {"maximum": 5}}}, "Add `type: number`"),
    "a remote reference": ({"$ref": "https://example.invalid/a.json"}, "in the same condition"),
    "a file": ({"$ref": "a.json"}, "in the same condition"),
    "a cycle": (having(a={"$ref": "#"}), "leads back to itself"),
    "a reference to a value": (having(a={"const": {"maximun": 5}}, b={"$ref": "#/properties/a/const"}), "maximun"),
    "a misspelt keyword": (having(n=NUMBER | {"maximun": 5}), "Did you mean maximum"),
    "no `properties`": ({"amount": NUMBER}, "goes under `properties`"),
    "a default": (having(n=NUMBER | {"default": 5}), "`default` is not a keyword"),
    "another draft": (at_most(5) | {"$schema": "http://json-schema.org/draft-04/schema#"}, "can only be"),
    "a misspelt type": (having(n={"type": "float"}), "properties.n.type"),
    "a boolean as a number": (at_most(True), "maximum"),
    "text as a number": (at_most("5"), "maximum"),
    "NaN": (at_most(float("nan")), "nan is no JSON value"),
    "infinity": (at_most(float("inf")), "inf is no JSON value"),
    "a constant of another type": (having(a={"type": "boolean", "const": "no"}), "can never match"),
    "a lookahead": (having(a=TEXT | {"pattern": "^(?!x)"}), "could stall a worker"),
    "a backreference": (having(a=TEXT | {"pattern": r"(a+)\1"}), "could stall a worker"),
    "a huge pattern": (having(a=TEXT | {"pattern": "(a{1000}){1000}"}), "too large"),
    "an unknown format": (having(a=TEXT | {"format": "emial"}), "Unknown format"),
    "the regex format": (having(a=TEXT | {"format": "regex"}), "compile what callers send"),
    "a variable": (having(a=TEXT | {"const": "${TENANT}"}), "variables aren't expanded"),
    "empty": ({}, "constrains no argument"),
    "null": (None, "constrains no argument"),
    "only a note": ({"type": "object", "description": "Small"}, "constrains no argument"),
}


@pytest.mark.parametrize("key", ["when", "unless"])
@pytest.mark.parametrize(("condition", "message"), UNSAFE.values(), ids=UNSAFE)
def test_an_unsafe_condition_is_refused(rules_of, key, condition, message):
    with pytest.raises(ConfigError, match=f"agents.a.rules.0.{key}: .*{message}"):
        rules_of(**{key: condition})


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (rule(), "needs `when` or `unless`"),
        (rule("allow", unless=at_most(5)), "should be 'deny' or 'requireApproval'"),
        (rule(tools=[], unless=at_most(5)), "at least 1 item"),
        (rule(unles=at_most(5)), "did you mean `unless`"),
    ],
)
def test_an_incomplete_rule_is_refused(load_agents, written, message):
    with pytest.raises(ConfigError, match=message):
        load_agents({"a": {"rules": [written]}})


def test_a_key_that_a_condition_repeats_is_refused(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "agents: {a: {rules: [{tools: ['*'], then: deny, unless: {required: [a], required: [b]}}]}}"
    )
    with pytest.raises(ConfigError, match="'required' is a duplicate"):
        load([path])


def test_rules_add_up_along_extends_and_across_files(load_agents):
    first = {"parent": {"rules": [rule(unless=at_most(1))]}, "child": {"rules": [rule(unless=at_most(2))]}}
    second = {"parent": {"rules": []}, "child": {"extends": "parent", "rules": [rule(unless=at_most(3))]}}
    rules = load_agents(first, second).policy.of("child").rules
    assert {each.source: each.unless for each in rules} == {
        "agents.parent.rules.0": at_most(1),
        "agents.child.rules.0": at_most(2),
        "agents.child.rules.1": at_most(3),
    }


def test_true_in_place_of_1_is_a_change_of_policy(load_agents):
    def policy_with(value):
        condition = having(a={"type": ["integer", "boolean"], "const": value})
        return load_agents({"a": {"rules": [rule(unless=condition)]}}).policy

    assert policy_with(1) == policy_with(1) != policy_with(True)
    assert list(policy_with(True).changes_since(policy_with(1))) == ["agents.a"]


def test_a_pattern_that_matches_no_server_is_warned_of(load_agents):
    [problem] = load_agents({"a": {"rules": [rule(tools=["mcp__q__echo"], unless=at_most(1))]}}).problems
    assert problem.message == "agents.a.rules.0.tools: `mcp__q__echo` matches no server of this config"


OPTIONAL = {"anyOf": [{"not": {"required": ["count"]}}, at_most(5)]}
IN_SRV = TEXT | {"pattern": "^/srv/", "not": {"pattern": r"\.\."}}
COMMAND = {"type": "array", "minItems": 1, "prefixItems": [TEXT | {"enum": ["ls"]}]}
IF_EUROS = {"if": having(currency=TEXT | {"const": "EUR"}), "then": at_most(5), "else": at_most(50)}
# The conditions, the arguments that pass, and those that don't.
JUDGED = {
    "a bound": (
        {"unless": at_most(50)},
        [{"count": 50}, {"count": 49.5}, {"count": -(10**400)}],
        [{}, {"count": 1, "Count": 99}]
        + [{"count": each} for each in (50.00000000000001, 2**64 + 1, 10**400, True, "5", None, [5], float("nan"))],
    ),
    "a bound past a float's digits": ({"unless": at_most(2**53)}, [{"count": 2**53}], [{"count": 2**53 + 1}]),
    "when": ({"when": FORCED}, [{"force": False}], [{"force": True}, {"force": "true"}, {"force": 1}, {}]),
    "not": ({"unless": {"not": FORCED}}, [{"force": False}], [{"force": True}, {"force": "true"}, {}]),
    "when given": ({"when": {"required": ["force"]}}, [{}], [{"force": False}, {"FORCE": True}]),
    "another spelling": ({"when": {"required": ["force_push"]}}, [{"force": 1}], [{"forcePush": 1}, {"force-push": 1}]),
    "both": (
        {"when": FORCED, "unless": at_most(5)},
        [{"force": False}, {"force": True, "count": 5}, {"count": 5}],
        [{"force": True}, {"count": 6}],
    ),
    "an optional argument": ({"unless": OPTIONAL}, [{}, {"count": 5}], [{"count": 6}, {"count": "6"}]),
    "if": (
        {"unless": IF_EUROS},
        [{"currency": "EUR", "count": 5}, {"currency": "NOK", "count": 50}],
        [{"currency": "EUR", "count": 6}, {"currency": ["EUR"], "count": 50}, {"count": 50}],
    ),
    "items": (
        {"unless": having(paths={"type": "array", "items": IN_SRV})},
        [{"paths": ["/srv/a", "/srv/b"]}],
        [{"paths": ["/srv/a", "/etc/b"]}, {"paths": ["/srv/../etc"]}, {"paths": "/etc"}, {"paths": [["/etc"]]}],
    ),
    "when some item": (
        {"when": having(to={"type": "array", "contains": TEXT | {"const": "all"}})},
        [{"to": ["ann"]}],
        [{"to": ["ann", "all"]}, {"to": [["all"]]}],
    ),
    "the first item": ({"unless": having(argv=COMMAND)}, [{"argv": ["ls", 1]}], [{"argv": []}, {"argv": ["rm"]}]),
    "a format": ({"unless": having(to=TEXT | {"format": "email"})}, [{"to": "a@b.example"}], [{"to": "a, b"}]),
    "an anchor": ({"unless": having(a=TEXT | {"pattern": r"^\d$"})}, [{"a": "1"}], [{"a": "1\n"}, {"a": "٣"}]),
    "a reference, and a type from beside it": (
        {"unless": having(n=NUMBER | {"$ref": "#/$defs/small"}) | {"$defs": {"small": {"maximum": 5}}}},
        [{"n": 5}],
        [{"n": 6}, {"n": "6"}],
    ),
    "a pattern that would backtrack": (
        {"unless": having(a=TEXT | {"pattern": "^(a+)+$"})},
        [{"a": "a" * 100_000, "unread": "b" * 5_000_000}],
        [{"a": "a" * 100_000 + "!"}],
    ),
}


@pytest.mark.parametrize(("conditions", "passing", "failing"), JUDGED.values(), ids=JUDGED)
def test_what_passes(rules_of, conditions, passing, failing):
    rules = rules_of(**conditions)
    assert [each for each in passing + failing if passes(rules, each)] == passing


@pytest.mark.parametrize(
    ("condition", "value"),
    [(TEXT | {"pattern": "[ab]*a[ab]{500}c"}, "b" * 100_000), ({"type": "array", "contains": TEXT}, [0] * 300_000)],
    ids=["text", "list"],
)
def test_a_rule_applies_to_values_that_would_take_it_too_long(rules_of, condition, value):
    [denial] = ruling_on(rules_of(when=having(a=condition)), {"a": value}).denials
    assert denial.endswith("the values that it looks at are too large.")


@pytest.mark.parametrize(("count", "lets_others_run"), [(10, False), (20_000, True)])
async def test_only_large_values_are_judged_off_the_event_loop(rules_of, count, lets_others_run):
    rules, others = rules_of(unless=having(a={"type": "array", "items": TEXT})), []
    asyncio.get_running_loop().call_soon(others.append, "ran")
    rulings = [await judge(rules, {"a": ["x"] * count + [last]}) for last in ("x", 1)]
    assert ([len(each.denials) for each in rulings], bool(others)) == ([0, 1], lets_others_run)


def test_a_published_rule_that_doesnt_compile_applies():
    broken = Rule("agents.a.rules.0", ("*",), "deny", when={"maximum": "many"})
    assert ruling_on([broken], {}).denials == ["The rule agents.a.rules.0 applies because it can't be evaluated."]


@pytest.mark.parametrize(
    ("conditions", "words"),
    [
        (
            {"unless": at_most(50), "reason": "Too much"},
            "Too much. A call is denied unless `count` is a number, at most 50.",
        ),
        ({"unless": OPTIONAL}, "unless either (`count` is absent) or (`count` is a number, at most 5)."),
        ({"when": FORCED}, "A call is denied when `force` is a boolean, equal to true."),
        ({"unless": having(a={"type": "object", **having(b=TEXT)})}, "`a` is an object and `a.b` is a string."),
        ({"unless": having(argv=COMMAND)}, '`argv[0]` is a string, one of ["ls"].'),
    ],
)
def test_a_denial_says_what_would_be_allowed(rules_of, conditions, words):
    [denial] = ruling_on(rules_of(**conditions), {"count": 99, "force": True}).denials
    assert denial.endswith(words)


def tool(name, **properties):
    definition = {"name": name, "inputSchema": {"properties": properties} if properties else {}}
    return Tool(f"mcp__p__{name}", "p", "stdio", "read", "guess", False, definition)


ORDER = {"type": "object", "properties": {"lines": {"type": "array", "items": {"properties": {"sku": TEXT}}}}}
TOOLS = [tool("refund", count=NUMBER, force={}, order=ORDER), tool("look", id=TEXT), tool("open")]
LINES = {"type": "array", "items": {"type": "object", **having(sk=TEXT)}}


@pytest.mark.parametrize(
    ("written", "unlisted", "warning"),
    [
        (rule(tools=["*__refund", "*__open"], unless=at_most(5)), [], None),
        (rule(tools=["*"], unless=at_most(5)), [], "`count` isn't among the arguments of mcp__p__look."),
        (rule(tools=["*"], when={"required": ["force"]}), [], None),
        (rule(tools=["*__look"], when={"required": ["force"]}), [], "`force` isn't among"),
        (rule(tools=["*__refund"], unless=having(order=ORDER | having(lines=LINES))), [], "`order.lines[].sk` isn't"),
        (rule(tools=["mcp__p__refnud"], unless=at_most(5)), [], "matches no tool. Did you mean mcp__p__refund"),
        (rule(tools=["*__other"], unless=at_most(5)), ["down"], None),
    ],
)
def test_which_rules_are_warned_of(load_agents, written, unlisted, warning):
    policy = load_agents({"a": {"rules": [written]}, "b": {"extends": "a"}}).policy
    found = rule_mismatches(policy, {"p": TOOLS}, unlisted)
    assert [warning in each for each in found] == ([True] if warning else [])


def combined(parts):
    lists = st.lists(parts, min_size=1, max_size=3)
    return st.one_of(
        *(st.fixed_dictionaries({keyword: lists}) for keyword in ("allOf", "anyOf")),
        st.fixed_dictionaries({"not": parts}),
        st.fixed_dictionaries({"if": parts, "then": parts, "else": parts}),
    )


def conditions_on(name):
    return st.recursive(st.builds(at_most, st.integers(0, 9), name), combined, max_leaves=5)


def holds(condition, arguments):
    """JSON Schema's own meaning, for the generated conditions and arguments that are all numbers."""
    match condition:
        case {"required": [name]}:
            return arguments[name] <= condition["properties"][name]["maximum"]
        case {"not": negated}:
            return not holds(negated, arguments)
        case {"if": test}:
            return holds(condition["then" if holds(test, arguments) else "else"], arguments)
    [(keyword, parts)] = condition.items()
    return (all if keyword == "allOf" else any)(holds(part, arguments) for part in parts)


KEYS, NAMES, DIGITS = st.sampled_from(["when", "unless"]), st.sampled_from("ab"), st.integers(0, 10)
NOT_NUMBERS = st.sampled_from([{}, *({"a": each} for each in (True, False, None, "1", [1], {"a": 1}))])


@given(KEYS, conditions_on(NAMES), st.fixed_dictionaries({"a": DIGITS, "b": DIGITS}))
def test_well_typed_arguments_are_judged_as_json_schema_does(rules_of, key, condition, arguments):
    assert passes(rules_of(**{key: condition}), arguments) == (holds(condition, arguments) == (key == "unless"))


@given(KEYS, conditions_on(NAMES), NOT_NUMBERS, DIGITS)
def test_a_missing_or_mistyped_value_passes_only_where_any_number_would(rules_of, key, condition, odd, b):
    rules = rules_of(**{key: condition})
    assert not passes(rules, odd | {"b": b}) or all(passes(rules, {"a": a, "b": b}) for a in range(11))


@settings(max_examples=30)
@given(conditions_on(NAMES), st.sampled_from(['"type": "number", ', ', "required": ["a"]', ', "required": ["b"]']))
def test_a_condition_is_refused_without_its_types_or_required(rules_of, condition, dropped):
    text = json.dumps({"allOf": [condition, at_most(1, "a"), at_most(1, "b")]})
    with pytest.raises(ConfigError, match="would slip past"):
        rules_of(unless=json.loads(text.replace(dropped, "")))
