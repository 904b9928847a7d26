"""The OpenAPI description, made from the types that the routes read and write."""

import re
from collections.abc import Awaitable, Callable, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec
from starlette.requests import Request

from baton.api.auth import OPEN_PATHS
from baton.frontend.anthropic.errors import MessagesError, is_messages_route
from baton.frontend.openai.common import Error, Json
from baton.frontend.requests import GenerationRequest


class Operation(NamedTuple):
    """One route: what handles it, and how /openapi.json describes it."""

    method: str
    path: str
    summary: str
    handler: Callable[[Request], Awaitable[object]]  # returns a `Response`, or a value for JSON
    reply: Any
    request: Any = None
    media_type: str = "application/json"  # of the reply
    query: tuple[str, ...] = ()  # the names of optional query parameters


def describe(operations: Sequence[Operation]) -> Json:
    bodies = (kind for op in operations for kind in (op.request, op.reply) if kind)
    types = [Error, MessagesError, *dict.fromkeys(bodies)]
    schemas, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    content = {
        kind: {"application/json": {"schema": schema}}
        for kind, schema in zip(types, schemas, strict=True)
    }
    paths: dict[str, Json] = {}
    for op in operations:
        path = op.path.replace(":path}", "}")
        replies = {op.media_type: content[op.reply]["application/json"]}
        if op.request and issubclass(op.request, GenerationRequest):
            replies["text/event-stream"] = {}
        error = MessagesError if is_messages_route(path) else Error
        entry: Json = {
            "summary": op.summary,
            "parameters": [
                {"name": name, "in": at, "required": at == "path", "schema": {"type": "string"}}
                for at, names in [("path", re.findall(r"{(\w+)}", path)), ("query", op.query)]
                for name in names
            ],
            "responses": {
                "200": {"description": op.summary, "content": replies},
                "default": {"description": "An error", "content": content[error]},
            },
            "security": [] if path in OPEN_PATHS else [{"key": []}, {"x-api-key": []}, {}],
        }
        if op.request:
            entry["requestBody"] = {"required": True, "content": content[op.request]}
        paths.setdefault(path, {})[op.method.lower()] = entry
    key = {"type": "http", "scheme": "bearer", "description": "Needed only with --api-key"}
    header = {"type": "apiKey", "in": "header", "name": "x-api-key", "description": "The same key"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": version("baton-serve")},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"key": key, "x-api-key": header}},
    }
