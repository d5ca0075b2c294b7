"""The operations behind the client's handles. A handle knows only these, and not where the fleet is.

An operation does and raises what the handle's method of that name does, unless it says otherwise here. A backend has no
agent or user of its own, so that a gateway can serve many with one. The operations on a call's id don't check whose
call it is: whoever serves them to others must.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from toolq_core.accounts import AccountInfo
from toolq_core.calls import CallFilter, CallInfo, CallRequest, State, ToolSummary
from toolq_core.events import Event
from toolq_core.forecast import Forecast
from toolq_core.results import Result
from toolq_core.skill_catalog import SkillInfo, SkillSnapshot
from toolq_core.skills import Skill
from toolq_core.tools import Catalog, Tool

Json = dict[str, Any]
# A bearer token, or a function that gives a fresh one.
Token = str | Callable[[], str | Awaitable[str]] | None
# Gets a call's id and an update, whose `type` is `accepted`, `held`, `progress`, `log`, `question` or `withdrawn`.
# Over HTTP, only `accepted` and `question` come.
OnUpdate = Callable[[str, Json], object]


class SkillBackend(Protocol):
    async def snapshot(self, agent: str | None) -> SkillSnapshot: ...
    def watch(self, agent: str | None) -> AsyncGenerator[SkillSnapshot, None]: ...
    async def search(self, agent: str | None, query: str, limit: int | None) -> list[SkillInfo]: ...
    async def get(self, agent: str | None, name: str, *, files: bool = False) -> Skill: ...
    async def read_file(self, agent: str | None, name: str, path: str) -> bytes: ...
    async def publish(self, skills: Skill | Iterable[Skill] | str | Path, scope: str | None) -> list[SkillInfo]: ...
    async def remove(self, name: str, scope: str | None) -> None: ...


class AccountBackend(Protocol):
    async def list(self, agent: str | None, user: str | None) -> list[AccountInfo]: ...
    async def connect_link(self, agent: str | None, server: str, user: str | None) -> str: ...
    async def disconnect(self, agent: str | None, server: str, user: str | None) -> bool: ...


class Backend(Protocol):
    @property
    def accounts(self) -> AccountBackend: ...
    @property
    def skills(self) -> SkillBackend: ...

    # What the fleet offers.
    async def tools(self, agent: str | None) -> Catalog: ...
    def watch_tools(self, agent: str | None) -> AsyncGenerator[Catalog, None]: ...
    async def search(self, agent: str | None, query: str, limit: int | None) -> list[Tool]: ...
    async def list_items(
        self, agent: str | None, method: str, server: str | None, user: str | None = None
    ) -> list[Json]: ...
    async def read_item(
        self, agent: str | None, method: str, params: Json, server: str | None, user: str | None = None
    ) -> Json: ...

    # Making calls. A request's `id` becomes the call's, so sending one request twice makes one call.
    async def call(self, request: CallRequest, on_update: OnUpdate | None = None, *, owns: bool = False) -> Result:
        """Submits and waits. If the waiting task `owns` the call, cancelling the task cancels the call.

        Once the call is accepted, `on_update` gets `accepted` with its id. After a repeated key, that is an earlier
        call's id.
        """

    async def submit(self, request: CallRequest) -> tuple[str, ToolSummary | None]:
        """Returns the accepted call's id, and its tool's summary if that saves `wait` a round trip."""

    async def dry_run(self, request: CallRequest) -> Forecast: ...

    async def wait(self, call_id: str, on_update: OnUpdate | None = None, tool: ToolSummary | None = None) -> Result:
        """If a question is open already, `on_update` gets `question` at once, so that none is missed."""

    async def close_session(
        self, agent: str | None, name: str, servers: Collection[str] = (), user: str | None = None
    ) -> bool:
        """By default, the session is closed on every server that may have it."""

    # Reading calls.
    async def info(self, call_id: str) -> CallInfo: ...
    async def find(self, wanted: CallFilter, limit: int | None) -> list[CallInfo]: ...
    async def arguments(self, call_id: str) -> bytes | None: ...
    async def script(self, call_id: str) -> str | None: ...
    async def questions(self, call_id: str) -> dict[str, Json]: ...
    async def late_result(self, call_id: str) -> Result | None: ...
    def events(self, after: str | None, user: str | None = None) -> AsyncGenerator[Event, None]: ...
    def call_events(self, call_id: str) -> AsyncGenerator[Event, None]: ...

    # Changing calls. `by` is an operator's name, for the audit trail.
    async def answer(
        self,
        call_id: str,
        answers: Mapping[str, Json],
        agent: str | None,
        owner: str | None = None,
        user: str | None = None,
    ) -> bool:
        """Each answer has a `result` or an `error`. `agent`, `owner` and `user` must be the call's own."""

    async def cancel(self, call_id: str, by: str | None = None) -> State | None:
        """Returns the call's state afterwards, or None if it is unknown. If it arrives later, it won't run."""

    async def decide(
        self, call_id: str, *, approve: bool, by: str, reason: str | None, digest: str | None = None
    ) -> bool | None:
        """Returns False if the call wasn't held, or not with this `digest`, and None if it is unknown."""

    async def retry(self, call_id: str, by: str) -> str: ...

    async def aclose(self) -> None: ...
