"""Builds the HTTP app, and handles the inference routes.

A request's body is parsed here. `Services.start` finds its model, admits it (frontend/admission.py)
and submits it to the router, and `OutputResponse` (sse.py) sends the reply. Streams whose
events have ids go through resuming.py.
"""

from collections.abc import Awaitable, Callable, Sequence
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
from baton.api.admin import control, overview, status, weights
from baton.api.auth import context_of
from baton.api.body import read_fields
from baton.api.openapi import Operation
from baton.api.resuming import read_attempt, start_stream
from baton.api.sse import JsonResponse, OutputResponse, error_response, unless_disconnected
from baton.errors import RequestError
from baton.frontend import parsing
from baton.frontend.anthropic.reply import MessagesResponse
from baton.frontend.anthropic.request import CountTokensRequest, MessagesRequest, TokenCount
from baton.frontend.openai.chat import ChatCompletion, ChatRequest
from baton.frontend.openai.completions import CompletionRequest, TextCompletion
from baton.frontend.openai.tokenize import Detokenized, DetokenizeRequest, TokenizeRequest, Tokens
from baton.frontend.pooling.classification import Classifications, ClassifyRequest
from baton.frontend.pooling.embeddings import EmbeddingRequest, Embeddings
from baton.frontend.pooling.scoring import Ranking, RerankRequest, ScoreRequest, Scores
from baton.frontend.requests import GenerationRequest, Task
from baton.frontend.service import AnyRequest, Service, TokenRequest, new_id
from baton.frontend.services import Services
from baton.telemetry.status import Cluster

_RERANK = ("/v1/rerank", "/rerank", "/v2/rerank")
_SCORE = ("/score", "/v1/score")


class ModelCard(Struct):
    id: str
    created: int
    max_model_len: int
    parent: str | None  # an adapter's model
    task: Task  # what it is made for
    object: Literal["model"] = "model"
    owned_by: str = "baton"


class ModelList(Struct):
    data: list[ModelCard]
    object: Literal["list"] = "list"


class Status(Struct):
    status: str


class Version(Struct):
    version: str


def _inference_operations(services: Services) -> list[Operation]:
    async def fields(http: Request) -> dict[str, object]:
        # The body names its model, so it gets the largest limits of any model.
        file_bytes = max(each.intake.limits.bytes if each.intake else 0 for each in services)
        return await read_fields(http, services.max_length, file_bytes)

    async def generate(kind: type[AnyRequest], http: Request) -> Response:
        context, given = context_of(http), {}
        try:
            request = parsing.convert(given := await fields(http), kind)
            attempt = await read_attempt(services, http, request, given, context)
        except RequestError as error:
            services.refused(error, str(given.get("model")), new_id(kind.prefix), context)
            raise
        if attempt:
            return await unless_disconnected(
                start_stream(services, request, context, attempt), http.receive
            )
        service, output = await unless_disconnected(services.start(request, context), http.receive)
        stream = isinstance(request, GenerationRequest) and bool(request.stream)
        return OutputResponse(service, request.writer(service.model, output), stream=stream)

    async def tokenize(kind: type[TokenRequest], http: Request) -> Response:
        context, request = context_of(http), parsing.convert(await fields(http), kind)

        async def reply() -> Response:
            service = await services.find(request.model, None)
            with service.in_use():
                items = await service.read_media(request, context)
                work = partial(request.reply, service.model, items)
                return await service.in_thread(context, lambda: JsonResponse(work()))

        return await unless_disconnected(reply(), http.receive)

    routes: list[tuple[str, str, Callable[..., Awaitable[Response]], type, type]] = [
        ("/v1/completions", "Continue a text", generate, CompletionRequest, TextCompletion),
        ("/v1/chat/completions", "Answer a conversation", generate, ChatRequest, ChatCompletion),
        ("/v1/messages", "Answer, in Anthropic's API", generate, MessagesRequest, MessagesResponse),
        ("/v1/messages/count_tokens", "Count a prompt", tokenize, CountTokensRequest, TokenCount),
        ("/v1/embeddings", "Embed texts", generate, EmbeddingRequest, Embeddings),
        *(
            (path, "Sort documents by relevance", generate, RerankRequest, Ranking)
            for path in _RERANK
        ),
        *((path, "Score pairs of texts", generate, ScoreRequest, Scores) for path in _SCORE),
        ("/classify", "Classify texts", generate, ClassifyRequest, Classifications),
        ("/tokenize", "Token ids of a text or a conversation", tokenize, TokenizeRequest, Tokens),
        ("/detokenize", "The text of token ids", tokenize, DetokenizeRequest, Detokenized),
    ]
    return [
        Operation("POST", path, summary, partial(handler, request), reply, request)
        for path, summary, handler, request, reply in routes
    ]


def _info_operations(services: Services, cluster: Cluster, created: int) -> list[Operation]:
    def card(service: Service, name: str) -> ModelCard:
        parent = service.name if name in service.adapters else None
        return ModelCard(name, created, service.model.max_length, parent, service.model.main_task)

    async def models(http: Request) -> ModelCard | ModelList:
        if name := http.path_params.get("name"):
            return card(services.named(name), name)
        cards = [card(service, name) for service in services for name in service.model.names]
        return ModelList(cards + [card(each, name) for each in services for name in each.adapters])

    async def health(_: Request) -> Status:
        return Status("ok")

    async def ready(_: Request) -> Status:
        if reason := await cluster.unready():
            raise RequestError(reason, status=503)
        return Status("ready")

    async def own_version(_: Request) -> Version:
        return Version(version("baton-serve"))

    return [
        Operation("GET", "/v1/models", "Every model's names, and the adapters", models, ModelList),
        Operation("GET", "/v1/models/{name:path}", "One model or adapter", models, ModelCard),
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
    services: Services,
    cluster: Cluster,
    created: int,
    *,
    passthrough: bool = False,
    extra: Sequence[Operation] = (),
) -> Starlette:
    operations = [
        *_inference_operations(services),
        *_info_operations(services, cluster, created),
        *status.operations(cluster),
        *control.operations(services, cluster, passthrough=passthrough),
        *weights.operations(cluster, passthrough=passthrough),
        *overview.operations(services, cluster, passthrough=passthrough),
        *extra,
    ]
    operations = list({(op.method, op.path): op for op in operations}.values())
    if passthrough:
        from baton.api.passthrough.routes import operations as forwarded

        # A forwarded route replaces Baton's route of the same path.
        by_path = {(op.method, op.path): op for op in operations + forwarded(services.first)}
        operations = list(by_path.values())
    description = cache(lambda: openapi.describe(operations))

    async def describe(_: Request) -> Response:
        return JsonResponse(description())

    routes = [Route(op.path, partial(_respond, op), methods=[op.method]) for op in operations]
    return Starlette(
        routes=[*routes, Route("/openapi.json", describe), *dashboard.routes()],
        exception_handlers=dict.fromkeys([RequestError, HTTPException, Exception], _on_error),
    )
