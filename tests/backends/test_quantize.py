import hashlib

import numpy as np
import pytest

from baton.backends.ops import Weight
from baton.backends.quantize import INT4, INT8, layout_of, quantize, read_as
from baton.errors import SetupError
from baton.models.weights.safetensors import Safetensors
from tests.support.models import write_model


def error(rows, values):
    return np.linalg.norm(values - rows) / np.linalg.norm(rows)


@pytest.fixture(scope="module")
def rows():
    return np.random.default_rng(0).normal(0, 0.02, (300, 272)).astype(np.float32)


def test_int4_is_closer_than_rounding_to_the_largest_value(rows):
    groups = rows[:, :256].reshape(-1, 32)
    scales = np.take_along_axis(groups, abs(groups).argmax(axis=1)[:, None], 1) / -8
    plain = error(groups, np.rint(groups / scales).clip(-8, 7) * scales)
    assert error(groups, quantize(groups, INT4).values()) < 0.97 * plain


@pytest.mark.parametrize(("layout", "most"), [(INT4, 0.085), (INT8, 0.007)])
def test_a_rows_codes_depend_on_that_row_alone(rows, layout, most):
    whole = quantize(rows, layout)
    assert error(rows, whole.values()) < most
    for row in (0, 227, 299):
        alone = quantize(rows[row : row + 1], layout)
        np.testing.assert_equal(alone.codes[0], whole.codes[row])
        np.testing.assert_equal(alone.scales[0], whole.scales[row])


def test_int4_gives_the_same_bytes_on_every_machine():
    rows = (np.arange(64 * 96, dtype=np.int64) ** 3 % 10007 - 5003).astype("f4").reshape(64, 96)
    made = quantize(rows / np.float32(70001), INT4)
    digest = hashlib.sha256(made.codes.tobytes() + made.scales.tobytes()).hexdigest()
    assert digest[:16] == "d3769a339a0f552f"


@pytest.mark.parametrize("value", [0, 1e-40, 1e-9, -3, 4e5])
def test_int4_takes_a_constant_group_of_any_size(value):
    rows = np.full((1, 32), value, np.float32)
    np.testing.assert_allclose(quantize(rows, INT4).values(), rows, rtol=1e-3, atol=1e-7)


def test_int4_refuses_weights_that_its_scales_cannot_reach():
    with pytest.raises(SetupError, match="too large for --quantization int4"):
        quantize(np.full((1, 32), 1e6, np.float32), INT4)


def test_int4_keeps_the_vocabulary_in_8_bits(tmp_path):
    checkpoint = Safetensors(write_model(tmp_path))
    head = Weight("lm_head.weight", (1000, 64), "vocab")
    down = Weight("model.layers.0.mlp.down_proj.weight", (64, 112), "columns")
    assert [layout_of(checkpoint, weight, "int4") for weight in (head, down)] == [INT8, INT4]
    rows = read_as(checkpoint, down.name, INT4, 5, 40)
    assert error(checkpoint.read(down.name, 5, 40), rows.values()) < 0.09
