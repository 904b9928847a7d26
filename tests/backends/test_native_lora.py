"""The native kernels' adapters, one product at a time."""

import numpy as np
import pytest

from baton.backends.ops import Lora, Weight
from tests.support.models import bf16
from tests.support.native_layer import TOKENS, Layer
from tests.support.quantized import FORMATS, RandomCheckpoint

DEPTH = 80
Q, K, V, GATE, UP = (
    Weight(f"a.{name}.weight", (outputs, DEPTH))
    for name, outputs in [("q", 48), ("k", 16), ("v", 27), ("gate", 48), ("up", 48)]
)
WEIGHTS = (Q, K, V, GATE, UP)
RANKS = [  # of each adapter, by weight
    dict.fromkeys(WEIGHTS, 16),
    {Q: 8, V: 3, UP: 1},
    {K: 70, V: 5, GATE: 40},
    {},
]
SLOTS = np.random.default_rng(0).integers(-1, len(RANKS), TOKENS).tolist()
LAYOUTS = {  # by the names of weights
    "bf16": lambda _: None,
    **{name: lambda _, name=name: FORMATS[name] for name in ("Q4_0", "GPTQ", "FP8")},
    "mixed": lambda weight: FORMATS["Q8_0"] if weight in (K.name, UP.name) else None,
}


def random_adapter(ranks, seed):
    rng = np.random.default_rng(seed)
    return {
        weight.name: Lora(
            rng.normal(0, DEPTH**-0.5, (rank, DEPTH)).astype("f4"),
            rng.normal(0, rank**-0.5, (weight.shape[0], rank)).astype("f4"),
            rng.uniform(0.5, 2),
        )
        for weight, rank in ranks.items()
    }


ADAPTERS = [random_adapter(ranks, seed) for seed, ranks in enumerate(RANKS)]


def changes(x, weight):
    """What each row's adapter adds to its product with the weight."""
    rows = np.zeros((TOKENS, weight.shape[0]))
    for i, slot in enumerate(SLOTS):
        if slot >= 0 and (lora := ADAPTERS[slot].get(weight.name)):
            rows[i] = bf16(lora.b) @ bf16(np.float32(lora.scale) * (bf16(lora.a) @ x[i]))
    return rows


def adapted(checkpoint, forward, isa, threads=1):
    layer = Layer(checkpoint, DEPTH, forward, isa, threads)
    for slot, adapter in enumerate(ADAPTERS):
        layer.load_adapter(slot, {k: v for k, v in adapter.items() if k in layer.products})
    return layer


@pytest.mark.parametrize("layouts", LAYOUTS)
def test_each_row_gets_its_own_adapter_before_the_ending(isa, layouts):
    checkpoint = RandomCheckpoint(lambda name: None if "table" in name else LAYOUTS[layouts](name))

    def plain(*weights):
        """The products with no adapter loaded, and the adapters' changes to them."""
        rows = Layer(checkpoint, DEPTH, lambda ops, x: ops.linear(x, *weights), isa).run()
        x = bf16(checkpoint.tensors["a.table.weight"])
        change = np.hstack([changes(x, weight) for weight in weights])
        return rows[:, : change.shape[1]], change

    def check(forward, expected):
        ours = adapted(checkpoint, forward, "portable").run(adapters=SLOTS)
        error = np.abs(ours[:, : expected.shape[1]] - expected).max(axis=1) / expected.std()
        assert np.quantile(error, 0.9) < 1e-4  # in the other rows, a rounding of Ax may tip
        assert error.max() < 0.05
        for threads, sizes in [(1, [TOKENS]), (3, range(1, 18))]:
            assert np.array_equal(
                adapted(checkpoint, forward, isa, threads).run(sizes, SLOTS), ours
            )
        return ours

    base, change = plain(Q, K, V)
    ours = check(lambda ops, x: ops.linear(x, Q, K, V), base + change)
    assert np.array_equal(ours[:, : base.shape[1]][change == 0], base[change == 0])
    gates, values = np.hsplit(np.add(*plain(GATE, UP)), 2)
    check(lambda ops, x: ops.glu(x, GATE, UP), gates / (1 + np.exp(-gates)) * values)


def test_adapters_follow_their_rows_when_only_some_are_kept():
    norm = Weight("a.norm.weight", (DEPTH,))
    checkpoint = RandomCheckpoint(lambda _: None)

    def forward(ops, x):
        return ops.linear(ops.rms_norm(x, norm, 1e-5), Q, V)

    def trimmed(ops, x):
        return forward(ops, ops.take_pooled(ops.keep_wanted(x)))

    chunks = [(0, 5, 2, False), (0, 3, 0, False), (0, 4, 3, True), (0, 2, 1, False)]
    run = {"tokens": range(14), "chunks": chunks, "adapters": [0, 1, 2, 1]}
    every = adapted(checkpoint, forward, "portable").step(**run)
    assert np.array_equal(adapted(checkpoint, trimmed, "portable").step(**run), every[[3, 4, 13]])


def test_a_slot_is_replaced_whole_and_bad_shapes_and_empty_slots_are_refused():
    layer = adapted(
        RandomCheckpoint(lambda _: None), lambda ops, x: ops.linear(x, Q, K), "portable"
    )
    expected, lora = layer.run(adapters=[1] * TOKENS), ADAPTERS[1][Q.name]
    layer.load_adapter(0, {Q.name: lora})
    for weight, bad in [(Q, lora._replace(a=lora.a[:, :64])), (K, lora)]:
        with pytest.raises(ValueError, match=r"other shapes|outside the product"):
            layer.load_adapter(0, {weight.name: bad})
    assert np.array_equal(layer.run(adapters=[0] * TOKENS), expected)
    with pytest.raises(ValueError, match="no adapter"):
        layer.run(adapters=[9] * TOKENS)
