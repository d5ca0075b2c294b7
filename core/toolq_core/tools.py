"""A published tool, and the catalog that holds one generation's tools."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Literal, Self

import msgspec

from toolq_core.apps import is_visible_to
from toolq_core.calls import ToolSummary
from toolq_core.errors import LoginRequired, ServerUnavailable, SessionRequired, ToolqError, UnknownTool
from toolq_core.logins import is_about_login
from toolq_core.names import RUN_SCRIPT, could_belong_to, public_name, public_prefix, suggest
from toolq_core.ranking import NAME_WEIGHT, Document, Index, Similarities
from toolq_core.reshaping import Reshaping
from toolq_core.risk import Risk, RiskSource
from toolq_core.schemas.definitions import mend_definition
from toolq_core.schemas.headers import HEADER_KEYWORD, header_fault
from toolq_core.schemas.vendors import anthropic_schema, openai_schema


class Tool(msgspec.Struct, frozen=True, dict=True, rename="camel", omit_defaults=True):
    """A tool that the fleet offers. Get one from a `Catalog`.

    Attributes:
        name: The public name to call it by, usually `mcp__SERVER__TOOL`. Long or unusual names are shortened and
            hashed, so don't parse it: use `server` and `remote_name`.
        server: The name of its server in the config.
        transport: How workers reach that server: `"stdio"`, `"streamable-http"`, `"sse"`, `"websocket"` or
            `"python"`. It is `"builtin"` for the `skill` tool.
        risk: What it can do: `"read"`, `"write"`, `"execute"` or `"network"`.
        risk_source: Where `risk` came from: `"config"` (or `@toolq.tool`), the tool's own `"annotations"`, or a
            `"guess"` from its name and description.
        repeatable: Whether toolq may send a call again when the first attempt's outcome is unknown.
        definition: The MCP definition as the server listed it, but for what the server's `tools` in the config changes.
        max_output_bytes: The size at which `Result.text` is cut, or None for no limit.
        reshaping: For toolq's own use: how the config has changed the tool, or None if it hasn't.
    """

    name: str
    server: str
    transport: str
    risk: Risk
    risk_source: RiskSource
    repeatable: bool
    definition: dict[str, Any]
    max_output_bytes: int | None = None
    reshaping: Reshaping | None = None

    @classmethod
    def for_method(cls, server: str, method: str) -> Self:
        """Makes a stand-in tool for a resource or prompt request, so that it can take the same path as a tool call.

        toolq uses this internally. The stand-in is read-only and repeatable.

        Args:
            server: The server that gets the request.
            method: The MCP method, such as `"resources/read"`. It becomes the stand-in's name.
        """
        return cls(method, server, "", "read", "config", True, {"name": method})

    @classmethod
    def for_permission(cls, server: str, method: str, params: Mapping[str, Any]) -> Self | None:
        """Makes the stand-in tool that the policy checks for a resource or prompt request.

        toolq uses this internally. A prompt is checked under its public name. All of a server's resources are checked
        under `mcp__SERVER__/resources`, a name that no real tool can have.

        Args:
            server: The server that gets the request.
            method: The MCP method, such as `"prompts/get"`.
            params: The request's parameters.

        Returns:
            The stand-in, or None for `prompts/list`, where each listed prompt is checked instead.
        """
        match method, params:
            case "prompts/list", _:
                return None
            case ("prompts/get", {"name": prompt}) | (
                "completion/complete",
                {"ref": {"type": "ref/prompt", "name": prompt}},
            ):
                return cls(public_name(server, str(prompt)), server, "", "read", "config", True, {"name": prompt})
        return cls(f"{public_prefix(server)}/resources", server, "", "read", "config", True, {"name": "/resources"})

    @property
    def remote_name(self) -> str:
        """The name that the tool has on its own server."""
        return self.original.short_name

    @property
    def short_name(self) -> str:
        """The name without its server's: the one that the config gives it with `as`, or else `remote_name`."""
        return str(self.definition["name"])

    @property
    def original(self) -> "Tool":
        """The tool as its server listed it, before the config reshaped it. A gateway gives out only its name."""
        return self._original if self.reshaping else self

    @cached_property
    def _original(self) -> "Tool":
        assert self.reshaping
        definition = self.reshaping.original
        name = public_name(self.server, definition["name"])
        return msgspec.structs.replace(self, name=name, definition=definition, reshaping=None)

    def arguments_to_send(self, given: dict[str, Any], agent: str | None, user: str | None) -> dict[str, Any]:
        """Returns a call's arguments with the config's defaults and fixed values. toolq uses this internally.

        Variables and secrets stay placeholders, which a worker fills in. `reshaping.hidden` names those arguments.

        Args:
            given: The caller's arguments.
            agent: The calling agent.
            user: The person that the call is made for.

        Raises:
            InvalidArguments: The caller has set a fixed argument.
            Denied: A fixed value is the agent or the user, and the call has none.
        """
        return self.reshaping.apply(given, agent, user) if self.reshaping else given

    @property
    def description(self) -> str:
        """The description to show a model: that of `definition`, with `[MCP:SERVER]` in front."""
        return f"[MCP:{self.server}] {self.definition.get('description') or ''}"

    @property
    def input_schema(self) -> dict[str, Any]:
        """The JSON Schema of the arguments, or `{"type": "object"}` if the server gave none."""
        schema = self.definition.get("inputSchema")
        return schema if schema and isinstance(schema, dict) else {"type": "object"}

    @cached_property
    def mended_definition(self) -> dict[str, Any]:
        """The definition with its malformed parts corrected or removed, so that every official MCP client reads it."""
        return mend_definition(self.definition, self.input_schema)

    @cached_property
    def summary(self) -> ToolSummary:
        """The few fields that a call's record keeps, so that it can be audited and rendered when the tool is gone."""
        summary = ToolSummary(self.remote_name, self.transport, self.risk, self.max_output_bytes, self.risk_source)
        if not self.reshaping:
            return summary
        renamed_to = None if self.short_name == self.remote_name else self.short_name
        fixed = tuple(sorted(self.reshaping.fixed))
        return msgspec.structs.replace(summary, renamed_to=renamed_to, shape=self.reshaping.digest, fixed=fixed)

    @property
    def facts(self) -> ToolSummary:
        """Another name for `summary`."""
        return self.summary

    @cached_property
    def has_header_params(self) -> bool:
        """Whether the schema uses `x-mcp-header`, which asks for an argument to be repeated in an HTTP header."""
        return HEADER_KEYWORD.encode() in msgspec.json.encode(self.input_schema)

    @cached_property
    def header_fault(self) -> str | None:
        """How the schema breaks MCP's rules for `x-mcp-header`, if it does. The gateway leaves out such a tool."""
        return header_fault(self.input_schema) if self.has_header_params else None

    def to_json(self) -> dict[str, Any]:
        """Returns the tool as a JSON-ready dict.

        It is the server's definition with the public `name`, `description` and `inputSchema`, and with `server`,
        `remoteName`, `transport`, `risk`, `riskSource` and `repeatable` added.
        """
        return self.definition | {
            "name": self.name,
            "server": self.server,
            "remoteName": self.remote_name,
            "description": self.description,
            "inputSchema": self.input_schema,
            "transport": self.transport,
            "risk": self.risk,
            "riskSource": self.risk_source,
            "repeatable": self.repeatable,
        }


class Catalog:
    """The tools that an agent may use at one moment, as `fleet.tools()` returns them.

    Iterating gives each `Tool`, while `in` and indexing take a public name. A catalog never changes: ask for a new
    one, or use `fleet.watch()`.

    Example:
        catalog = fleet.tools()
        print([tool.name for tool in catalog.search("current time")])
        print(catalog["mcp__time__get_current_time"].input_schema)

    Args:
        generation: The version of the fleet's tools.
        tools: The tools in the catalog.
        unavailable: The reason for each server that has no tools in it.

    Attributes:
        generation: A number that goes up whenever the fleet's tools change.
        unavailable: Why a server has no tools in the catalog, by the server's name.
    """

    def __init__(self, generation: int, tools: Iterable[Tool], unavailable: Mapping[str, str]) -> None:
        self.generation = generation
        self.unavailable = dict(unavailable)
        self._tools = {tool.name: tool for tool in tools}
        self._extended: tuple[Tool | None, Catalog] = (None, self)

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools.values())

    def __len__(self) -> int:
        return len(self._tools)

    def __contains__(self, name: object) -> bool:
        return name in self._tools

    def __getitem__(self, name: str) -> Tool:
        """Looks a tool up.

        Args:
            name: The tool's public name.

        Raises:
            ServerUnavailable: The name could belong to a server that is in `unavailable`.
            UnknownTool: The catalog has no such tool. This isn't a `KeyError`.
        """
        if name not in self._tools:
            raise self.explain_missing(name)
        return self._tools[name]

    def __repr__(self) -> str:
        return f"<Catalog generation {self.generation}, {len(self)} tools>"

    def with_tool(self, tool: Tool | None) -> "Catalog":
        """Returns a catalog that has one more tool. toolq uses this to add the `skill` tool.

        Passing the same tool object as last time returns the same catalog, so its search index is built only once.

        Args:
            tool: The tool to add. With None, this catalog itself is returned.
        """
        if tool is not None and self._extended[0] is not tool:
            self._extended = (tool, Catalog(self.generation, [*self, tool], self.unavailable))
        return self if tool is None else self._extended[1]

    def search(self, query: str, limit: int | None = 10, *, similarities: Similarities | None = None) -> list[Tool]:
        """Finds tools by keywords in their names, servers, descriptions and parameters.

        It never asks the fleet. `fleet.search()` ranks in the same way, and adds the fleet's embedding model.

        Args:
            query: A few words, such as `"create issue"`. A word of three letters or more also matches, less
                strongly, the words that start with it.
            limit: The most tools to return, or None for all that match.
            similarities: What the embedding model says of this query. toolq uses this internally.

        Returns:
            The matching tools, the best first.
        """
        return self._index.search(query, limit, similarities=similarities)

    @cached_property
    def _index(self) -> Index[Tool]:
        return search_index(self)

    def for_openai(self, api: Literal["chat", "responses"] = "chat") -> list[dict[str, Any]]:
        """Returns the tools in the form of OpenAI's `tools` argument.

        Each schema is rewritten, where it has to be, to one that OpenAI accepts. Tools that are only for an MCP
        App are left out.

        Args:
            api: `"chat"` for the Chat Completions API, or `"responses"` for the Responses API.
        """
        functions = [
            {"name": tool.name, "description": tool.description, "parameters": schema}
            for tool, schema in zip(self._for_models, self._openai_schemas, strict=True)
        ]
        if api == "responses":
            # Strict mode is that API's default, and few servers' schemas meet its rules.
            return [{"type": "function", **function, "strict": False} for function in functions]
        return [{"type": "function", "function": function} for function in functions]

    def for_anthropic(self) -> list[dict[str, Any]]:
        """Returns the tools in the form of the `tools` argument of Anthropic's Messages API.

        Each schema is rewritten, where it has to be, to one that Anthropic accepts. Tools that are only for an MCP
        App are left out.
        """
        return [
            {"name": tool.name, "description": tool.description, "input_schema": schema}
            for tool, schema in zip(self._for_models, self._anthropic_schemas, strict=True)
        ]

    @cached_property
    def _for_models(self) -> list[Tool]:
        return [tool for tool in self if is_visible_to(tool.definition, "model")]

    @cached_property
    def _openai_schemas(self) -> list[dict[str, Any]]:
        return [openai_schema(tool.input_schema) for tool in self._for_models]

    @cached_property
    def _anthropic_schemas(self) -> list[dict[str, Any]]:
        return [anthropic_schema(tool.input_schema) for tool in self._for_models]

    def explain_missing(self, name: str) -> ToolqError:
        """Builds the error for a name that isn't in the catalog, without raising it.

        Args:
            name: The public name that wasn't found.

        Returns:
            `ServerUnavailable` if the name could belong to a server in `unavailable`, or `LoginRequired` if that
            server needs a login. Otherwise `UnknownTool`, with the nearest names.
        """
        for server, reason in self.unavailable.items():
            if could_belong_to(server, name):
                return server_unavailable(server, reason)
        return unknown_tool(name, self._tools)


def search_index(tools: Iterable[Tool]) -> Index[Tool]:
    return Index(map(_as_document, tools))


def _as_document(tool: Tool) -> Document[Tool]:
    names = tool.name, tool.name.removeprefix("mcp__"), tool.short_name
    # The gateway's search tool sees neither of these kinds, and its ranking is to be the same as everyone's.
    is_counted = tool.transport != "builtin" and is_visible_to(tool.definition, "model")
    return Document(tool, tool.name, names, _searched_texts(tool), is_counted)


def _searched_texts(tool: Tool) -> Iterator[tuple[str, float]]:
    yield f"{tool.short_name} {tool.definition.get('title') or ''}", NAME_WEIGHT
    yield tool.server, 2
    yield tool.definition.get("description") or "", 1
    properties = tool.input_schema.get("properties")
    for name, schema in properties.items() if isinstance(properties, dict) else ():
        yield f"{name} {schema.get('description', '') if isinstance(schema, dict) else ''}", 0.5


def unknown_tool(name: str, known: Iterable[str]) -> UnknownTool:
    if name == RUN_SCRIPT:
        return UnknownTool(f"No tool is named {name!r}. It needs `scripts: {{}}` in the fleet's config.")
    return UnknownTool(f"No tool is named {name[:200]!r}.{suggest(name, known)} `toolq tools` lists them.")


def name_has_moved(name: str) -> UnknownTool:
    return UnknownTool(f"{name} is now the name of another tool than when the call was made. Make a new call.")


def session_required(server: str) -> SessionRequired:
    return SessionRequired(f"Server {server!r} keeps a state for each session, and the call names none. Give it one.")


def server_unavailable(server: str, reason: str) -> ToolqError:
    if is_about_login(reason):
        return LoginRequired(reason)
    return ServerUnavailable(f"Server {server!r} is unavailable: {reason}. See `toolq status`.")
