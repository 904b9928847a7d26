"""The HTTP routes."""

from collections.abc import Callable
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
from baton.api.admin import control, overview, vllm
from baton.api.auth import context_of
from baton.api.body import read_fields
from baton.api.openapi import Operation
from baton.api.sse import JsonResponse, OutputResponse, error_response, unless_left
from baton.errors import RequestError
from baton.frontend import parsing
from baton.frontend.admission import ServedModel
from baton.frontend.openai import response_replies
from baton.frontend.openai.chat import ChatRequest
from baton.frontend.openai.chat_replies import ChatCompletion
from baton.frontend.openai.completions import CompletionRequest, TextCompletion
from baton.frontend.openai.embeddings import EmbeddingRequest, Embeddings
from baton.frontend.openai.responses import ResponsesRequest
from baton.frontend.openai.tokenize import Detokenized, DetokenizeRequest, TokenizeRequest, Tokens
from baton.frontend.requests import GenerationRequest
from baton.frontend.service import AnyRequest, Service, new_id
from baton.telemetry import metrics
from baton.telemetry.status import Cluster, RequestStatus, Workers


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


class Aborted(Struct):
    aborted: list[str]


class Reset(Struct):
    success: bool


class _Routes:
    def __init__(self, service: Service, cluster: Cluster, created: int) -> None:
        self._service = service
        self._cluster = cluster
        self._created = created

    @property
    def _model(self) -> ServedModel:
        return self._service.model

    def operations(self) -> list[Operation]:
        work: list[tuple[str, str, type[AnyRequest], type]] = [
            ("/v1/completions", "Continue a text", CompletionRequest, TextCompletion),
            ("/v1/chat/completions", "Answer a conversation", ChatRequest, ChatCompletion),
            (
                "/v1/responses",
                "Answer, keeping no state",
                ResponsesRequest,
                response_replies.Response,
            ),
            ("/v1/embeddings", "Embed texts", EmbeddingRequest, Embeddings),
        ]
        text: list[tuple[str, str, type[TokenizeRequest | DetokenizeRequest], type]] = [
            ("/tokenize", "Token ids of a text or a conversation", TokenizeRequest, Tokens),
            ("/detokenize", "The text of token ids", DetokenizeRequest, Detokenized),
        ]
        request = "/cluster/requests/{id:path}"
        return [
            *(Operation("POST", p, s, partial(self._work, ask), to, ask) for p, s, ask, to in work),
            *(Operation("POST", p, s, partial(self._text, ask), to, ask) for p, s, ask, to in text),
            Operation("GET", "/v1/models", "The model, by each name", self._models, ModelList),
            Operation("GET", "/v1/models/{name:path}", "The model", self._one_model, ModelCard),
            Operation("GET", "/health", "The frontend lives", self._health, Status),
            Operation("GET", "/ready", "Requests can be served", self._ready, Status),
            Operation("GET", "/version", "Baton's version", self._version, Version),
            Operation("GET", "/cluster", "The workers", self._workers, Workers),
            Operation("GET", request, "A recent request's legs", self._legs, RequestStatus),
            Operation("DELETE", request, "Abort a request", self._abort, Aborted),
            Operation("GET", "/metrics", "For Prometheus", self._metrics, str, None, "text/plain"),
            *(
                Operation("POST", path, "Forget every cached prefix", self._reset, Reset)
                for path in ("/reset_prefix_cache", "/clear_kv_blocks")
            ),
            Operation("POST", "/reset_mm_cache", "Forget cached media", self._reset_media, Reset),
        ]

    async def _work(self, kind: type[AnyRequest], http: Request) -> Response:
        context = context_of(http)
        try:
            request = parsing.convert(await self._fields(http), kind)
        except RequestError as error:
            self._service.refused(error, new_id(kind.prefix), context)
            raise
        starting = self._service.start(request, context)
        answer = await unless_left(starting, http.receive)
        stream = isinstance(request, GenerationRequest) and bool(request.stream)
        writer, release = (
            request.writer(self._model, answer),
            partial(self._service.release, answer),
        )
        return OutputResponse(writer, release, self._service.replies, context.user, stream=stream)

    async def _text(
        self, kind: type[TokenizeRequest | DetokenizeRequest], http: Request
    ) -> Response:
        service, context = self._service, context_of(http)
        request = parsing.convert(await self._fields(http), kind)
        self._model.check_name(request.model)

        async def reply() -> Response:
            if isinstance(request, DetokenizeRequest):
                work: Callable[[], Struct] = partial(request.reply, self._model)
            else:
                items = await service.read_media(request, context)
                work = partial(request.reply, self._model, items)
            return await service.in_thread(context, lambda: JsonResponse(work()))

        return await unless_left(reply(), http.receive)

    async def _fields(self, http: Request) -> dict[str, object]:
        file_bytes = self._service.intake.limits.bytes if self._service.intake else 0
        return await read_fields(http, self._model.max_length, file_bytes)

    async def _models(self, _: Request) -> Response:
        return JsonResponse(ModelList(list(map(self._card, self._model.names))))

    async def _one_model(self, http: Request) -> Response:
        self._model.check_name(name := http.path_params["name"])
        return JsonResponse(self._card(name)) if name else await self._models(http)

    def _card(self, name: str) -> ModelCard:
        return ModelCard(name, self._created, self._model.max_length)

    async def _health(self, _: Request) -> Response:
        return JsonResponse(Status("ok"))

    async def _ready(self, _: Request) -> Response:
        if reason := await self._cluster.unready():
            raise RequestError(reason, status=503)
        return JsonResponse(Status("ready"))

    async def _version(self, _: Request) -> Response:
        return JsonResponse(Version(version("baton-serve")))

    async def _metrics(self, _: Request) -> Response:
        return Response(await self._cluster.scrape(), media_type=metrics.CONTENT_TYPE)

    async def _reset(self, _: Request) -> Response:
        await self._cluster.clear_caches()
        return JsonResponse(Reset(success=True))

    async def _reset_media(self, _: Request) -> Response:
        await self._cluster.clear_media()
        return JsonResponse(Reset(success=True))

    async def _workers(self, _: Request) -> Response:
        return JsonResponse(Workers(list(await self._cluster.workers())))

    async def _legs(self, http: Request) -> Response:
        name, user = http.path_params["id"], context_of(http).user
        if (record := await self._cluster.describe(name, user)) is None:
            raise RequestError("no recent request has this id", status=404, param="id")
        return JsonResponse(record)

    async def _abort(self, http: Request) -> Response:
        name, user = http.path_params["id"], context_of(http).user
        if not (aborted := await self._cluster.abort(name, user)):
            raise RequestError("no running request has this id", status=404, param="id")
        return JsonResponse(Aborted(aborted))


async def _on_error(_: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        headers |= error.headers or {}
        error = RequestError(error.detail, status=error.status_code)
    if not isinstance(error, RequestError):
        error = RequestError("internal error; the server's log has the details", status=500)
    response = error_response(error)
    response.headers.update(headers)
    return response


def build_app(
    service: Service,
    cluster: Cluster,
    created: int,
    targets: overview.Targets,
    *,
    passthrough: bool = False,
) -> Starlette:
    operations = [
        *_Routes(service, cluster, created).operations(),
        *control.operations(cluster),
        *overview.operations(service, cluster, targets, passthrough=passthrough),
        *vllm.operations(cluster, adapters=passthrough),
    ]
    if passthrough:
        from baton.api.passthrough.routes import operations as passed

        # These take the place of Baton's own.
        operations = list(
            {(op.method, op.path): op for op in operations + passed(service)}.values()
        )
    description = cache(lambda: openapi.describe(operations))

    async def describe(_: Request) -> Response:
        return JsonResponse(description())

    return Starlette(
        routes=[
            *(Route(op.path, op.handler, methods=[op.method]) for op in operations),
            Route("/openapi.json", describe),
            *dashboard.routes(),
        ],
        exception_handlers=dict.fromkeys([RequestError, HTTPException, Exception], _on_error),
    )
