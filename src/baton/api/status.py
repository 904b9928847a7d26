"""What the routes under /cluster show."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from baton.protocol.joining import Invitation, JoinRequest
from baton.protocol.messages import ErrandName
from baton.protocol.workers import Role, WorkerStatus
from baton.router.handoff import Relay
from baton.router.member import Leg, Stage

# How many sequences' legs are kept.
RECENT_SEQUENCES = 4096


class Cluster(Protocol):
    """The server as a whole, which may be several frontends."""

    async def unready(self) -> str | None:
        """Why requests should not be sent now."""

    async def workers(self) -> Sequence[WorkerStatus]: ...
    async def invite(self, request: JoinRequest) -> Invitation: ...
    async def drain(self, worker: str) -> None: ...
    async def set_role(self, worker: str, role: Role) -> None: ...
    async def scale(self, sizes: Mapping[Role, int]) -> None: ...
    async def describe(self, response_id: str) -> "RequestStatus | None": ...
    async def abort(self, name: str) -> list[str]: ...
    async def clear_caches(self) -> None: ...
    async def clear_media(self) -> None: ...
    async def run_errand(self, name: ErrandName, body: bytes) -> None: ...
    async def scrape(self) -> bytes: ...


class Workers(Struct):
    workers: list[WorkerStatus]


class LegStatus(Struct):
    choice: int
    stage: Stage
    worker: str
    reason: str
    cached_tokens: int
    fetched_tokens: int
    computed_prompt_tokens: int
    output_tokens: int
    routed_ms: float | None
    started_ms: float | None
    first_token_ms: float | None
    ended_ms: float | None


class RequestStatus(Struct):
    id: str
    legs: list[LegStatus]


class _Record(NamedTuple):
    arrived: float
    choices: list[list[Leg]]  # the router's own lists, which grow as the request goes on


class RecentRequests:
    """Keeps legs alone, and none of a request's tokens."""

    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}
        self._sequences = 0

    def add(self, response_id: str, relays: list[Relay]) -> None:
        if former := self._records.pop(response_id, None):  # vLLM's ids repeat if a client's do
            self._sequences -= len(former.choices)
        self._records[response_id] = _Record(relays[0].arrived, [relay.legs for relay in relays])
        self._sequences += len(relays)
        while self._sequences > RECENT_SEQUENCES:
            self._sequences -= len(self._records.pop(next(iter(self._records))).choices)

    def describe(self, response_id: str) -> RequestStatus | None:
        if (record := self._records.get(response_id)) is None:
            return None
        legs = [
            _describe(choice, leg, record.arrived)
            for choice, legs in enumerate(record.choices)
            for leg in legs
        ]
        return RequestStatus(response_id, legs)


def _describe(choice: int, leg: Leg, arrived: float) -> LegStatus:
    def since_arrival(moment: float | None) -> float | None:
        return None if moment is None else round(1000 * (moment - arrived), 2)

    reason = leg.reason.text
    if leg.reason.ttft is not None and leg.first_token is not None and leg.stage != "decode":
        reason += f"; it came in {1000 * (leg.first_token - leg.opened):.0f} ms"
    return LegStatus(
        choice=choice,
        stage=leg.stage,
        worker=leg.member.info.id,
        reason=reason,
        cached_tokens=leg.tally.cached,
        fetched_tokens=leg.tally.fetched,
        computed_prompt_tokens=leg.tally.computed_prompt,
        output_tokens=leg.tokens,
        routed_ms=since_arrival(leg.opened),
        started_ms=since_arrival(leg.started),
        first_token_ms=since_arrival(leg.first_token),
        ended_ms=since_arrival(leg.closed),
    )
