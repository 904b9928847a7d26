"""`system_fingerprint`: a short name for the weights and the arithmetic that give an answer."""

import hashlib
from collections.abc import Iterable

import msgspec

from baton.protocol.workers import WorkerInfo


def system_fingerprint(workers: Iterable[WorkerInfo], adapter: str = "") -> str | None:
    """`adapter` is an adapter's digest. Returns None if no worker says what its weights are."""
    computing = [info for info in workers if info.role != "encode" and info.fingerprint.checkpoint]
    if not computing:
        return None
    model = computing[0].fingerprint  # the workers of one model agree on it
    classes = sorted({info.arithmetic for info in computing})  # several only with --allow-mixed
    weights = [model.checkpoint, model.tower, model.head, adapter]
    parts = [weights, model.config, model.quantization, classes]  # `config` has the KV type
    return "fp_" + hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:16]
