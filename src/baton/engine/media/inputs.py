"""A prompt's side of media: asks for the embeddings that it lacks, and tracks their arrival.

A sequence asks only when it is about to be computed, and only for items that its KV does not cover.
So nothing is encoded for pages that were cached or fetched. Rows are computed as they arrive. Each
pull writes to newly allocated memory, which is bounded by the pages that the sequence holds.
"""

from dataclasses import dataclass
from typing import Protocol

from baton.engine.state import SequenceState, SequenceStatus
from baton.protocol.messages import NeedEmbeddings, Report, Source, Supplied, Supply

# How many items a sequence asks for at a time. Each takes a thread and a connection on both sides.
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
    """Asks the worker to stop a fetch of embeddings early."""

    fetch: EmbeddingFetch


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

    def computable(self, seq: SequenceState) -> int:
        """The position up to which the sequence can be computed. Asks for what it lacks."""
        ahead = [span for span in seq.media if span.end > seq.computed]
        if not ahead and seq not in self._by_seq:
            return seq.length
        known = self._by_seq.pop(seq, {})
        wanted = {span.key: known.get(span.key) for span in ahead}
        for key in _lacking(wanted)[_WINDOW:]:
            del wanted[key]
        for key in known.keys() - wanted.keys():
            self._abandon(known[key])
        if (lacking := _lacking(wanted)) != _lacking(known):
            self._actions.append(NeedEmbeddings(seq.leg, lacking))
        if wanted:
            self._by_seq[seq] = wanted
        for span in ahead:
            fetch = wanted.get(span.key)
            if (rows := (fetch.filled if fetch else 0) - span.first) < span.stretch.rows:
                return span.start + max(0, rows)
        return seq.length

    def embeddings(self, seq: SequenceState) -> dict[bytes, memoryview] | None:
        if (known := self._by_seq.get(seq)) is None:
            return None
        return {key: each.memory for key, each in known.items() if each and each.memory}

    def supply(self, seq: SequenceState, command: Supply) -> None:
        assert command.source  # only vLLM workers, which read files themselves, get none
        known, key = self._by_seq.get(seq, {}), command.key
        if key not in _lacking(known):
            self._actions.append(Supplied(seq.leg, command.source.lease, whole=True))
        elif (former := known[key]) is None or former.source != command.source:
            self._abandon(former)
            rows = next(span.total for span in seq.media if span.key == key)
            known[key] = fetch = EmbeddingFetch(seq, key, rows, command.source)
            self._actions.append(fetch)

    def fill(self, fetch: EmbeddingFetch, rows: int, memory: memoryview) -> None:
        fetch.filled, fetch.memory = min(rows, fetch.rows), memory
        if fetch.filled == fetch.rows:
            self._report(fetch)

    def stopped(self, fetch: EmbeddingFetch) -> None:
        if fetch.filled < fetch.rows and self._report(fetch):
            self._by_seq[fetch.seq][fetch.key] = None

    def forget(self, seq: SequenceState) -> None:
        known = self._by_seq.pop(seq, {})
        for fetch in known.values():
            self._abandon(fetch)
        if seq.status is SequenceStatus.WAITING and _lacking(
            known
        ):  # it will ask again in its turn
            self._actions.append(NeedEmbeddings(seq.leg, []))

    def _report(self, fetch: EmbeddingFetch) -> bool:
        if is_wanted := self._by_seq.get(fetch.seq, {}).get(fetch.key) is fetch:
            whole = fetch.filled == fetch.rows
            self._actions.append(Supplied(fetch.seq.leg, fetch.source.lease, whole))
        return is_wanted

    def _abandon(self, fetch: EmbeddingFetch | None) -> None:
        if fetch and fetch.filled < fetch.rows:
            self._actions.append(AbandonEmbeddings(fetch))


def _lacking(known: dict[bytes, EmbeddingFetch | None]) -> list[bytes]:
    return [key for key, each in known.items() if each is None or each.filled < each.rows]
