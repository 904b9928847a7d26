"""Finds the best worker of a pool for one sequence.

A worker's score is in seconds: its `rank`, plus the time to compute or fetch what it lacks of the
prompt. Only a few are scored: the least loaded, and the least loaded for each length of prefix.
"""

from collections.abc import Collection, Iterator
from operator import attrgetter
from typing import NamedTuple

from baton.protocol.media import page_marks
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import short_keys
from baton.protocol.sequence import Sequence
from baton.protocol.workers import Role, RouterName
from baton.router.policy.index import PrefixIndex
from baton.router.worker_state import WorkerState

_PREFIX_LENGTHS = 6
# A pull takes the lender's time too, and then the pages take up room twice.
_PULL_WEIGHT = 4.0
_BY_RANK = attrgetter("rank")

Pool = tuple[Role, ...]


class Option(NamedTuple):
    """One worker's way to the end of the prompt."""

    score: float
    worker: WorkerState
    work: float  # in seconds
    computed: int  # tokens that it need not compute
    lender: WorkerState | None = None  # has those tokens, if the worker does not


class Search:
    def __init__(
        self,
        sequence: Sequence,
        workers: Collection[WorkerState],
        index: PrefixIndex,
        router: RouterName,
        turns: dict[Pool, Iterator[int]],
    ) -> None:
        """`turns` counts for round-robin."""
        self.keys: list[int] = []
        self._length = sequence.length
        self._workers, self._router, self._turns = workers, router, turns
        tokens = sequence.prompt + sequence.output
        fingerprint = next((m.fingerprint for m in workers if m.role != "encode"), None)
        if fingerprint and not sequence.needs_prompt_outputs:
            # Only a little further than anybody has, and never the page of the last token.
            marks = page_marks(sequence.media)
            self.keys = short_keys(fingerprint, sequence.scope, tokens, index.__contains__, marks)
            del self.keys[(self._length - 1) // PAGE_TOKENS :]
        self._prefixes = index.find(self.keys)
        coming, self._computer = index.find_coming(self.keys, tokens)
        self._coming = min(coming, self._length - 1)
        self._groups: list[list[WorkerState]] = []
        if router == "kv":
            self._groups = [index.workers(bits) for _, bits in self._prefixes[:_PREFIX_LENGTHS]]
        lenders = self._groups[0] if self._groups else []
        lenders = [m for m in lenders if not m.draining and m.can("stream_pages")]
        self._lender = min(lenders, key=_BY_RANK, default=None)

    def shortlist(self, pool: Pool, tokens: int) -> list[WorkerState]:
        """Workers that take new sequences, and have room for one of so many tokens."""

        def eligible(workers: Collection[WorkerState]) -> list[WorkerState]:
            return [
                m for m in workers if m.role in pool and tokens <= m.capacity and not m.draining
            ]

        if not (everyone := eligible(self._workers)):
            return []
        if self._router == "round-robin":
            return [everyone[next(self._turns[pool]) % len(everyone)]]
        coming = [self._computer] if self._computer and self._router == "kv" else []
        groups = [everyone, *map(eligible, [*self._groups, coming])]
        return list(dict.fromkeys(min(group, key=_BY_RANK) for group in groups if group))

    def to_prefill(self, workers: list[WorkerState]) -> Option:
        return min(map(self._option, workers), key=attrgetter("score"))

    def to_take(self, workers: list[WorkerState]) -> WorkerState:
        return min(workers, key=lambda m: m.rank + self._pull(m, self._length - self._held_by(m)))

    def _held_by(self, worker: WorkerState) -> int:
        held = next((tokens for tokens, bits in self._prefixes if bits & worker.bit), 0)
        return max(held, self._coming) if worker is self._computer else held

    def _option(self, worker: WorkerState) -> Option:
        held, lender = self._held_by(worker), self._lender
        work = worker.costs.prefill(held, self._length)
        if lender and (longest := self._prefixes[0][0]) > held:
            rest = worker.costs.prefill(longest, self._length)
            pull = self._pull(worker, longest - held)
            if rest + pull < work:
                score = worker.rank + rest + pull
                return Option(score, worker, rest + pull / _PULL_WEIGHT, longest, lender)
        return Option(worker.rank + work, worker, work, held)

    @staticmethod
    def _pull(worker: WorkerState, tokens: int) -> float:
        return _PULL_WEIGHT * worker.costs.moved * tokens
