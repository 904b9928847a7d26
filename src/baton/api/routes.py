"""Builds the HTTP app, and handles the inference routes.

A request's body is parsed here. `Service.start` admits the request (frontend/admission.py) and
submits it to the router, and `OutputResponse` (sse.py) sends the reply.
"""

from collections.abc import Awaitable, Callable
from functools import cache, partial
from importlib.metadata import version
from typing import Literal

from msgspec import Struct
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from baton.api import dashboard, openapi
from baton.api.admin import control, overview, status
from baton.api.auth import context_of
from baton.api.body import read_fields
from baton.api.openapi import Operation
from baton.api.sse import JsonResponse, OutputResponse, error_response, unless_disconnected
from baton.errors import RequestError
from baton.frontend import parsing
from baton.frontend.anthropic.reply import MessagesResponse
from baton.frontend.anthropic.request import CountTokensRequest, MessagesRequest, TokenCount
from baton.frontend.openai.chat import ChatCompletion, ChatRequest
from baton.frontend.openai.completions import CompletionRequest, TextCompletion
from baton.frontend.openai.embeddings import EmbeddingRequest, Embeddings
from baton.frontend.openai.responses import ResponsesRequest
from baton.frontend.openai.responses_output import ResponsesResponse
from baton.frontend.openai.tokenize import Detokenized, DetokenizeRequest, TokenizeRequest, Tokens
from baton.frontend.requests import GenerationRequest
from baton.frontend.service import AnyRequest, Service, TokenRequest, new_id
from baton.telemetry.status import Cluster


class ModelCard(Struct):
    id: str
    created: int
    max_model_len: int
    object: Literal["model"] = "model"
    owned_by: str = "baton"


class ModelList(Struct):
    data: list[ModelCard]
    object: Literal["list"] = "list"


class Status(Struct):
    status: str


class Version(Struct):
    version: str


def _inference_operations(service: Service) -> list[Operation]:
    async def fields(http: Request) -> dict[str, object]:
        file_bytes = service.intake.limits.bytes if service.intake else 0
        return await read_fields(http, service.model.max_length, file_bytes)

    async def generate(kind: type[AnyRequest], http: Request) -> Response:
        context = context_of(http)
        try:
            request = parsing.convert(await fields(http), kind)
        except RequestError as error:
            service.refused(error, new_id(kind.prefix), context)
            raise
        output = await unless_disconnected(service.start(request, context), http.receive)
        stream = isinstance(request, GenerationRequest) and bool(request.stream)
        return OutputResponse(service, request.writer(service.model, output), stream=stream)

    async def tokenize(kind: type[TokenRequest], http: Request) -> Response:
        context, request = context_of(http), parsing.convert(await fields(http), kind)
        service.model.check_name(request.model)

        async def reply() -> Response:
            work = partial(request.reply, service.model, await service.read_media(request, context))
            return await service.in_thread(context, lambda: JsonResponse(work()))

        return await unless_disconnected(reply(), http.receive)

    routes: list[tuple[str, str, Callable[..., Awaitable[Response]], type, type]] = [
        ("/v1/completions", "Continue a text", generate, CompletionRequest, TextCompletion),
        ("/v1/chat/completions", "Answer a conversation", generate, ChatRequest, ChatCompletion),
        ("/v1/responses", "Answer, storing nothing", generate, ResponsesRequest, ResponsesResponse),
        ("/v1/messages", "Answer, in Anthropic's API", generate, MessagesRequest, MessagesResponse),
        ("/v1/messages/count_tokens", "Count a prompt", tokenize, CountTokensRequest, TokenCount),
        ("/v1/embeddings", "Embed texts", generate, EmbeddingRequest, Embeddings),
        ("/tokenize", "Token ids of a text or a conversation", tokenize, TokenizeRequest, Tokens),
        ("/detokenize", "The text of token ids", tokenize, DetokenizeRequest, Detokenized),
    ]
    return [
        Operation("POST", path, summary, partial(handler, request), reply, request)
        for path, summary, handler, request, reply in routes
    ]


def _info_operations(service: Service, cluster: Cluster, created: int) -> list[Operation]:
    async def models(http: Request) -> ModelCard | ModelList:
        model = service.model
        model.check_name(name := http.path_params.get("name"))
        card = partial(ModelCard, created=created, max_model_len=model.max_length)
        return card(name) if name else ModelList(list(map(card, model.names)))

    async def health(_: Request) -> Status:
        return Status("ok")

    async def ready(_: Request) -> Status:
        if reason := await cluster.unready():
            raise RequestError(reason, status=503)
        return Status("ready")

    async def own_version(_: Request) -> Version:
        return Version(version("baton-serve"))

    return [
        Operation("GET", "/v1/models", "The model, under each of its names", models, ModelList),
        Operation("GET", "/v1/models/{name:path}", "The model", models, ModelCard),
        Operation("GET", "/health", "The frontend is running", health, Status),
        Operation("GET", "/ready", "Requests can be served", ready, Status),
        Operation("GET", "/version", "Baton's version", own_version, Version),
    ]


async def _respond(operation: Operation, http: Request) -> Response:
    reply = await operation.handler(http)
    return reply if isinstance(reply, Response) else JsonResponse(reply)


async def _on_error(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        refusal = RequestError(error.detail, status=error.status_code)
        return error_response(refusal, http.scope, error.headers)
    if not isinstance(error, RequestError):
        error = RequestError("internal error; the server's log has the details", status=500)
    return error_response(error, http.scope)


def build_app(
    service: Service,
    cluster: Cluster,
    created: int,
    targets: overview.Targets,
    *,
    passthrough: bool = False,
) -> Starlette:
    operations = [
        *_inference_operations(service),
        *_info_operations(service, cluster, created),
        *status.operations(cluster),
        *control.operations(cluster, adapters=passthrough),
        *overview.operations(service, cluster, targets, passthrough=passthrough),
    ]
    if passthrough:
        from baton.api.passthrough.routes import operations as forwarded

        # A forwarded route replaces Baton's route of the same path.
        by_path = {(op.method, op.path): op for op in operations + forwarded(service)}
        operations = list(by_path.values())
    description = cache(lambda: openapi.describe(operations))

    async def describe(_: Request) -> Response:
        return JsonResponse(description())

    routes = [Route(op.path, partial(_respond, op), methods=[op.method]) for op in operations]
    return Starlette(
        routes=[*routes, Route("/openapi.json", describe), *dashboard.routes()],
        exception_handlers=dict.fromkeys([RequestError, HTTPException, Exception], _on_error),
    )
