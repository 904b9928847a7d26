"""Takes one text through a folder's forward pass, pooling and head, as a worker does."""

import numpy as np

from baton.backends.batch import Chunk, PoolRequest, make_batch
from baton.models.config import read_config
from baton.models.pooling import describe_pooling
from baton.models.pooling_head import Head, read_head
from tests.support.plain_ops import exact_logits
from tests.support.steps import collect, run_step

_REDUCTIONS = {"mean": "sum", "mean_sqrt_length": "sum", "weighted_mean": "weighted_sum"}


def pooled(folder, tokens, *, second_segment=0, unpooled=0, backend=None):
    """An embedding or logits. Without a back end, the forward pass is `PlainOps`'."""
    pooling, _ = describe_pooling(folder)
    rows = 1 if pooling.mode in ("first", "last") else len(tokens) - unpooled
    request = PoolRequest(_REDUCTIONS.get(pooling.mode, pooling.mode), rows, b"")
    chunk = Chunk(tokens, 0, [], pool=request, second_segment=second_segment)
    if backend:
        [output] = run_step(backend, [chunk])
    else:
        states = exact_logits(folder, tokens, second_segment=second_segment)
        [chunk] = make_batch([chunk], read_config(folder)).chunks
        wanted = states[:1] if pooling.mode == "first" else states[-chunk.wanted_rows :]
        [output] = collect(None, [chunk], wanted, {})
    head = read_head(folder) or Head(pooling.mode, [])
    vector = np.frombuffer(head.apply(output.pooled, rows, unpooled))
    return vector / np.linalg.norm(vector) if pooling.normalize else vector


def cosine(a, b):
    return np.sum(a * b, -1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)
