"""The settings for tokens and users at the gateway."""

import json

import pytest

from tests.support.processes import toolq_command
from toolq_config.documents import ConfigError
from toolq_config.loading import load

JWT = {"issuer": "https://login.example.com", "audience": "tools"}


def loaded(folder, *documents):
    paths = [folder / f"{number}.json" for number in range(len(documents))]
    for path, document in zip(paths, documents, strict=True):
        path.write_text(json.dumps({"mcpServers": {"s": {"command": "s"}}} | document))
    return load(paths)


def test_the_users_that_an_agent_acts_for_add_up_along_extends_and_across_files(tmp_path):
    first = {"agents": {"base": {"actsFor": ["ann"]}, "app": {"extends": "base", "actsFor": ["*@example.com"]}}}
    config = loaded(tmp_path, first, {"agents": {"app": {"actsFor": ["bob"]}}})
    names = ["ann", "bob", "cat@example.com", "anna", "cat@example.com.org"]
    assert list(filter(config.policy.of("app").may_act_for, names)) == names[:3]
    assert config.problems == []


@pytest.mark.parametrize(
    ("document", "complaint"),
    [
        ({"agents": {"app": {"token": []}}}, "agents.app.token"),
        ({"jwt": JWT | {"userClaim": ""}}, "jwt.userClaim"),
        ({"jwt": JWT | {"audience": []}}, "jwt.audience"),
        ({"jwt": JWT | {"audience": ["tools", ""]}}, "can't be empty"),
        ({"jwt": JWT | {"scopes": ["tools.call tools.list"]}}, "should be one scope"),
        ({"jwt": JWT | {"scopes": ['a",error="b']}}, "should be one scope"),
        ({"jwt": JWT | {"jwksFile": "keys.json", "jwksUrl": "https://login.example.com/keys"}}, "in place of"),
    ],
)
def test_a_setting_that_cant_work_is_refused(tmp_path, document, complaint):
    with pytest.raises(ConfigError, match=complaint):
        loaded(tmp_path, document)


@pytest.mark.parametrize("name", ["connect", "flower"])
def test_in_a_file_with_no_wrapper_a_sites_url_is_a_setting_and_an_endpoints_is_a_server(tmp_path, name):
    (path := tmp_path / "toolq.yaml").write_text(f"{name}: {{url: 'https://tools.example.com'}}")
    assert (getattr(load([path]).fleet, name).url, load([path]).servers) == ("https://tools.example.com", {})
    path.write_text(f"{name}: {{url: 'https://tools.example.com/mcp'}}")
    assert list(load([path]).servers) == [name]


def test_scopes_may_be_one_string(tmp_path):
    (path := tmp_path / "toolq.json").write_text(json.dumps({"jwt": JWT | {"scopes": "tools.call, tools.list"}}))
    assert load([path]).fleet.jwt.scopes == ["tools.call", "tools.list"]


def test_an_empty_login_isnt_taken_for_a_shared_one(tmp_path):
    (path := tmp_path / "toolq.yaml").write_text(
        "mcpServers: {crm: {url: 'https://crm.example.com', oauth: {login: }}}"
    )
    assert "`login` is empty" in load([path]).servers["crm"].error


@pytest.mark.parametrize("setting", ["caFile", "jwksFile"])
def test_check_warns_of_a_missing_file_of_the_issuer(tmp_path, setting):
    config = tmp_path / "toolq.json"
    config.write_text(json.dumps({"mcpServers": {}, "agents": {}, "jwt": JWT | {setting: str(tmp_path / "absent")}}))
    done = toolq_command("check", config)
    assert done.returncode == 0
    assert f"absent, as the {setting}: " in done.stdout
