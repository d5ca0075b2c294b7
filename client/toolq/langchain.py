"""The fleet's tools for LangChain and LangGraph."""

from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, overload

import anyio
from anyio.from_thread import start_blocking_portal

from toolq._adapters.calls import AnyClient, ToolsAtHand, UserOf, acting_for, call, offers, on_thread
from toolq._adapters.extras import needs_extra
from toolq._adapters.keys import Place, Run, as_meant, run_of, warn_unsaved
from toolq._async_client import AsyncClient
from toolq._sync_client import Client
from toolq_core.tools import Catalog, Tool

with needs_extra("langchain"):
    from langchain_core.runnables import RunnableConfig, ensure_config
    from langchain_core.tools import BaseTool, ToolException
    from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
    from langgraph.checkpoint.memory import InMemorySaver
    from pydantic import PrivateAttr

__all__ = ["tools"]

# LangGraph's private entries in a task's config.
_CHECKPOINTER = "__pregel_checkpointer"
_DURABILITY = "__pregel_durability"
_READ = "__pregel_read"  # a new object each time that the task is started or resumed
_RUNTIME = "__pregel_runtime"

_SAVE_SECONDS = 60
# A subgraph with `checkpointer=False` shows its tasks the parent's checkpointer, so only time tells that it saves none.
_FIRST_SAVE_SECONDS = 3

_Read = Callable[[BaseCheckpointSaver[Any], RunnableConfig], Awaitable[CheckpointTuple | None]]


@overload
def tools(fleet: AsyncClient, *, user: UserOf[RunnableConfig] = None) -> Coroutine[Any, Any, list[BaseTool]]: ...
@overload
def tools(fleet: Client, *, user: UserOf[RunnableConfig] = None) -> ToolsAtHand[BaseTool]: ...
def tools(
    fleet: AnyClient, *, user: UserOf[RunnableConfig] = None
) -> Coroutine[Any, Any, list[BaseTool]] | list[BaseTool]:
    """Returns the tools that the fleet now offers, as LangChain tools.

    Example:
        agent = create_agent(model, await toolq.langchain.tools(fleet), checkpointer=saver)

    Args:
        fleet: With an `AsyncClient`, await this, and use `ainvoke`. A `Client` needs no `await`, and its tools serve
            both `invoke` and `ainvoke`.
        user: The person to act for, or a function that finds them from the run's config, or with LangGraph's
            `get_runtime`. By default, and if the function returns None, it is the client's user.
    """

    def convert(catalog: Catalog) -> list[BaseTool]:
        return [
            _LangChainTool(name=tool.name, description=tool.description, args_schema=schema).bound_to(fleet, tool, user)
            for tool, schema in offers(catalog)
        ]

    async def fetch(client: AsyncClient) -> list[BaseTool]:
        return convert(await client.tools())

    return fetch(fleet) if isinstance(fleet, AsyncClient) else ToolsAtHand(convert(fleet.tools()))


class _LangChainTool(BaseTool):
    """Its methods name no parameter, so a tool may have arguments such as `config` and `runtime`."""

    _fleet: AnyClient = PrivateAttr()
    _tool: Tool = PrivateAttr()
    _user: UserOf[RunnableConfig] = PrivateAttr()

    def bound_to(self, fleet: AnyClient, tool: Tool, user: UserOf[RunnableConfig]) -> BaseTool:
        self._fleet, self._tool, self._user = fleet, tool, user
        self.response_format, self.handle_tool_error = "content_and_artifact", True
        return self

    def _run(self, /, **arguments: Any) -> tuple[Any, Any]:
        if isinstance(self._fleet, AsyncClient):
            raise TypeError("These tools have an AsyncClient. Use `ainvoke`, or get them with a toolq.Client.")
        fleet = acting_for(self._fleet, self._user, config := ensure_config())
        with start_blocking_portal() as portal:
            output: tuple[Any, Any] = portal.call(self._call, fleet, arguments, config, _read_on_thread)
        return output

    async def _arun(self, /, **arguments: Any) -> tuple[Any, Any]:
        fleet = acting_for(self._fleet, self._user, config := ensure_config())
        return await self._call(fleet, arguments, config, _read)

    async def _call(
        self, fleet: AnyClient, arguments: dict[str, Any], config: RunnableConfig, read: _Read
    ) -> tuple[Any, Any]:
        task = config.get("configurable", {})
        locate = partial(_locate, task, read, [self._tool.name, as_meant(arguments, self.args_schema)])
        reply = await call(fleet, self._tool, arguments, _conversation(task), locate)
        if reply.is_error:
            raise ToolException(reply.text)
        blocks = [{"type": "text", "text": reply.text}] if reply.text else []
        blocks += [{"type": "image", "base64": image.base64, "mime_type": image.media_type} for image in reply.images]
        artifact = None if reply.structured is None else {"structured_content": reply.structured}
        return blocks if reply.images else reply.text, artifact


async def _read(saver: BaseCheckpointSaver[Any], place: RunnableConfig) -> CheckpointTuple | None:
    return await saver.aget_tuple(place)


async def _read_on_thread(saver: BaseCheckpointSaver[Any], place: RunnableConfig) -> CheckpointTuple | None:
    return await on_thread(partial(saver.get_tuple, place))


def _conversation(task: dict[str, Any]) -> str | Run | None:
    if task.get("thread_id") is not None:
        return str(task["thread_id"])
    return run_of(task[_RUNTIME].stream_writer) if _READ in task else None  # each run has its own writer


async def _locate(task: dict[str, Any], read: _Read, asked: object) -> Place | None:
    """A task keeps its id across a resume, once the checkpoints that lead to it are saved."""
    saver = task.get(_CHECKPOINTER)
    if not isinstance(saver, BaseCheckpointSaver):
        warn_unsaved("The run has no checkpointer", "Give the graph one, and the run a thread_id.")
        return None
    if task.get(_DURABILITY) == "exit":
        warn_unsaved('With durability="exit" nothing is saved during a run', "Use the default durability.")
    else:
        if type(saver) is InMemorySaver:
            warn_unsaved("An InMemorySaver ends with its process", "Use a checkpointer that has a database.")
        # A `@task` has a namespace too, but shares its entrypoint's checkpoint.
        outermost = {checkpoint: namespace for namespace, checkpoint in reversed(task["checkpoint_map"].items())}
        for namespace in outermost.values():
            await _until_saved(task, namespace, partial(read, saver))
    execution = task[_RUNTIME].execution_info
    return Place([execution.task_id, asked], run_of(task[_READ]).attempt(execution.node_attempt))


async def _until_saved(
    task: dict[str, Any], namespace: str, read: Callable[[RunnableConfig], Awaitable[CheckpointTuple | None]]
) -> None:
    """By default LangGraph saves in the background, so a kill could lose the model's reply, and steps before it."""
    checkpoints, start = task["checkpoint_map"], anyio.current_time()
    while True:
        latest = await read({"configurable": {"thread_id": str(task["thread_id"]), "checkpoint_ns": namespace}})
        if latest and latest.checkpoint["id"] >= checkpoints[namespace]:
            return
        waited = anyio.current_time() - start
        if not latest and len(checkpoints) > 1 and waited > _FIRST_SAVE_SECONDS:
            warn_unsaved("A subgraph saves no checkpoints", "Let it use its parent's checkpointer.")
            return
        if waited > _SAVE_SECONDS:
            raise TimeoutError(f"The checkpointer hasn't saved this step in {_SAVE_SECONDS} s, so no call was made.")
        await anyio.sleep(0.005 + waited / 4)
