"""The router's side of LoRA: sends an adapter to a worker that asks, and prices a missing one."""

from baton.protocol.adapters import Adapter
from baton.protocol.messages import AdapterPiece, NeedAdapter
from baton.router.worker_state import USUAL_ANSWER, WorkerState

# A worker asks for one piece at a time, so other commands wait behind at most this many bytes.
PIECE_BYTES = 1 << 20
_LOAD_SECONDS = 0.25  # the assumed time to fetch and load an adapter


def next_piece(adapter: Adapter, need: NeedAdapter) -> AdapterPiece:
    end = need.offset + PIECE_BYTES
    data, is_last = adapter.data[need.offset : end], end >= len(adapter.data)
    return AdapterPiece(need.leg, adapter.digest, need.offset, data, is_last)


def adapter_seconds(worker: WorkerState, digest: str) -> float:
    """The predicted wait for this adapter on the worker."""
    if not digest or digest in worker.adapters or not worker.can("adapters"):
        return 0.0
    return _LOAD_SECONDS + worker.adapters_full * USUAL_ANSWER * worker.decode_seconds
