"""The native kernels that models like BERT need, one operation at a time."""

import math
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest

from baton.backends.native.rotary import RotaryTable
from baton.backends.ops import Weight
from baton.protocol.model import Rope
from tests.support.models import bf16
from tests.support.native_layer import TOKENS, Layer
from tests.support.quantized import RandomCheckpoint

TABLE = "a.table.weight"
LENGTHS = [1, 33, 2, 600, 75]  # 600 has three blocks of keys
HEADS = SimpleNamespace(heads=4, kv_heads=2, head_dim=32)


def attend(qkv, turns, window):
    heads = qkv.reshape(len(qkv), 8, 32).copy()
    if turns is not None:
        cosines, sines = np.split(turns[:, None], 2, -1)
        low, high = np.split(heads[:, :6], 2, -1)
        heads[:, :6] = np.dstack([low * cosines - high * sines, high * cosines + low * sines])
    queries, keys, values = np.split(bf16(heads).transpose(1, 0, 2), [4, 6])
    scores = queries @ keys.repeat(2, 0).transpose(0, 2, 1) / math.sqrt(32)
    if window:
        scores[:, np.abs(np.subtract.outer(*[np.arange(len(qkv))] * 2)) > window] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.hstack(weights / weights.sum(-1, keepdims=True) @ values.repeat(2, 0))


@pytest.mark.parametrize(
    ("rope", "window"), [(None, 0), (Rope(1e4), 0), (Rope(1e4), 5), (None, 270)]
)
def test_attention_is_right_and_the_same_bits_in_any_batch_and_on_any_cpu(isa, rope, window):
    checkpoint, rng = RandomCheckpoint(lambda _: None), np.random.default_rng(0)
    checkpoint.tensors[TABLE] = table = bf16(rng.normal(size=(TOKENS, 256)))
    texts = [rng.integers(TOKENS, size=length) for length in LENGTHS]
    rotary = rope and RotaryTable(rope, 0.6 ** np.arange(16, dtype="f4"))

    def turns(text):
        return rotary and rotary.rows(range(len(text)), [])

    def run(texts, isa, threads=1, wanted=None):
        def forward(ops, x):
            return ops.bidirectional_attention(
                x, wanted_only=bool(wanted), rope=rope, window=window
            )

        chunks = [(0, len(text), wanted[i] if wanted else 0, True) for i, text in enumerate(texts)]
        layer = Layer(checkpoint, 256, forward, isa, threads, HEADS)
        return layer.step(np.hstack(texts), chunks, np.vstack([*map(turns, texts)]) if rope else ())

    alone = np.vstack([run([text], "portable") for text in texts])
    expected = np.vstack([attend(table[text], turns(text), window) for text in texts])
    assert np.abs(alone - expected).max() < 0.02
    assert np.array_equal(run(texts, isa, 3), alone)
    # A single wanted row is the first, and more are the last.
    _, second, _, fourth, fifth, _ = accumulate(LENGTHS, initial=0)
    kept = [0, second, *range(fifth - 100, fifth), fifth]
    assert fourth < fifth - 100
    assert np.array_equal(run(texts, isa, 2, [1, 1, 0, 100, 1]), alone[kept])


def test_embeddings_and_layer_norm_agree_with_numpy(isa):
    positions, segments = Weight("a.p.weight", (12, 48)), Weight("a.s.weight", (2, 48))
    scale, bias = Weight("a.n.weight", (48,)), Weight("a.n.bias", (48,))

    def forward(ops, x):
        x = ops.add(ops.add(x, ops.embed_segments(segments)), ops.embed_positions(positions, 2))
        return ops.layer_norm(x, scale, bias, 1e-3)

    checkpoint = RandomCheckpoint(lambda _: None)
    layer, tensors = Layer(checkpoint, 48, forward, isa, 2), checkpoint.tensors
    ours = layer.step(range(14), [(0, 4, 0, True), (0, 10, 0, True)], second_segments=[0, 7])
    x = bf16(tensors[TABLE][:14]) + tensors[segments.name][[0] * 11 + [1] * 3]
    x += tensors[positions.name][[2, 1, 3, 4, *range(2, 12)]]  # token 1 is padding
    x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-3)
    assert np.abs(ours - (x * tensors[scale.name] + tensors[bias.name])).max() < 1e-5
    with pytest.raises(ValueError, match="position is outside"):
        layer.step(range(11), [(0, 11, 0, True)])


def test_the_exact_gelu_is_right_over_its_whole_range(isa):
    checkpoint, weight = RandomCheckpoint(lambda _: None), Weight("a.w.weight", (48, 48))
    x = bf16(np.linspace(-9, 9, TOKENS * 48).reshape(TOKENS, 48))
    x[0, :4] = bf16(np.array([-1e30, -300, 300, 1e30]))
    checkpoint.tensors |= {TABLE: x, weight.name: np.eye(48, dtype="f4")}
    layer = Layer(
        checkpoint, 48, lambda ops, x: ops.activated_linear(x, weight, (), "gelu_erf"), isa
    )
    expected = x * np.vectorize(math.erfc)(-x.astype(float) / math.sqrt(2)) / 2
    assert np.allclose(layer.run(), expected, rtol=0, atol=2e-6)
