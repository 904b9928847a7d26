"""A prompt's side of media: asking for the embeddings that it lacks, and pulling them.

A slot asks only when it is about to be computed, and only for items that its KV does not cover, so
nothing is encoded for pages that were cached or fetched. Its rows are computed as they arrive.
Each pull writes to memory of its own, which is bounded by the pages that the slot holds.
"""

from dataclasses import dataclass
from typing import Protocol

from baton.engine.state import SequenceState, SequenceStatus
from baton.protocol.messages import NeedEmbeddings, Report, Source, Supplied, Supply

# How many items a slot asks for at a time. Each takes a thread and a connection on both sides.
_WINDOW = 8


@dataclass(eq=False)
class EmbeddingFetch:
    """Asks the worker to copy an item's embeddings into new memory."""

    seq: SequenceState
    key: bytes
    rows: int
    source: Source
    filled: int = 0  # rows
    memory: memoryview | None = None


@dataclass(frozen=True)
class AbandonEmbeddings:
    """Asks the worker to cut a delivery short."""

    delivery: EmbeddingFetch


class Outbox(Protocol):
    def append(self, action: Report | EmbeddingFetch | AbandonEmbeddings, /) -> None: ...


class EncoderInputs:
    def __init__(self, actions: Outbox) -> None:
        self._actions = actions
        self._by_seq: dict[
            SequenceState, dict[bytes, EmbeddingFetch | None]
        ] = {}  # None until it is supplied

    def __bool__(self) -> bool:
        return bool(self._by_seq)

    def reach(self, seq: SequenceState) -> int:
        """How far the slot can be computed now. Asks for what would take it further."""
        ahead = [span for span in seq.media if span.end > seq.computed]
        if not ahead and seq not in self._by_seq:
            return len(seq.tokens)
        known = self._by_seq.pop(seq, {})
        wanted = {span.key: known.get(span.key) for span in ahead}
        for key in _lacking(wanted)[_WINDOW:]:
            del wanted[key]
        for key in known.keys() - wanted.keys():
            self._decline(known[key])
        if (lacking := _lacking(wanted)) != _lacking(known):
            self._actions.append(NeedEmbeddings(seq.leg, lacking))
        if wanted:
            self._by_seq[seq] = wanted
        for span in ahead:
            delivery = wanted.get(span.key)
            if (rows := (delivery.filled if delivery else 0) - span.first) < span.stretch.rows:
                return span.start + max(0, rows)
        return len(seq.tokens)

    def embeddings(self, seq: SequenceState) -> dict[bytes, memoryview] | None:
        if (known := self._by_seq.get(seq)) is None:
            return None
        return {key: each.memory for key, each in known.items() if each and each.memory}

    def supply(self, seq: SequenceState, command: Supply) -> None:
        assert command.source  # only a worker that reads files is left without
        known, key = self._by_seq.get(seq, {}), command.key
        if key not in _lacking(known):
            self._actions.append(Supplied(seq.leg, command.source.lease, whole=True))
        elif (former := known[key]) is None or former.source != command.source:
            self._decline(former)
            rows = next(span.total for span in seq.media if span.key == key)
            known[key] = delivery = EmbeddingFetch(seq, key, rows, command.source)
            self._actions.append(delivery)

    def fill(self, delivery: EmbeddingFetch, rows: int, memory: memoryview) -> None:
        delivery.filled, delivery.memory = min(rows, delivery.rows), memory
        if delivery.filled == delivery.rows:
            self._report(delivery)

    def stopped(self, delivery: EmbeddingFetch) -> None:
        if delivery.filled < delivery.rows and self._report(delivery):
            self._by_seq[delivery.seq][delivery.key] = None

    def forget(self, seq: SequenceState) -> None:
        known = self._by_seq.pop(seq, {})
        for delivery in known.values():
            self._decline(delivery)
        if seq.status is SequenceStatus.WAITING and _lacking(
            known
        ):  # it will ask again in its turn
            self._actions.append(NeedEmbeddings(seq.leg, []))

    def _report(self, delivery: EmbeddingFetch) -> bool:
        if is_wanted := self._by_seq.get(delivery.seq, {}).get(delivery.key) is delivery:
            whole = delivery.filled == delivery.rows
            self._actions.append(Supplied(delivery.seq.leg, delivery.source.lease, whole))
        return is_wanted

    def _decline(self, delivery: EmbeddingFetch | None) -> None:
        if delivery and delivery.filled < delivery.rows:
            self._actions.append(AbandonEmbeddings(delivery))


def _lacking(known: dict[bytes, EmbeddingFetch | None]) -> list[bytes]:
    return [key for key, each in known.items() if each is None or each.filled < each.rows]
