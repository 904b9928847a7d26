import json
from contextlib import nullcontext

import numpy as np
import pytest

from baton.backends.quantized import FP8, Layout
from baton.config.options import read_settings
from baton.controller.plan.quantization import check_quantization
from baton.errors import SetupError
from baton.models.config import parameter_count, read_config
from baton.models.snapshot import Snapshot
from baton.models.weights.safetensors import Safetensors
from tests.support.models import TINY, all_logits, family, load, write_model
from tests.support.quantized_folders import awq, compressed, fp8, gptq, write_quantized

DOWN = "model.layers.0.mlp.down_proj"  # [160, 288], so the last group or block may be short
ZERO_POINTS = {"offsets": "zero_points"}
FORMATS = {
    "awq": (awq(), Layout("int", 4, 32, "f16", zero=8, **ZERO_POINTS)),
    "gptq symmetric": (gptq(4, 128), Layout("int", 4, 128, "f16", zero=8)),
    "gptq 3 bits symmetric": (gptq(3, 64), Layout("int", 3, 64, "f16", zero=4)),
    "gptq by row": (gptq(8, -1), Layout("int", 8, 128, "f16", zero=128)),
    "gptq large groups": (gptq(4, 256, 2), Layout("int", 4, 128, "f16", zero=8)),
    **{
        f"gptq v{version} {bits} bits in activation order": (
            gptq(bits, 64, version, symmetric=False, shuffled=True),
            Layout("int", bits, 64, "f16", zero=2 ** (bits - 1), reordered=True, **ZERO_POINTS),
        )
        for bits in (2, 3, 4, 8)
        for version in (1, 2)
    },
    "w4a16": (compressed(4, (1, 32), packed=True), Layout("int", 4, 32, "bf16", zero=8)),
    "w4a16 asymmetric in activation order": (
        compressed(4, (1, 48), packed=True, symmetric=False, shuffled=True),
        Layout("int", 4, 16, "bf16", zero=8, reordered=True, **ZERO_POINTS),
    ),
    "w5a16 asymmetric": (
        compressed(5, (1, 32), packed=True, symmetric=False),
        Layout("int", 5, 32, "bf16", zero=16, **ZERO_POINTS),
    ),
    "w5a16 by channel": (compressed(5, (1, 0), packed=True), Layout("int", 5, 32, "bf16", zero=16)),
    "w5a16 in small groups": (
        compressed(5, (1, 16), packed=True, symmetric=False),
        Layout("int", 6, 16, "bf16", zero=16, **ZERO_POINTS),
    ),
    "w6a16": (compressed(6, (1, 128), packed=True), Layout("int", 6, 16, "bf16", zero=32)),
    "w8a16": (compressed(8, (1, 0), packed=True), Layout("int", 8, 128, "bf16", zero=128)),
    "w8a8": (compressed(8, (1, 0), dtype="f4"), Layout("int", 8, 128, "f32", zero=128)),
    "w8a8 asymmetric": (
        compressed(8, (0, 0), symmetric=False),
        Layout("int", 8, 128, "bf16", zero=128, **ZERO_POINTS),
    ),
    "w4a8": (compressed(4, (1, 32)), Layout("int", 8, 32, "bf16", zero=128)),
    "compressed fp8 by tensor": (compressed("fp8", (0, 0)), FP8),
    "compressed fp8 by channel": (compressed("fp8", (1, 0)), FP8),
    "compressed fp8 by block": (compressed("fp8", (128, 128)), FP8),
    "fp8 by tensor": (fp8(), FP8),
    "fp8 by block": (fp8((128, 128)), FP8),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"hidden_size": 160, "intermediate_size": 288, "head_dim": 32, "num_hidden_layers": 1}
    return write_model(tmp_path_factory.mktemp("source"), **family("Qwen2"), **sizes)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "quantized"


def read_all(folder, values):
    checkpoint = Safetensors(folder)
    checkpoint.require({name: each.shape for name, each in values.items()})
    return {name: checkpoint.read(name, 0, len(each)) for name, each in values.items()}


def reconfigure(folder, config):
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | {"quantization_config": config}))


@pytest.mark.parametrize(("form", "layout"), FORMATS.values(), ids=FORMATS)
def test_a_format_is_repacked_without_loss(form, layout, source, folder):
    values = write_quantized(source, folder, form)
    np.testing.assert_equal(read_all(folder, values), values)
    checkpoint, name = Safetensors(folder), f"{DOWN}.weight"
    assert (checkpoint.layout(name), checkpoint.layout("lm_head.weight")) == (layout, None)
    assert checkpoint.parameters == parameter_count(read_config(folder))
    order = checkpoint.input_order(name) if layout.reordered else slice(None)
    for start, stop in [(0, 1), (3, 45), (64, 96), (121, 160)]:
        rows = checkpoint.read_quantized(name, start, stop)
        assert (rows.layout, rows.codes.dtype) == (layout, np.uint8)
        assert rows.scales.dtype == {"f32": "f4", "f16": "f2", "bf16": "u2"}[layout.scales]
        np.testing.assert_equal(rows.values(), values[name][start:stop, order])


@pytest.mark.parametrize(
    "name",
    [
        *("awq", "gptq v1 3 bits in activation order", "w8a8", "fp8 by block"),
        *("w5a16 by channel", "w5a16 in small groups", "w6a16"),
    ],
)
def test_a_quantized_model_computes_with_its_values(name, source, folder, tmp_path):
    values = write_quantized(source, folder, FORMATS[name][0], only=("_proj.weight", "head.weight"))
    fields = json.loads((source / "config.json").read_text())
    plain = write_model(tmp_path / "plain", edit=lambda t: t.update(copied(values)), **fields)
    ours, expected = (all_logits(load(each, tmp_path), [*range(40)]) for each in (folder, plain))
    assert np.linalg.norm(ours - expected) < 0.05 * np.linalg.norm(expected)


def copied(values):
    return {name: np.ascontiguousarray(each, "f4") for name, each in values.items()}


@pytest.mark.parametrize(
    ("first", "second", "combine"),
    [
        (gptq(4, 32), gptq(8, 64), lambda a, b: a | {"dynamic": {"+:.*down": b, "-:.*x": {}}}),
        (
            compressed(4, (1, 32), packed=True),
            compressed(8, (1, 32), packed=True),
            lambda a, b: a | {"config_groups": a["config_groups"] | {"more": group_of(b)}},
        ),
    ],
    ids=["gptq", "compressed-tensors"],
)
def test_modules_may_differ_in_their_bits(first, second, combine, source, folder):
    def write(weight):
        return (second if weight.shape == (160, 288) else first)[1](weight)

    values = write_quantized(source, folder, (combine(first[0], second[0]), write))
    np.testing.assert_equal(read_all(folder, values), values)
    layouts = map(Safetensors(folder).layout, [f"{DOWN}.weight", f"{DOWN[:-9]}up_proj.weight"])
    assert [layout.bits for layout in layouts] == [8, 4]


def group_of(config):
    return config["config_groups"]["group_0"]


@pytest.mark.parametrize(
    ("form", "file", "fields"),
    [
        (gptq(3, 64), "quantize_config.json", {"bits": 3, "group_size": 64}),
        (awq(32), "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_older_tools_keep_their_settings_in_a_file(form, file, fields, source, folder, tmp_path):
    values = write_quantized(source, folder, (None, form[1]))
    (folder / file).write_text(json.dumps(fields))
    (snapshot := Snapshot(tmp_path)).fill(folder, weights=True)
    np.testing.assert_equal(read_all(snapshot.folder, values), values)


@pytest.mark.parametrize(
    ("form", "extra"),
    [
        (gptq(), {f"{DOWN}.bias": np.zeros(160, "f2")}),
        (fp8(), {"model.layers.0.self_attn.k_scale": np.ones((), "f4")}),
        (compressed(8, (1, 0)), {f"{DOWN}.weight_zero_point": np.zeros((160, 1), "i1")}),
        (compressed(4, (1, 32), packed=True), {f"{DOWN}.weight_g_idx": np.full(288, -1, "i4")}),
    ],
)
def test_tensors_that_change_no_weight_are_accepted(form, extra, source, folder):
    values = write_quantized(source, folder, form, edit=lambda tensors: tensors.update(extra))
    np.testing.assert_equal(read_all(folder, values), values)


def test_a_quantized_output_layer_is_not_tied(source, folder):
    write_quantized(source, folder, gptq(), only="lm_head.weight")
    fields = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(fields))
    assert not Safetensors(folder).resolve_tie(read_config(folder)).tied


def test_the_digest_covers_the_settings_that_decide_the_values(source, folder):
    write_quantized(source, folder, gptq(version=1))
    before = Safetensors(folder).digest
    reconfigure(folder, gptq(version=1)[0] | {"damp_percent": 0.1})
    assert Safetensors(folder).digest == before
    reconfigure(folder, gptq(version=2)[0])
    assert Safetensors(folder).digest != before


def test_a_worker_starts_from_packed_weights_after_the_file_is_overwritten(
    source, folder, tmp_path
):
    write_quantized(source, folder, gptq(shuffled=True))
    (snapshot := Snapshot(tmp_path)).fill(folder, weights=True)
    before = all_logits(load(snapshot.folder, tmp_path), [1, 2, 3])
    opened = Safetensors(snapshot.folder)
    opened.read(f"{DOWN}.weight", 0, 1)
    (folder / "model.safetensors").write_bytes(b"")
    np.testing.assert_equal(all_logits(load(snapshot.folder, tmp_path), [1, 2, 3]), before)
    with pytest.raises(SetupError, match="has changed"):
        opened.read(f"{DOWN}.weight", 1, 160)


ASYMMETRIC = compressed(4, (1, 32), packed=True, symmetric=False)


@pytest.mark.parametrize(
    ("form", "part", "change", "message"),
    [
        (gptq(), "scales", None, "down_proj.scales is missing"),
        (gptq(), "scales", lambda t: t[1:], r"scales has shape \(8, 160\).*implies \(9, 160\)"),
        (gptq(), "scales", lambda t: t * np.inf, "down_proj holds a NaN or an infinity"),
        (gptq(), "qweight", lambda t: t.astype("f4"), "qweight is F32, not I32"),
        (gptq(), "qweight", np.ravel, "qweight has shape .* should be a matrix"),
        (gptq(), "qweight", None, "lacks the tensor .*down_proj.weight"),
        (gptq(), "g_idx", lambda t: t[1:], "g_idx has shape"),
        (gptq(), "g_idx", lambda t: t + 1, "g_idx does not put 32 inputs into each group"),
        (gptq(), "g_idx", lambda t: t // 2, "g_idx does not put 32 inputs into each group"),
        (gptq(), "bias", lambda _: np.ones(160, "f2"), "does not use: .*down_proj.bias"),
        (gptq(), "weight", lambda _: np.ones((160, 288), "f2"), "not use: .*down_proj.weight"),
        (awq(), "qzeros", lambda t: t[:, 1:], "qzeros has shape"),
        (awq(), "qweight", lambda t: t[1:], r"has shape \(160, 287\); config.json implies"),
        (ASYMMETRIC, "weight_zero_point", None, "weight_zero_point is missing"),
        (ASYMMETRIC, "weight_shape", lambda t: t + 1, r"weight_shape is not \(160, 288\)"),
        (fp8((128, 128)), "weight_scale_inv", np.transpose, "weight_scale_inv has shape"),
        (fp8(), "weight", lambda t: t | 0x7F, "down_proj holds a NaN"),
    ],
)
def test_an_inconsistent_tensor_is_named(form, part, change, message, source, folder):
    def edit(tensors):
        saved = tensors.pop(f"{DOWN}.{part}", None)
        if change:
            tensors[f"{DOWN}.{part}"] = change(saved)

    values = write_quantized(source, folder, form, edit=edit)
    with pytest.raises(SetupError, match=message):
        read_all(folder, values)


W4 = compressed(4, (1, 32), packed=True)[0]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "hqq"}, "hqq weights"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes weights"),
        ({"load_in_8bit": True}, "bitsandbytes weights"),
        (awq()[0] | {"version": "gemv"}, "version 'gemv'"),
        (awq()[0] | {"bits": 8}, "8 bits"),
        (gptq(5)[0], "5 bits"),
        (gptq(4, 24)[0], "groups of 24"),
        (gptq(4, 0)[0], "groups of 0"),
        (gptq()[0] | {"checkpoint_format": "marlin"}, "format 'marlin'"),
        (gptq()[0] | {"rotation": "hadamard"}, "a rotation"),
        (W4 | {"format": "nvfp4-pack-quantized"}, "format 'nvfp4-pack-quantized'"),
        (W4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
        (W4 | {"transform_config": {"config_groups": {"u": {}}}}, "transforms"),
        (compressed(7, (1, 32))[0], "7-bit int"),
        (fp8((64, 64))[0], "groups of 64x64"),
        (fp8()[0] | {"fmt": "e5m2"}, "e5m2"),
    ],
)
def test_anything_else_is_refused_by_name(config, named, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"quantization_config": config}))
    with pytest.raises(SetupError, match=f"{named}.*--quantization int8 or int4"):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("config", "flag", "message"),
    [
        (awq()[0], "awq", None),
        (gptq()[0], "gptq_marlin", None),
        (W4, "compressed-tensors", None),
        (None, "int4", None),
        (gptq()[0], "awq", "asks for awq, but .* has gptq weights"),
        (None, "fp8", "asks for fp8, but .* not quantized.*int8 or int4"),
        (fp8()[0], "gguf", "asks for gguf"),
        (fp8()[0], "int4", r"already quantized \(fp8\)"),
    ],
)
def test_the_flag_must_suit_the_files(config, flag, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"quantization_config": config}))
    with pytest.raises(SetupError, match=message) if message else nullcontext():
        check_quantization(read_settings({"model": tmp_path, "quantization": flag}), tmp_path)
