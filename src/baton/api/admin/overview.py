"""The routes that the dashboard polls, in addition to /cluster. They show no prompt or output."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from typing import Literal
from weakref import WeakKeyDictionary

from msgspec import Struct
from msgspec.structs import asdict
from starlette.requests import Request

from baton.api.openapi import Operation
from baton.errors import SHUTTING_DOWN, RequestError
from baton.frontend.admission import ServedModel, render_prompt
from baton.frontend.service import Service
from baton.frontend.services import Services
from baton.protocol.workers import Role
from baton.router.worker_state import Cause
from baton.telemetry.history import FLOW_SECONDS
from baton.telemetry.metrics import Totals
from baton.telemetry.status import (
    Cluster,
    Departure,
    Flow,
    ModelStatus,
    RequestSummary,
    Swap,
    Targets,
)
from baton.text.conversation import Conversation, Turn

Task = Literal["chat", "completion", "embedding", "reranking", "classification"]

_LISTED_FLOWS = 256
_POOLING_TASKS: dict[str, Task] = {
    "embed": "embedding",
    "score": "reranking",
    "classify": "classification",
}
_TASKS = WeakKeyDictionary[ServedModel, Task]()  # finding one renders the model's template


class Histogram(Struct):
    bounds_ms: list[float]
    counts: list[int]  # cumulative: one for each bound, and then the total
    sum_ms: float


class ModelOverview(Struct):
    model: str
    adapters: list[str]
    system_fingerprint: str | None
    swap: Swap | None
    max_model_len: int
    task: Task
    targets: Targets
    pools: dict[Role, int]
    ttft: Histogram
    gap: Histogram
    tokens: dict[str, int]
    requests: dict[str, int]


class Overview(ModelOverview):
    """The inherited fields are those of the first model."""

    models: list[ModelOverview]
    passthrough: bool
    flow_seconds: int
    flows: list[Flow]
    departures: list[Departure]
    unready: str | None  # why requests should not be sent now
    closing: bool


class Requests(Struct):
    requests: list[RequestSummary]


def operations(services: Services, cluster: Cluster, *, passthrough: bool) -> list[Operation]:
    async def overview(_: Request) -> Overview:
        stats, unready = await asyncio.gather(cluster.stats(), cluster.unready())
        models = [await _model(services.named(m.name), m, stats.totals) for m in stats.models]
        return Overview(
            **asdict(models[0]),
            models=models,
            passthrough=passthrough,
            flow_seconds=FLOW_SECONDS,
            flows=_busiest(stats.flows),
            departures=stats.departures,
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


async def _model(service: Service, status: ModelStatus, totals: Totals) -> ModelOverview:
    model, counts = service.model, totals.counts[status.name]
    if model not in _TASKS:
        _TASKS[model] = await asyncio.to_thread(_task, model)
    return ModelOverview(
        model=status.name,
        adapters=list(service.adapters),
        system_fingerprint=service.system_fingerprint,
        swap=status.swap,
        max_model_len=model.max_length,
        task=_TASKS[model],
        targets=status.targets,
        pools=status.pools,
        ttft=_histogram(counts["time_to_first_token"]),
        gap=_histogram(counts["inter_token_latency"]),
        tokens={name: int(count) for name, count in counts["tokens"].items()},
        requests={name: int(count) for name, count in counts["requests"].items()},
    )


def _task(model: ServedModel) -> Task:
    """What the model is for, and so what the dashboard's chat box can ask of it."""
    if not model.generates:
        return _POOLING_TASKS[model.main_task]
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
