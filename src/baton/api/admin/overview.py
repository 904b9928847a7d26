"""The routes that the dashboard polls, in addition to /cluster. They show no prompt or output."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import Literal

from msgspec import Struct
from starlette.requests import Request

from baton.api.openapi import Operation
from baton.errors import SHUTTING_DOWN, RequestError
from baton.frontend.admission import ServedModel, render_prompt
from baton.frontend.service import Service
from baton.protocol.workers import Role
from baton.router.worker_state import Cause
from baton.telemetry.history import FLOW_SECONDS
from baton.telemetry.status import Cluster, Departure, Flow, RequestSummary
from baton.text.conversation import Conversation, Turn

Task = Literal["chat", "completion", "embedding"]

_LISTED_FLOWS = 256


class Targets(Struct, frozen=True):
    ttft_ms: float | None = None
    gap_ms: float | None = None


class Histogram(Struct):
    bounds_ms: list[float]
    counts: list[int]  # cumulative: one for each bound, and then the total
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
    async def overview(_: Request) -> Overview:
        model = service.model
        task = await asyncio.to_thread(_task, model)
        stats, unready = await asyncio.gather(cluster.stats(), cluster.unready())
        counts = stats.totals.counts
        return Overview(
            model=model.names[0],
            max_model_len=model.max_length,
            task=task,
            passthrough=passthrough,
            targets=targets,
            pools=stats.pools,
            ttft=_histogram(counts["baton:time_to_first_token_seconds"]),
            gap=_histogram(counts["baton:inter_token_latency_seconds"]),
            tokens={name: int(count) for name, count in counts["tokens"].items()},
            requests={name: int(count) for name, count in counts["requests"].items()},
            flow_seconds=FLOW_SECONDS,
            flows=_busiest(stats.flows),
            departures=service.tracker.departures.departures(),
            unready=unready,
            closing=unready == SHUTTING_DOWN,
        )

    async def requests(http: Request) -> Requests:
        return Requests(await cluster.search(http.query_params.get("search", "")))

    return [
        Operation("GET", "/cluster/overview", "Targets, totals and hand-offs", overview, Overview),
        Operation(
            "GET", "/cluster/requests", "The latest requests", requests, Requests, query=("search",)
        ),
    ]


@lru_cache(maxsize=1)
def _task(model: ServedModel) -> Task:
    """What the dashboard's chat box can ask of this model."""
    if not model.generates:
        return "embedding"
    try:
        render_prompt(model, Conversation(turns=[Turn("user", "Hello")]))
    except RequestError:
        return "completion"
    return "chat"


def _histogram(figures: Mapping[str, float]) -> Histogram:
    edges = sorted(figures.keys() - {"sum"}, key=float)
    bounds = [1000 * float(edge) for edge in edges[:-1]]
    return Histogram(bounds, [int(figures[edge]) for edge in edges], 1000 * figures["sum"])


def _busiest(flows: list[Flow]) -> list[Flow]:
    """Adds up the flows of all frontends, and keeps the largest."""
    total = Counter[tuple[str, str, Cause]]()
    for flow in flows:
        total[flow.source, flow.target, flow.cause] += flow.count
    return [Flow(*route, count) for route, count in total.most_common(_LISTED_FLOWS)]
