"""What a route is, and what its handler is given. The OpenAPI description is made from the same declarations."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from toolq_core.api import MOST_WAIT_SECONDS
from toolq_core.errors import ToolqError
from toolq_gateway.api.waits import Waits
from toolq_gateway.connect.links import Links
from toolq_gateway.endpoint import Endpoint
from toolq_gateway.fleet import Fleet
from toolq_gateway.identity import Identity
from toolq_gateway.reply import Reply

JSON = "application/json"
EVENT_STREAM = "text/event-stream"

Wait = Annotated[float, msgspec.Meta(ge=0, le=MOST_WAIT_SECONDS, description="For how many seconds to wait.")]


class Parameters(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    """The parameters in a route's path and query string."""


class WaitQuery(Parameters):
    wait: Wait = 0


@dataclass(slots=True)
class ApiRequest:
    identity: Identity
    headers: Mapping[str, str]
    reply: Reply
    endpoint: Endpoint
    waits: Waits
    user_in_token: str | None  # the identity's may be one that a header names

    @property
    def agent(self) -> str | None:
        return self.identity.agent

    @property
    def user(self) -> str | None:
        return self.identity.user

    @property
    def fleet(self) -> Fleet:
        return self.endpoint.fleet

    @property
    def links(self) -> Links:
        return self.endpoint.links

    async def with_link(self, error: ToolqError) -> ToolqError:
        """Gives a `login_required` error its connect link. Each reading makes a new one, so none is ever stored."""
        return await self.links.attach(error, self.identity, self.headers)


Handler = Callable[..., Awaitable[Any]]
H = TypeVar("H", bound=Handler)


class Route(NamedTuple):
    """`handle` gets the request, its `query`, and its `body` if it has one.

    It returns a `response` to send as JSON, or None if it has replied by itself, in `media_type`.
    """

    method: str
    path: str
    name: str
    handle: Handler
    description: str
    query: type[Parameters]
    body: type[msgspec.Struct] | None
    response: Any
    media_type: str
    has_etag: bool


class Routes(list[Route]):
    def add(
        self,
        method_and_path: str,
        response: Any,
        *,
        query: type[Parameters] = Parameters,
        body: type[msgspec.Struct] | None = None,
        media_type: str = JSON,
        has_etag: bool = False,
        name: str | None = None,
        description: str | None = None,
    ) -> Callable[[H], H]:
        """A decorator. By default the route has the handler's name, and its docstring as the description."""

        def declare(handle: H) -> H:
            method, path = method_and_path.split()
            named = name or handle.__name__, handle, description or handle.__doc__ or ""
            self.append(Route(method, path, *named, query, body, response, media_type, has_etag))
            return handle

        return declare
