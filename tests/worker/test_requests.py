"""What a worker asks of a server: a revision, the pages of its lists, its apps, and the rounds of a call."""

import time

import pytest

import toolq
from tests.support.servers.stateless import LEGACY, MODERN, Gate, Stateless, error, hosting, tools
from tests.support.waiting import until


def page(names, *cursor):
    return {"tools": tools(*names)} | ({"nextCursor": cursor[0]} if cursor else {})


# Each server's pages by their cursors. It ignores a cursor that it doesn't know, unless it has a page for "other".
PAGED = {
    "empty-on-only-page": {None: page("abc", "")},
    "empty-on-last-page": {None: page("ab", "2"), "2": page("c", "")},
    "empty-refused": {None: page("abc", ""), "other": error(-32602, "Invalid cursor")},
    "empty-gets-400": {None: page("abc", ""), "other": 400},
    "empty-then-nothing": {None: page("abc", ""), "": page("", "")},
    "empty-is-real": {None: page("a", ""), "": page("b", "3"), "3": page("c")},
    "empty-is-real-and-last": {None: page("a", ""), "": page("bc", "")},
    "empty-page-between": {None: page("a", ""), "": page("", "3"), "3": page("bc")},
    "empty-crashes-it": {None: page("abc", ""), "": 500},
    "null": {None: page("abc", None)},
    "false": {None: page("abc", False)},
    "numbers": {None: page("a", 1), 1: page("b", 2), 2: page("c")},
    "zero-on-last-page": {None: page("ab", 2), 2: page("c", 0)},
    "minus-one-refused": {None: page("abc", -1), "other": error(-32602, "Invalid cursor")},
}
UNUSABLE = {
    "circle": ({None: page("a", "2"), "2": page("b", "3"), "3": page("c", "2")}, "same `nextCursor`"),
    "same-page": ({None: page("a", "2"), "2": page("a", "3")}, "same page"),
    "real-refused": ({None: page("a", "2"), "other": error(-32602, "Invalid cursor")}, "Invalid cursor"),
}
UI = {"resourceUri": "ui://chart"}


def paged(pages, key="tools"):
    def reply(params):
        found = pages.get(params.get("cursor"), pages.get("other", pages[None]))
        return {"result": found | {key: found["tools"]}} if isinstance(found, dict) and "tools" in found else found

    return reply


def with_prompts(pages):
    server = Stateless(replies={"tools/list": paged(pages), "prompts/list": paged(pages, "prompts")})
    server.capabilities["prompts"] = {}
    return server


def with_app(revision):
    def listing(params):
        [*_, greeting] = server.received("initialize") or [{"params": {}}]
        declared = params.get("_meta", {}).get("io.modelcontextprotocol/clientCapabilities")
        extensions = (declared or greeting["params"].get("capabilities", {})).get("extensions", {})
        has_ui = "text/html;profile=mcp-app" in extensions.get("io.modelcontextprotocol/ui", {}).get("mimeTypes", ())
        return {"result": {"tools": [tools("chart")[0] | {"_meta": {"ui": UI} if has_ui else {}}]}}

    server = Stateless(revision, {"tools/list": listing})
    return server


def in_rounds(params):
    done = int(params.get("requestState", 0))
    if done < params["arguments"]["rounds"]:
        return {"result": {"resultType": "input_required", "requestState": str(done + 1)}}
    return {"result": {"content": [{"type": "text", "text": f"after {done}"}]}}


def refusing_revision(revision, supported, times):
    """A server that refuses the revision of the first few `server/discover`, and names another."""
    refusal = {"error": {"code": -32022, "message": "Unsupported revision", "data": {"supported": [supported]}}}

    def discover(params):
        is_refused = server.count("server/discover") <= times
        return (400, refusal) if is_refused else Stateless(revision).answer("server/discover", params)

    server = Stateless(revision, {"server/discover": discover})
    return server


def discover_after_cold_start(params):
    time.sleep(3)
    return Stateless(MODERN).answer("server/discover", params)


@pytest.fixture(scope="module")
def hosted():
    return {
        "names-2026-once": refusing_revision(MODERN, MODERN, times=1),
        "names-2026-always": refusing_revision(LEGACY, MODERN, times=1000),
        "names-2025": refusing_revision(LEGACY, LEGACY, times=1000),
        "cold": Stateless(MODERN, {"server/discover": discover_after_cold_start}),
        "silent": Stateless(LEGACY, {"server/discover": Gate(None)}, startupTimeoutMs=8000),
        **{name: with_prompts(pages) for name, pages in PAGED.items()},
        **{name: Stateless(toolsRefreshMs=300) for name in (*UNUSABLE, "was-real")},
        **{revision: with_app(revision) for revision in (LEGACY, MODERN)},
        "rounds": Stateless(MODERN, {"tools/call": in_rounds}),
    }


@pytest.fixture(scope="module")
def servers(hosted):
    with hosting(hosted) as entries:
        yield entries


def names(fleet, server):
    return [tool.remote_name for tool in fleet.client.tools() if tool.server == server]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("server", "handshake"),
    [
        ("names-2026-once", ["server/discover", "server/discover"]),
        ("names-2026-always", ["server/discover", "server/discover", "initialize"]),
        ("names-2025", ["server/discover", "initialize"]),
    ],
)
def test_a_refused_revision_is_followed_by_the_one_that_the_server_names(running, hosted, server, handshake):
    methods = [request["method"] for request in hosted[server].requests]
    assert methods[: methods.index("tools/list")] == handshake


def test_a_server_that_is_slow_to_respond_isnt_taken_for_an_old_one(running, hosted):
    assert hosted["cold"].count("initialize") == 0


def test_a_server_that_never_responds_to_discover_connects_within_its_time_to_start(running):
    assert names(running, "silent") == ["echo"]


@pytest.mark.parametrize("server", PAGED)
def test_every_tool_is_listed_once(running, server):
    assert (names(running, server), running.server(server)["warnings"]) == (["a", "b", "c"], [])


@pytest.mark.parametrize("server", PAGED)
def test_every_prompt_is_listed_once(running, server):
    assert [prompt["name"] for prompt in running.client.prompts(server=server)] == ["a", "b", "c"]


@pytest.mark.parametrize("server", UNUSABLE)
def test_a_list_that_cant_be_read_to_its_end_is_a_failed_fetch(running, hosted, server):
    pages, complaint = UNUSABLE[server]
    hosted[server].replies["tools/list"] = paged(pages)
    assert complaint in until(lambda: running.server(server)["warnings"])[0]
    assert names(running, server) == ["echo"]


def test_an_error_at_an_empty_cursor_that_was_real_doesnt_cut_the_list_short(running, hosted):
    pages = {None: page("a", ""), "": page("b")}
    hosted["was-real"].replies["tools/list"] = paged(pages)
    until(lambda: names(running, "was-real") == ["a", "b"])
    pages[""] = error(-32603, "The database is away")
    assert "database is away" in until(lambda: running.server("was-real")["warnings"])[0]
    assert names(running, "was-real") == ["a", "b"]


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
def test_a_server_offers_its_apps(running, revision):
    assert running.client.tools()[f"mcp__{revision}__chart"].definition["_meta"] == {"ui": UI}


def test_the_last_round_may_bring_the_result(running):
    assert running.client.call("mcp__rounds__echo", {"rounds": 32}).text == "after 32"


def test_rounds_are_bounded(running):
    with pytest.raises(toolq.ServerError, match="after 32 rounds") as caught:
        running.client.call("mcp__rounds__echo", {"rounds": 33})
    assert caught.value.may_have_run


def test_a_list_with_too_many_values_isnt_decoded(fleet):
    server = Stateless()
    with hosting({"p": server}) as entries:
        fleet.start(entries, limits={"tools": 10})
        server.listing["tools"][0]["rows"] = [0] * 600_000
        fleet.configure({"huge": entries["p"]}, limits={"tools": 10})
        assert "503,000 values" in fleet.wait_for_state("huge", "backoff")["lastError"]
