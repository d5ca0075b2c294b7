"""Describes the routes in OpenAPI, from the same declarations that serve them."""

import inspect
import re
from collections.abc import Iterable

import msgspec

from toolq_core.api import NewCall, RefusedRequest
from toolq_core.backend import Json
from toolq_gateway.api.routes import EVENT_STREAM, JSON, Route

_TEXT = {"type": "string"}
_REF = "#/components/schemas/{name}"


def describe_routes(routes: Iterable[Route]) -> Json:
    schemas: Json = {}

    def schema_of(kind: object) -> Json:
        (schema,), components = msgspec.json.schema_components([kind], ref_template=_REF)
        schemas.update(components)
        return schema

    def content(kind: object, media_type: str = JSON) -> Json:
        if kind is bytes:
            return {"content": {media_type: {}}}
        schema = schema_of(kind)
        if media_type == EVENT_STREAM:
            data = {"type": "string", "contentMediaType": JSON, "contentSchema": {"anyOf": [schema, {"const": {}}]}}
            schema = {"type": "object", "properties": {"data": data, "event": _TEXT, "id": _TEXT}}
        return {"content": {media_type: {"schema": schema}}}

    def parameters(route: Route) -> list[Json]:
        schema_of(route.query)
        query, in_path = schemas.pop(route.query.__name__), re.findall(r"{(\w+)}", route.path)
        return [
            {
                "name": name,
                "in": "path" if name in in_path else "query",
                "required": name in query["required"],
                # A parameter is left out, and is never null.
                "schema": next(each for each in schema.get("anyOf", [schema]) if each != {"type": "null"}),
            }
            for name, schema in query["properties"].items()
        ]

    paths: dict[str, Json] = {}
    for route in routes:
        answer = "The answer." if route.media_type == JSON else "The answer. In a stream, the schema is of each item."
        responses = {
            "200": {"description": answer, **content(route.response, route.media_type)},
            **({"304": {"description": "It is still what If-None-Match names."}} if route.has_etag else {}),
            "default": {"description": "The request was refused, or Redis is unreachable.", **content(RefusedRequest)},
        }
        paths.setdefault(route.path, {})[route.method.lower()] = {
            "operationId": route.name,
            "description": inspect.cleandoc(route.description),
            "parameters": parameters(route),
            **({"requestBody": {"required": True, **content(route.body)}} if route.body else {}),
            "responses": responses,
        }
    for entries in ("call", "submit"):  # they are decoded one by one, so that a bad one costs no other
        schemas["Batch"]["properties"][entries]["items"] = {"$ref": _REF.format(name=NewCall.__name__)}
    for schema in schemas.values():  # a Python class's docstring goes on to its arguments and attributes
        if "description" in schema:
            schema["description"] = re.split(r"\s+(?:Attributes|Example):\n", schema["description"])[0]
    return {
        "openapi": "3.1.0",
        "info": {"title": "toolq", "version": "1", "description": "Runs MCP tool calls as durable jobs."},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}],
    }
