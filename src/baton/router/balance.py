"""Load balancing: chooses which decoding sequences move, and to which worker.

A sequence leaves a worker that is draining, has become a prefill worker, is about to run out of
pages, or has many more streams than another. In the last two cases the new worker must have room to
spare, and in the last the sequence must have stayed a while, so that it does not bounce back.
"""

from collections.abc import Collection, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from baton.protocol.model import PAGE_TOKENS
from baton.protocol.workers import CROWDED_PAGES
from baton.router.handoff import Phase, RoutedSequence
from baton.router.worker_state import Leg, Reason, WorkerState

# How long a sequence stays on a worker before it may be moved only to even out the load.
SETTLE_SECONDS = 2.0
# A move copies a whole context, which is not worth it unless steps are this much slower.
_SLOWER = 1.5
_BY_LOAD = attrgetter("load_score")


class Move(NamedTuple):
    seq: RoutedSequence
    to: WorkerState
    reason: Reason


def moves(
    workers: Collection[WorkerState], seqs: Iterable[RoutedSequence], now: float, *, evenly: bool
) -> Iterator[Move]:
    """Yields the moves to make. The caller must start each one before it asks for the next.

    With `evenly`, as when a worker has joined, the workers' stream counts end up within one of each
    other. Otherwise only large differences are worth a move.
    """
    staying = [worker for worker in workers if not worker.draining and worker.can("reserve")]
    decoders = [worker for worker in staying if worker.role != "prefill"]
    streams = {worker: len(worker.streams) for worker in workers}
    movable: list[tuple[RoutedSequence, Leg]] = []
    for seq in seqs:
        if (leg := seq.holder) and leg.stage != "prefill":
            if seq.phase is Phase.MOVING:
                streams[leg.worker] -= 1
            elif leg.tokens and seq.can_leave(leg.worker):
                movable.append((seq, leg))

    for seq, leg in reversed(movable):  # the newest have the fewest pages, and the longest to go
        source, name = leg.worker, leg.worker.info.id
        to: WorkerState | None = None
        if source.draining:
            reason = Reason("drain", f"{name} is draining")
            to = _least_loaded(decoders, seq) or _least_loaded(staying, seq)
        elif source.role == "prefill":
            reason = Reason("role", f"{name} is a prefill worker, and a decode worker is ready")
            to = _least_loaded(decoders, seq)
        elif not source.can("stream_pages"):
            continue  # the taker would have to recompute the whole context
        elif leg.crowded:
            reason = Reason("memory", f"{name} was running out of pages")
            to = _least_loaded([w for w in decoders if w is not source and _has_room(w, leg)], seq)
        elif evenly or now - leg.opened > SETTLE_SECONDS:
            fewest = min(decoders, key=streams.__getitem__, default=source)
            margin = 2 if evenly else max(3, streams[source] // 2)
            pays = evenly or source.decode_seconds > _SLOWER * fewest.decode_seconds
            if streams[source] - streams[fewest] >= margin and pays and _has_room(fewest, leg):
                text = f"{name} had {streams[source]} streams, and this one {streams[fewest]}"
                reason, to = Reason("balance", text), _least_loaded([fewest], seq)
        if to:
            streams[source], streams[to] = streams[source] - 1, streams[to] + 1
            yield Move(seq, to, reason)


def _least_loaded(workers: list[WorkerState], seq: RoutedSequence) -> WorkerState | None:
    return min((w for w in workers if w.fits(seq.kv_tokens)), key=_BY_LOAD, default=None)


def _has_room(worker: WorkerState, leg: Leg) -> bool:
    """Whether the worker could take the leg and keep twice the spare pages of `LowOnPages`."""
    needed = sum(each.length + each.tokens + PAGE_TOKENS for each in (leg, *worker.legs))
    spare = 2 * CROWDED_PAGES * worker.shape.width * (len(worker.streams) + 1)
    pages, limits = worker.shape.usual_pages(len(worker.legs) + 1, needed), worker.info.limits
    return pages + spare <= limits.pages and len(worker.legs) < limits.max_num_seqs
