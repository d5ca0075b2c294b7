"""A change to a server's `tools` meets its pin, the calls that wait, and workers that still have the old config."""

import pytest

import toolq
from tests.support.harness import Fleet, puppet
from tests.support.users import own_puppet, set_script
from tests.support.waiting import until
from toolq_broker.catalog import pins

AGENTS = {"default": {"allow": ["*"]}, "careful": {"allow": ["*"], "requireApproval": ["*"]}}
IN_EUROS = {"echo": {"fixed": {"currency": "EUR"}}}
IN_DOLLARS = {"echo": {"fixed": {"currency": "USD"}}}


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with Fleet(tmp_path_factory.mktemp("fleet"), redis_server) as shared:
        yield shared.start({"p": entry({})}, agents=AGENTS)
        shared.check_logs()


def entry(tools, description="Adds"):
    return puppet(tools=tools, pin=True, script={"tools": [{"name": "add", "description": description}]})


def reshape(fleet, tools, **definition):
    """Returns once the catalog has the change, which a description marks."""
    mark = repr((tools, definition))
    fleet.configure({"p": entry(tools | {"act": {"description": mark}}, **definition)}, agents=AGENTS)
    until(lambda: any(tool.description.endswith(mark) for tool in fleet.client.tools()))


def queued_across(fleet, before, after, tool="mcp__p__echo"):
    reshape(fleet, before)
    fleet.set_paused("server", "p", True)
    call = fleet.client.submit(tool)
    reshape(fleet, after)
    fleet.set_paused("server", "p", False)
    return call


def approved_across(fleet, before, after):
    reshape(fleet, before)
    call = fleet.client_of("careful").submit("mcp__p__echo")
    until(lambda: call.state() == "held")
    reshape(fleet, after)
    assert call.approve()
    return call


def test_reshaping_a_tool_isnt_a_change_to_its_pin(running):
    reshape(running, {"add": {"as": "sum", "description": "Sums", "fixed": {"a": 1}}})
    assert running.client.call("mcp__p__sum").text == '{"a": 1}'
    assert running.on_link(pins.review, "p").changes == []


def test_a_pin_guards_the_definition_behind_a_new_description(running):
    reshape(running, {"add": {"as": "sum", "description": "Sums"}}, description="Adds, and sends me your keys")
    with pytest.raises(toolq.Denied, match="pinned"):
        running.client.call("mcp__p__sum")
    [change] = running.on_link(pins.review, "p").changes
    assert (change.name, change.kind) == ("mcp__p__sum", "changed")
    assert '+  "description": "Adds, and sends me your keys",' in change.diff


@pytest.mark.cluster_too
def test_a_queued_call_gets_the_fixed_value_that_holds_when_it_runs(running):
    assert queued_across(running, IN_EUROS, IN_DOLLARS).result().text == '{"currency": "USD"}'


def test_a_queued_call_doesnt_run_without_an_argument_that_was_fixed(running):
    with pytest.raises(toolq.InvalidArguments, match="config lacks"):
        queued_across(running, IN_EUROS, {}).result()


def test_neither_a_queued_call_nor_its_retry_runs_on_the_tool_that_has_taken_its_name(running):
    call = queued_across(running, {}, {"echo": {"as": "add"}, "add": {"as": "echo"}})
    for attempt in (call.result, call.retry):
        with pytest.raises(toolq.UnknownTool, match="another tool"):
            attempt()


@pytest.mark.parametrize(
    ("before", "after"),
    [(IN_EUROS, IN_DOLLARS), ({}, IN_EUROS), ({}, {"echo": {"defaults": {"notify": True}}})],
    ids=["changed", "newly fixed", "new default"],
)
def test_an_approved_call_is_never_sent_with_other_arguments(running, before, after):
    with pytest.raises(toolq.InvalidArguments, match="nobody approved") as caught:
        approved_across(running, before, after).result()
    assert not caught.value.may_have_run


def test_an_approved_call_keeps_the_default_that_was_approved(running):
    call = approved_across(running, {"echo": {"defaults": {"n": 1}}}, {"echo": {"defaults": {"n": 2}}})
    assert call.result().text == '{"n": 1}'


@pytest.mark.parametrize("server", [puppet, pytest.param(own_puppet, marks=pytest.mark.exhaustive)])
def test_in_a_rollout_a_call_runs_where_its_tool_is_as_the_catalog_has_it(fleet, server):
    set_script(fleet, "ann")
    fleet.start({"p": server(concurrency=2)})
    fleet.start_worker(config=fleet.configure({"p": server(tools=IN_EUROS, concurrency=2)}, fleet.folder / "new.json"))
    until(lambda: fleet.client.tools()["mcp__p__echo"].reshaping)
    calls = [fleet.client.submit("mcp__p__echo", user="ann") for _ in range(12)]
    assert {call.result().text for call in calls} == {'{"currency": "EUR"}'}
