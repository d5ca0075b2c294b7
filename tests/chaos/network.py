"""Hosts for the workers: network namespaces, each on a cable to this one that nftables can cut."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.harness import Process, until


def run(command):
    subprocess.run(command.split(), check=True)


@contextmanager
def host(number, folder):
    with Process(["unshare", "--net", "sleep", "infinity"], folder / "hosts.log") as keeper:
        until(lambda: Path(f"/proc/{keeper.pid}/ns/net").readlink() != Path(f"/proc/{os.getpid()}/ns/net").readlink())
        yield Host(number, keeper.pid)


class Host:
    def __init__(self, number, pid):
        self.cable, self.gateway, self.enter = f"cable{number}", f"10.77.{number}.1", f"nsenter --target {pid} --net"
        run(f"ip link add name {self.cable} type veth peer name eth0 netns {pid}")
        run(f"ip address add {self.gateway}/24 dev {self.cable}")
        run(f"ip link set {self.cable} up")
        run(f"{self.enter} ip address add 10.77.{number}.2/24 dev eth0")
        run(f"{self.enter} ip link set eth0 up")

    def cut(self, directions):
        """Dropping only `output` lets requests through and loses their replies."""
        rules = {"input": "iifname", "output": "oifname"}
        chains = (
            f"chain {hook} {{ type filter hook {hook} priority 0; {rules[hook]} {self.cable} drop; }}\n"
            for hook in directions
        )
        subprocess.run(
            ["nft", "-f", "-"], input=f"table inet {self.cable} {{\n{''.join(chains)}}}\n", text=True, check=True
        )

    def mend(self):
        run(f"nft delete table inet {self.cable}")
