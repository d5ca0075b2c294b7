"""The config reader, through `toolq check --json`."""

import json
import os
import tempfile
from pathlib import Path

import jsonschema_rs
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from tests.support.harness import ROOT
from tests.support.processes import toolq_command
from tests.support.programs import debian_program
from toolq_cli.main import app
from toolq_config.documents import ConfigError
from toolq_config.launch import resolve
from toolq_config.loading import load


@pytest.fixture
def write(tmp_path):
    def write(content, name="mcp.json"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def check(*paths):
    return json.loads(CliRunner().invoke(app, ["check", "--json", *map(str, paths)]).stdout)


def launch_of(*paths, name="s"):
    return resolve(load(paths).servers[name])


def messages(report, level):
    return " | ".join(problem["message"] for problem in report["problems"] if problem["level"] == level)


URL = "https://example.test/mcp"
DIALECTS = {
    "claude-desktop": ({"mcpServers": {"s": {"command": "sh", "args": ["-c"]}}}, "stdio", {"args": ["-c"]}),
    "claude-code": (
        {"s": {"type": "ws", "url": "wss://example.test", "timeout": 30000}},
        "websocket",
        {"tool_call_timeout_ms": 30000},
    ),
    "claude-code-default": (
        {"mcpServers": {"s": {"type": "http", "url": "${ABSENT:-" + URL + "}"}}},
        "streamable-http",
        {"url": URL},
    ),
    "cursor": (
        {"mcpServers": {"s": {"command": "sh", "env": {"A": "${env:V}", "H": "${userHome}"}}}},
        "stdio",
        {"env": {"A": "v", "H": str(Path.home())}},
    ),
    "vscode": (
        {"inputs": [], "servers": {"s": {"type": "sse", "url": URL, "headers": {"k": "${input:api-key}"}}}},
        "sse",
        {"headers": {"k": "typed"}},
    ),
    "cline": (
        {"mcpServers": {"s": {"type": "streamableHttp", "url": URL, "timeout": 90, "autoApprove": ["a"]}}},
        "streamable-http",
        {"tool_call_timeout_ms": 90000, "include_tools": None},
    ),
    "cline-nested": (
        {"mcpServers": {"s": {"transport": {"type": "stdio", "command": "sh"}, "disabled": False}}},
        "stdio",
        {"command": "sh"},
    ),
    "roo": (
        {"mcpServers": {"s": {"command": "sh", "alwaysAllow": [], "disabledTools": ["rm"]}}},
        "stdio",
        {"exclude_tools": ["rm"]},
    ),
    "windsurf": ({"mcpServers": {"s": {"serverUrl": URL}}}, "streamable-http", {"url": URL, "transport": None}),
    "gemini": (
        {"mcpServers": {"_comments": "x", "s": {"httpUrl": URL + "/$V", "timeout": 500, "includeTools": ["a"]}}},
        "streamable-http",
        {"url": URL + "/v", "tool_call_timeout_ms": 500, "include_tools": ["a"]},
    ),
    "zed": (
        {
            "agent": {},
            "theme": "x",
            "context_servers": {"s": {"command": {"path": "sh", "args": ["a"], "env": None}, "timeout": 4000}},
        },
        "stdio",
        {"command": "sh", "args": ["a"], "tool_call_timeout_ms": 4_000_000},
    ),
    "opencode": (
        {
            "agent": {},
            "mcp": {"s": {"type": "local", "command": ["sh", "a"], "environment": {"A": "{env:V}"}, "timeout": 900}},
        },
        "stdio",
        {"args": ["a"], "env": {"A": "v"}, "startup_timeout_ms": 900, "tool_call_timeout_ms": 60000},
    ),
    "codex.toml": (
        f'[agents]\nmax_threads = 6\n[mcp_servers.s]\nurl = "{URL}"\ntool_timeout_sec = 1.5\n'
        'bearer_token_env_var = "V"\nhttp_headers = {a = "b"}\nenv_http_headers = {c = "V"}',
        "streamable-http",
        {"tool_call_timeout_ms": 1500, "headers": {"Authorization": "Bearer v", "a": "b", "c": "v"}},
    ),
    "codex-stdio.toml": (
        '[mcp_servers.s]\ncommand = "sh"\nenv_vars = ["V"]\nenabled_tools = ["a"]\nstartup_timeout_sec = 30',
        "stdio",
        {"env": {"V": "v"}, "include_tools": ["a"], "startup_timeout_ms": 30000},
    ),
    "deepseek.yml": (
        "- name: other\n- insert:\n  - name: '@deepseek-ai/dsh-mcp-client'\n    config:\n"
        "      serverName: s\n      command: sh\n      cwd: !!js process.cwd()\n      env: {A: !!js process.env.V}",
        "stdio",
        {"env": {"A": "v"}, "cwd": str(Path.cwd())},
    ),
    "comments": (
        '{ // a "note"\n"servers": {/* x */ "s": {"command": "sh", "args": ["//a", "/*b*/", ",]",],},},}',
        "stdio",
        {"args": ["//a", "/*b*/", ",]"]},
    ),
    "literal-dollars": (
        {"mcpServers": {"s": {"command": "sh", "args": ["echo $V $${V}"], "env": {"P": "pa$word"}}}},
        "stdio",
        {"args": ["echo $V ${V}"], "env": {"P": "pa$word"}},
    ),
    "anchors.yaml": (
        "x-base: &base {command: sh, concurrency: 2}\nmcpServers:\n  s: {<<: *base, concurrency: 3}",
        "stdio",
        {"concurrency": 3},
    ),
    "numbers.yaml": (
        "mcpServers:\n  s: {command: sh, args: [8080, 1.10, 007, no, 2025-06-18], env: {ON: true}}",
        "stdio",
        {"args": ["8080", "1.10", "007", "no", "2025-06-18"], "env": {"ON": "true"}},
    ),
    "numbers": (
        '{"s": {"command": "sh", "args": [8080, 1.10], "concurrency": "4"}}',
        "stdio",
        {"args": ["8080", "1.10"], "concurrency": 4},
    ),
}


@pytest.mark.parametrize("saved_as", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect(write, monkeypatch, dialect, saved_as):
    monkeypatch.setenv("V", "v")
    monkeypatch.setenv("TOOLQ_INPUT_API_KEY", "typed")
    content, transport, expected = DIALECTS[dialect]
    text = content if isinstance(content, str) else json.dumps(content, indent=1)
    path = write(saved_as(text), dialect if "." in dialect else "mcp.json")
    report = check(path)
    assert report["problems"] == []
    assert [(each["name"], each["transport"], each["enabled"]) for each in report["servers"]] == [
        ("s", transport, True)
    ]
    assert dict(launch_of(path).settings).items() >= expected.items()


def test_the_ways_to_turn_a_server_off(write):
    servers = {name: {"command": "sh"} for name in ("on", "unlisted", "excluded")}
    servers |= {"disabled": {"command": "sh", "disabled": True}, "off": {"command": "${UNSET}", "enabled": False}}
    report = check(
        write(
            {"mcp": {"allowed": ["on", "excluded", "disabled", "off"], "excluded": ["excluded"]}, "mcpServers": servers}
        )
    )
    assert [server["name"] for server in report["servers"] if server["enabled"]] == ["on"]
    assert report["problems"] == []


@pytest.mark.parametrize(("timeout", "seconds", "warns"), [(999, 999, False), (2000, 2000, True), (3601, 3.601, False)])
def test_a_bare_timeout(write, timeout, seconds, warns):
    report = check(write({"mcpServers": {"s": {"command": "sh", "timeout": timeout}}}))
    assert report["servers"][0]["timeout_s"] == seconds
    assert ("read as seconds. Say which with `toolCallTimeoutMs`" in messages(report, "warning")) is warns


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ({"url": ""}, "`url` is empty"),
        ({"url": "example.test/mcp?key=hunter2"}, "`url` is malformed"),
        ({"url": "http://example.test:port"}, "`url` is malformed"),
        ({"url": URL, "command": "sh"}, "exactly one"),
        ({"command": "sh", "type": "sse"}, "doesn't go with"),
        ({"command": "sh", "args": "hunter2"}, "bad.args"),
        ({"command": "sh", "env": {"A": "${NOT_SET_ANYWHERE}"}}, "NOT_SET_ANYWHERE"),
        ({"command": "sh", "envFile": "absent.env"}, "absent.env"),
        ({"url": URL, "headers": {"A": "hunter2\r\nB: c"}}, "one line"),
        (
            {"command": "sh", "reconnect": {"maxAtempts": 1}},
            "bad.reconnect.maxAtempts: `maxAtempts` is not a setting (did you mean `maxAttempts`",
        ),
        ({"command": "sh", "reconnect": {"maxAttempts": 1.5}}, "reconnect.maxAttempts"),
        ({"command": "sh", "reconnect": {"maxAttempts": True}}, "reconnect.maxAttempts"),
        ({"command": "sh", "reconnect": {"initialDelayMs": 0}}, "reconnect.initialDelayMs"),
        ({"command": "sh", "reconnect": {"maxDelayMs": 2**31}}, "reconnect.maxDelayMs"),
        ({"command": "sh", "reconnect": {"maxDelayMs": float("inf")}}, "reconnect.maxDelayMs"),
        (
            {"command": "sh", "reconnect": {"initialDelayMs": 2, "maxDelayMs": 1}},
            "reconnect: initialDelayMs must be at most",
        ),
        ({"command": "sh", "tools": {"t": {"risk": "mild"}}}, "tools.t.risk"),
        ({"command": "sh", "rate": "5 a second"}, "rate: should look like 50/s"),
        ({"command": "sh", "rate": "0/s"}, "rate: should allow 1 to"),
        ({"command": "sh", "connections": {"min": 3, "max": 2}}, ".connections: min must be at most max"),
        ({"command": "sh", "connections": 0}, ".connections: should be greater than 0"),
        ({"command": "sh", "sessions": {"most": 2}}, "sessions.most"),
        ({"python": "acme", "sessions": True}, "can't have `sessions`"),
        (7, "must be a mapping"),
    ],
)
def test_a_server_with_a_problem_is_reported_and_the_rest_load(write, entry, complaint):
    report = check(write({"mcpServers": {"bad": entry, "good": {"command": "sh"}}}))
    assert [(problem["server"], problem["level"]) for problem in report["problems"]] == [("bad", "error")]
    assert complaint in messages(report, "error")
    assert "hunter2" not in messages(report, "error")
    assert report["servers"][1]["timeout_s"] == 60


def test_javascript_is_never_evaluated(write):
    text = "- name: '@deepseek-ai/dsh-mcp-client'\n  config: {serverName: s, command: sh, cwd: !!js 'process.exit(1)'}"
    assert "`!!js`" in messages(check(write(text, "a.yml")), "error")


def test_an_unknown_key_is_a_warning_with_the_nearest_known_one(write):
    report = check(write({"mcpServers": {"s": {"command": "sh", "concurency": 2}}, "theme": "dark"}))
    assert "did you mean `concurrency`" in messages(report, "warning")
    assert "`theme`" in messages(report, "warning")
    assert not messages(report, "error")


BOMB = "a: &a [x, x, x, x, x, x, x, x]\n" + "".join(
    f"{name}: &{name} [{', '.join([f'*{chr(ord(name) - 1)}'] * 8)}]\n" for name in "bcdefghijklm"
)


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.json", '{\r\n/* a\nb */ "mcpServers": {\n "s": {"command" "sh"}}}', "line 4"),
        ("a.json", '{"s": {"command": "C:\\Users"}}', "backslash"),
        ("a.yaml", "mcpServers:\n  s:\n\tcommand: sh", "line 3"),
        ("a.toml", "[mcp_servers.s]\ncommand = sh", "line 2"),
        ("a.json", '{"mcpServers": {\n"s": {"command": "a"},\n"s": {"command": "b"}}}', "on line 2 and line 3"),
        ("a.yaml", "mcpServers:\n  s: {command: a}\n  s: {command: b}", "on line 2 and line 3"),
        ("a.json", '{"mcpServers": {"s": {"command": "a"}}, "servers": {"s": {"command": "b"}}}', "duplicate"),
        ("a.yaml", "mcpServers: {}\nagent: {a: {}}", "Did you mean `agents`"),
        ("a.yaml", "mcpservers: {s: {command: sh}}", "Did you mean `mcpServers`"),
        ("a.yaml", "agents: {a: {allow: '*'}}", "agents.a.allow"),
        ("a.yaml", "agents: {a: {risks: [harmless]}}", "agents.a.risks"),
        ("a.yaml", "agents: {a: {allow: ['*'], denny: [x]}}", "did you mean `deny`"),
        ("a.yaml", "agents:\n  a:\n    deny: [x]\n    deny: [y]", "deny"),
        ("a.yaml", "jwt: {issuer: 'http://login.example', audience: a}", "jwt.issuer: must start with https"),
        ("a.yaml", "agents: {a: {extends: b}, b: {extends: a}}", "agents.b.extends"),
        ("a.yaml", "agents: {a: {extends: nobody}}", "agents.a.extends"),
        ("a.yaml", "agents: {a: {weight: 0.009}}", "agents.a.weight"),
        ("a.yaml", "agents: {a: {weight: 1001}}", "agents.a.weight"),
        ("a.yaml", "agents: {a: {weight: true}}", "agents.a.weight"),
        ("a.yaml", "leaseMs: 2999", "leaseMs"),
        ("a.yaml", "leaseMs: 3600001", "leaseMs"),
        ("a.yaml", "skills: [{rank: 1}]", "exactly one of `path` and `url`"),
        ("a.yaml", "retention: {resultMs: 1}", "retention.resultMs"),
        ("a.yaml", "a: !!python/object/apply:os.getpid []", "line 1"),
        ("a.yaml", BOMB, "aliases expand"),
        ("a.json", "[" * 100_000, "nests"),
        ("a.json", " " * 5_000_000, "too_large"),
        ("a.json", "", "empty"),
        ("a.json", "{}".encode("utf-16"), "Save the file as UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cant_be_used_names_the_cause(write, name, content, complaint):
    assert complaint in messages(check(write(content, name)), "error")


def test_toolqs_own_blocks_count_in_another_clients_file_and_its_own_dont(write):
    servers = {"s": {"command": "sh", "trust": True}}
    ours = load([write({"mcpServers": servers, "skills": [{"path": "s"}]})]).fleet
    guarded = load([write({"mcp_servers": servers, "plugins": [{"use": "guard:setup"}]})]).fleet
    assert (ours.skills[0].path, guarded.plugins[0].use) == ("s", "guard:setup")
    for theirs in ({"mcpServers": servers, "skills": {"enabled": True}}, {"context_servers": servers, "audio": {}}):
        assert check(write(theirs))["problems"] == []


def test_a_weight_is_inherited_until_it_is_stated(write):
    path = write("agents: {a: {weight: 0.5}, b: {extends: a}, c: {extends: b, weight: 1}, d: {}}", "a.yaml")
    weights = {name: own.weight for name, own in load([path]).policy.agents.items()}
    assert weights == {"a": 0.5, "b": 0.5, "c": 1, "d": 1}


def test_a_tilde_that_names_no_user_is_only_a_missing_file(write):
    report = check(write({"mcpServers": {"s": {"command": "sh", "envFile": "~.env"}}}))
    assert "~.env: No such file" in str(report["problems"])


def test_files_merge_key_by_key(write, tmp_path):
    theirs = write(
        {"servers": {"s": {"command": "./run", "env": {"A": "1", "B": "1"}, "args": ["${workspaceFolder}"]}}},
        ".vscode/mcp.json",
    )
    ours = write("mcpServers:\n  s: {env: {B: 2}, concurrency: 3}", "ops/toolq.yaml")
    write("", "run").chmod(0o755)
    launch = launch_of(theirs, ours)
    assert (launch.settings.env, launch.settings.concurrency) == ({"A": "1", "B": "2"}, 3)
    assert (launch.cwd, launch.program(), launch.settings.args) == (tmp_path, str(tmp_path / "run"), [str(tmp_path)])
    assert launch_of(theirs, write("mcpServers: {s: {cwd: here}}", "ops/cwd.yaml")).cwd == tmp_path / "ops/here"
    assert "duplicate" in messages(check(theirs, write({"s": {"command": "other"}})), "error")


@pytest.mark.parametrize(("content", "status"), [({"s": {"command": "absent"}}, 0), ({"s": {"url": "?"}}, 1), ("{", 2)])
def test_the_exit_status(write, content, status):
    assert toolq_command("check", write(content)).returncode == status


def test_the_shipped_schema_is_current_and_accepts_the_examples():
    schema = json.loads((ROOT / "docs/config.schema.json").read_text())
    assert schema == json.loads(toolq_command("schema").stdout), "run `make schema`"
    for example in ("mcp.json", "extras.yaml", "shop.yaml"):
        jsonschema_rs.validate(schema, yaml.safe_load((ROOT / "examples" / example).read_text()))
    assert not jsonschema_rs.is_valid(schema, {"mcpServers": {"s": {"reconnect": {"maxAttempts": 0}}}})


WORDS = st.text(st.characters(categories=["L", "N"], include_characters=" -:#'\""), min_size=1, max_size=12)
KEYS = st.sampled_from(
    [
        "mcpServers",
        "servers",
        "mcp",
        "s",
        "command",
        "args",
        "env",
        "url",
        "type",
        "transport",
        "timeout",
        "tools",
        "oauth",
        "tls",
        "cwd",
        "envFile",
        "reconnect",
        "disabled",
        "env_vars",
        "plugins",
        "path",
        "insert",
        "allowed",
        "headers",
    ]
)
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


@given(st.dictionaries(WORDS.filter(lambda name: name[0] != "#"), st.lists(WORDS, max_size=3), min_size=1, max_size=3))
def test_json_and_yaml_read_alike_in_any_script(servers):
    document = {"mcpServers": {name: {"command": "sh", "args": args} for name, args in servers.items()}}
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {
            "a.json": json.dumps(document, ensure_ascii=False),
            "a.yaml": yaml.dump(document, allow_unicode=True),
        }.items():
            Path(folder, name).write_text(text)
            assert {key: entry.settings.args for key, entry in load([Path(folder, name)]).servers.items()} == servers


@given(DOCUMENTS | st.dictionaries(KEYS, DOCUMENTS).map(lambda entry: {"mcpServers": {"s": {"command": "sh"} | entry}}))
def test_no_document_crashes_the_reader(document):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.json").write_text(json.dumps(document))
        outcome = CliRunner().invoke(app, ["check", "--json", os.fspath(Path(folder, "a.json"))])
    assert outcome.exception is None or isinstance(outcome.exception, SystemExit | ConfigError)
    assert json.loads(outcome.stdout).keys() == {"servers", "problems"}


@pytest.mark.parametrize(
    "connect",
    [
        {"url": "http://tools.example.com"},
        {"url": "https://tools.example.com/?a=b"},
        {"url": "https://ann:secret@tools.example.com"},
        {"lifetimeMs": 86_400_000},
        {"signIn": {"issuer": "http://login.example.com", "clientId": "toolq"}},
    ],
)
def test_unsafe_settings_for_connect_links_are_refused(write, connect):
    with pytest.raises(ConfigError, match=f"connect.{next(iter(connect))}"):
        load([write({"connect": connect})])


def test_check_warns_of_a_search_model_whose_folder_is_missing(write):
    path = write({"mcpServers": {"s": {"command": "sh"}}, "search": {"model": "./mini"}})
    assert "mini is no folder" in messages(check(path), "warning")
    (path.parent / "mini").mkdir()
    assert not check(path)["problems"]


@pytest.mark.parametrize(("read", "is_warned"), [([], True), (["work/server.sh"], False)])
def test_check_warns_of_a_sandbox_that_can_change_another_servers_program(write, read, is_warned):
    debian_program("bwrap")
    write("", "work/server.sh")
    confined = {"command": "sh", "sandbox": {"write": ["work"], "read": read}}
    report = check(write({"mcpServers": {"s": confined, "bare": {"command": "sh", "args": ["work/server.sh"]}}}))
    assert ("server.sh, which bare runs" in messages(report, "warning")) == is_warned
    assert len(report["problems"]) == is_warned
