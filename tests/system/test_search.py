"""Search by meaning, with a real embedding model in the registry."""

import asyncio
import json
import shutil
import signal
from pathlib import Path

import httpx2
import pytest
from huggingface_hub import hf_hub_download

import toolq
from tests.dashboard.test_flower import Flower
from tests.support.harness import Fleet, puppet
from tests.support.mcp_over_http import Wire
from tests.support.searching import MODEL, state_of_search, wait_for_vectors
from tests.support.waiting import until

TOOLS = {
    "forecast": "Gives the weather in a city",
    "refundOrder": "Returns the money of a purchase to the customer",
    "book_flight": "Reserves a seat on a plane",
    "translate": "Puts a text into another language",
    "purge": "Wipes a table",
}
SKILLS = {
    "brewing": "How to make coffee and tea",
    "onboarding": "What a new employee needs on the first day",
    "espresso": "How to run the coffee machine\ndisable-model-invocation: true",
}
SECRET = {"name": "hurricanes", "description": "Will it rain or storm tomorrow?"}
AGENTS = {
    "default": {"allow": ["*"]},
    "all": {"allow": ["*"], "discovery": "search", "token": "token-of-all"},
    "some": {"extends": "all", "deny": ["mcp__secret__*"], "token": "token-of-some"},
    "coder": {"extends": "some", "discovery": "code", "token": "token-of-coder"},
}
RAIN, FORECAST = "will it rain tomorrow", "mcp__p__forecast"


def serving(*tools):
    return puppet(script={"tools": tools, "withoutOwnTools": True})


SERVER = serving(*({"name": name, "description": text} for name, text in TOOLS.items()))


def names(found):
    return [each["name"] if isinstance(each, dict) else each.name for each in found]


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    folder = tmp_path_factory.mktemp("search")
    for path, text in [*((f"skills/{name}", text) for name, text in SKILLS.items()), ("own/latte", "Coffee with milk")]:
        (folder / path).mkdir(parents=True)
        (folder / path / "SKILL.md").write_text(f"---\nname: {Path(path).name}\ndescription: {text}\n---\nSteps.\n")
    skills = [{"path": "skills"}, {"path": "own", "scope": "barista"}]
    servers = {"p": SERVER, "secret": serving(SECRET)}
    with Fleet(folder, redis_server) as fleet:
        fleet.start(servers, agents=AGENTS | {"barista": {}}, skills=skills, search={"model": MODEL}, scripts={})
        fleet.gateway = fleet.start_gateway()
        until(lambda: len(fleet.client_of("barista").skills.list()) == 4)
        wait_for_vectors(fleet)
        yield fleet
        fleet.check_logs()


@pytest.fixture(scope="module")
def flower(running):
    return Flower(running)


def search_tools(fleet, agent, query):
    with Wire(f"{fleet.gateway.url}/mcp", headers={"Authorization": f"Bearer token-of-{agent}"}) as wire:
        return wire.call("search_tools", {"query": query})["structuredContent"]


def over_http(fleet, agent="all"):
    return toolq.Client(fleet.gateway.url, token=f"token-of-{agent}")


def cli_over_http(fleet, *arguments):
    env = {"TOOLQ_URL": fleet.gateway.url, "TOOLQ_TOKEN": "token-of-all", "TOOLQ_REDIS_URL": ""}
    return json.loads(fleet.run(*arguments, "--json", env=env).stdout)


@pytest.mark.cluster_too
@pytest.mark.parametrize(
    ("query", "best"),
    [(RAIN, FORECAST), ("reimburse a buyer", "mcp__p__refundOrder"), ("airline", "mcp__p__book_flight")],
)
def test_a_tool_is_found_by_a_query_that_shares_no_word_with_it(running, query, best):
    client = running.client_of("some")
    assert client.tools().search(query) == []
    assert client.search(query)[0].name == best


def test_every_way_in_ranks_tools_alike(running, flower):
    query = "travel by air to a rainy place"
    expected = names(running.client.search(query))
    assert len(expected) > len(running.client.tools().search(query))
    with over_http(running) as client:
        assert client.search(query) == running.client.search(query)
    assert names(search_tools(running, "all", query)["tools"]) == expected
    assert names(running.json("tools", query)["tools"]) == expected
    assert names(cli_over_http(running, "tools", query)["tools"]) == expected
    assert names(flower.json(f"/fleet/overview?tools={query.replace(' ', '+')}")["tools"]["items"]) == expected


def test_every_way_in_ranks_skills_alike(running, flower):
    query, expected = "cappuccino or a hot drink", ["brewing", "espresso"]
    assert running.client.skills.snapshot().search(query) == []
    assert names(running.client.skills.search(query)) == expected
    with over_http(running) as client:
        assert names(client.skills.search(query)) == expected
    assert names(running.json("skills", "list", query)["skills"]) == expected
    in_all_layers = names(flower.json(f"/fleet/overview?skills={query.replace(' ', '+')}")["skills"]["items"])
    assert [name for name in in_all_layers if name != "latte"] == expected


def test_a_model_finds_only_the_skills_that_it_may_load(running):
    assert names(search_tools(running, "all", "cappuccino or a hot drink")["skills"]) == ["brewing"]
    assert "latte" in names(running.client_of("barista").skills.search("cappuccino or a hot drink"))


@pytest.mark.parametrize("query", [RAIN, "hurricanes", "mcp__secret__hurricanes"])
def test_an_agent_finds_no_tool_that_it_may_not_use(running, query):
    assert names(search_tools(running, "all", query)["tools"])[0] == "mcp__secret__hurricanes"
    with over_http(running, "some") as client:
        found = [client.search(query), running.client_of("some").search(query), search_tools(running, "some", query)]
    assert "hurricanes" not in str(found)


def test_code_discovery_finds_a_signature_by_meaning(running):
    with Wire(f"{running.gateway.url}/mcp", headers={"Authorization": "Bearer token-of-coder"}) as wire:
        [found] = wire.call("search_tools", {"query": RAIN})["content"]
    assert FORECAST in found["text"]
    assert "hurricanes" not in found["text"]


def test_the_skill_tool_is_found_as_in_the_catalog(running):
    for query in ("skill", "coffee"):
        assert names(running.client.search(query))[:1] == names(running.client.tools().search(query)) == ["skill"]


@pytest.mark.parametrize("query", ["", "asdfghjkl", "qwzx vbnm", "???", "🦄", "8472615", "\ud800\0", "天" * 5000])
def test_nonsense_finds_nothing(running, query):
    with over_http(running) as client:
        assert client.search(query) == running.client.search(query) == client.skills.search(query) == []


@pytest.mark.parametrize("limit", [-1, "3", 1.5])
def test_a_bad_limit_is_refused(running, limit):
    with pytest.raises(toolq.InvalidArguments, match="limit"):
        running.client.search(RAIN, limit)


def test_the_route_needs_a_query_and_takes_a_limit(running):
    with httpx2.Client(base_url=running.gateway.url, headers={"Authorization": "Bearer token-of-all"}) as http:
        assert http.get("/v1/search/tools").status_code == 400
        counts = [len(http.get("/v1/search/tools", params={"query": RAIN, "limit": n}).json()["tools"]) for n in (1, 0)]
    assert counts == [1, 2]


def test_doctor_says_that_the_model_is_in_use(running):
    assert f"by meaning with {MODEL}" in running.run("doctor").stdout


def test_a_burst_of_searches_goes_by_meaning(running):
    async def burst():
        async with running.async_client() as client:
            return await asyncio.gather(*(client.search("airline") for _ in range(48)))

    until(lambda: all(asyncio.run(burst())))  # no tool has that word


async def test_searches_that_come_faster_than_the_model_answers_go_by_words(running):
    query = "weather " * 100
    async with running.async_client() as client:
        found = await asyncio.gather(*(client.search(query) for _ in range(400)))
    assert all(FORECAST in names(each) for each in found)
    until(lambda: "Searches come faster" in running.registry.log)
    wait_for_vectors(running)


def test_a_stuck_registry_leaves_search_by_words(running):
    with running.new_client() as client:
        running.registry.send_signal(signal.SIGSTOP)
        try:
            assert (names(client.search("weather")), client.search("airline")) == ([FORECAST], [])
            assert "no registry answers" in state_of_search(running)
        finally:
            running.registry.send_signal(signal.SIGCONT)
    wait_for_vectors(running)


def test_a_long_list_is_found_by_words_until_it_is_embedded_and_holds_up_no_other(fleet):
    long = [{"name": f"t{number}", "description": f"Item {number}. " + "Counts sheep. " * 40} for number in range(3000)]
    (fleet.folder / "long.json").write_text(json.dumps([*long, {"name": "last", "description": "Shears an alpaca"}]))
    servers = {"long": puppet(script={"toolsIn": "long.json"})}
    fleet.start(servers, search={"model": MODEL})
    until(lambda: "until they are embedded: 1" in state_of_search(fleet), patience=150)
    fleet.configure(servers | {"p": SERVER}, search={"model": MODEL})
    until(lambda: names(fleet.client.search("airline")) == ["mcp__p__book_flight"])
    assert names(fleet.client.search("alpaca"))[0] == "mcp__long__last"
    assert "until they are embedded: 1" in state_of_search(fleet)


def test_a_broken_model_leaves_search_by_words_until_it_is_mended(fleet):
    (folder := fleet.folder / "model").mkdir()
    shutil.copy(hf_hub_download(MODEL, "tokenizer.json"), folder)
    (folder / "model.onnx").write_text("Not a model")
    fleet.start({"p": SERVER}, search={"model": "./model"})
    until(lambda: "can't be loaded" in state_of_search(fleet))
    assert "can't be loaded, so search goes by words" in fleet.registry.log
    assert (names(fleet.client.search("weather")), fleet.client.search(RAIN)) == ([FORECAST], [])
    (folder / "model_quantized.onnx").symlink_to(hf_hub_download(MODEL, "onnx/model_quantized.onnx"))
    until(lambda: names(fleet.client.search(RAIN)) == [FORECAST], patience=60)


def test_without_the_extra_doctor_says_what_to_install(fleet):
    (fleet.folder / "onnxruntime.py").write_text("raise ModuleNotFoundError(\"No module named 'onnxruntime'\")")
    fleet.spawn("registry", fleet.configure({}, search={"model": MODEL}), env={"PYTHONPATH": str(fleet.folder)})
    until(lambda: "Install toolq[search]" in state_of_search(fleet))


def test_the_model_and_its_threshold_follow_the_config(fleet):
    fleet.start(servers := {"p": SERVER})
    assert (fleet.client.search(RAIN), state_of_search(fleet)) == ([], "")
    fleet.configure(servers, search={"model": MODEL})
    until(lambda: fleet.client.search(RAIN), patience=150)
    fleet.configure(servers, search={"model": MODEL, "minSimilarity": 0.9})
    until(lambda: not fleet.client.search(RAIN))
    fleet.configure(servers, search={"model": "./missing"})
    until(lambda: "missing must hold tokenizer.json" in state_of_search(fleet))
    fleet.configure(servers)
    until(lambda: not state_of_search(fleet))


@pytest.mark.exhaustive
def test_another_registry_takes_over_the_model(fleet):
    wait_for_vectors(fleet.start({"p": SERVER}, search={"model": MODEL}))
    standby = fleet.start_registry()
    until(lambda: "Loaded the embedding model" in standby.log)
    fleet.registry.stop(signal.SIGKILL)
    until(lambda: names(fleet.client.search(RAIN)) == [FORECAST])
