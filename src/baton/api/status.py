"""What the routes under /cluster show."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from baton.api.replies import Json
from baton.protocol.workers import WorkerStatus
from baton.router.handoff import Leg

# How many requests' legs are kept.
RECENT_REQUESTS = 4096


class Cluster(Protocol):
    @property
    def ready(self) -> bool: ...

    async def workers(self) -> Sequence[WorkerStatus]: ...


class _Record(NamedTuple):
    arrived: float
    legs: list[Leg]


class RecentRequests:
    """Keeps legs alone, and none of a request's tokens."""

    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}

    def add(self, response_id: str, arrived: float, legs: list[Leg]) -> None:
        """`legs` is the router's own list, which grows as the request goes on."""
        self._records[response_id] = _Record(arrived, legs)
        if len(self._records) > RECENT_REQUESTS:
            del self._records[next(iter(self._records))]

    def describe(self, response_id: str) -> Json | None:
        if (record := self._records.get(response_id)) is None:
            return None
        return {"id": response_id, "legs": [_describe(leg, record.arrived) for leg in record.legs]}


def _describe(leg: Leg, arrived: float) -> Json:
    def since_arrival(moment: float | None) -> float | None:
        return None if moment is None else round(1000 * (moment - arrived), 2)

    return {
        "stage": leg.stage,
        "worker": leg.member.info.id,
        "reason": leg.reason,
        "cached_tokens": leg.tally.cached,
        "fetched_tokens": leg.tally.fetched,
        "computed_prompt_tokens": leg.tally.computed_prompt,
        "output_tokens": leg.tokens,
        "routed_ms": since_arrival(leg.opened),
        "started_ms": since_arrival(leg.started),
        "first_token_ms": since_arrival(leg.first_token),
        "ended_ms": since_arrival(leg.closed),
    }
