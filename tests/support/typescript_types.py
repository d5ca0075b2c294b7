"""Turns the gateway's OpenAPI description into client-ts/src/api.ts. `make schema` runs it."""

import json

from tests.support.harness import ROOT
from toolq_core.errors import ToolqError
from toolq_gateway.api.app import ROUTES
from toolq_gateway.api.openapi import describe_routes

TYPES_FILE = ROOT / "client-ts/src/api.ts"
# The types that the package uses. Those that they refer to come with them.
ROOTS = ["Answers", "Applied", "Batch", "BatchLine", "CallStatus", "RefusedRequest", "ListedTools"]
ROOTS += ["ListedAccounts", "NewLink", "HeldCalls", "Decided", "NewDecision", "FoundTools", "Forecast"]
RENAMED = {"Error": "ApiError"}
PLAIN = {"string": "string", "integer": "number", "number": "number", "boolean": "boolean", "null": "null"}


def typescript_types(description):
    schemas, names = description["components"]["schemas"], list(ROOTS)

    def type_of(schema):
        match schema:
            case {"$ref": reference}:
                name = reference.rpartition("/")[2]
                names.extend({name} - set(names))
                return RENAMED.get(name, name)
            case {"anyOf": options}:
                return " | ".join(map(type_of, options))
            case {"enum": values}:
                return " | ".join(map(json.dumps, values))
            case {"properties": properties}:
                fields = (field(name, each, name in schema["required"]) for name, each in properties.items())
                return "{\n" + "".join(fields) + "}"
            case {"type": "object"}:
                values = schema.get("additionalProperties")
                return f"Record<string, {type_of(values)}>" if values else "Json"
            case {"type": "array"}:
                return f"Array<{type_of(schema.get('items', {}))}>"
        return PLAIN[schema["type"]] if "type" in schema else "unknown"

    def field(name, schema, is_required):
        return f"  {name}: {type_of(schema)};\n" if is_required else f"  {name}?: {type_of(schema)} | undefined;\n"

    types = {name: type_of(schemas[name]) for name in names}  # `names` grows meanwhile
    codes = sorted({kind.code for kind in [ToolqError, *ToolqError.__subclasses__()]})
    return "\n".join(
        [
            "// The JSON of the gateway's /v1 routes. `make schema` writes this file from their OpenAPI description.\n",
            "export type Json = Record<string, unknown>;\n",
            "export type ErrorCode =" + "".join(f'\n  | "{code}"' for code in codes) + ";\n",
            *(f"export type {RENAMED.get(name, name)} = {types[name]};\n" for name in sorted(types)),
        ]
    )


if __name__ == "__main__":
    TYPES_FILE.write_text(typescript_types(describe_routes(ROUTES)))
