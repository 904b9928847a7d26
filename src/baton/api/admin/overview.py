"""The routes that the dashboard polls, beside /cluster. None shows a prompt or an answer."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from baton.api.openapi import Operation
from baton.api.sse import JsonResponse
from baton.errors import SHUTTING_DOWN, RequestError
from baton.frontend import parsing
from baton.frontend.admission import ServedModel
from baton.frontend.openai.tokenize import TokenizeRequest
from baton.frontend.service import Service
from baton.protocol.workers import Role
from baton.router.worker_state import Cause
from baton.telemetry.history import FLOW_SECONDS
from baton.telemetry.status import Cluster, Departure, Flow, RequestSummary

Task = Literal["chat", "completion", "embedding"]

_LISTED_FLOWS = 256


class Targets(Struct, frozen=True):
    ttft_ms: float | None = None
    gap_ms: float | None = None


class Histogram(Struct):
    bounds_ms: list[float]
    counts: list[int]  # up to each bound, and then in all
    sum_ms: float


class Overview(Struct):
    model: str
    max_model_len: int
    task: Task
    passthrough: bool
    targets: Targets
    pools: dict[Role, int]
    ttft: Histogram
    gap: Histogram
    tokens: dict[str, int]
    requests: dict[str, int]
    flow_seconds: int
    flows: list[Flow]
    departures: list[Departure]
    unready: str | None  # why requests should not be sent now
    closing: bool


class Requests(Struct):
    requests: list[RequestSummary]


def operations(
    service: Service, cluster: Cluster, targets: Targets, *, passthrough: bool
) -> list[Operation]:
    known: tuple[ServedModel, Task] | None = None

    async def overview(_: Request) -> Response:
        nonlocal known
        model = service.model
        if not known or known[0] is not model:
            known = model, await asyncio.to_thread(_task, model)
        stats, unready = await asyncio.gather(cluster.stats(), cluster.unready())
        counts = stats.totals.counts
        return JsonResponse(
            Overview(
                model=model.names[0],
                max_model_len=model.max_length,
                task=known[1],
                passthrough=passthrough,
                targets=targets,
                pools=stats.pools,
                ttft=_histogram(counts["baton:time_to_first_token_seconds"]),
                gap=_histogram(counts["baton:inter_token_latency_seconds"]),
                tokens={name: int(count) for name, count in counts["tokens"].items()},
                requests={name: int(count) for name, count in counts["requests"].items()},
                flow_seconds=FLOW_SECONDS,
                flows=_busiest(stats.flows),
                departures=service.departures.departures(),
                unready=unready,
                closing=unready == SHUTTING_DOWN,
            )
        )

    async def requests(http: Request) -> Response:
        return JsonResponse(Requests(await cluster.search(http.query_params.get("search", ""))))

    return [
        Operation("GET", "/cluster/overview", "Targets, totals and hand-offs", overview, Overview),
        Operation(
            "GET", "/cluster/requests", "The latest requests", requests, Requests, query=("search",)
        ),
    ]


def _task(model: ServedModel) -> Task:
    if not model.generates:
        return "embedding"
    greeting = parsing.convert(
        {"messages": [{"role": "user", "content": "Hello"}]}, TokenizeRequest
    )
    try:
        greeting.reply(model, {})
    except RequestError:
        return "completion"
    return "chat"


def _histogram(figures: Mapping[str, float]) -> Histogram:
    edges = sorted(figures.keys() - {"sum"}, key=float)
    bounds = [1000 * float(edge) for edge in edges[:-1]]
    return Histogram(bounds, [int(figures[edge]) for edge in edges], 1000 * figures["sum"])


def _busiest(flows: list[Flow]) -> list[Flow]:
    total = Counter[tuple[str, str, Cause]]()
    for flow in flows:
        total[flow.source, flow.target, flow.cause] += flow.count
    return [Flow(*way, count) for way, count in total.most_common(_LISTED_FLOWS)]
