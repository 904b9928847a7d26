"""The native kernels on every layout, one product at a time."""

import itertools

import numpy as np
import pytest
from msgspec.structs import replace

from baton import _native
from baton.backends.ops import Weight
from baton.backends.quantized import Layout, Quantized
from tests.support.models import bf16
from tests.support.native_layer import TOKENS, Layer
from tests.support.quantized import FORMATS, RandomCheckpoint

LAYOUTS = FORMATS | {
    f"{bits} bits in groups of {group}": Layout(
        "int", bits, group, "f16", "zero_points", zero=1 << bits - 1
    )
    for bits, group in [(2, 128), (3, 32), (4, 16), (8, 16)]
}


def rounded(x, layout):
    """The inputs as the kernels round them."""
    if layout is None or layout.codes != "int":
        return bf16(x)
    run = min(layout.group, 64)
    runs = np.pad(x, [(0, 0), (0, -x.shape[1] % run)]).reshape(len(x), -1, run)
    largest = np.abs(runs).max(-1, keepdims=True)
    return (np.rint(runs * (127 / largest)) * (largest / 127)).reshape(len(x), -1)[:, : x.shape[1]]


def product(checkpoint, x, weight):
    layout = checkpoint.layout(weight.name)
    if layout is None:
        return rounded(x, None).astype(float) @ bf16(checkpoint.tensors[weight.name]).T
    if layout.reordered:
        x = x[:, checkpoint.input_order(weight.name)]
    return rounded(x, layout).astype(float) @ checkpoint.tensors[weight.name].values().T


def depth_for(layout):
    """It ends within a slice, and within a group where the layout allows that."""
    return 512 if layout.scales == "int8" else 336


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_row_of_the_table_has_the_formats_values(isa, name):
    checkpoint = RandomCheckpoint(lambda _: LAYOUTS[name])
    rows = Layer(checkpoint, depth_for(LAYOUTS[name]), lambda ops, x: x, isa).run()
    assert np.allclose(rows, checkpoint.read("a.table.weight", 0, TOKENS), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_product_is_right_and_the_same_bits_in_any_batch_and_on_any_cpu(isa, name):
    depth = depth_for(LAYOUTS[name])
    weight = Weight("a.linear.weight", (75, depth))
    checkpoint = RandomCheckpoint(lambda each: LAYOUTS[name] if each == weight.name else None)

    def run(isa, threads, sizes):
        return Layer(checkpoint, depth, lambda ops, x: ops.linear(x, weight), isa, threads).run(
            sizes
        )

    ours = run("portable", 1, [TOKENS])
    expected = product(checkpoint, bf16(checkpoint.tensors["a.table.weight"]), weight)
    assert np.abs(ours[:, :75] - expected).max() < 2e-5 * expected.std()
    for threads, sizes in [(1, [TOKENS]), (3, range(1, 18))]:
        assert np.array_equal(run(isa, threads, sizes), ours)


@pytest.mark.parametrize(
    ("bits", "group"), [(5, 32), (6, 16), *itertools.product([3, 4, 8], [16, 32, 128])]
)
def test_the_largest_codes_and_inputs_do_not_overflow(isa, bits, group):
    weight, top = Weight("a.linear.weight", (32, 128)), (1 << bits) - 1
    checkpoint = RandomCheckpoint(None)
    signs = np.resize(np.float32([127, -127]), (TOKENS, 1))
    codes, scales = np.full(weight.shape, top, np.uint8), np.ones((32, 128 // group), np.float32)
    checkpoint.tensors["a.table.weight"] = signs.repeat(128, axis=1)
    checkpoint.tensors[weight.name] = Quantized(Layout("int", bits, group), codes, scales)
    ours = Layer(checkpoint, 128, lambda ops, x: ops.linear(x, weight), isa).run([1, 2, 4, 15])
    assert np.array_equal(ours, (signs * 128 * top).repeat(32, axis=1))


@pytest.mark.parametrize(
    "names", [("Q4_K", "Q4_K", "Q6_K"), ("F16", None, "Q8_0"), ("GPTQ", "GPTQ", "GPTQ")], ids=str
)
def test_weights_that_share_an_input_may_differ_in_layout(isa, names):
    weights = [Weight(f"a.{i}.weight", (48, 256)) for i in range(3)]
    biases = [Weight(f"a.{i}.bias", (48,)) for i in range(3)]
    layouts = {each.name: FORMATS.get(name) for each, name in zip(weights, names, strict=True)}
    checkpoint = RandomCheckpoint(layouts.get)

    joined = Layer(checkpoint, 256, lambda ops, x: ops.linear(x, *weights, biases=biases), isa)
    x = bf16(checkpoint.tensors["a.table.weight"])
    products = [product(checkpoint, x, weight) for weight in weights]
    expected = np.hstack(products) + np.hstack([checkpoint.tensors[bias.name] for bias in biases])
    assert np.allclose(joined.run()[:, :144], expected, atol=1e-5)
    for i in range(2):
        gated = Layer(checkpoint, 256, lambda ops, x, i=i: ops.glu(x, *weights[i : i + 2]), isa)
        gate, up = products[i : i + 2]
        assert np.allclose(gated.run(), gate / (1 + np.exp(-gate)) * up, atol=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        {"bits": 7},
        {"bits": 6},
        {"group": 48},
        {"levels": (1, 2)},
        {"codes": "fp8"},
        {"bits": 8, "levels": (1,) * 16},
    ],
    ids=str,
)
def test_the_binding_refuses_a_layout_that_has_no_kernel(change):
    with pytest.raises(ValueError, match="no kernel reads this layout"):
        _native.matrix_bytes(32, 256, replace(FORMATS["Q4_0"], **change))


def test_the_binding_refuses_an_order_that_leaves_the_row(isa):
    checkpoint = RandomCheckpoint(lambda _: FORMATS["GPTQ"])
    checkpoint.input_order = lambda _: np.arange(1, 129)
    with pytest.raises(ValueError, match="outside the row"):
        Layer(checkpoint, 128, lambda ops, x: x, isa)
