"""The routes that show the workers, a request's legs and the metrics, or abort a request."""

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from baton.api.auth import context_of
from baton.api.openapi import Operation
from baton.errors import RequestError
from baton.telemetry.metrics import CONTENT_TYPE
from baton.telemetry.status import Cluster, FrontendStatus, RequestStatus, Workers


class Processes(Workers):
    frontends: list[FrontendStatus]


class Aborted(Struct):
    aborted: list[str]


def operations(cluster: Cluster) -> list[Operation]:
    async def processes(_: Request) -> Processes:
        return Processes(list(await cluster.workers()), await cluster.frontends())

    async def legs(http: Request) -> RequestStatus:
        if not (status := await cluster.describe(http.path_params["id"], context_of(http).user)):
            raise RequestError("no recent request has this id", status=404, param="id")
        return status

    async def abort(http: Request) -> Aborted:
        if not (aborted := await cluster.abort(http.path_params["id"], context_of(http).user)):
            raise RequestError("no running request has this id", status=404, param="id")
        return Aborted(aborted)

    async def metrics(_: Request) -> Response:
        return Response(await cluster.scrape(), media_type=CONTENT_TYPE)

    request = "/cluster/requests/{id:path}"
    return [
        Operation("GET", "/cluster", "The workers and frontends", processes, Processes),
        Operation("GET", request, "A recent request's legs", legs, RequestStatus),
        Operation("DELETE", request, "Abort a request", abort, Aborted),
        Operation("GET", "/metrics", "For Prometheus", metrics, str, None, "text/plain"),
    ]
