"""Admission limits: refuses a request that no worker could fit, or that would wait too long.

Workers are shared fairly, so a request is judged only by the work that would really precede it:
- Another request counts for no more than this request's size.
- A user who has less than an equal share of a full queue is still admitted.
A queue can therefore exceed its limit, by a factor that is logarithmic in the size of the largest
request and in the number of users.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from baton.errors import RequestError
from baton.protocol.media import too_many_rows
from baton.protocol.pages import pages_for
from baton.protocol.sequence import Sequence
from baton.router.handoff import RoutedSequence
from baton.router.policy.choice import RoutingOptions
from baton.router.worker_state import WorkerState


@dataclass(eq=False)
class Queued:
    """The part of one request that is still waiting for a first token."""

    user: str
    sequences: int
    tokens: int


class AdmissionLimits:
    def __init__(self, options: RoutingOptions, workers: Mapping[str, WorkerState]) -> None:
        # The sequences with no token yet, each with its request and its prompt tokens.
        self.queued: dict[RoutedSequence, tuple[Queued, int]] = {}
        self.queued_tokens = 0
        # Workers that have left and should be replaced, each with the deadline for that.
        self.expected: dict[WorkerState, float] = {}
        self._requests: set[Queued] = set()
        self._options = options
        self._workers = workers
        # Each request's user and bytes of media, under the request's last sequence.
        self._media: dict[RoutedSequence, tuple[str, int]] = {}

    def enqueue(self, request: Queued, prompts: list[list[RoutedSequence]]) -> None:
        self._requests.add(request)
        self.queued_tokens += request.tokens
        for first, *others in prompts:
            self.queued[first] = request, first.prompt_length
            self.queued |= dict.fromkeys(others, (request, 0))

    def dequeue(self, seq: RoutedSequence) -> None:
        if entry := self.queued.pop(seq, None):
            request, tokens = entry
            request.sequences, request.tokens = request.sequences - 1, request.tokens - tokens
            self.queued_tokens -= tokens
            if not request.sequences:
                self._requests.remove(request)

    def hold_media(self, seq: RoutedSequence, user: str, payloads: Mapping[bytes, bytes]) -> None:
        self._media[seq] = user, sum(map(len, payloads.values()))

    def release_media(self, seq: RoutedSequence) -> None:
        self._media.pop(seq, None)

    def check_queue(self, request: Queued) -> None:
        options, others = self._options, self._requests
        if len(self.queued) >= options.max_queued:
            sizes = ((each.user, min(each.sequences, request.sequences)) for each in others)
            if _is_full(sizes, request.user, options.max_queued):
                raise _try_again(f"{len(self.queued)} sequences are already waiting")
        if self.queued_tokens >= options.max_queued_tokens:
            sizes = ((each.user, min(each.tokens, request.tokens)) for each in others)
            if _is_full(sizes, request.user, options.max_queued_tokens):
                raise _try_again(f"{self.queued_tokens} prompt tokens are already waiting")

    def check_fit(self, kv_tokens: int) -> None:
        """Checks the workers' real capacity: one that joined may hold less than a full context."""
        room = max((worker.capacity for worker in self._workers.values()), default=0)
        if 0 < room < kv_tokens and not any(worker.fits(kv_tokens) for worker in self.expected):
            raise RequestError(
                f"this request needs KV for {kv_tokens} tokens, and no worker has more "
                f"than {room}; lower max_tokens, or the server's --max-model-len",
                code="context_length_exceeded",
            )

    def check_wait(self, request: Queued, wait: float) -> None:
        """`wait` is predicted as if there were one user, so it is scaled to this user's share."""
        limit = self._options.max_queue_seconds
        if limit is None or wait <= limit:
            return
        users = {request.user, *(each.user for each in self._requests)}
        own = request.tokens + sum(e.tokens for e in self._requests if e.user == request.user)
        wait *= min(1, len(users) * own / (request.tokens + self.queued_tokens))
        if wait > limit:
            message = f"this request would wait about {wait:.0f} s for its turn; try again later"
            raise RequestError(message, status=429, retry_after=math.ceil(wait - limit))

    def check_media(self, sequence: Sequence) -> None:
        rows = max(span.total for span in sequence.media)
        workers = [*self._workers.values(), *self.expected]
        blocks = max((worker.info.limits.embedding_blocks for worker in workers), default=0)
        if 0 < blocks < pages_for(rows):
            raise RequestError(too_many_rows(rows, blocks))
        if _is_full(self._media.values(), sequence.user, self._options.max_media_bytes):
            raise _try_again("too much media is being served")


def _is_full(sizes: Iterable[tuple[str, int]], user: str, limit: int) -> bool:
    """Whether the (user, size) pairs reach the limit, and `user` has at least an equal share."""
    totals = {user: 0}
    for owner, size in sizes:
        totals[owner] = totals.get(owner, 0) + size
    return sum(totals.values()) >= limit and totals[user] * len(totals) >= limit


def _try_again(cause: str) -> RequestError:
    return RequestError(f"{cause}; try again shortly", status=429)
