"""How a connect link reaches an MCP client, and when it must not."""

import re
import secrets
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from mcp import Client, StdioServerParameters
from mcp_types import URL_ELICITATION_REQUIRED, ElicitResult

from tests.support.connecting import Person, connect_at, connecting_fleet, gateway_with, headers_of
from tests.support.mcp_over_http import MODERN, TASKS, Wire
from tests.support.processes import SCRIPTS
from tests.support.waiting import until

LEGACY = "2025-11-25"
URLS = {"elicitation": {"url": {}}}
ACCEPTED = {"connect": {"action": "accept"}}
TOOL = "mcp__code__echo"


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    with connecting_fleet(tmp_path_factory.mktemp("fleet"), redis_server) as fleet:
        yield fleet


@pytest.fixture
def user():
    return f"ann-{secrets.token_hex(4)}@example.com"


def wire_to(gateway, user, revision=MODERN, capabilities=URLS):
    return Wire(f"{gateway.url}/mcp", revision, capabilities, headers_of(user))


def url_in(asked):
    return asked["inputRequests"]["connect"]["params"]["url"]


def link_in(text):
    return re.search(r"http\S+/connect/\S+", text)[0]


def test_a_2026_call_goes_on_once_its_user_has_connected(running, user):
    with wire_to(running.checking, user) as wire, ThreadPoolExecutor() as threads:
        asked = wire.call(TOOL, {"tag": user}, _meta={"toolq/key": user})
        again = {"requestState": asked["requestState"], "inputResponses": ACCEPTED, "_meta": {"toolq/key": user}}
        waiting = threads.submit(wire.call, TOOL, {"tag": user}, **again)
        connect_at(url_in(asked), signs_in_as=user, code_token="s3cret")
        assert user in waiting.result()["content"][0]["text"]
    assert running.runs(user) == 1


def test_one_link_serves_all_the_calls_that_wait_for_it(running, user):
    with wire_to(running.checking, user) as wire:
        first, second = wire.call(TOOL), wire.call(TOOL)
        connect_at(url_in(first), signs_in_as=user, code_token="s3cret")
        assert (
            wire.call(TOOL, requestState=second["requestState"], inputResponses=ACCEPTED)["content"][0]["text"] == "{}"
        )


@pytest.mark.parametrize("action", ["decline", "cancel"])
def test_a_model_hears_that_its_user_refused_the_link(running, user, action):
    with wire_to(running.checking, user) as wire:
        state = wire.call(TOOL)["requestState"]
        result = wire.call(TOOL, requestState=state, inputResponses={"connect": {"action": action}})
    assert result["content"][0]["text"].startswith("login_required: The user declined to connect 'code'.")


def test_a_model_hears_that_its_user_declined_at_the_issuer(running, user):
    with wire_to(running.checking, user) as wire, Person() as person:
        asked = wire.call("mcp__crm__whoami")
        person.open(url_in(asked))
        person.submit()
        person.at_issuer(user)
        person.at_issuer(user, decline=True)
        result = wire.call("mcp__crm__whoami", requestState=asked["requestState"], inputResponses=ACCEPTED)
    assert "The user declined" in result["content"][0]["text"]


def test_a_request_state_is_of_no_use_to_another_user(running, user):
    with wire_to(running.checking, user) as own, wire_to(running.checking, "bob") as other:
        refusal = other.call(TOOL, requestState=own.call(TOOL)["requestState"], inputResponses=ACCEPTED)
    assert "belongs to no such call" in refusal["message"]


def test_a_2025_client_is_told_to_elicit_and_then_that_it_can_retry(running, user):
    with wire_to(running.checking, user, LEGACY) as wire, wire.changes() as notifications:
        refusal = wire.call(TOOL)
        assert refusal["code"] == URL_ELICITATION_REQUIRED
        [asked] = refusal["data"]["elicitations"]
        connect_at(asked["url"], signs_in_as=user, code_token="s3cret")
        done = next(each for each in notifications if each["method"] == "notifications/elicitation/complete")
        assert done["params"] == {"elicitationId": asked["elicitationId"]}
        assert wire.call(TOOL)["content"][0]["text"] == "{}"


@pytest.mark.parametrize(
    ("revision", "capabilities"), [(MODERN, {}), (LEGACY, {"elicitation": {}}), ("2025-06-18", URLS)]
)
def test_a_client_that_takes_no_urls_gets_the_link_in_the_text(running, user, revision, capabilities):
    with wire_to(running.checking, user, revision, capabilities) as wire:
        result = wire.call(TOOL)
    link = link_in(result["content"][0]["text"])
    assert result["_meta"]["toolq/error"]["loginUrl"] == link
    connect_at(link, signs_in_as=user, code_token="s3cret")


@pytest.mark.parametrize("revision", [MODERN, LEGACY])
def test_without_a_sign_in_a_model_is_told_what_to_do_and_gets_no_link(running, user, revision):
    with wire_to(running.gateway, user, revision) as wire:
        result = wire.call(TOOL)
    assert "Ask the user to do so in their application" in result["content"][0]["text"]
    assert "/connect/" not in str(result)


def test_a_shared_login_gets_no_link(running, user):
    running.wait_for_state("wiki", "login_required")
    with wire_to(running.checking, user) as wire:
        result = wire.call("mcp__wiki__whoami")
    assert "toolq login wiki" in result["content"][0]["text"]
    assert "/connect/" not in str(result)


@pytest.mark.parametrize(("gateway", "has_link"), [("checking", True), ("gateway", False)])
def test_a_failed_task_follows_the_same_rule(running, user, gateway, has_link):
    call = running.client_of("assistant").submit(TOOL, user=user)
    with wire_to(getattr(running, gateway), user, capabilities=TASKS) as wire:
        error = until(lambda: wire.ask("tasks/get", taskId=call.id).get("error"))
    assert ("/connect/" in str(error)) == has_link


@pytest.mark.exhaustive
def test_a_wait_ends_with_a_new_link_when_an_unchecked_one_expires(running, user):
    with wire_to(gateway_with(running, uncheckedLinksToModels=True, lifetimeMs=1000), user) as wire:
        asked = wire.call(TOOL)
        text = wire.call(TOOL, requestState=asked["requestState"], inputResponses=ACCEPTED)["content"][0]["text"]
    assert "has yet to connect" in text
    assert link_in(text) != url_in(asked)


async def test_the_sdks_client_on_stdio_connects_at_the_configured_gateway(running, user):
    async def open_link(context, params):
        await anyio.to_thread.run_sync(lambda: connect_at(params.url, signs_in_as=user, account="ann at the crm"))
        return ElicitResult(action="accept")

    connect = {"url": running.checking.url, "signIn": running.sign_in}
    config = running.configure({}, running.folder / "stdio.json", connect=connect)
    arguments = ["gateway", str(config), "--stdio", "--agent", "assistant", "--user", user]
    gateway = StdioServerParameters(command=str(SCRIPTS / "toolq"), args=arguments, env=running.env)
    async with Client(gateway, elicitation_callback=open_link) as client:
        assert (await client.call_tool("mcp__crm__whoami", {})).content[0].text == "ann at the crm"
