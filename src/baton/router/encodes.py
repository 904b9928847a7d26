"""Gets a sequence's media encoded, and tells its holder where to pull the embeddings from.

- An item of media has at most one encode leg, which carries on if the holder changes.
- If that leg or the pull from it fails, the item is encoded again, to the same bits.
- If there is no encoder, a holder that can read media files (vLLM) encodes them itself.

protocol/messages.py lists the messages in order.
"""

from collections.abc import Callable, Collection, Mapping

from baton.errors import RequestError
from baton.protocol import messages as m
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import short_key
from baton.protocol.sequence import LegId, Sequence, TokenCounts
from baton.router.legs import Legs
from baton.router.worker_state import Leg, Reason, WorkerState

# A request fails after this many failed pulls in a row from encoders that are still alive.
_MAX_FAILED_PULLS = 8


def refusal(report: m.Refused) -> RequestError:
    return RequestError(f"this request cannot be served: {report.reason}", status=report.status)


def choose_encoder(
    key: bytes, holder: WorkerState, workers: Collection[WorkerState], *, wait_for_pool: bool
) -> tuple[WorkerState, Reason] | None:
    """Chooses the worker that encodes an item: best, one that has it cached or in progress.

    With no encode worker, other workers stand in, unless `wait_for_pool` says that one is starting.
    """
    able = [worker for worker in workers if worker.can("encode") and not worker.draining]
    pool = [worker for worker in able if worker.role == "encode"]
    if not pool and not wait_for_pool:
        pool = [worker for worker in able if worker.role != "decode"]
    for candidates, reason in [
        ([e for e in able if short_key(key) in e.embeddings], "it has the item's embeddings"),
        ([e for e in pool if key in e.encoding.values()], "it is encoding the item already"),
        (pool, "it has the least to encode"),
    ]:
        if candidates:
            best = min(candidates, key=lambda e: (e.rows_to_encode, e is not holder))
            return best, Reason("media", reason)
    return None


def encoding_seconds(
    sequence: Sequence, computed: int, holder: WorkerState, workers: Collection[WorkerState]
) -> tuple[float, float]:
    """Predicts the queueing time and the encoding time of the items after token `computed`."""
    items = {s.key: s.total for s in sequence.media if s.end > computed + PAGE_TOKENS}
    wait = work = 0.0
    for key, rows in items.items():
        chosen = choose_encoder(key, holder, workers, wait_for_pool=False)
        if chosen and short_key(key) not in (encoder := chosen[0]).embeddings:
            wait = max(wait, encoder.rows_to_encode * encoder.row_seconds)
            work += rows * encoder.row_seconds
    encoders = sum(worker.role == "encode" for worker in workers)
    return wait, work / max(1, min(encoders, len(items)))


class EncodeLegs:
    """The encode legs of one sequence."""

    def __init__(
        self,
        sequence: Sequence,
        payloads: Mapping[bytes, bytes],
        all_legs: Legs,
        began: Callable[[Leg], None],
    ) -> None:
        """`began` is called with each leg that an encoder accepts."""
        self._rows = {span.key: span.total for span in sequence.media}
        self._began = began
        self._payloads = payloads
        self._all_legs = all_legs
        self._request = sequence.request
        self._holder: Leg | None = None  # the leg that last asked for embeddings
        self._legs: dict[bytes, Leg | None] = {}  # by item key; None until an encoder is found
        self._offered: set[Leg] = set()  # legs whose lease is open
        self._failed_pulls = 0  # in a row

    def legs(self) -> list[Leg]:
        return [leg for leg in self._legs.values() if leg]

    @property
    def unplaced(self) -> bool:
        return None in self._legs.values()

    def files_for(self, worker: WorkerState) -> dict[bytes, bytes]:
        return {key: self._payloads[key] for key in self._rows if worker.can("files")}

    def place(
        self, workers: Collection[WorkerState], now: float, *, isolated: bool, wait_for_pool: bool
    ) -> None:
        """Opens a leg for each item that lacks one, if an encoder is available."""
        if not self._holder or self._holder.closed is not None:
            return
        for key in [key for key, leg in self._legs.items() if leg is None]:
            holder, rows = self._holder.worker, self._rows[key]
            if chosen := choose_encoder(key, holder, workers, wait_for_pool=wait_for_pool):
                worker, reason = chosen
                self._legs[key] = leg = self._all_legs.open(worker, "encode", reason, rows, now)
                leg.started, worker.encoding[leg] = now, key
                payload = None if short_key(key) in worker.embeddings else self._payloads[key]
                self._all_legs.send(
                    leg, m.Encode(leg.id, key, rows, payload, self._request, isolated)
                )
            elif holder.can("files"):
                del self._legs[key]
                self._all_legs.send(self._holder, m.Supply(self._holder.id, key, None))

    def ask(self, holder: Leg, keys: list[bytes], now: float) -> None:
        """Handles `NeedEmbeddings`. `keys` names every item that the holder lacks."""
        self._holder = holder
        for key in [key for key in self._legs if key not in keys]:
            self._end(key, now)
        for key in keys:
            if self._legs.setdefault(key, None) in self._offered:
                self._supply(key)

    def supplied(self, report: m.Supplied, now: float) -> RequestError | None:
        if (key := self._key(report.lease)) is None:
            return None
        self._end(key, now, again=not report.whole)
        self._failed_pulls = 0 if report.whole else self._failed_pulls + 1
        if self._failed_pulls < _MAX_FAILED_PULLS:
            return None
        return RequestError("an item's embeddings could not be pulled from its encoder", status=503)

    def receive(self, report: m.Report, now: float) -> RequestError | None:
        """Handles an encoder's report. Returns an error if the request must fail."""
        if (key := self._key(report.leg)) is None or (leg := self._legs[key]) is None:
            return None
        match report:
            case m.Offered():
                self._offered.add(leg)
                self._began(leg)
                self._supply(key)
            case m.Computing():
                leg.computing = now
            case m.Encoded():
                rows, worker = leg.length, leg.worker
                if leg.computing is not None and list(worker.encoding) == [leg]:
                    seen = (now - leg.computing) / rows
                    worker.row_seconds = (seen + (worker.row_seconds or seen)) / 2
                leg.first_token, leg.computing = now, None
                leg.counts = (
                    TokenCounts(cached=rows) if report.cached else TokenCounts(computed_prompt=rows)
                )
                leg.worker.encoding.pop(leg, None)
                self.release_finished(now)
            case m.Dropped():
                leg.worker.embeddings.discard(short_key(key))
                self._end(key, now, again=True)
            case m.Refused():
                return refusal(report)
            case _:
                pass
        return None

    def release_finished(self, now: float) -> None:
        """If the holder has gone, ends the leases on finished items, which stay cached.

        Keeping them could deadlock: the next holder may be waiting for the pages of another
        sequence, which in turn waits for room in the encoder cache.
        """
        if self._holder and self._holder.closed is not None:
            for key, leg in list(self._legs.items()):
                if leg and leg.first_token is not None:
                    self._end(key, now)

    def lose(self, worker: WorkerState, now: float) -> None:
        """Ends the legs on a lost worker. Their items will be encoded elsewhere."""
        for key in [key for key, leg in self._legs.items() if leg and leg.worker is worker]:
            self._end(key, now, again=True)

    def clear(self, now: float) -> None:
        for key in list(self._legs):
            self._end(key, now)

    def close(self, now: float) -> None:
        """Ends every leg, and frees the payloads now rather than at the next garbage collection."""
        self.clear(now)
        self._payloads, self._began = {}, lambda _: None

    def _key(self, name: LegId) -> bytes | None:
        return next((key for key, leg in self._legs.items() if leg and leg.id == name), None)

    def _supply(self, key: bytes) -> None:
        if (leg := self._legs[key]) and (holder := self._holder) and holder.closed is None:
            self._all_legs.send(holder, m.Supply(holder.id, key, leg.source()))

    def _end(self, key: bytes, now: float, *, again: bool = False) -> None:
        """Cancels an item's leg. With `again`, the item then waits for another encoder."""
        if leg := self._legs[key]:
            self._offered.discard(leg)
            self._all_legs.cancel(leg, now)
        self._legs[key] = None
        if not again:
            del self._legs[key]
