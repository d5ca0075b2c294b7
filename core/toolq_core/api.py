"""The JSON of the gateway's /v1 routes. The gateway, its OpenAPI description and the HTTP client all use these types.

The docstrings become the description's, so they are written for whoever calls the routes.
"""

import hashlib
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import UNSET, Meta, Raw, UnsetType

from toolq_core.accounts import AccountInfo
from toolq_core.backend import Json
from toolq_core.calls import CallInfo, State, ToolSummary, as_uuid
from toolq_core.errors import LoginRequired, ToolqError, error_class
from toolq_core.names import LONGEST_NAME
from toolq_core.risk import Risk, RiskSource
from toolq_core.skill_catalog import SkillInfo

AGENT_HEADER = "toolq-agent"
USER_HEADER = "toolq-user"
# Where a stream of events starts, so that a client can resume one that broke before its first event.
EVENT_CURSOR_HEADER = "toolq-after"
JSON_LINES = "application/jsonl"
MOST_WAIT_SECONDS = 300
MOST_NEW_CALLS = 1000  # in one batch
MOST_IDS = 100_000  # in one batch
MOST_FOUND_CALLS = 10_000
MOST_HELD_CALLS = 1000  # on one page

Name = Annotated[str, Meta(min_length=1, max_length=LONGEST_NAME)]
Seconds = Annotated[float, Meta(gt=0)]
ApprovalStatus = Literal["held", "approved", "denied", "expired", "withdrawn"]


def call_id_for(request_id: str, tool: str) -> str:
    """The id of the call that a request makes. It is a hash, so that no caller can choose the id of another's call."""
    return as_uuid(hashlib.sha256(f"{request_id}\0{tool}".encode()).hexdigest())


class _Request(msgspec.Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """An unknown field is refused, because a misspelt `key` would otherwise let a call run twice."""


class _Response(msgspec.Struct, rename="camel", omit_defaults=True):
    pass


class NewCall(_Request):
    """A call to make.

    - `tool` is a public name, and `arguments` a JSON object or the text of one.
    - `key` is an idempotency key: the agent's calls with one key are one call.
    - `timeout` is the seconds that it may run, and `queueTimeout` those that it may wait. `priority` 0 runs first.
    - `session` names the session to run in, on a server that keeps state.
    - `user` is the person to make it for. The token must allow that name.
    - `answers` has the kinds of question that the caller will answer: `elicitation`, `sampling` and `roots`.
    - `requestId` is a random UUID. A request that is sent again with the same one makes no second call.
    - `resentAfterMs`, in such a request, is the age of its first sending.
    - `trace` is W3C trace context, in place of the headers.
    """

    tool: str
    arguments: Raw = msgspec.field(default_factory=Raw)
    key: str | None = None
    timeout: Seconds | None = None
    queue_timeout: Seconds | None = None
    priority: Annotated[int, Meta(ge=0, le=9)] = 0
    session: Name | None = None
    user: Name | None = None
    answers: tuple[str, ...] = ()
    request_id: Annotated[str, Meta(min_length=32, max_length=LONGEST_NAME)] | None = None
    resent_after_ms: Annotated[int, Meta(ge=0, le=2**40)] | None = None
    trace: dict[str, str] = {}


class Error(_Response):
    """Why a request was refused, or why a call has no result. If `mayHaveRun` is false, it is safe to call again."""

    code: str
    message: str
    may_have_run: bool
    call_id: str | None = None
    retry_after: Annotated[float, Meta(description="The seconds after which to try again.")] | None = None
    upstream: Annotated[Json, Meta(description="The server's own JSON-RPC error.")] | None = None
    login_url: Annotated[str, Meta(description="With `login_required`, a connect link for the user.")] | None = None
    is_url_for_models: Annotated[bool, Meta(description="Whether a model may be shown that link.")] = False

    @classmethod
    def of(cls, error: ToolqError) -> Self:
        told = cls(error.code, error.message, error.may_have_run, error.call_id, error.retry_after, error.upstream)
        if isinstance(error, LoginRequired):
            told.login_url, told.is_url_for_models = error.login_url, error.is_url_for_models
        return told

    def as_exception(self) -> ToolqError:
        error = error_class(self.code)(
            self.message, call_id=self.call_id, may_have_run=self.may_have_run, retry_after=self.retry_after
        )
        error.upstream = self.upstream
        if isinstance(error, LoginRequired):
            error.login_url, error.is_url_for_models = self.login_url, self.is_url_for_models
        return error


class RefusedRequest(_Response):
    """The body of every response whose status is 400 or above."""

    error: Error


class CallStatus(_Response):
    """A call. It has a `result` or an `error` once it has ended, and `questions` while its server waits for answers.

    The `skill` tool answers without making a call, and then there is no `id` and no `info`.
    """

    id: str | None
    state: State
    result: Annotated[Json, Meta(description="The MCP result, as the server sent it.")] | None = None
    error: Error | None = None
    questions: Annotated[dict[str, Json], Meta(description="MCP requests, by name.")] | None = None
    summary: ToolSummary | None = None
    info: CallInfo | None = None


class Batch(_Request):
    """Any number of calls to make, wait for or cancel, in one request."""

    call: Annotated[list[Raw], Meta(max_length=MOST_NEW_CALLS, description="NewCalls to make and wait for.")] = []
    submit: Annotated[list[Raw], Meta(max_length=MOST_NEW_CALLS, description="NewCalls to make only.")] = []
    wait: Annotated[list[Name], Meta(max_length=MOST_IDS, description="The ids of calls to wait for.")] = []
    cancel: Annotated[list[Name], Meta(max_length=MOST_NEW_CALLS, description="The ids to cancel first.")] = []


class BatchLine(_Response):
    """News of one entry of a batch.

    `accepted`: the new call has the id `id`. `question`: its server has asked something. `result` and `error` are an
    entry's last line. An entry that has no last line is still open, and can be waited for in another batch.
    """

    type: Literal["accepted", "question", "result", "error"]
    entry: Annotated[int, Meta(description="The entry's place, counting from 0 through `call`, `submit` and `wait`.")]
    id: str | None = None
    result: Json | None = None
    summary: ToolSummary | None = None
    error: Error | None = None


class FoundCalls(_Response):
    """The agent's calls, the newest first."""

    calls: list[CallInfo]


class Answers(_Request):
    """The MCP result, such as {"action": "decline"}, for each question by its name."""

    answers: dict[Name, Json]


class Applied(_Response):
    """Whether the request changed anything."""

    applied: bool


class StoredArguments(_Response):
    """The arguments that the agent sent. They are null once the call has completed."""

    arguments: Any


class HeldCalls(_Response):
    """Calls that wait for this approver, the oldest first. Each expires at its `heldUntil`."""

    calls: list[CallInfo]
    next: Annotated[str, Meta(description="If there are more, the `after` of the next page.")] | None = None


class Approval(_Response):
    """What an approver may know of a call that was held. `message` says its `status` in a sentence.

    - `withdrawn` means that it ended in another way before anyone decided, as when its agent cancelled it.
    - `arguments` are those that would run, and `digest` stands for them. They come while this approver may decide.
    - `script` comes with them if the call is a step of one. It is that script's code, and `info.parent` is its id.
    - `info` comes then too, and after their own decision, without anything that the server said.
    """

    id: str
    status: ApprovalStatus
    message: str
    decided_by: str | None = None
    info: CallInfo | None = None
    digest: str | None = None
    arguments: Raw | UnsetType = UNSET
    script: str | None = None


class NewDecision(_Request):
    """An approver's answer.

    - `digest` is that of the arguments that they saw. An approval needs it.
    - `reason` goes to the audit trail, and a denial's also to the agent.
    - `requestId` is a random UUID. A request that is sent again with the same one gets the same answer.
    """

    digest: str | None = None
    reason: str | None = None
    request_id: Annotated[str, Meta(min_length=32, max_length=LONGEST_NAME)] | None = None


class Decided(_Response):
    """Whether this decision took effect. If it didn't, `approval` says what happened instead."""

    applied: bool
    approval: Approval


class ListedTool(_Response):
    """A tool. `name`, `description` and `inputSchema` are for a model; `definition` is its MCP definition."""

    name: str
    description: str
    input_schema: Json
    server: str
    transport: str
    risk: Risk
    risk_source: RiskSource
    repeatable: Annotated[bool, Meta(description="Whether running a call twice is harmless.")]
    definition: Json
    max_output_bytes: int | None = None
    remote_name: Annotated[str | None, Meta(description="Its server's name for it, if it has been renamed.")] = None


class ListedTools(_Response):
    """The tools that the agent may use. `unavailable` says, by server, why one has no tools here."""

    generation: int
    tools: list[ListedTool]
    unavailable: dict[str, str]


class ListedSkills(_Response):
    """The skills that the agent sees, and those that lost to one with the same name. `layers` has the nearest first."""

    skills: list[SkillInfo]
    shadowed: list[SkillInfo]
    layers: list[str]
    problems: dict[str, str]


class FoundTools(_Response):
    """The agent's tools that match a query, the best first."""

    tools: list[ListedTool]


class FoundSkills(_Response):
    """The agent's skills that match a query, the best first."""

    skills: list[SkillInfo]


class LoadedSkill(_Response):
    """A skill with its instructions. Its bundled files are in Base64, by path."""

    name: str
    description: str
    body: str
    files: dict[str, bytes]
    model_invocable: bool
    user_invocable: bool
    front_matter: Json


class ListedAccounts(_Response):
    """The user's accounts, one for each server that the agent may reach and that takes users' own credentials."""

    accounts: list[AccountInfo]


class NewLink(_Response):
    """A connect link. It works once, until `expires`, which is in milliseconds since the epoch."""

    url: str
    expires: int


class ListedItems(_Response):
    """Resources, resource templates or prompts, as MCP describes them."""

    items: list[Json]


class ItemRequest(_Request):
    """The params of an MCP request. By default it goes to the server that has the resource or the prompt."""

    params: Json
    server: Name | None = None


# The path under /v1 of each MCP method for resources and prompts.
LIST_PATHS = {
    "resources/list": "resources",
    "resources/templates/list": "resource-templates",
    "prompts/list": "prompts",
}
READ_PATHS = {"resources/read": "resources/read", "prompts/get": "prompts/get", "completion/complete": "completions"}
