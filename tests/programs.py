"""The programs that the tests need. `python -m tests.programs` installs them into .programs/."""

import os
import shutil
import subprocess

import anyio

from tests.harness import ROOT
from toolq_cli.stack.embedded_redis import install_from_conda_forge

HOME = ROOT / ".programs"
PACKAGES = {
    "tools": ["nodejs=22", "docker-compose>=2"],
    "redis-6.2": ["redis-server=6.2"],
    "redis-7.0": ["redis-server=7.0"],
    "redis-8": ["redis-server=8"],
    "valkey": ["valkey-server"],
}
NODE_PROJECT = ROOT / "tests/node"
NODE = HOME / "tools/bin/node"
PATH_WITH_NODE = os.pathsep.join([str(NODE.parent), str(NODE_PROJECT / "node_modules/.bin"), os.environ["PATH"]])


def redis_program(name):
    return HOME / name / "bin" / ("valkey-server" if name == "valkey" else "redis-server")


if __name__ == "__main__":
    for name, packages in PACKAGES.items():
        print(f"Installing {', '.join(packages)} from conda-forge")
        anyio.run(install_from_conda_forge, packages, HOME / name)
    # conda-forge has neither. Without root, the chaos run says what to install.
    if not all(shutil.which(name, path="/usr/sbin:/sbin:/usr/bin") for name in ("ip", "nft")) and os.geteuid() == 0:
        subprocess.run(["apt-get", "update", "-qq"], check=True)
        subprocess.run(
            ["apt-get", "install", "-y", "-qq", "--no-install-recommends", "iproute2", "nftables"], check=True
        )
    subprocess.run(
        ["npm", "ci", "--ignore-scripts", "--silent"],
        cwd=NODE_PROJECT,
        env=os.environ | {"PATH": PATH_WITH_NODE},
        check=True,
    )
