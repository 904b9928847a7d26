"""The HTTP routes."""

import asyncio
import time

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from baton.api import requests
from baton.api.admission import ServedModel, admit_chat, admit_completion
from baton.api.answer import Answer
from baton.api.replies import ChatShape, CompletionShape, Json, Shape
from baton.api.responses import AnswerResponse, JsonResponse, error_response
from baton.api.status import Cluster, RecentRequests
from baton.protocol.errors import RequestError
from baton.protocol.sequence import Sequence
from baton.router.dispatcher import Dispatcher
from baton.text.detokenizer import Detokenizer

_BODY_SECONDS = 60.0


class _Routes:
    def __init__(self, model: ServedModel, dispatcher: Dispatcher, cluster: Cluster) -> None:
        self._model = model
        self._dispatcher = dispatcher
        self._cluster = cluster
        self._recent = RecentRequests()
        self._created = int(time.time())

    async def completions(self, http: Request) -> Response:
        request = requests.parse(
            await _read_body(http), requests.Completion, self._model.max_length
        )
        sequence = await admit_completion(self._model, request)
        detokenizer = Detokenizer(self._model.tokenizer, sequence.prompt)
        return self._answer(request, sequence, detokenizer, CompletionShape(self._model))

    async def chat(self, http: Request) -> Response:
        request = requests.parse(await _read_body(http), requests.Chat, self._model.max_length)
        sequence = await admit_chat(self._model, request)
        detokenizer = Detokenizer(self._model.tokenizer)
        return self._answer(request, sequence, detokenizer, ChatShape(self._model))

    async def models(self, _: Request) -> Response:
        return JsonResponse({"object": "list", "data": [self._card()]})

    async def health(self, _: Request) -> Response:
        return JsonResponse({"status": "ok"})

    async def ready(self, _: Request) -> Response:
        if not self._cluster.ready:
            raise RequestError("workers are still starting", status=503)
        return JsonResponse({"status": "ready"})

    async def cluster(self, _: Request) -> Response:
        return JsonResponse({"workers": await self._cluster.workers()})

    async def request(self, http: Request) -> Response:
        if (record := self._recent.describe(http.path_params["id"])) is None:
            raise RequestError("no recent request has this id", status=404, param="id")
        return JsonResponse(record)

    def _card(self) -> Json:
        return {
            "id": self._model.name,
            "object": "model",
            "created": self._created,
            "owned_by": "baton",
            "max_model_len": self._model.max_length,
        }

    def _answer(
        self,
        request: requests.Generation,
        sequence: Sequence,
        detokenizer: Detokenizer,
        shape: Shape,
    ) -> Response:
        stream = self._dispatcher.submit([[sequence]])
        self._recent.add(shape.id, stream.relays[0].arrived, stream.relays[0].legs)
        answer = Answer(stream, detokenizer, request.stops())
        return AnswerResponse(
            request, answer, shape, sequence.length, lambda: self._dispatcher.abort(stream)
        )


async def _read_body(http: Request) -> bytes:
    too_large = RequestError(f"the body exceeds {requests.MAX_BODY_BYTES} bytes", status=413)
    if int(http.headers.get("content-length", 0)) > requests.MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in http.stream():
                body += part
                if len(body) > requests.MAX_BODY_BYTES:
                    raise too_large
    except (ClientDisconnect, TimeoutError) as error:
        raise RequestError("the body did not arrive whole", status=408) from error
    return bytes(body)


async def _on_error(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(error.detail, status=error.status_code)
    if not isinstance(error, RequestError):
        error = RequestError("internal error; the server's log has the details", status=500)
    return error_response(error)


def build_app(model: ServedModel, dispatcher: Dispatcher, cluster: Cluster) -> Starlette:
    routes = _Routes(model, dispatcher, cluster)
    return Starlette(
        routes=[
            Route("/v1/completions", routes.completions, methods=["POST"]),
            Route("/v1/chat/completions", routes.chat, methods=["POST"]),
            Route("/v1/models", routes.models),
            Route("/health", routes.health),
            Route("/ready", routes.ready),
            Route("/cluster", routes.cluster),
            Route("/cluster/requests/{id}", routes.request),
        ],
        exception_handlers=dict.fromkeys([RequestError, HTTPException, Exception], _on_error),
    )
