"""A GGUF's tensors, against the gguf package and against the same model in safetensors."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from baton.errors import SetupError
from baton.models import rotary
from baton.models.checkpoint import open_checkpoint
from baton.models.config import read_config
from baton.models.gguf.blocks import BLOCK_TYPES
from baton.models.hub import find_folder
from tests.support.gguf_models import WIDE, interleave, write_gguf
from tests.support.models import all_logits, family, load, write_model

QUERY = "model.layers.0.self_attn.q_proj.weight"
TOKENS = list(range(5, 45))


@pytest.mark.parametrize("name", sorted(BLOCK_TYPES.keys() - {"F16"}))
def test_any_bytes_have_the_values_that_the_gguf_package_gives(name):
    _, size = gguf.GGML_QUANT_SIZES[Type[name]]
    rows = np.random.default_rng(0).integers(0, 256, (512, 8 * size), np.uint8)
    repacked = BLOCK_TYPES[name].repack(rows)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(repacked.values(), gguf.dequantize(rows, Type[name]))
    layout = repacked.layout
    assert repacked.codes.dtype == np.uint8
    assert repacked.codes.max() == 2**layout.bits - 1
    stored = repacked.codes.size * layout.bits / 8
    stored += sum(field.nbytes for field in repacked[2:] if field is not None)
    assert stored == layout.bytes_per_value * repacked.codes.size


@pytest.mark.parametrize("name", ["F32", "BF16", "F16", "Q4_0", "Q4_K", "IQ3_S", "TQ2_0"])
def test_any_rows_are_read_in_the_original_order(tmp_path, name):
    path = write_gguf(tmp_path / "m.gguf", types={"attn_q": name}, **WIDE)
    saved = next(t for t in gguf.GGUFReader(path).tensors if t.name == "blk.0.attn_q.weight")
    checkpoint = open_checkpoint(find_folder(str(path)))
    whole = checkpoint.read(QUERY, 0, 256)
    np.testing.assert_array_equal(interleave(whole, 4), gguf.dequantize(saved.data, Type[name]))
    assert (checkpoint.layout(QUERY) is not None) == (name in BLOCK_TYPES)
    for start, stop in [(0, 1), (63, 65), (10, 200), (255, 256)]:
        np.testing.assert_array_equal(checkpoint.read(QUERY, start, stop), whole[start:stop])
        if checkpoint.layout(QUERY):
            rows = checkpoint.read_quantized(QUERY, start, stop)
            np.testing.assert_array_equal(rows.values(), whole[start:stop])
    mapped, dtype = checkpoint.mapped(QUERY)
    np.testing.assert_array_equal(gguf.dequantize(mapped.view(np.uint8), Type[dtype]), whole)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
YARN_KEYS = {"type": "yarn", "factor": 4.0, "original_context_length": 64}


def yarn_with(field, value):
    return {"rope_scaling": YARN | {field: value}}, YARN_KEYS | {"yarn_attn_factor": value}


@pytest.mark.parametrize(
    ("name", "fields", "scaling"),
    [
        ("Llama", {}, {}),
        ("Llama", {"tie_word_embeddings": True, "attention_bias": True, "head_dim": 32}, {}),
        ("Llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, {"factor": 2.0}),
        ("Qwen2", {"rope_theta": 1e6, "rope_scaling": YARN}, YARN_KEYS),
        # The converter saves both of these fields under one key.
        ("Qwen3", *yarn_with("attn_factor", 0.875)),
        ("Qwen3", *yarn_with("attention_factor", 1.25)),
        ("Qwen3", {"rms_norm_eps": 1e-5}, {}),
    ],
)
def test_the_logits_are_those_of_the_same_model_in_safetensors(tmp_path, name, fields, scaling):
    original = write_model(tmp_path / "original", **family(name), **fields)
    keys = {f"{name.lower()}.rope.scaling.{key}": value for key, value in scaling.items()}
    path = write_gguf(tmp_path / "m.gguf", name.lower(), types={"": "BF16"}, keys=keys, **fields)
    folder = find_folder(str(path))
    assert read_config(folder) == read_config(original)
    logits = [all_logits(load(each, tmp_path / "cache"), TOKENS) for each in (folder, original)]
    np.testing.assert_array_equal(*logits)


def test_rope_freqs_give_the_frequencies_of_llama_3(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4}
    scaling["original_max_position_embeddings"] = 256
    scaled = read_config(write_model(tmp_path / "original", rope_scaling=scaling))
    expected = rotary.frequencies(scaled.rope, 16)
    divisors = (10000 ** -(np.arange(8) / 8) / expected).astype(np.float32)
    assert len(set(divisors.round(3))) > 2
    path = write_gguf(tmp_path / "m.gguf", edit=lambda t: t.update({"rope_freqs.weight": divisors}))
    rope = read_config(find_folder(str(path))).rope
    np.testing.assert_allclose(rotary.frequencies(rope, 16), expected, rtol=2e-7)


def test_the_digest_covers_the_values_and_their_order_but_not_the_files(tmp_path):
    def digest(name, **options):
        path = write_gguf(tmp_path / f"{name}.gguf", **options)
        return open_checkpoint(find_folder(str(path))).digest

    def nudge(tensors):
        tensors["blk.1.ffn_up.weight"][-1, -1] += 1

    halved = {"head_count": 2, "head_count_kv": 1, "key_length": 32, "value_length": 32}
    other_heads = {f"llama.attention.{key}": value for key, value in halved.items()}
    assert digest("whole") == digest("split", split=8)
    assert digest("whole") not in (digest("nudged", edit=nudge), digest("heads", keys=other_heads))


@pytest.mark.parametrize(
    ("name", "scale"),
    [("F16", b"\0\x7c"), ("BF16", b"\x80\x7f"), ("Q4_K", b"\0\x7e"), ("MXFP4", b"\xff")],
)
def test_a_value_that_is_not_finite_is_refused(tmp_path, name, scale):
    path = write_gguf(tmp_path / "m.gguf", types={"attn_q": name}, **WIDE)
    saved = next(t for t in gguf.GGUFReader(path).tensors if t.name == "blk.0.attn_q.weight")
    with path.open("r+b") as file:
        file.seek(saved.data_offset)
        file.write(scale)
    with pytest.raises(SetupError, match=r"blk.0.attn_q.weight in .*m.gguf holds a NaN"):
        open_checkpoint(find_folder(str(path))).read(QUERY, 0, 256)
