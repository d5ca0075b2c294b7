"""The API for writing Python tools and plugins. Workers and the registry implement it."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar, overload

from toolq_core.risk import Risk
from toolq_core.scope import Undo
from toolq_core.skill_catalog import SkillProvider
from toolq_core.skills import Skill
from toolq_core.tools import Tool

F = TypeVar("F", bound=Callable[..., Any])

RawResult = dict[str, Any]


@dataclass(frozen=True)
class ToolMark:
    name: str | None = None
    description: str | None = None
    risk: Risk | None = None
    repeatable: bool | None = None


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, risk: Risk | None = None, repeatable: bool | None = None
) -> Callable[[F], F]: ...
def tool(
    function: F | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    risk: Risk | None = None,
    repeatable: bool | None = None,
) -> F | Callable[[F], F]:
    """Marks a function, sync or async, as a tool. Use it bare, or call it with options.

    To publish a module's marked functions, name the module under a server's `python` key in the config. The input
    schema comes from the signature, whose parameters must all be passable by name. A returned string becomes text,
    and any other value but None becomes JSON. An exception becomes a result with `is_error`.

    An async function runs on the worker's event loop, and must not block. A sync one runs on a thread, which a
    timeout or a cancellation can't stop.

    Example:
        @toolq.tool(risk="read", repeatable=True)
        def count_words(text: str) -> int:
            '''How many words a text has.'''
            return len(text.split())

    Args:
        function: The function, when the decorator is used bare.
        name: The tool's name on its server. By default, the function's.
        description: What a model is told about the tool. By default, the function's docstring.
        risk: `"read"`, `"write"`, `"execute"` or `"network"`. By default it is guessed from the name and the
            description.
        repeatable: Whether a call may be sent again when its outcome is unknown. Say True only if running it twice
            does no harm. By default, the server's `repeatable` setting, or else False.

    Returns:
        The same function, which you can still call directly; or, given only options, the decorator.
    """
    settings = ToolMark(name=name, description=description, risk=risk, repeatable=repeatable)

    def mark(function: F) -> F:
        vars(function)["toolq_tool"] = settings
        return function

    return mark(function) if function else mark


def plugin(*, needs: Sequence[str] = ()) -> Callable[[F], F]:
    """Declares the services that a plugin's setup function needs. A plugin that needs none can do without it.

    The plugin is open only while other plugins provide all of them. When a provider is replaced, the plugin closes
    and opens again. Calls go on without its hooks while it waits, so a plugin that guards calls should need none.

    Example:
        @toolq.plugin(needs=["runner"])
        def setup(scope: toolq.PluginScope, config: dict) -> None:
            scope.tool(scope.service("runner").run)

    Args:
        needs: The names of the services, as given to `PluginScope.provide`.

    Returns:
        A decorator that marks the setup function and returns it.
    """

    def mark(function: F) -> F:
        vars(function)["toolq_needs"] = tuple(needs)
        return function

    return mark


@dataclass
class ToolCall:
    """A call, as a plugin's hooks see it.

    Attributes:
        id: The call's id.
        tool: The tool that is being called.
        agent: The calling agent, or None if the caller gave no name.
        arguments: The arguments, already checked against the tool's schema. A before-hook may change them, and they
            are then checked again. Changes by other hooks don't reach the tool.
        user: The person that the call is made for, or None.
    """

    id: str
    tool: Tool
    agent: str | None
    arguments: dict[str, Any]
    user: str | None = None


BeforeHook = Callable[[ToolCall], Awaitable[None] | None]
AroundHook = Callable[[ToolCall, Callable[[], Awaitable[RawResult]]], Awaitable[RawResult]]
AfterHook = Callable[[ToolCall, RawResult], Awaitable[RawResult | None] | RawResult | None]


class PluginScope(Protocol):
    """The first argument of a plugin's setup function. The plugin registers its tools, hooks and skills with it.

    Every method but `service` returns an undo function, and `await undo()` removes that one registration. Unloading
    the plugin undoes them all, the latest first. Registering after that raises `RuntimeError`.

    Hooks run on the worker's event loop, in the order of the config's `plugins`, and must not block. A hook that
    raises fails only its own call. Hooks see tool calls, and not requests for resources or prompts.

    Example:
        def setup(scope: toolq.PluginScope, config: dict) -> None:
            def only_reads(call: toolq.ToolCall) -> None:
                if call.tool.risk != "read" or call.tool.risk_source == "guess":
                    raise toolq.Denied("Only reading is allowed.")

            scope.before(only_reads)

    Attributes:
        role: The process that has opened the plugin. A `"worker"` uses its tools and hooks, and the `"registry"`
            uses its skills. Each ignores the other's registrations.
    """

    role: Literal["worker", "registry"]

    def skill(self, skill: Skill, *, agent: str | None = None) -> Undo:
        """Publishes one skill.

        Args:
            skill: The skill.
            agent: The agent whose layer it goes in. By default it goes in the global layer, which all agents see.
        """

    def skills(self, provider: SkillProvider, *, agent: str | None = None) -> Undo:
        """Publishes the skills that a provider lists, and follows their changes if it has a `watch` method.

        Args:
            provider: The source of the skills.
            agent: The agent whose layer they go in. By default they go in the global layer, which all agents see.
        """

    def tool(self, function: Callable[..., Any]) -> Undo:
        """Publishes a function as a tool.

        Its server is named after the plugin: the `name` in the config, or else the last part of the module's name.

        Args:
            function: A typed function, sync or async. It needs `@toolq.tool` only to set options.

        Raises:
            TypeError: In a worker, if a parameter can't be passed by name, as with `*args`.
            ValueError: In a worker, if the plugin already has a tool with this name.
        """

    def before(self, hook: BeforeHook) -> Undo:
        """Adds a hook that runs after a call's permission and arguments are checked, and before any approval.

        It runs again if the call goes back to the queue, but not once the call has been approved.

        Args:
            hook: `hook(call)`, sync or async. It may change `call.arguments`, or refuse the call by raising `Denied`.
                An exception that isn't a `ToolqError` also fails the call with `Denied`.
        """

    def around(self, hook: AroundHook) -> Undo:
        """Adds a hook that wraps the running of the tool. The first one in the config is the outermost.

        Args:
            hook: `async hook(call, proceed)`, which returns an MCP result as a dict. `await proceed()` runs the tool,
                once at most, and returns its result. The hook may also answer without it, as a cache would. An
                exception that isn't a `ToolqError` fails the call with `ServerError`.
        """

    def after(self, hook: AfterHook) -> Undo:
        """Adds a hook that sees a call's result before it is stored.

        Args:
            hook: `hook(call, result)`, sync or async, where `result` is the MCP result as a dict. It may change the
                dict, or return another. An exception that isn't a `ToolqError` fails the call with `ServerError`.
        """

    def provide(self, name: str, service: object) -> Undo:
        """Offers a service to the other plugins in this process.

        Args:
            name: The name that they list in `@toolq.plugin(needs=...)`.
            service: Any object.

        Raises:
            ValueError: A plugin already provides this name.
        """

    def service(self, name: str) -> Any:
        """Returns a service that another plugin provides.

        Args:
            name: One of the names that this plugin lists in `@toolq.plugin(needs=...)`.

        Raises:
            LookupError: The name isn't listed there.
        """

    def on_close(self, cleanup: Callable[[], object]) -> Undo:
        """Adds a cleanup that runs once: when the plugin is unloaded, or earlier if the undo is awaited.

        Args:
            cleanup: A function without arguments, sync or async. If it raises while the plugin is being unloaded,
                that is logged and the other cleanups still run.
        """
