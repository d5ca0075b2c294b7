"""Hosts: network namespaces, each on a cable to this one that nftables can cut."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import Process
from tests.support.waiting import until


def run(command):
    subprocess.run(command.split(), check=True)


def isolated(*command):
    """The command in a user and network namespace of its own, where it needs no root and no packet leaves."""
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    missing = [program for program in ("unshare", "nsenter", "ip", "nft") if not shutil.which(program, path=path)]
    assert not missing, f"This needs {', '.join(missing)}. On Debian: apt-get install util-linux iproute2 nftables"
    return ["env", f"PATH={path}", "unshare", "--map-root-user", "--net", *command]


def become_router():
    run("ip link set lo up")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")


@contextmanager
def host(number, folder):
    with Process(["unshare", "--net", "sleep", "infinity"], folder / "hosts.log") as keeper:
        until(lambda: Path(f"/proc/{keeper.pid}/ns/net").readlink() != Path(f"/proc/{os.getpid()}/ns/net").readlink())
        yield Host(number, keeper.pid)


class Host:
    def __init__(self, number, pid):
        self.cable, self.gateway, self.enter = f"cable{number}", f"10.77.{number}.1", f"nsenter --target {pid} --net"
        self.address, self.pid = f"10.77.{number}.2", pid
        run(f"ip link add name {self.cable} type veth peer name eth0 netns {pid}")
        run(f"ip address add {self.gateway}/24 dev {self.cable}")
        run(f"ip link set {self.cable} up")
        run(f"{self.enter} ip address add {self.address}/24 dev eth0")
        run(f"{self.enter} ip link set eth0 up")

    def join_network(self):
        """Lets it reach the other hosts, if this one is a router."""
        run(f"{self.enter} ip link set lo up")
        run(f"{self.enter} ip route add default via {self.gateway}")

    def refuse_inbound(self):
        """Only replies get in. A refusal, unlike a drop, can be seen without waiting."""
        rules = "ct state established,related accept; meta l4proto tcp reject with tcp reset;"
        table = f"table inet wall {{\nchain input {{ type filter hook input priority 0; policy drop; {rules} }}\n}}\n"
        subprocess.run([*self.enter.split(), "nft", "-f", "-"], input=table, text=True, check=True)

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
