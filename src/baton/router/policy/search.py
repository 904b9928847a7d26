"""Finds the best worker of a pool for one sequence.

A worker's score is in seconds: its `load_score`, plus the time to compute, pull or read from a
tier the part of the prompt that it lacks, and to load the adapter. Only a few workers are scored:
the least loaded of all, of those with each length of cached prefix, and of those with the adapter.
"""

from collections.abc import Collection, Iterator
from operator import attrgetter
from typing import NamedTuple

from baton.protocol.media import page_marks
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import short_keys
from baton.protocol.sequence import Sequence
from baton.protocol.workers import Role, RouterName
from baton.router.adapters import adapter_seconds
from baton.router.policy.index import Prefixes, PrefixIndex
from baton.router.worker_state import WorkerState

_PREFIX_LENGTHS = 6
# A pull costs more than its copy: it takes the lender's time too, and the pages then exist twice.
_PULL_WEIGHT = 4.0
_BY_LOAD = attrgetter("load_score")

Roles = tuple[Role, ...]


class Option(NamedTuple):
    """How one worker would prefill the prompt."""

    score: float
    worker: WorkerState
    work: float  # in seconds
    computed: int  # tokens that the worker need not compute
    lender: WorkerState | None = None  # has some of those cached, which the worker does not
    reading: float = 0.0  # seconds of waiting for its tiers, which hold up nobody else


class Search:
    def __init__(
        self,
        sequence: Sequence,
        workers: Collection[WorkerState],
        index: PrefixIndex,
        router: RouterName,
        turns: dict[Roles, Iterator[int]],
    ) -> None:
        """`turns` has each pool's round-robin counter."""
        self.keys: list[int] = []
        self._length = sequence.length
        self._adapter = sequence.scope.adapter if router == "kv" else ""
        self._workers, self._router, self._turns = workers, router, turns
        tokens = sequence.prompt + sequence.output
        model = next((w for w in workers if w.role != "encode"), None)
        if model and not sequence.needs_prompt_outputs:
            # Hash only a little beyond the longest cached prefix, and never the last token's page.
            # With nothing but windows, a hit does not need the first pages, so hash them all.
            goes_on = index.may_have if model.shape.has_full_attention else bool
            marks = page_marks(sequence.media)
            self.keys = short_keys(model.fingerprint, sequence.scope, tokens, goes_on, marks)
            del self.keys[(self._length - 1) // PAGE_TOKENS :]
        self._prefixes = index.find(self.keys, model.shape if model else None)
        self._in_tiers = index.find_in_tiers(self.keys, model.shape) if model else {}
        pending, self._pending_on = index.find_pending(self.keys, tokens)
        self._pending = min(pending, self._length - 1)
        self._groups: list[list[WorkerState]] = []
        if router == "kv":
            for prefixes in self._prefixes, *self._in_tiers.values():
                self._groups += [index.workers(bits) for _, bits in prefixes[:_PREFIX_LENGTHS]]
        lenders = self._groups[0] if self._groups and self._prefixes else []  # only from memory
        lenders = [w for w in lenders if not w.draining and w.can("stream_pages")]
        self._lender = min(lenders, key=_BY_LOAD, default=None)

    def shortlist(self, pool: Roles, tokens: int) -> list[WorkerState]:
        """The few workers worth scoring, of those that are not draining and could hold `tokens`."""

        def eligible(workers: Collection[WorkerState]) -> list[WorkerState]:
            return [
                w for w in workers if w.role in pool and tokens <= w.capacity and not w.draining
            ]

        if not (everyone := eligible(self._workers)):
            return []
        if self._router == "round-robin":
            return [everyone[next(self._turns[pool]) % len(everyone)]]
        pending = [self._pending_on] if self._pending_on and self._router == "kv" else []
        groups = [everyone, *map(eligible, [*self._groups, pending])]
        if self._adapter:
            groups.append([w for w in everyone if self._adapter in w.adapters])
        return list(dict.fromkeys(min(group, key=_BY_LOAD) for group in groups if group))

    def to_prefill(self, workers: list[WorkerState]) -> Option:
        return min(map(self._option, workers), key=attrgetter("score"))

    def to_take(self, workers: list[WorkerState]) -> WorkerState:
        """The taker with the lowest load score plus time to pull."""
        return min(
            workers, key=lambda w: self._wait(w) + _pull_cost(w, self._length - self._held_by(w))
        )

    def _wait(self, worker: WorkerState) -> float:
        return worker.load_score + adapter_seconds(worker, self._adapter)

    def _held_by(self, worker: WorkerState) -> int:
        held = _length_on(worker, self._prefixes)
        return max(held, self._pending) if worker is self._pending_on else held

    def _option(self, worker: WorkerState) -> Option:
        alone = self._option_from(worker, held := self._held_by(worker))
        if not self._lender or (longest := self._prefixes[0][0]) <= held:
            return alone
        rest, pull = self._option_from(worker, longest), _pull_cost(worker, longest - held)
        if rest.score + pull >= alone.score:
            return alone
        work = rest.work + pull / _PULL_WEIGHT
        return rest._replace(score=rest.score + pull, work=work, lender=self._lender)

    def _option_from(self, worker: WorkerState, held: int) -> Option:
        """With `held` tokens in memory, it reads from each tier that beats computing."""
        reading = 0.0
        for tier in worker.load.tiers:  # the fastest first
            if (stored := _length_on(worker, self._in_tiers.get(tier.name, []))) > held:
                seconds = tier.token_seconds * _tokens_to_copy(worker, stored - held)
                if seconds < worker.costs.prefill(held, stored):
                    held, reading = stored, reading + seconds
        work = worker.costs.prefill(held, self._length)
        return Option(self._wait(worker) + reading + work, worker, work, held, reading=reading)


def _length_on(worker: WorkerState, prefixes: Prefixes) -> int:
    return next((tokens for tokens, bits in prefixes if bits & worker.bit), 0)


def _tokens_to_copy(worker: WorkerState, tokens: int) -> float:
    """The size of a prefix's pages, in tokens of every layer's KV."""
    return worker.shape.usual_pages(bool(tokens), tokens) * PAGE_TOKENS / worker.shape.width


def _pull_cost(worker: WorkerState, tokens: int) -> float:
    return _PULL_WEIGHT * worker.costs.moved * _tokens_to_copy(worker, tokens)
