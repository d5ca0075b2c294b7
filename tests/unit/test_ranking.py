"""Search by words, on a catalog that is made by hand."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from toolq import Catalog, Tool
from toolq_core.fleet import Manifest
from toolq_core.fleet_catalog import FleetCatalog
from toolq_core.ranking import STEPS, Similarities
from toolq_core.reshaping import Reshaping
from toolq_core.tools import search_index

DESCRIPTIONS = {
    "createPullRequest": "Opens one on GitHub",
    "getHTTPStatus": "",
    "run_query": "Runs SQL on the database",
    "stop": "Halts a machine",
    "stop_all": "Stop, stop, stop: stops all that can be stopped",
    "turn_on": "A light",
    "turn_off": "A light",
    "get_user": "",
    "getUser": "",
    "who_am_i": "",
    "previsions": "Donne la météo",
    "adresse": "Sucht eine Straße",
    "kyoto": "京都の地図",
    "tokyo": "東京の都心の地図",
    "kurs": "Цена валюты",
}


def tool(name, description="", **definition):
    definition |= {"name": name, "description": description}
    return Tool(f"mcp__s__{name}", "s", "stdio", "read", "config", True, definition)


TOOLS = [tool(*each) for each in DESCRIPTIONS.items()]
CATALOG = Catalog(1, TOOLS, {})


def measured(by_name):
    return Similarities(list(by_name), bytes(max(1, round(STEPS * each)) for each in by_name.values()), 0.25)


def found(query, catalog=CATALOG, **options):
    return [each.short_name for each in catalog.search(query, None, **options)]


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("pull_request", "createPullRequest"),
        ("github", "createPullRequest"),
        ("http", "getHTTPStatus"),
        ("running queries", "run_query"),
        ("datab", "run_query"),
        ("switch the light off", "turn_off"),
        ("switch the light on", "turn_on"),
        ("who", "who_am_i"),
        ("METEO", "previsions"),
        ("strasse", "adresse"),
        ("京都", "kyoto"),
        ("цена доллара", "kurs"),
        ("could you please " * 20 + "halt it", "stop"),
    ],
)
def test_a_word_is_found_in_any_of_its_forms(query, best):
    assert found(query)[0] == best


@pytest.mark.parametrize("name", DESCRIPTIONS)
@pytest.mark.parametrize("prefix", ["", "s__", "mcp__s__"])
def test_a_name_comes_first_whatever_the_model_says(name, prefix):
    against = measured({each.name: 0.01 if each.short_name == name else 0.9 for each in TOOLS})
    assert found(prefix + name)[0] == found(prefix + name, similarities=against)[0] == name


@pytest.mark.parametrize("query", ["", "  ", "?!", "qwzx", "turtle on the beach", "\ud800"])
def test_a_query_that_shares_only_stop_words_finds_nothing(query):
    assert found(query) == []


def test_a_tool_is_found_by_meaning_alone_only_if_it_is_near_enough():
    near = dict.fromkeys((each.name for each in TOOLS), 0.2) | {"mcp__s__kurs": 0.3}
    assert found("money", similarities=measured(near)) == ["kurs"]


def test_a_tool_that_has_no_vector_yet_is_not_buried():
    near = {each.name: 0.4 for each in TOOLS if each.short_name != "run_query"}
    assert found("sql", similarities=measured(near))[0] == "run_query"


def test_a_tool_for_apps_only_follows_the_others():
    for_apps = tool("light", "A light, a light", _meta={"ui": {"visibility": ["app"]}})
    assert found("a light", Catalog(1, [for_apps, *TOOLS], {})) == [*found("a light"), "light"]


def test_a_renamed_tool_is_found_only_by_its_new_name():
    catalog = Catalog(1, [replace(tool("lookup"), reshaping=Reshaping({"name": "zebra"}))], {})
    assert (found("lookup", catalog), found("zebra", catalog)) == (["lookup"], [])


WORDS = st.lists(st.sampled_from(["file", "files", "filter", "read", "on", "user", "天气"]), max_size=5).map(" ".join)


@given(st.lists(st.tuples(WORDS, st.floats(0, 1) | st.none(), st.booleans()), max_size=8), WORDS | st.just("t1"))
def test_hidden_tools_have_no_effect_on_a_search(described, query):
    tools = [tool(f"t{number}", text) for number, (text, _, _) in enumerate(described)]
    near = {each.name: value for each, (_, value, _) in zip(tools, described, strict=True) if value is not None}
    among = bytes(is_visible for _, _, is_visible in described)
    visible = [each for each, is_visible in zip(tools, among, strict=True) if is_visible]
    own = {each.name: near[each.name] for each in visible if each.name in near}
    alone = search_index(visible).search(query, 3, None, measured(own) if own else None)
    assert search_index(tools).search(query, 3, among, measured(near)) == alone


async def test_the_event_loop_runs_while_a_fleets_index_is_built():
    tools = (Tool(f"mcp__s__t{n}", "s", "stdio", "read", "guess", False, {"name": f"t{n}"}) for n in range(1000))
    catalog, others = FleetCatalog(Manifest(), tools), []
    asyncio.get_running_loop().call_soon(others.append, "ran")
    [found] = await catalog.search(None, "t7", 1)
    assert (found.short_name, others) == ("t7", ["ran"])
