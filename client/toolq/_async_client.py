"""The client."""

import copy
from collections.abc import AsyncGenerator, Collection, Mapping
from typing import Any, Self

from toolq._arguments import Arguments
from toolq._async_session import AsyncSession
from toolq._call import AsyncCall
from toolq._connect import open_backend
from toolq._skills import AsyncSkills
from toolq_core.accounts import AccountInfo
from toolq_core.backend import Token
from toolq_core.calls import CallContext, CallFilter, CallInfo, CallOptions, CallRequest, State
from toolq_core.events import Event
from toolq_core.forecast import Forecast
from toolq_core.names import RUN_SCRIPT, checked_name
from toolq_core.ranking import checked_limit
from toolq_core.results import Result
from toolq_core.tools import Catalog, Tool


class AsyncClient:
    """Submits calls to a fleet and waits for them, any number at once, over the same few connections.

    Example:
        async with AsyncClient(agent="triage") as fleet:
            result = await fleet.call("mcp__time__get_current_time", {"timezone": "UTC"})

    Every method that reaches the fleet raises `BrokerUnavailable` if Redis or the gateway can't be reached or used.
    Through a gateway, a client sees only its own agent's calls and events, and can't push skills. It can approve
    calls only with an approver's token.

    Args:
        url: The fleet's gateway, such as `https://tools.example.com`, or its Redis. By default it is TOOLQ_URL, or
            else TOOLQ_REDIS_URL, or else the Redis of the stack that `toolq up` runs.
        token: The agent's token, for a gateway. By default it is TOOLQ_TOKEN. It may be a function, plain or async,
            which is called for the first request and whenever the gateway refuses the last token that it gave.
        agent: The name to act under. It selects permissions and skills, and scopes keys and sessions. A gateway takes
            it from the token, and refuses any other.
        user: The person to act for. Calls then use that user's credentials, keys and sessions, and `get`, `calls`
            and `events` show only that user's calls. A gateway refuses a user that the token may not name.
        namespace: Which fleet, if several share the Redis. By default it is TOOLQ_NAMESPACE.
        data_dir: The data folder of the local stack. By default it is TOOLQ_DATA_DIR, or else the user's own.
        outage_timeout: For how many seconds to wait for Redis or the gateway to come back. A client that has never
            reached it fails at once.
        redis_url: Another name for `url`.

    Attributes:
        agent: The name that it acts under.
        user: The person that it acts for.
        skills: The agent's skills.

    Raises:
        BrokerUnavailable: No Redis is named, and no local stack is running.
        InvalidArguments: The agent's or the user's name is empty, too long or unprintable.
        ValueError: The URL, the token or the namespace is malformed.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: Token = None,
        agent: str | None = None,
        user: str | None = None,
        namespace: str | None = None,
        data_dir: str | None = None,
        outage_timeout: float = 30,
        redis_url: str | None = None,
    ) -> None:
        self.agent = None if agent is None else checked_name("agent", agent)
        self.user = None if user is None else checked_name("user", user)
        self._owns_backend = True
        self._backend = open_backend(url or redis_url, token, self.agent, namespace, data_dir, outage_timeout)
        self.skills = AsyncSkills(self._backend, self.agent)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Closes the connections. Accepted calls go on, and whatever still waits for one gets `BrokerUnavailable`."""
        if self._owns_backend:
            await self._backend.aclose()

    def for_user(self, user: str) -> Self:
        """Returns a client that acts for a user, over this one's connections. It costs nothing, and needs no closing.

        Example:
            ann = fleet.for_user("ann")

        Args:
            user: The person to act for.

        Raises:
            InvalidArguments: The name is empty, too long or unprintable.
        """
        client = copy.copy(self)
        client.user, client._owns_backend = checked_name("user", user), False
        return client

    async def tools(self) -> Catalog:
        """Returns the tools that this agent may use. If nothing has changed, the same object comes back."""
        return await self._backend.tools(self.agent)

    async def search(self, query: str, limit: int | None = 10) -> list[Tool]:
        """Finds this agent's tools that fit a query, the best first.

        It goes by words, and also by meaning if the fleet has an embedding model.

        Args:
            query: A few words, a sentence, or a tool's name.
            limit: The most tools to return, or None for all that match.
        """
        return await self._backend.search(self.agent, query, checked_limit(limit))

    def watch(self) -> AsyncGenerator[Catalog, None]:
        """Yields the current catalog, and then again with each new generation or change of the agent's policy."""
        return self._backend.watch_tools(self.agent)

    def session(self, name: str | None = None) -> AsyncSession:
        """Returns a session, for servers that keep state. Use it as a context manager, which closes it.

        Args:
            name: The name of a session to go on with, also from another process. By default it is a new one.

        Raises:
            InvalidArguments: The name is empty, too long or unprintable.
        """
        return AsyncSession(self, name)

    async def call(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        key: str | None = None,
        timeout: float | None = None,
        queue_timeout: float | None = None,
        priority: int = 0,
        session: str | None = None,
        user: str | None = None,
    ) -> Result:
        """Submits a call, and waits for its result. Cancelling the wait cancels the call, unless it has a key.

        Args:
            name: The tool's public name, as the catalog has it.
            arguments: A mapping, a pydantic model, a dataclass or the like, or a JSON object as text or bytes.
            key: An idempotency key. This agent's calls with the same key, for the same user, are one call.
            timeout: For how many seconds the tool may run. By default, its server's config says.
            queue_timeout: For how many seconds the call may wait for a worker. By default, its server's config says.
            priority: From 0, which runs first, to 9.
            session: The name of the session to run in, for a server that keeps state.
            user: The person to make the call for, with their own credentials and keys. By default, the client's user.

        Returns:
            The tool's result. A tool's own failure is a result too, with `is_error` set.

        Raises:
            ToolqError: The call was refused, or ended without a result. The subclass says why. If the error's
                `may_have_run` is false, it is safe to make the call again.
        """
        user = self.user if user is None else user
        options = CallOptions(key, timeout, queue_timeout, priority, session, user)
        request = CallRequest(self.agent, name, arguments, options)
        return await self._backend.call(request, owns=key is None)

    async def submit(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        key: str | None = None,
        timeout: float | None = None,
        queue_timeout: float | None = None,
        priority: int = 0,
        session: str | None = None,
        user: str | None = None,
        answers: Collection[str] = (),
    ) -> AsyncCall:
        """Submits a call. Once this returns, the call is accepted, and will reach a final state.

        Args:
            name: The tool's public name, as the catalog has it.
            arguments: A mapping, a pydantic model, a dataclass or the like, or a JSON object as text or bytes.
            key: An idempotency key. This agent's calls with the same key, for the same user, are one call.
            timeout: For how many seconds the tool may run. By default, its server's config says.
            queue_timeout: For how many seconds the call may wait for a worker. By default, its server's config says.
            priority: From 0, which runs first, to 9.
            session: The name of the session to run in, for a server that keeps state.
            user: The person to make the call for, with their own credentials and keys. By default, the client's user.
            answers: The kinds of question that you will answer for the server: `elicitation`, `sampling` and `roots`.

        Returns:
            A handle on the call. If the key was used before, it is on the earlier call.

        Raises:
            ToolqError: The call was refused, for example with `UnknownTool`, `Denied`, `RateLimited`, `Overloaded` or
                `KeyConflict`. After `BrokerUnavailable` with `may_have_run`, it may have been accepted: ask for the
                error's `call_id` before you send it again.
        """
        user = self.user if user is None else user
        options = CallOptions(key, timeout, queue_timeout, priority, session, user)
        request = CallRequest(self.agent, name, arguments, options)
        if answers:
            request.context = CallContext.answering(answers, {})
        return AsyncCall(self._backend, self.agent, *await self._backend.submit(request), user=user)

    async def run(
        self,
        code: str,
        *,
        key: str | None = None,
        timeout: float | None = None,
        queue_timeout: float | None = None,
        priority: int = 0,
        session: str | None = None,
        user: str | None = None,
    ) -> Result:
        """Runs a script, and waits for its result. It is a `call` of `mcp__scripts__run`, which `submit` takes too.

        Example:
            fleet.run('(await call("mcp__time__get_current_time", {"timezone": "UTC"}))["text"]', key="time-1")

        Args:
            code: Python that calls tools with `await call(name, arguments)`. Its last expression is its result.
            key: An idempotency key. This agent's calls with the same key, for the same user, are one call.
            timeout: For how many seconds the script may run, without the time in which it waits for its steps.
            queue_timeout: For how many seconds it may wait for a worker. By default, the config's `scripts` says.
            priority: From 0, which runs first, to 9.
            session: The name of the session that its steps run in, for servers that keep state.
            user: The person to run it for, with their own credentials and keys. By default, the client's user.

        Returns:
            The script's result, whose `text` is its last expression as JSON.

        Raises:
            UnknownTool: The fleet's config has no `scripts`.
            ToolqError: The script was refused, or ended without a result. The subclass says why.
        """
        return await self.call(RUN_SCRIPT, {"code": code}, **CallOptions.among(locals()))

    async def dry_run(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        key: str | None = None,
        session: str | None = None,
        user: str | None = None,
    ) -> Forecast:
        """Says whether a call would run, be held or be refused. It makes no call, and runs no hook.

        Args:
            name: The tool's public name, as the catalog has it.
            arguments: A mapping, a pydantic model, a dataclass or the like, or a JSON object as text or bytes.
            key: The idempotency key that the call would have. It isn't looked up.
            session: The name of the session that it would run in.
            user: The person that it would be made for. By default, the client's user.

        Raises:
            ToolqError: The fleet couldn't be asked, or the agent may not act for the user.
        """
        user = self.user if user is None else user
        options = CallOptions(key, session=session, user=user)
        return await self._backend.dry_run(CallRequest(self.agent, name, arguments, options))

    def get(self, call_id: str) -> AsyncCall:
        """Returns a handle on a call that any process submitted. Whether it exists shows when the handle is used.

        To a client that has a user, any call that isn't for that user is unknown.

        Args:
            call_id: The call's id, or the task id of a Celery message.

        Raises:
            InvalidArguments: The id is empty, too long or unprintable.
        """
        call_id = checked_name("call's id", call_id)
        return AsyncCall(self._backend, self.agent, call_id, user=self.user, may_be_anothers=self.user is not None)

    async def connect_link(self, server: str, *, user: str | None = None) -> str:
        """Returns a single-use link at which a user connects their own account. Show it to that user alone.

        Args:
            server: A server that takes each user's own credentials.
            user: The person that the link is for. By default, the client's user or the token's.

        Raises:
            InvalidArguments: No user is named, or the agent may reach no such server.
            Denied: The agent may not act for the user, the gateway can't give links, or this client is on Redis.
        """
        return await self._backend.accounts.connect_link(
            self.agent, checked_name("server", server), self._user_or(user)
        )

    async def accounts(self, *, user: str | None = None) -> list[AccountInfo]:
        """Says of each server that takes users' own credentials whether a user has connected it.

        Args:
            user: The person to ask about. By default, the client's user or the token's.

        Raises:
            InvalidArguments: No user is named.
            Denied: The agent may not act for the user, or TOOLQ_SECRET_KEY isn't set where it is needed.
        """
        return await self._backend.accounts.list(self.agent, self._user_or(user))

    async def disconnect_account(self, server: str, *, user: str | None = None) -> bool:
        """Ends a user's login to a server, and removes the secrets that it uses. Returns False if there were none.

        Args:
            server: A server that takes each user's own credentials. Any other that uses those secrets loses them too.
            user: The person whose account it is. By default, the client's user or the token's.

        Raises:
            InvalidArguments: No user is named, or the agent may reach no such server.
            Denied: The agent may not act for the user, or TOOLQ_SECRET_KEY isn't set where it is needed.
        """
        return await self._backend.accounts.disconnect(self.agent, checked_name("server", server), self._user_or(user))

    async def resources(self, server: str | None = None) -> list[dict[str, Any]]:
        """Lists the MCP resources that this agent may read.

        Args:
            server: The server to ask. By default all are asked: each item then has its server's name under
                `_meta["toolq/server"]`, and a server that doesn't answer is left out.

        Raises:
            ToolqError: The named server didn't answer, or the agent is past its rate.
        """
        return await self._backend.list_items(self.agent, "resources/list", server, self.user)

    async def resource_templates(self, server: str | None = None) -> list[dict[str, Any]]:
        """Lists the MCP resource templates that this agent may read.

        Args:
            server: The server to ask. By default all are asked, as by `resources`.

        Raises:
            ToolqError: The named server didn't answer, or the agent is past its rate.
        """
        return await self._backend.list_items(self.agent, "resources/templates/list", server, self.user)

    async def prompts(self, server: str | None = None) -> list[dict[str, Any]]:
        """Lists the MCP prompts that this agent may use.

        Args:
            server: The server to ask, whose prompts keep their own names. By default all are asked, and the prompts
                have public names, made like those of tools.

        Raises:
            ToolqError: The named server didn't answer, or the agent is past its rate.
        """
        return await self._backend.list_items(self.agent, "prompts/list", server, self.user)

    async def read_resource(self, uri: str, *, server: str | None = None) -> dict[str, Any]:
        """Reads a resource, and returns the MCP result, which has its `contents`.

        Args:
            uri: The resource's URI.
            server: The server to ask. By default it is the one that lists the URI, linked to it, or has a template
                for it.

        Raises:
            InvalidArguments: No server lists the URI, or has linked to it.
            Denied: The agent may not read the server's resources.
            ToolqError: The request ended without a result, as a call can.
        """
        return await self._backend.read_item(self.agent, "resources/read", {"uri": uri}, server, self.user)

    async def get_prompt(
        self, name: str, arguments: Mapping[str, str] | None = None, *, server: str | None = None
    ) -> dict[str, Any]:
        """Fills in a prompt, and returns the MCP result, which has its `messages`.

        Args:
            name: The prompt's public name; or, if `server` is given, the server's own name for it.
            arguments: The values of the prompt's arguments.
            server: The server to ask.

        Raises:
            InvalidArguments: No prompt has that name.
            Denied: The agent may not use the prompt.
            ToolqError: The request ended without a result, as a call can.
        """
        params = {"name": name, "arguments": dict(arguments or {})}
        return await self._backend.read_item(self.agent, "prompts/get", params, server, self.user)

    async def complete(
        self, ref: Mapping[str, str], argument: str, value: str, *, server: str | None = None
    ) -> dict[str, Any]:
        """Asks a server to complete an argument of a prompt or a template. The MCP result has the `completion`.

        Args:
            ref: `{"type": "ref/prompt", "name": …}` or `{"type": "ref/resource", "uri": …}`.
            argument: The name of the argument.
            value: What has been typed of it so far.
            server: The server to ask. By default it is the one that has the prompt or the template.

        Raises:
            InvalidArguments: No server has the prompt or the template.
            ToolqError: The request ended without a result, as a call can.
        """
        params = {"ref": dict(ref), "argument": {"name": argument, "value": value}}
        return await self._backend.read_item(self.agent, "completion/complete", params, server, self.user)

    async def calls(
        self,
        *,
        state: State | str | None = None,
        server: str | None = None,
        agent: str | None = None,
        user: str | None = None,
        since: float | None = None,
        tool: str | None = None,
        key: str | None = None,
        code: str | None = None,
        tool_errors: bool = False,
        parent: str | None = None,
        limit: int | None = 100,
    ) -> list[CallInfo]:
        """Finds stored calls, the newest first: any agent's on Redis, and this agent's through a gateway.

        With `state="held"`, an approver's token also finds the calls that wait for it. It may read every record, so it
        isn't meant to be called often.

        Args:
            state: Only calls in this state.
            server: Only calls to this server.
            agent: Only calls of this agent.
            user: Only calls for this user. By default it is the client's user, if it has one.
            since: Only calls made since this time, in seconds since the epoch.
            tool: Only calls to the tools whose public names match this pattern, such as `mcp__git__*`.
            key: Only calls that were made with this idempotency key, and their retries.
            code: Only calls that ended with this error's code.
            tool_errors: Only calls whose result has `isError`.
            parent: Only the steps of the script with this id.
            limit: The most calls to return. With None, all are returned.

        Raises:
            ValueError: There is no such state.
        """
        user = self.user if user is None else checked_name("user", user)
        wanted = CallFilter(None if state is None else State(state), server, agent, since, user)
        wanted = wanted._replace(tool=tool, key=key, code=code, tool_errors=tool_errors, parent=parent)
        return await self._backend.find(wanted, limit)

    def events(self, after: str | None = None) -> AsyncGenerator[Event, None]:
        """Yields the fleet's events as they happen, without end. A gateway leaves out those of other agents.

        A client that has a user gets none about the calls or the logins of anyone else.

        Args:
            after: The id of the event to resume after, or `"0"` for the oldest that is kept. By default it starts now.

        Raises:
            ValueError: `after` isn't an event's id.
        """
        return self._backend.events(after, self.user)

    def _user_or(self, named: str | None) -> str | None:
        return self.user if named is None else checked_name("user", named)
