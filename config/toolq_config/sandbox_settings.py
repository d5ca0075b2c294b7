"""A server's `sandbox` block."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from toolq_config.hosts import HostRule, parse_host_rule
from toolq_config.values import Block, Count, Text
from toolq_config.variables import has_placeholder
from toolq_core.limits import MIB


def _is_network(given: object) -> object:
    if isinstance(given, list):
        for host in map(str, given):
            if not has_placeholder(host):
                parse_host_rule(host)
    elif given not in ("none", "all"):
        raise ValueError("should be `none`, `all` or a list of hosts")
    return given


def _is_path(text: str) -> str:
    if not text.strip():
        raise ValueError("a path is empty")
    return text


def _as_block(given: object) -> object:
    if given is None:  # its keys may have slipped out of it, and the server would then run with no sandbox
        raise ValueError("is empty; write `sandbox: true`, or put its settings under it")
    return ({} if given else None) if isinstance(given, bool) else given


Paths = Annotated[list[Annotated[Text, AfterValidator(_is_path)]], Field(max_length=256)]
Size = Annotated[Count, Field(ge=MIB, le=2**50)]


class SandboxSettings(Block):
    """What a server's process may reach, beside its own program and the system's libraries."""

    read: Paths = []
    write: Paths = []
    """A folder that is missing is made."""
    network: Annotated[Literal["none", "all"] | list[Text], BeforeValidator(_is_network)] = "none"
    """`all` includes this machine's loopback. A list of hosts is reached through a proxy in the worker."""
    unix_sockets: bool = False
    """Whether it may use Unix sockets, and so connect to any that lies in a listed path."""
    memory_bytes: Size | None = None
    """The most that its processes and its temporary files may take together."""
    tmp_bytes: Size = 512 * MIB
    """The size of its private /tmp, which is in memory."""

    @property
    def host_rules(self) -> list[HostRule]:
        return [parse_host_rule(host) for host in self.network] if isinstance(self.network, list) else []

    def check_expanded(self) -> None:
        """Raises ValueError if a variable has left a path empty or a host malformed."""
        try:
            for path in (*self.read, *self.write):
                _is_path(path)
            _ = self.host_rules
        except ValueError as error:
            raise ValueError(f"in `sandbox`, {error}") from None


OptionalSandbox = Annotated[
    SandboxSettings | None, BeforeValidator(_as_block, json_schema_input_type=SandboxSettings | bool)
]
