"""The entries of a sandbox's `network` list."""

import ipaddress
import re
from contextlib import suppress
from typing import NamedTuple

IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address
IpNetwork = ipaddress.IPv4Network | ipaddress.IPv6Network

HOST_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.){0,126}[a-z0-9_-]{1,63}")

_ENTRY = re.compile(r"(?:\[(?P<bracketed>[^]]+)\]|(?P<bare>[^:]+))(?::(?P<port>[0-9]{1,5}|\*))?")
_WEB_PORTS = (80, 443)
_EVERY_PORT = range(1, 65_536)


class HostRule(NamedTuple):
    hosts: str | IpNetwork  # a name, `*.DOMAIN` or `*`; or else addresses
    ports: range | tuple[int, ...]

    def matches_name(self, name: str, port: int) -> bool:
        if not isinstance(self.hosts, str) or port not in self.ports:
            return False
        return name.endswith(self.hosts[1:]) if self.hosts.startswith("*") else name == self.hosts

    def matches_address(self, address: IpAddress, port: int) -> bool:
        if isinstance(self.hosts, str):
            return self.hosts == "localhost" and address.is_loopback and port in self.ports
        return address in self.hosts and port in self.ports


def parse_host_rule(text: str) -> HostRule:
    """Raises ValueError if it is malformed."""
    if text.lower() in ("all", "none"):
        raise ValueError(f"`{text}` isn't a host; write `network: {text.lower()}`, with no list")
    if found := _ENTRY.fullmatch(text.lower()):
        host, port = found["bracketed"] or found["bare"].removesuffix("."), found["port"]
        ports = _EVERY_PORT if port == "*" else (int(port),) if port else _WEB_PORTS
        if ports[0] in _EVERY_PORT:
            with suppress(ValueError):
                return HostRule(ipaddress.ip_network(host), ports)
            is_name = HOST_NAME.fullmatch(host.removeprefix("*.")) and not host.rpartition(".")[2].isdigit()
            if found["bare"] and (host == "*" or is_name):
                return HostRule(host, ports)
    raise ValueError(
        "a host should look like example.com, *.example.com:8443, 10.0.0.0/8 or [::1]:8080, with no scheme"
    )
