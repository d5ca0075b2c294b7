"""The routes for what the fleet offers: tools, skills, resources and prompts."""

import hashlib
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Annotated, Literal, NamedTuple, Self

import msgspec

from toolq_core import api
from toolq_core.backend import Json
from toolq_core.recent import Recent
from toolq_core.skill_catalog import SkillSnapshot
from toolq_core.tools import Catalog, Tool
from toolq_gateway.api.routes import JSON, ApiRequest, Parameters, Routes, WaitQuery

_BYTES = "application/octet-stream"

routes = Routes()


class ToolsQuery(WaitQuery):
    schemas: (
        Annotated[
            Literal["openai", "anthropic"],
            msgspec.Meta(description="Lists only the tools for a model, with schemas that this vendor accepts."),
        ]
        | None
    ) = None


class SearchQuery(Parameters):
    query: Annotated[str, msgspec.Meta(description="A few words, a sentence, or a name.")]
    limit: Annotated[int, msgspec.Meta(ge=0, description="The most to give. With 0, all that match.")] = 10


class SkillQuery(Parameters):
    name: api.Name
    files: Annotated[bool, msgspec.Meta(description="Whether to include the bundled files.")] = False


class SkillFileQuery(Parameters):
    name: api.Name
    path: Annotated[str, msgspec.Meta(description="The file's path inside the skill's folder.")]


class ServerQuery(Parameters):
    server: Annotated[api.Name, msgspec.Meta(description="The server to ask. By default, all are asked.")] | None = None


class _Document(NamedTuple):
    body: bytes
    digest: str

    @classmethod
    def of(cls, value: object) -> Self:
        body = msgspec.json.encode(value)
        return cls(body, hashlib.sha256(body).hexdigest()[:32])


# By the catalog or snapshot that each was made from. Agents with the same permissions share those.
_documents: Recent[_Document] = Recent(16)


@routes.add("GET /v1/tools", api.ListedTools, query=ToolsQuery, has_etag=True)
async def list_tools(request: ApiRequest, query: ToolsQuery) -> None:
    """Gives the agent's tools. With If-None-Match and `wait`, it waits for them or the agent's policy to change."""

    async def read() -> _Document:
        catalog = await request.fleet.tools(request.agent)
        body, digest = _documents.get((catalog, query.schemas), lambda: _Document.of(_tools(catalog, query.schemas)))
        return _Document(body, digest + _Document.of(request.fleet.manifest.policy.of(request.agent)).digest[:8])

    await _send_once_changed(request, read, query.wait)


@routes.add("GET /v1/skills", api.ListedSkills, query=WaitQuery, has_etag=True)
async def list_skills(request: ApiRequest, query: WaitQuery) -> None:
    """Gives the agent's skills. With If-None-Match and `wait`, it waits for them to change."""

    async def read() -> _Document:
        snapshot = await request.fleet.skills.snapshot(request.agent)
        return _documents.get(snapshot, lambda: _Document.of(_skills(snapshot)))

    await _send_once_changed(request, read, query.wait)


@routes.add("GET /v1/search/tools", api.FoundTools, query=SearchQuery)
async def search_tools(request: ApiRequest, query: SearchQuery) -> api.FoundTools:
    """Finds the agent's tools by words, and by meaning if the fleet has an embedding model."""
    found = await request.fleet.search(request.agent, query.query, query.limit)
    return api.FoundTools([_listed(tool, tool.input_schema) for tool in found])


@routes.add("GET /v1/search/skills", api.FoundSkills, query=SearchQuery)
async def search_skills(request: ApiRequest, query: SearchQuery) -> api.FoundSkills:
    """Finds the agent's skills in the same way as its tools."""
    return api.FoundSkills(await request.fleet.skills.search(request.agent, query.query, query.limit))


@routes.add("GET /v1/skills/{name}", api.LoadedSkill, query=SkillQuery)
async def get_skill(request: ApiRequest, query: SkillQuery) -> api.LoadedSkill:
    """Gives a skill's instructions."""
    skill = await request.fleet.skills.get(request.agent, query.name, files=query.files)
    flags = skill.model_invocable, skill.user_invocable
    return api.LoadedSkill(skill.name, skill.description, skill.body, {**skill.files}, *flags, {**skill.front_matter})


@routes.add("GET /v1/skills/{name}/file", bytes, query=SkillFileQuery, media_type=_BYTES)
async def get_skill_file(request: ApiRequest, query: SkillFileQuery) -> None:
    """Gives one of a skill's bundled files."""
    await request.reply.finish_with(_BYTES, await request.fleet.skills.read_file(request.agent, query.name, query.path))


def _add_list_route(method: str, path: str) -> None:
    name, description = "list_" + path.replace("-", "_"), f"Gives all the items of MCP's {method}."

    @routes.add(f"GET /v1/{path}", api.ListedItems, query=ServerQuery, name=name, description=description)
    async def list_items(request: ApiRequest, query: ServerQuery) -> api.ListedItems:
        return api.ListedItems(
            await request.reply.during(request.fleet.list_items(request.agent, method, query.server, request.user))
        )


def _add_read_route(method: str, path: str) -> None:
    name, description = (
        method.replace("/", "_"),
        f"Sends MCP's {method} through a server's queue, and gives the result.",
    )

    @routes.add(f"POST /v1/{path}", Json, body=api.ItemRequest, name=name, description=description)
    async def read_item(request: ApiRequest, _: Parameters, body: api.ItemRequest) -> Json:
        reading = request.fleet.read_item(request.agent, method, body.params, body.server, request.user)
        return await request.reply.during(reading)


for each in api.LIST_PATHS.items():
    _add_list_route(*each)
for each in api.READ_PATHS.items():
    _add_read_route(*each)


async def _send_once_changed(request: ApiRequest, read: Callable[[], Awaitable[_Document]], seconds: float) -> None:
    known, reply = request.headers.get("if-none-match", ""), request.reply

    async def wait_for_a_change(document: _Document) -> _Document:
        with request.waits.at_most(seconds):
            async with aclosing(request.fleet.catalog.publications()) as publications:
                async for _ in publications:
                    if (document := await read()).digest not in known:
                        break
        return document

    if (document := await read()).digest in known and seconds:
        document = await reply.during(wait_for_a_change(document))
    reply.headers.append((b"etag", b'"%b"' % document.digest.encode()))
    await (reply.finish(304) if document.digest in known else reply.finish_with(JSON, document.body))


def _tools(catalog: Catalog, vendor: str | None) -> api.ListedTools:
    if vendor == "openai":
        schemas = {each["name"]: each["parameters"] for each in catalog.for_openai("responses")}
    elif vendor == "anthropic":
        schemas = {each["name"]: each["input_schema"] for each in catalog.for_anthropic()}
    else:
        schemas = {tool.name: tool.input_schema for tool in catalog}
    listed = [_listed(catalog[name], schema) for name, schema in schemas.items()]
    return api.ListedTools(catalog.generation, listed, catalog.unavailable)


def _listed(tool: Tool, schema: Json) -> api.ListedTool:
    fields = msgspec.structs.asdict(tool)
    del fields["reshaping"]  # it has what the operator has chosen to keep from agents
    remote_name = None if tool.remote_name == tool.short_name else tool.remote_name
    return api.ListedTool(**fields, description=tool.description, input_schema=schema, remote_name=remote_name)


def _skills(snapshot: SkillSnapshot) -> api.ListedSkills:
    # A problem's text may name another agent's skills, or the registry's files.
    problems = {"sources": "Not every source could be read. An operator sees why with `toolq skills list`."}
    shadowed = [info for losers in snapshot.shadowed.values() for info in losers]
    return api.ListedSkills(list(snapshot), shadowed, list(snapshot.layers), {} if snapshot.complete else problems)
