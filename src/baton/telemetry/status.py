"""The replies of the /cluster routes, and the `Cluster` interface that those routes call."""

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from msgspec import Struct

from baton.protocol.joining import Invitation, JoinRequest
from baton.protocol.messages import AdminAction
from baton.protocol.workers import Role, WorkerStatus
from baton.router.worker_state import Cause, Stage
from baton.telemetry.metrics import Outcome, Totals


class Cluster(Protocol):
    """The server as a whole, which may be several frontends.

    `model` is any of a model's served names, or None for the first model. A method refuses with
    RequestError.
    """

    async def unready(self) -> str | None:
        """Why requests should not be sent now."""

    async def workers(self) -> Sequence[WorkerStatus]: ...
    async def frontends(self) -> "list[FrontendStatus]": ...
    async def invite(self, request: JoinRequest) -> Invitation: ...
    async def drain(self, worker: str) -> None: ...
    async def set_role(self, worker: str, role: Role) -> None: ...
    async def scale(self, sizes: Mapping[Role, int], model: str | None = None) -> None: ...
    async def load_adapter(
        self, name: str, path: str, model: str | None, replace: bool
    ) -> None: ...
    async def unload_adapter(self, name: str) -> None: ...
    async def update_weights(
        self, path: str, model: str | None, revision: str | None
    ) -> "WeightsUpdate": ...
    async def describe(self, response_id: str, user: str) -> "RequestStatus | None": ...
    async def search(self, text: str) -> "list[RequestSummary]": ...
    async def stats(self) -> "Stats": ...
    async def abort(self, name: str, user: str) -> list[str]: ...
    async def clear_caches(self) -> None: ...
    async def clear_media(self) -> None: ...
    async def run_admin_action(self, name: AdminAction, body: bytes) -> None: ...
    async def scrape(self) -> bytes: ...


class Workers(Struct):
    workers: list[WorkerStatus]


class FrontendStatus(Struct):
    id: str
    pid: int
    state: Literal["starting", "ready"]


class LegStatus(Struct):
    choice: int
    stage: Stage
    worker: str
    cause: Cause
    reason: str
    cached_tokens: int
    fetched_tokens: int
    computed_prompt_tokens: int
    output_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    routed_ms: float | None
    started_ms: float | None
    computing_ms: float | None
    first_token_ms: float | None
    ended_ms: float | None
    transfer_ms: float  # a duration


class RequestSummary(Struct):
    id: str
    arrived: float  # in Unix time
    outcome: Outcome | Literal["running"]
    status: int | None  # the HTTP status, if it ended with an error
    prompt_tokens: int
    output_tokens: int
    first_token_ms: float | None
    elapsed_ms: float
    workers: list[str]  # the workers that ran its first choice, in order
    reason: str | None  # why it was refused or failed; it quotes nothing of the request
    model: str
    adapter: str | None


class RequestStatus(Struct):
    id: str
    legs: list[LegStatus]
    summary: RequestSummary


class Flow(Struct):
    """Recent hand-offs from one worker to another."""

    source: str
    target: str
    cause: Cause
    count: int


class Departure(Struct):
    """A worker that has left."""

    worker: str
    model: str
    role: Role
    planned: bool  # it was drained, and did not crash, freeze or lose its connection
    seconds_ago: float


class WeightsUpdate(Struct):
    """SGLang's reply to /update_weights_from_disk, and the new weights' name."""

    message: str
    system_fingerprint: str
    success: bool = True
    num_paused_requests: int = 0


class Targets(Struct, frozen=True):
    ttft_ms: float | None = None
    gap_ms: float | None = None


class Swap(Struct):
    """A swap of a model's weights that is under way."""

    path: str
    # "loading": the new workers are starting, and the old ones serve.
    # "holding": memory has room for one copy only, so new requests wait.
    # "finishing": the new workers serve, and the old ones finish their answers.
    stage: Literal["loading", "holding", "finishing"]
    old_workers: list[str]


class ModelStatus(Struct):
    name: str  # the first of its served names
    pools: dict[Role, int]  # each pool's target size
    targets: Targets
    swap: Swap | None = None


class Stats(Struct):
    totals: Totals
    flows: list[Flow]  # all frontends' flows, not yet added up
    models: list[ModelStatus]
    departures: list[Departure]  # as the primary saw them, since only it knows which were planned
