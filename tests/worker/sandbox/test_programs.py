"""A sandbox finds what a program needs, however it was installed, and shows no more."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.harness import Fleet
from tests.support.processes import SCRIPTS
from tests.support.programs import PATH_WITH_NODE
from tests.support.sandboxes import EVALUATOR, confined, inside, read_inside
from tests.support.waiting import until

BASE_PYTHON = Path(sys.executable).resolve()
VERSION = f"python3.{sys.version_info.minor}"
MAIN = "from shop.evaluator import serve\nserve()\n"
NODE_SERVER = """
const { tool } = require("./tool.js"), { read } = require("reader");
require("readline").createInterface({ input: process.stdin }).on("line", (line) => {
  const { id, method, params } = JSON.parse(line), about = { capabilities: { tools: {} }, serverInfo: { name: "n" } };
  const result = method == "initialize" ? { protocolVersion: "2025-06-18", ...about }
    : method == "tools/list" ? { tools: [tool] }
    : method == "tools/call" ? { content: [{ type: "text", text: read(params.arguments.path) }] } : null;
  const reply = result ? { result } : { error: { code: -32601, message: "No such method" } };
  if (id !== undefined) console.log(JSON.stringify({ jsonrpc: "2.0", id, ...reply }));
});
"""


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


def project(folder):
    """It has the package `shop`, and a file that is no code."""
    write(folder / "shop/__init__.py")
    write(folder / "shop/__main__.py", MAIN)
    write(folder / "shop/evaluator.py", EVALUATOR.read_text())
    write(folder / "pyproject.toml")
    write(folder / "keys.txt", "secret")
    return folder


def venv(folder, *options, python=BASE_PYTHON):
    subprocess.run([python, "-m", "venv", "--without-pip", *options, folder], check=True)
    return folder / "lib" / VERSION / "site-packages"


def python_in_home(prefix):
    """Laid out as pyenv and uv do it."""
    (prefix / "bin").mkdir(parents=True)
    (prefix / "lib").mkdir()
    (prefix / "lib" / VERSION).symlink_to(Path(json.__file__).parents[1])
    for library in Path(sys.base_prefix, "lib").glob("libpython*"):
        (prefix / "lib" / library.name).symlink_to(library)
    (prefix / "bin/python3").symlink_to(VERSION)
    return shutil.copy(BASE_PYTHON, prefix / "bin" / VERSION)


def node_project(folder):
    write(folder / "server.js", "#!/usr/bin/env node" + NODE_SERVER)
    write(folder / "tool.js", 'exports.tool = { name: "read", inputSchema: { type: "object" } };')
    reader = 'exports.read = (path) => String(require("fs").existsSync(path));'
    write(folder / "node_modules/reader/index.js", reader)


@pytest.fixture(scope="module")
def running(tmp_path_factory, redis_server):
    folder, home = project(tmp_path_factory.mktemp("programs")), tmp_path_factory.mktemp("home")
    source = project(home / "source")
    write(folder / "server.py", MAIN)
    node_project(folder)

    python = python_in_home(home / ".pyenv/versions/3")
    write(venv(home / "editable", python=python) / "shop.pth", str(source))
    write(home / "editable/bin/shop", f"#!{home}/editable/bin/python\n{MAIN}")
    (home / ".local/bin").mkdir(parents=True)
    (home / ".local/bin/shop").symlink_to("../../editable/bin/shop")

    site = venv(home / "a venv", "--copies")
    finder = f"import sys\nMAPPING: dict[str, str] = {{'shop': '{source}/shop'}}\nsys.path.append('{source}')"
    write(site / "__editable___shop_finder.py", finder)
    write(site / "__editable__.shop.pth", "import __editable___shop_finder")
    # What pip writes when the interpreter's path has a space.
    spaced = write(
        home / "a venv/bin/shop", f"#!/bin/sh\n'''exec' \"{home}/a venv/bin/python\" \"$0\" \"$@\"\n' '''\n{MAIN}"
    )
    shim = write(home / ".pyenv/shims/python3", f'#!/usr/bin/env bash\nexec {python} "$@"')

    servers = {
        "script": confined(command=str(BASE_PYTHON), args=["-u", "server.py"]),
        "module": confined(command=str(BASE_PYTHON), args=["-m", "shop"]),
        "pipx": confined(command=str(home / ".local/bin/shop"), args=[]),
        "setuptools": confined(command=spaced, args=[]),
        "shim": confined(command=shim, args=["server.py"]),
        "writable": confined({"write": [str(source)]}, command=str(home / "editable/bin/shop"), args=[]),
        "node": confined(command="node", args=["server.js"], env={"PATH": PATH_WITH_NODE}),
    }
    with Fleet(folder, redis_server) as fleet:
        fleet.home, fleet.env["HOME"] = home, str(home)
        yield fleet.start(servers)
        fleet.check_logs()


@pytest.mark.parametrize("server", ["script", "module", "pipx", "setuptools", "shim"])
def test_a_python_server_runs_and_sees_only_its_code(running, server):
    assert inside(running, "sys.modules['shop.evaluator'].__name__", server) == "shop.evaluator"
    for path in (running.config, running.folder / "keys.txt", running.home / "source/keys.txt"):
        assert read_inside(running, path, server).startswith("FileNotFoundError")


def test_a_node_server_runs_and_sees_only_its_code(running):
    seen = [
        running.client.call("mcp__node__read", {"path": name}).text for name in ("tool.js", "keys.txt", "toolq.json")
    ]
    assert seen == ["true", "false", "false"]


def test_a_server_cant_change_its_own_code_in_a_writable_path(running):
    source = running.home / "source"
    assert "Read-only" in inside(running, f"Path('{source}/shop/__init__.py').write_text('')", "writable")


def test_a_symlink_that_a_server_leaves_among_its_modules_opens_nothing(running):
    link, target = running.home / "source/planted.py", running.folder / "keys.txt"
    first = inside(running, f"os.symlink('{target}', '{link}')\nplanted = True\nplanted", "writable")
    assert first is True
    running.run("restart", "writable")
    until(lambda: inside(running, "'planted' in globals()", "writable") is False)
    assert read_inside(running, link, "writable").startswith("FileNotFoundError")


@pytest.mark.exhaustive
def test_npx_installs_into_the_private_home_folder(fleet):
    node_project(package := fleet.folder / "package")
    about = {"name": "shop", "version": "1.0.0", "bin": "server.js", "dependencies": {"reader": "1.0.0"}}
    write(package / "package.json", json.dumps(about | {"bundleDependencies": ["reader"]}))
    write(package / "node_modules/reader/package.json", json.dumps({"name": "reader", "version": "1.0.0"}))
    shutil.make_archive(fleet.folder / "shop", "gztar", fleet.folder, "package")
    arguments = ["--yes", "--offline", "--package", "./shop.tar.gz", "shop"]
    fleet.start({"s": confined({"read": ["shop.tar.gz"]}, command="npx", args=arguments, env={"PATH": PATH_WITH_NODE})})
    assert fleet.client.call("mcp__s__read", {"path": "/tmp/home/.npm/_npx"}).text == "true"


@pytest.mark.exhaustive
def test_uvx_installs_into_the_private_home_folder(fleet):
    with zipfile.ZipFile(fleet.folder / (name := "shop-1-py3-none-any.whl"), "w") as wheel:
        wheel.write(EVALUATOR, "shop.py")
        wheel.writestr("shop-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: shop\nVersion: 1\n")
        wheel.writestr("shop-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("shop-1.dist-info/entry_points.txt", "[console_scripts]\nshop = shop:serve\n")
        wheel.writestr("shop-1.dist-info/RECORD", "")
    arguments = ["tool", "run", "--offline", "--from", f"./{name}", "shop"]
    fleet.start({"s": confined({"read": [name]}, command=str(SCRIPTS / "uv"), args=arguments)})
    assert inside(fleet, "sys.prefix").startswith("/tmp/home/.cache/uv/")
