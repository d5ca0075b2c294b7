"""The config's `search`."""

import json

import pytest

from toolq_config.documents import ConfigError
from toolq_config.loading import load


def loaded(path, **document):
    path.write_text(json.dumps(document))
    return load([path])


@pytest.mark.parametrize(
    "search", [{"model": "MiniLM"}, {"model": "a/b/c"}, {"model": ""}, {"minSimilarity": 25}, {"modle": "a/b"}]
)
def test_a_bad_setting_is_refused(tmp_path, search):
    with pytest.raises(ConfigError, match=next(iter(search))):
        loaded(tmp_path / "toolq.json", mcpServers={}, search=search)


def test_a_folder_starts_at_the_config(tmp_path):
    config = loaded(tmp_path / "toolq.json", mcpServers={}, search={"model": "./models/mini"})
    assert config.fleet.search.source == tmp_path / "models/mini"


def test_a_server_may_still_be_named_search_in_a_file_with_no_wrapper(tmp_path):
    config = loaded(tmp_path / ".mcp.json", search={"command": "search-server"})
    assert (list(config.servers), config.problems) == (["search"], [])


def test_another_clients_search_is_ignored(tmp_path):
    (path := tmp_path / "config.toml").write_text('search = true\n[mcp_servers.time]\ncommand = "mcp-server-time"\n')
    assert list(load([path]).servers) == ["time"]
