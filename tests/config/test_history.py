"""The `history` block, and its URL."""

import json

import pytest

from toolq_broker.history.settings import HistoryUrl
from toolq_config.documents import ConfigError
from toolq_config.history import history_of
from toolq_config.loading import load
from toolq_core.errors import UsageError


@pytest.fixture
def config_of(tmp_path, monkeypatch):
    def write(text, name="toolq.json"):
        (tmp_path / name).write_text(text if isinstance(text, str) else json.dumps(text))
        return load([tmp_path / name])

    monkeypatch.delenv("TOOLQ_HISTORY_URL", raising=False)
    return write


def test_a_relative_path_starts_at_the_file_that_gives_it(tmp_path, config_of):
    first = config_of({"history": {"url": "sqlite:///data/history.db"}})
    (tmp_path / "other").mkdir()
    second = config_of({"mcpServers": {}, "history": {"keepMs": 5000}}, "other/toolq.json")
    config = load([*first.paths, *second.paths])
    assert (history_of(config).url.file, history_of(config).keep_ms) == (tmp_path / "data/history.db", 5000)
    assert config.servers == {}


def test_the_variable_comes_first_and_the_default_last(tmp_path, config_of, monkeypatch):
    default = tmp_path / "what? 100%.db"
    assert (history_of(config_of({})), history_of(config_of({"history": {"url": "none"}}), default)) == (None, None)
    assert HistoryUrl.parse(str(history_of(config_of({}), default).url)).file == default
    monkeypatch.setenv("TOOLQ_HISTORY_URL", "postgres://db/toolq")
    assert str(history_of(config_of({"history": {"url": "sqlite:///a.db"}})).url) == "postgresql://db/toolq"


def test_only_whoever_keeps_the_history_needs_its_variables(config_of):
    config = config_of({"history": {"url": "postgresql://toolq:${UNSET_PASSWORD}@db/toolq"}})
    with pytest.raises(UsageError, match="uses UNSET_PASSWORD, which isn't set"):
        history_of(config)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://ann:hunter2@db:5432/toolq", "postgresql://ann@db:5432/toolq"),
        ("postgresql+psycopg2://ann:1/hunter2:@[::1]/toolq", "postgresql://ann@[::1]/toolq"),
        ("postgresql:///toolq?host=/run/db&password=hunter2&sslpassword=hunter2", "postgresql:///toolq?host=/run/db"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    parsed = HistoryUrl.parse(url)
    assert (str(parsed), "hunter2" in repr(parsed), "hunter2" in parsed.whole) == (shown, False, True)


@pytest.mark.parametrize(
    "url",
    ["mysql://ann:hunter2@db/x", "postgresql://ann:a@hunter2@db/x", "postgresql://ann:hunter2/x", "sqlite:///:memory:"],
)
def test_a_bad_url_is_refused_without_being_quoted(config_of, url):
    with pytest.raises(ConfigError, match=r"history\.url: The history's URL must look like") as error:
        config_of({"mcpServers": {}, "history": {"url": url}})
    assert "hunter2" not in str(error.value)
    assert str(error.value).endswith("%3F.")


@pytest.mark.parametrize("servers", ["", '[mcp_servers.a]\ncommand = "a"\n'])
def test_codexs_own_history_is_ignored(config_of, servers):
    assert history_of(config_of(f'[history]\npersistence = "none"\nmax_bytes = 5\n{servers}', "config.toml")) is None


def test_a_server_may_still_be_named_history(config_of):
    config = config_of({"history": {"url": "https://history.example.com/mcp"}})
    assert (list(config.servers), history_of(config)) == (["history"], None)


@pytest.mark.parametrize("slip", [{"keepMs": 90}, {"maxBytes": 4}, {"maxBytes": 4096}])
def test_a_limit_in_the_wrong_unit_is_refused(config_of, slip):
    with pytest.raises(ConfigError, match="would empty the history"):
        config_of({"mcpServers": {}, "history": slip})


def test_a_path_may_start_at_the_home_folder(tmp_path, config_of, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert history_of(config_of({"history": {"url": "sqlite:///~/calls.db"}})).url.file == tmp_path / "home/calls.db"
