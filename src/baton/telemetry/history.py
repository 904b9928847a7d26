"""A frontend's recent requests, hand-offs and departed workers. It keeps no tokens or text."""

import heapq
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby, islice
from operator import attrgetter

from msgspec.structs import replace

from baton.errors import RequestError
from baton.protocol.sequence import OPERATOR
from baton.router.dispatcher import Observer
from baton.router.handoff import RoutedSequence
from baton.router.worker_state import Cause, Leg, WorkerState
from baton.telemetry.metrics import Outcome
from baton.telemetry.status import Departure, Flow, LegStatus, RequestStatus, RequestSummary

# How many finished sequences are remembered. The router bounds the number still running.
RECENT_SEQUENCES = 4096
LISTED_REQUESTS = 50
FLOW_SECONDS = 30
_LISTED_WORKERS = 8  # in one request's summary
_LISTED_DEPARTURES = 16


@dataclass(eq=False, slots=True)
class _Record:
    id: str
    user: str
    arrived: float
    prompt_tokens: int
    choices: list[list[Leg]]  # the router's own lists, which grow as the request goes on
    model: str
    adapter: str | None
    alias: str | None = None
    ended: float | None = None
    outcome: Outcome | None = None
    status: int | None = None
    reason: str | None = None

    @property
    def weight(self) -> int:
        return len(self.choices) or 1


class RecentRequests:
    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}
        self._aliases: dict[str, _Record] = {}
        self._ended: deque[_Record] = deque()
        self._sequences = 0  # the number of sequences in `_ended`

    def add(
        self,
        response_id: str,
        user: str,
        seqs: list[RoutedSequence],
        prompt_tokens: int,
        model: str,
        adapter: str | None = None,
    ) -> None:
        choices = [seq.legs for seq in seqs]
        self._records.pop(response_id, None)  # a resumed stream repeats its id, and is listed last
        self._records[response_id] = _Record(
            response_id, user, seqs[0].arrived, prompt_tokens, choices, model, adapter
        )

    def alias(self, response_id: str, alias: str) -> None:
        """Lets vLLM's id find the request. A client can make those ids repeat; the latest wins."""
        record = self._aliases[alias] = self._records[response_id]
        record.alias = alias

    def end(
        self,
        response_id: str,
        user: str,
        outcome: Outcome,
        error: RequestError | None,
        model: str,
    ) -> None:
        """Records how a request ended.

        A refused request was never added, so it gets a new record.
        """
        now = time.monotonic()
        refused = _Record(response_id, user, now, 0, [], model, None)
        record = self._records.setdefault(response_id, refused)
        record.ended, record.outcome = now, outcome
        if error:
            record.status, record.reason = error.status, _reason(error)
        self._ended.append(record)
        self._sequences += record.weight
        while self._sequences > RECENT_SEQUENCES:
            oldest = self._ended.popleft()
            self._sequences -= oldest.weight
            if self._records.get(oldest.id) is oldest:
                del self._records[oldest.id]
            if oldest.alias and self._aliases.get(oldest.alias) is oldest:
                del self._aliases[oldest.alias]

    def describe(self, response_id: str, user: str = OPERATOR) -> RequestStatus | None:
        """The operator sees every user's requests, and any other user only their own."""
        record = self._records.get(response_id) or self._aliases.get(response_id)
        if record is None or user not in (OPERATOR, record.user):
            return None
        legs = [
            _describe(choice, leg, record.arrived)
            for choice, legs in enumerate(record.choices)
            for leg in legs
        ]
        return RequestStatus(response_id, legs, _summarise(record))

    def search(self, text: str) -> list[RequestSummary]:
        """The latest requests whose ids contain `text`."""
        records = reversed(self._records.values())
        found = (r for r in records if text in r.id or text in (r.alias or ""))
        return list(map(_summarise, islice(found, LISTED_REQUESTS)))


def latest(requests: Iterable[RequestSummary]) -> list[RequestSummary]:
    """Merges several frontends' lists, and keeps the latest requests."""
    return heapq.nlargest(LISTED_REQUESTS, requests, key=attrgetter("arrived"))


def _summarise(record: _Record) -> RequestSummary:
    now, legs = time.monotonic(), [leg for legs in record.choices for leg in legs]
    first = min((leg.first_token for leg in legs if leg.first_token is not None), default=None)
    path = groupby(leg.worker.info.id for legs in record.choices[:1] for leg in legs)
    return RequestSummary(
        id=record.alias or record.id,
        arrived=round(time.time() - (now - record.arrived), 3),
        outcome=record.outcome or "running",
        status=record.status,
        prompt_tokens=record.prompt_tokens,
        output_tokens=sum(leg.tokens for leg in legs),
        first_token_ms=_since(record.arrived, first),
        elapsed_ms=round(1000 * ((record.ended or now) - record.arrived), 2),
        workers=[worker for worker, _ in islice(path, _LISTED_WORKERS)],
        reason=record.reason,
        model=record.model,
        adapter=record.adapter,
    )


def _reason(error: RequestError) -> str:
    """Says why a request failed. For bad input it names only the field, and never quotes it."""
    if error.status in (408, 429) or error.status >= 500 or error.code == "context_length_exceeded":
        return str(error)[:300]
    if error.code == "model_not_found":
        return "it names a model that this server does not have"
    problem = "is too large" if error.status == 413 else "is not valid"
    if error.code == "unsupported_parameter":
        problem = "is not supported"
    return f"{(error.param or 'the body')[:100]} {problem}"


def _since(arrived: float, moment: float | None) -> float | None:
    return None if moment is None else round(1000 * (moment - arrived), 2)


def _describe(choice: int, leg: Leg, arrived: float) -> LegStatus:
    reason = leg.reason.text
    if leg.reason.ttft is not None and leg.first_token is not None and leg.stage != "decode":
        reason += f"; it came in {1000 * (leg.first_token - leg.opened):.0f} ms"
    return LegStatus(
        choice=choice,
        stage=leg.stage,
        worker=leg.worker.info.id,
        cause=leg.reason.cause,
        reason=reason,
        cached_tokens=leg.counts.cached,
        fetched_tokens=leg.counts.fetched,
        computed_prompt_tokens=leg.counts.computed_prompt,
        output_tokens=leg.tokens,
        drafted_tokens=leg.counts.drafted,
        accepted_tokens=leg.counts.accepted,
        routed_ms=_since(arrived, leg.opened),
        started_ms=_since(arrived, leg.started),
        computing_ms=_since(arrived, leg.computing),
        first_token_ms=_since(arrived, leg.first_token),
        ended_ms=_since(arrived, leg.closed),
        transfer_ms=round(1000 * leg.counts.pull_seconds, 2),
    )


class RecentFlows(Observer):
    """Counts hand-offs in one-second buckets, so that memory does not grow with their rate."""

    def __init__(self) -> None:
        self._seconds: deque[tuple[int, Counter[tuple[str, str, Cause]]]]
        self._seconds = deque(maxlen=FLOW_SECONDS)

    def began(self, seq: RoutedSequence, leg: Leg) -> None:
        holders = [each for each in seq.legs if each.stage != "encode"]
        if leg.stage == "encode" and holders:
            source, target = leg, holders[-1]
        elif leg in holders[1:]:
            source, target = holders[holders.index(leg) - 1], leg
        else:
            return
        if source.worker is not target.worker:
            second = int(time.monotonic())
            if not self._seconds or self._seconds[-1][0] != second:
                self._seconds.append((second, Counter()))
            path = source.worker.info.id, target.worker.info.id, leg.reason.cause
            self._seconds[-1][1][path] += 1

    def flows(self) -> list[Flow]:
        since = time.monotonic() - FLOW_SECONDS
        total = Counter[tuple[str, str, Cause]]()
        for second, counts in self._seconds:
            if second >= since:
                total.update(counts)
        return [Flow(*path, count) for path, count in total.items()]


class RecentDepartures:
    def __init__(self) -> None:
        self._left: deque[tuple[Departure, float]] = deque(maxlen=_LISTED_DEPARTURES)

    def observer(self, model: str) -> Observer:
        """Records the departures of one model's workers."""
        return _DepartureObserver(model, self._left.appendleft)

    def departures(self) -> list[Departure]:
        """The workers that have left, latest first."""
        now = time.monotonic()
        return [replace(each, seconds_ago=round(now - at, 1)) for each, at in self._left]


@dataclass(eq=False)
class _DepartureObserver(Observer):
    model: str
    record: Callable[[tuple[Departure, float]], None]

    def departed(self, worker: WorkerState, now: float) -> None:
        self.record((Departure(worker.info.id, self.model, worker.role, worker.is_drained, 0), now))
