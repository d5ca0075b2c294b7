"""The programs that the tests need. `python -m tests.support.programs` installs them into .programs/."""

import os
import shutil
import subprocess
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

import anyio

from tests.support.harness import ROOT
from tests.support.processes import SCRIPTS
from toolq_cli.stack.embedded_redis import install_from_conda_forge

HOME = ROOT / ".programs"
PACKAGES = {
    "tools": ["nodejs=22", "docker-compose>=2"],
    "redis-6.2": ["redis-server=6.2"],
    "redis-7.0": ["redis-server=7.0"],
    "redis-8": ["redis-server=8"],
    "valkey": ["valkey-server"],
}
DEBIAN = {
    "bwrap": "bubblewrap",
    "curl": "curl",
    "ip": "iproute2",
    "nft": "nftables",
    "luacheck": "lua-check",
    "nginx": "nginx-light",
    "chromium": "chromium",
    "prometheus": "prometheus",
    "promtool": "prometheus",
    "initdb": "postgresql",
    "postgres": "postgresql",
    "pg_isready": "postgresql",
}
CONFORMANCE_FIXTURE = HOME / "conformance_fixture.py"
OLD_SDK_PYTHON = HOME / "python-sdk-1.12/bin/python"
OLD_SDK_PACKAGES = ["mcp==1.12.4", "pydantic==2.11.*", "sse-starlette==2.4.*", "starlette==0.47.*"]
# The commit that released each older storage format.
RELEASES = {1: "097eb84"}
NODE_PROJECT = ROOT / "tests/support/node"
NODE = HOME / "tools/bin/node"
PATH_WITH_NODE = os.pathsep.join([str(NODE.parent), str(NODE_PROJECT / "node_modules/.bin"), os.environ["PATH"]])


def redis_program(name):
    return HOME / name / "bin" / ("valkey-server" if name == "valkey" else "redis-server")


def system_program(name):
    of_postgres = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    return shutil.which(name, path=os.pathsep.join([*of_postgres, os.environ["PATH"], "/usr/sbin", "/sbin"]))


def debian_program(name):
    path = system_program(name)
    assert path, f"This test needs {name}. On Debian: apt-get install {DEBIAN[name]}"
    return path


def download_conformance_fixture():
    """The suite's fixture server ships only in the SDK's source distribution."""
    release = f"mcp-{version('mcp')}"
    download = ["download", "--quiet", "--no-deps", "--no-binary", "mcp", "--dest", HOME, release.replace("-", "==")]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    with tarfile.open(HOME / f"{release}.tar.gz") as source:
        member = source.extractfile(f"{release}/examples/servers/everything-server/mcp_everything_server/server.py")
        CONFORMANCE_FIXTURE.write_bytes(member.read())


def install_old_sdk():
    """It can't share an environment with the SDK that toolq uses, and it fails on today's pydantic."""
    uv = [SCRIPTS / "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, OLD_SDK_PYTHON.parents[1]], check=True)
    install = ["pip", "install", "--compile-bytecode", "--python", OLD_SDK_PYTHON]
    subprocess.run([*uv, *install, *OLD_SDK_PACKAGES], check=True)


def release_scripts(version):
    """The folder with `python` and `toolq` of the release that had this storage format."""
    return HOME / f"format-{version}/bin"


def install_release(version):
    home, uv = release_scripts(version).parent, [SCRIPTS / "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, home], check=True)
    subprocess.run(["git", "archive", "--output", home / "source.tar", RELEASES[version]], cwd=ROOT, check=True)
    shutil.unpack_archive(home / "source.tar", home / "source")
    install = ["pip", "install", "--compile-bytecode", "--python", home, "--constraint", "requirements.lock", "."]
    subprocess.run([*uv, *install], cwd=home / "source", check=True)


if __name__ == "__main__":
    for name, packages in PACKAGES.items():
        print(f"Installing {', '.join(packages)} from conda-forge")
        anyio.run(install_from_conda_forge, packages, HOME / name)
    download_conformance_fixture()
    install_old_sdk()
    for released in RELEASES:
        install_release(released)
    # These come from Debian. Without root, the tests that need one say what to install.
    missing = {package for program, package in DEBIAN.items() if not system_program(program)}
    if missing and os.geteuid() == 0:
        subprocess.run(["apt-get", "update", "-qq"], check=True)
        subprocess.run(["apt-get", "install", "-y", "-qq", "--no-install-recommends", *missing], check=True)
    subprocess.run(
        ["npm", "ci", "--ignore-scripts", "--silent"],
        cwd=NODE_PROJECT,
        env=os.environ | {"PATH": PATH_WITH_NODE},
        check=True,
    )
