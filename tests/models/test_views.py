import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from baton.backends.quantized import F16
from baton.errors import SetupError
from baton.models.weights.safetensors import Safetensors
from baton.models.weights.viewed import Viewed
from baton.models.weights.views import View

RANDOM = np.random.default_rng(0)
STACK = RANDOM.normal(size=(3, 12, 8)).astype(np.float16)
ROWS = {
    "all": np.s_[:],
    "first half": np.s_[:6],
    "second half": np.s_[6:],
    "even": np.s_[::2],
    "odd": np.s_[1::2],
}


def viewed(folder, tensors, views, unused=(), config=None):
    (folder / "config.json").write_text(json.dumps(config or {}))
    tensors = {name: np.ascontiguousarray(values) for name, values in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    return Viewed(Safetensors(folder, unused), views)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("form", ["matrices", "transposes", "vectors", "one matrix"])
def test_every_way_of_reading_gives_the_view(form, rows, tmp_path):
    saved, expected = {
        "matrices": (STACK, STACK[1]),
        "transposes": (STACK.swapaxes(1, 2), STACK[1]),
        "vectors": (STACK[..., 0], STACK[1, :, 0]),
        "one matrix": (STACK[2], STACK[2]),
    }[form]
    name, expected = "a.7.w" if form == "one matrix" else "a.7.1.w", expected[ROWS[rows]]
    view = View("a.{}.saved", form == "transposes", rows)
    views = {"a.{}.w": [view], "a.{}.{}.w": [View("a.{}.absent"), view]}
    checkpoint = viewed(tmp_path, {"a.7.saved": saved}, views)
    np.testing.assert_array_equal(checkpoint.read(name, 1, 5), expected[1:5])
    np.testing.assert_array_equal(checkpoint.mapped(name)[0], expected)
    if expected.ndim > 1:
        assert checkpoint.layout(name) == F16
        np.testing.assert_array_equal(checkpoint.read_quantized(name, 2, 6).values(), expected[2:6])


def test_one_is_added_in_fp32(tmp_path):
    saved = np.array([1e-4, -2], np.float16)
    checkpoint = viewed(tmp_path, {"norm": saved}, {"norm": [View("norm", plus_one=True)]})
    checkpoint.require({"norm": (2,)})
    for found in (checkpoint.read("norm", 0, 2), checkpoint.mapped("norm")[0]):
        np.testing.assert_array_equal(found, saved.astype(np.float32) + 1)


def test_all_of_a_stack_must_be_used(tmp_path):
    views = {f"a.{{}}.{rows}": [View("stack", rows=rows)] for rows in ("even", "odd")}
    checkpoint = viewed(tmp_path, {"stack": STACK}, views)

    def shapes(count, shape=(6, 8), halves=("even", "odd")):
        return {f"a.{number}.{rows}": shape for number in range(count) for rows in halves}

    checkpoint.require(shapes(3))
    for wrong, message in [
        (shapes(2), r"stack has shape \(3, 12, 8\); config.json implies \(2, 12, 8\)"),
        (shapes(3, (12, 8)), r"implies \(3, 24, 8\)"),
        (shapes(3, halves=["odd"]), "uses only a part of stack"),
        (shapes(3) | {"other": (1,)}, "lacks the tensor other"),
    ]:
        with pytest.raises(SetupError, match=message):
            checkpoint.require(wrong)


def test_a_nested_language_model_is_found_beside_unused_modules(tmp_path):
    names = "language_model.model.norm.weight", "vision_tower.a", "model.projector.b"
    tensors, unused = dict.fromkeys(names, STACK[0, 0]), ["vision_tower", "projector"]
    checkpoint = viewed(tmp_path, tensors, {}, unused, {"text_config": {}})
    checkpoint.require({"model.norm.weight": (8,)})
    assert (checkpoint.parameters, checkpoint.tower) == (8, "")
