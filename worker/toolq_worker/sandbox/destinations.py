"""Which hosts a sandbox may reach, and the worker's connections to them."""

import base64
import ipaddress
import re
import socket
from collections.abc import Sequence
from contextlib import suppress

import anyio
import httpx2
import psutil
from anyio.abc import ByteStream, SocketStream
from anyio.streams.buffered import BufferedByteStream
from python_socks.async_.asyncio import Proxy as SocksClient

from toolq_config.hosts import HostRule, IpAddress
from toolq_core.errors import describe
from toolq_core.proxies import choose_proxy

LONGEST_HEAD = 65_536

_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_PROTOCOL_ASSIGNMENTS = ipaddress.ip_network("192.0.0.0/24")  # older Pythons take most of it for global
_NEXT_ADDRESS_SECONDS = 5.0


class HostRefused(Exception):
    """The sandbox's `network` doesn't allow this connection."""


class Destinations:
    def __init__(self, rules: Sequence[HostRule], upstream: str | None) -> None:
        """`upstream` is the server's `proxy`. Without it, the worker's variables may name one."""
        self._rules = rules
        self._upstream = upstream

    async def connect(self, host: str, port: int) -> ByteStream:
        """Connects to the very address that it has checked, so a second answer from DNS can't lead elsewhere."""
        literal = _as_address(host)
        is_listed = literal is not None and self._lists(literal, port)
        # Before any lookup, since a name can itself carry data to whoever runs its domain.
        if not is_listed and not any(rule.matches_name(host, port) for rule in self._rules):
            raise HostRefused("it isn't listed under sandbox.network")
        target = httpx2.URL(scheme="http" if port == 80 else "https", host=host, port=port)
        upstream = choose_proxy(target, self._upstream)
        try:
            found = [literal] if literal else await _look_up(host)
        except socket.gaierror:
            if not upstream:
                raise
            return await _through(upstream.url, host, port)  # names may be known only on its side
        allowed = [address for address in found if self._lists(address, port) or is_public(address)]
        if not allowed or (upstream and allowed != found):
            address = next(each for each in found if each not in allowed)
            raise HostRefused(f"its address, {address}, is private or this machine's, and isn't listed itself")
        if upstream:
            return await _through(upstream.url, host, port)
        for address in allowed[:-1]:
            with suppress(OSError), anyio.move_on_after(_NEXT_ADDRESS_SECONDS):
                return await anyio.connect_tcp(address, port)
        return await anyio.connect_tcp(allowed[-1], port)

    def _lists(self, address: IpAddress, port: int) -> bool:
        return any(rule.matches_address(address, port) for rule in self._rules)


def is_public(address: IpAddress) -> bool:
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(inner)
        if address.is_site_local:
            return False
    if not address.is_global or address.is_multicast or address.is_reserved or address in _PROTOCOL_ASSIGNMENTS:
        return False
    return all(str(address) != own.address for interface in psutil.net_if_addrs().values() for own in interface)


def _as_address(host: str) -> IpAddress | None:
    with suppress(ValueError):
        return ipaddress.ip_address(host)
    return None


async def _look_up(name: str) -> list[IpAddress]:
    answers = await anyio.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(ipaddress.ip_address(answer[4][0]) for answer in answers))


async def _through(proxy: str, host: str, port: int) -> ByteStream:
    """Always a tunnel, even for plain HTTP: on a bare connection, the server could ask that proxy for any host."""
    url = httpx2.URL(proxy)
    try:
        if url.scheme.startswith("socks"):
            client = SocksClient.from_url(str(url.copy_with(scheme="socks5")), rdns=True)
            return await SocketStream.from_socket(await client.connect(host, port))
        return await _tunnel(url, f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    except Exception as error:
        raise OSError(f"the proxy at {url.netloc.decode()} failed: {describe(error)}") from None


async def _tunnel(proxy: httpx2.URL, target: str) -> ByteStream:
    lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}"]
    if proxy.userinfo:
        login = base64.b64encode(f"{proxy.username}:{proxy.password}".encode()).decode()
        lines.append(f"Proxy-Authorization: Basic {login}")
    stream = BufferedByteStream(
        await anyio.connect_tcp(proxy.host, proxy.port or 443, tls=True, tls_standard_compatible=False)
        if proxy.scheme == "https"
        else await anyio.connect_tcp(proxy.host, proxy.port or 80)
    )
    try:
        await stream.send("\r\n".join([*lines, "", ""]).encode())
        head = await stream.receive_until(b"\r\n\r\n", LONGEST_HEAD)
        if not re.match(rb"HTTP/1\.[01] 2", head):
            raise OSError(f"it answered {head[9:12].decode(errors='replace')}")
    except BaseException:
        await anyio.aclose_forcefully(stream)
        raise
    return stream
