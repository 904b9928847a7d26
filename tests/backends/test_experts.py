"""The native kernels' experts, against NumPy."""

import numpy as np
import pytest

from baton.backends.ops import Expert, Weight
from baton.errors import SetupError
from tests.support.models import bf16
from tests.support.native_layer import TOKENS, Layer
from tests.support.plain_ops import PlainOps
from tests.support.quantized import FORMATS, RandomCheckpoint

HIDDEN = 80
TABLE = Weight("a.table.weight", (TOKENS, HIDDEN))


def mixture(count, inner=48, biased=False, **options):
    def expert(number):
        shapes = {"gate": (inner, HIDDEN), "up": (inner, HIDDEN), "down": (HIDDEN, inner)}
        weights = [Weight(f"{number}.{name}.weight", shape) for name, shape in shapes.items()]
        biases = [Weight(f"{number}.{name}.bias", shape[:1]) for name, shape in shapes.items()]
        return Expert(*weights, tuple(biases) if biased else ())

    def forward(ops, x):
        # The norm's input is large, and so are the experts' without it: the clamps are reached.
        x = ops.scale(x, 64.0)
        normed = x if biased else ops.rms_norm(x, Weight("a.norm.weight", (HIDDEN,)), 1e-6)
        scores = ops.linear(normed, Weight("a.router.weight", (count, HIDDEN)))
        mixed = ops.experts(normed, scores, list(map(expert, range(count))), **options)
        return ops.add(x, ops.rms_norm(mixed, Weight("a.after.weight", (HIDDEN,)), 1e-6), 0.25)

    return forward


MIXTURES = {
    "renormalised": mixture(5, chosen=2),
    "among all the scores": mixture(37, chosen=3, renormalise=False, activation="gelu"),
    "every expert": mixture(3, chosen=3),
    "clamped, with biases": mixture(4, biased=True, chosen=2, activation="clamped"),
}


def expected(checkpoint, forward):
    tensors = {name: bf16(t) if t.ndim > 1 else t for name, t in checkpoint.tensors.items()}
    ops = PlainOps(None, list(range(TOKENS)), tensors)
    return forward(ops, ops.embed(TABLE))


@pytest.mark.parametrize("name", MIXTURES)
def test_experts_agree_with_numpy(isa, name):
    checkpoint = RandomCheckpoint(lambda _: None)
    ours = Layer(checkpoint, HIDDEN, MIXTURES[name], isa).run()
    error = np.abs(ours - expected(checkpoint, MIXTURES[name])).max(axis=1)
    assert np.median(error) < 1e-5
    assert error.max() < 5e-3  # a rare rounding to bf16 tips the other way


def test_a_tie_goes_to_the_lower_expert(isa):
    checkpoint = RandomCheckpoint(lambda _: None)
    checkpoint.tensors["a.router.weight"] = np.zeros((5, HIDDEN), np.float32)
    ours = Layer(checkpoint, HIDDEN, mixture(5, chosen=2), isa).run()
    checkpoint.tensors["a.router.weight"] = np.zeros((2, HIDDEN), np.float32)
    assert np.array_equal(ours, Layer(checkpoint, HIDDEN, mixture(2, chosen=2), isa).run())


@pytest.mark.parametrize(
    "layouts", [(None,) * 3, ("MXFP4",) * 3, ("Q4_0", "Q8_0", "F16"), ("GPTQ",) * 3], ids=str
)
def test_bits_do_not_depend_on_the_batch_the_threads_or_the_cpu(isa, layouts):
    by_role = dict(zip(["gate", "up", "down"], layouts, strict=True))
    checkpoint = RandomCheckpoint(lambda name: FORMATS.get(by_role.get(name.split(".")[1])))
    forward = MIXTURES["clamped, with biases"]
    alone = Layer(checkpoint, HIDDEN, forward, "portable").run([1])
    for threads, sizes in [(1, [TOKENS]), (3, range(1, 18))]:
        assert np.array_equal(Layer(checkpoint, HIDDEN, forward, isa, threads).run(sizes), alone)


def test_a_row_of_nans_spoils_no_other(isa):
    checkpoint, forward = RandomCheckpoint(lambda _: None), MIXTURES["among all the scores"]
    before = Layer(checkpoint, HIDDEN, forward, isa).run()
    checkpoint.tensors[TABLE.name][0] = np.inf
    assert np.array_equal(Layer(checkpoint, HIDDEN, forward, isa).run()[1:], before[1:])


def test_a_width_that_the_kernels_cannot_take_is_refused():
    with pytest.raises(SetupError, match="4 experts of width 24"):
        Layer(RandomCheckpoint(lambda _: None), HIDDEN, mixture(4, 24, chosen=1), "portable")
