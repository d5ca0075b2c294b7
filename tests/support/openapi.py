"""An HTTP client that holds every exchange with /v1 against the gateway's own OpenAPI description."""

import json
import re

import httpx2
import jsonschema_rs

from tests.support.waiting import PATIENCE


class DescribedApi(httpx2.Client):
    def __init__(self, url, token=None):
        headers = {"authorization": f"Bearer {token}"} if token else {}
        super().__init__(base_url=f"{url}/v1", headers=headers, timeout=PATIENCE, trust_env=False)
        self.description = super().request("GET", "openapi.json").json()
        self.succeeded = set()  # the operations that have answered 200

    @property
    def operations(self):
        return {
            each["operationId"]: (method, path)
            for path, methods in self.description["paths"].items()
            for method, each in methods.items()
        }

    def request(self, method, url, **options):
        response = super().request(method, url, **options)
        operation = self._operation(response.request)
        responses = operation["responses"]
        described = responses[str(response.status_code) if response.status_code < 400 else "default"]
        if response.status_code == 304:
            return response
        media_type = response.headers["content-type"]
        if schema := described["content"][media_type].get("schema"):
            if media_type == "text/event-stream":
                schema = schema["properties"]["data"]["contentSchema"]
            for item in items_of(response):
                self._validate(item, schema)
        if response.status_code == 200:
            self.succeeded.add(operation["operationId"])
            declared = {each["name"] for each in operation["parameters"] if each["in"] == "query"}
            assert set(response.request.url.params) <= declared
            if "requestBody" in operation:
                schema = operation["requestBody"]["content"]["application/json"]["schema"]
                self._validate(json.loads(response.request.content), schema)
        return response

    def _operation(self, request):
        [methods] = [
            methods
            for path, methods in self.description["paths"].items()
            if re.fullmatch(re.sub(r"{\w+}", "[^/]+", path), request.url.raw_path.decode().partition("?")[0])
        ]
        return methods[request.method.lower()]

    def _validate(self, value, schema):
        jsonschema_rs.validate(schema | {"components": _closed(self.description["components"])}, value)


def _closed(components):
    """The description allows new fields in a response. Here, one that it leaves out is a fault."""
    schemas = components["schemas"].items()
    return {"schemas": {name: each | {"additionalProperties": False} for name, each in schemas}}


def items_of(response):
    """The JSON values in a response: one, or those of a stream."""
    match response.headers["content-type"]:
        case "application/jsonl":
            return [json.loads(line) for line in response.text.split("\n") if line]
        case "text/event-stream":
            return [event.json() for event in httpx2.EventSource(response) if event.data and event.event != "end"]
        case _:
            return [response.json()]
