"""Finding a GGUF, the folder that is derived from it, and the files that are refused."""

import json
import logging
import shutil
import struct
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from baton import LLM, SamplingParams
from baton.config.options import read_settings
from baton.config.settings import Settings
from baton.controller.plan.defaults import choose_defaults
from baton.controller.plan.plan import LaunchPlan
from baton.errors import SetupError
from baton.models.checkpoint import open_checkpoint
from baton.models.gguf.header import read_header
from baton.models.gguf.names import models_in, with_tag
from baton.models.hub import find_folder
from baton.models.pooling import read_pooling
from baton.models.snapshot import Snapshot
from baton.protocol.defaults import BANNED
from tests.support.gguf_models import WIDE, write_gguf
from tests.support.models import write_model

NORM = "model.norm.weight"


def folder_of(path):
    return find_folder(str(path))


def test_a_model_is_found_by_its_folder_by_any_part_or_by_its_content(tmp_path):
    first = write_gguf(tmp_path / "split/m.gguf", split=8)
    (first.parent / "mmproj-F16.gguf").touch()
    last = first.with_name("m-00003-of-00003.gguf")
    assert folder_of(first) == folder_of(last) == folder_of(first.parent)
    blob = write_gguf(tmp_path / "m.gguf").rename(tmp_path / "sha256-0123")
    assert open_checkpoint(folder_of(blob)).digest == open_checkpoint(folder_of(first)).digest


def test_a_folder_serves_its_safetensors_and_does_not_choose_among_ggufs(tmp_path):
    for name in ("m-Q4_0.gguf", "m-Q8_0.gguf", "tokenizer.json"):
        (tmp_path / name).touch()
    with pytest.raises(SetupError, match=r"several GGUF models.*m-Q4_0.gguf, m-Q8_0.gguf"):
        folder_of(tmp_path)
    assert folder_of(write_model(tmp_path)) == tmp_path


def test_tags_are_the_types_in_the_names_unless_two_are_alike():
    tags = {
        "Q4_K_M": "Llama-3.2-1B-Instruct-Q4_K_M.gguf",
        "Q4_0": "qwen2.5-7b-instruct-q4_0-00001-of-00002.gguf",
        "Q4_0_4_4": "m.Q4_0_4_4.gguf",
        "UD-Q2_K_XL": "UD-Q2_K_XL/Qwen3-8B-UD-Q2_K_XL.gguf",
        "IQ3_XXS": "m.i1-IQ3_XXS.gguf",
        "Q5_K_S": "m-Q5_K_S-imatrix.gguf",
        "BF16": "m-bf16.gguf",
        "F16": "m_f16.gguf",
        "model": "model.gguf",
        "a-Q8_0": "a-Q8_0.gguf",
        "b-Q8_0": "b-Q8_0.gguf",
    }
    others = ["qwen2.5-7b-instruct-q4_0-00002-of-00002.gguf", "mmproj-F16.gguf", "m.imatrix.gguf"]
    others += ["m-BF16-imatrix.gguf", "imatrix_unsloth.gguf"]
    assert models_in([*tags.values(), *others, "README.md"]) == tags


def test_a_model_that_is_there_whole_and_in_parts_keeps_its_tag():
    whole, *parts = (f"m-q4_k_m{end}.gguf" for end in ("", "-00001-of-00002", "-00002-of-00002"))
    assert with_tag([whole, *parts], "Q4_K_M") == whole
    assert with_tag([whole, *parts], parts[1]) == with_tag(parts, "Q4_K_M") == parts[0]


def test_only_unsloths_own_types_may_be_given_without_their_prefix():
    names = ["m-UD-Q4_K_XL.gguf", "m-UD-Q4_K_M.gguf"]
    assert [with_tag(names, tag) for tag in ("Q4_K_XL", "Q4_K_M")] == [names[0], None]


def test_the_parts_of_a_split_file_must_belong_together(tmp_path):
    first = write_gguf(tmp_path / "m.gguf", split=8)
    second = first.with_name("m-00002-of-00003.gguf")
    second.unlink()
    with pytest.raises(SetupError, match=f"{second.name} is missing"):
        folder_of(first)
    shutil.copyfile(first, second)
    with pytest.raises(SetupError, match=r"is part 2 of 3, but it has split.no = 0"):
        folder_of(first)
    with pytest.raises(SetupError, match=r"split.count = 3.*must keep their names"):
        folder_of(first.rename(tmp_path / "renamed.gguf"))


def test_the_derived_folder_is_reused_until_it_or_the_gguf_changes(tmp_path):
    config = folder_of(path := write_gguf(tmp_path / "m.gguf")) / "config.json"
    text, before = config.read_text(), config.stat()
    assert (folder_of(path) / "config.json").stat().st_ctime_ns == before.st_ctime_ns
    config.write_text(text.replace("32768", "32769"))
    assert (folder_of(path) / "config.json").read_text() == text
    write_gguf(path, max_position_embeddings=512)
    assert (folder_of(path) / "config.json").read_text() == text.replace("32768", "512")


@pytest.mark.parametrize("copy_all", [False, True])
def test_a_snapshot_never_gives_other_weights(tmp_path, copy_all):
    folder = folder_of(path := write_gguf(tmp_path / "m.gguf"))
    expected = open_checkpoint(folder).read(NORM, 0, 64)
    (snapshot := Snapshot(tmp_path / "cache")).fill(folder, weights=True, copy_all=copy_all)
    with path.open("r+b") as file:
        path.unlink()
        assert np.array_equal(open_checkpoint(snapshot.folder).read(NORM, 0, 64), expected)
        file.seek(-4, 2)
        file.write(b"edit")
    if copy_all:
        assert np.array_equal(open_checkpoint(snapshot.folder).read(NORM, 0, 64), expected)
    else:
        with pytest.raises(SetupError, match=r"m.gguf has changed since the server started"):
            open_checkpoint(snapshot.folder).read(NORM, 0, 64)


def test_sampling_defaults_and_pooling_come_from_the_file(tmp_path):
    sampling = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "penalty_last_n": 64, "mirostat": 2}
    keys = {f"general.sampling.{key}": value for key, value in sampling.items()}
    folder = folder_of(write_gguf(tmp_path / "m.gguf", keys=keys | {"llama.pooling_type": 1}))
    assert (read_pooling(folder).mode, read_pooling(folder).normalize) == ("mean", True)
    with pytest.raises(SetupError, match="sets mirostat, which is not supported"):
        choose_defaults(Settings("m"), folder)
    found = choose_defaults(Settings("m", override_generation_config={"mirostat": None}), folder)
    assert (found.temperature, found.top_k, found.top_p, found.stop_ids) == (0.6, 20, 0.95, (0,))


def test_the_tokens_that_the_file_suppresses_are_banned(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", keys={"tokenizer.ggml.suppress_tokens": [7, -1, 1000]})
    assert choose_defaults(Settings("m"), folder_of(path)).bias == ((7, BANNED),)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "falcon"}, "architecture 'falcon'.*llama, qwen2"),
        ({"general.architecture": "qwen4exp"}, "'qwen4exp'. has sparse.*llama.cpp.*Qwen3.5"),
        ({"general.architecture": "clip"}, "not a model.*mmproj"),
        ({"general.architecture": None}, "lacks the key general.architecture"),
        ({"general.type": "adapter"}, "not a model.*LoRA"),
        ({"llama.context_length": None}, "lacks the key llama.context_length"),
        ({"llama.expert_count": 8}, "lacks the key llama.expert_used_count"),
        ({"llama.expert_used_count": 2}, "llama.expert_used_count = 2 is not supported"),
        ({"llama.attention.causal": False}, "llama.attention.causal = False is not"),
        ({"llama.logit_scale": 2.0}, "llama.logit_scale = 2.0 is not supported"),
        ({"llama.pooling_type": 4}, "llama.pooling_type = 4 is not supported"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope' is not supported"),
        ({"llama.rope.scaling.attn_factor": 2.0}, "attn_factor = 2.0 is not supported"),
        ({"llama.rope.dimension_count": 8}, "dimension_count = 8.*must be 16"),
        ({"llama.rope.freq_base": float("inf")}, "freq_base = inf is not supported"),
        ({"llama.attention.head_count": [4, 2]}, "head_count: Expected `int`, got `array`"),
        ({"llama.attention.head_count_kv": 3}, "must divide"),
        ({"llama.block_count": 3}, "block_count = 3.*of 2 layers"),
        ({"llama.block_count": 2**31 - 1}, "block_count: Expected `int` <= 1024"),
        ({"llama.feed_forward_length": 96}, r"ffn_gate.weight has shape \(112, 64\).*\(96, 64\)"),
        ({"tokenizer.ggml.suppress_tokens": ["a"]}, "suppress_tokens: Expected `int`"),
        ({"prism.hadamard.version": 1}, "rotated weights"),
        ({"tokenizer.ggml.tokens": ["a"] * 1001}, "1001 tokens, but embeddings for only 1000"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_metadata_that_cannot_be_followed_is_refused_by_name(tmp_path, keys, message):
    with pytest.raises(SetupError, match=f"^{tmp_path}/m.gguf.*{message}"):
        folder_of(write_gguf(tmp_path / "m.gguf", keys=keys))


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("blk.1.attn_v.weight", 0, "lacks the tensor blk.1.attn_v.weight"),
        ("blk.0.ffn_up.bias", 112, "does not use: blk.0.ffn_up.bias"),
        ("blk.0.attn_sinks.weight", 4, "does not use: blk.0.attn_sinks.weight"),
        ("blk.0.attn_q_norm.weight", 16, "does not use: blk.0.attn_q_norm.weight"),
        ("rope_freqs.weight", 7, "rope_freqs must have 8 values"),
    ],
)
def test_a_missing_or_unused_tensor_is_refused_by_name(tmp_path, name, size, message):
    def edit(tensors):
        tensors[name] = np.ones(size, np.float32)
        if not size:
            del tensors[name]

    with pytest.raises(SetupError, match=f"^{tmp_path}/m.gguf.*{message}"):
        folder_of(write_gguf(tmp_path / "m.gguf", edit=edit))


def overwrite(after, skip, replacement):
    """Replaces the bytes that begin `skip` bytes after the first `after`."""

    def edit(content):
        start = content.index(after) + len(after) + skip
        return content[:start] + replacement + content[start + len(replacement) :]

    return edit


HUGE = struct.pack("<Q", 1 << 60)
MATRIX = b"blk.0.attn_q.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda content: b"", "truncated or damaged: it ends within the header"),
        (lambda content: content[:2000], "it ends within tokenizer.ggml.tokens"),
        (lambda content: content[:-1], r"truncated: its tensors need \d+ bytes"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda content: b"<!DOCTYPE html>", "not a GGUF file"),
        (overwrite(b"GGUF", 0, b"\1"), "version 1"),
        (overwrite(b"GGUF", 0, b"\0\0\0\3"), "big-endian"),
        (overwrite(b"GGUF", 4, HUGE), r"claims \d+ tensors"),
        (overwrite(b"ggml.tokens", 8, HUGE), r"tokenizer.ggml.tokens claims \d+ values"),
        (overwrite(b"ggml.tokens", 24, b"\xff"), "tokenizer.ggml.tokens holds text that is not"),
        (overwrite(b"block_count", 0, b"\x63"), "block_count has the unknown value type 99"),
        (overwrite(MATRIX, -8, b"k"), "blk.0.attn_k.weight is listed twice"),
        (overwrite(MATRIX, 0, b"\5"), "attn_q.weight has 5 dimensions"),
        (overwrite(MATRIX, 20, b"\x63"), "attn_q.weight in type 99"),
        (overwrite(MATRIX, 20, b"\x0c"), "Q4_K has blocks of 256"),
        (overwrite(MATRIX, 20, b"\x1a"), "attn_q.weight in I32, which Baton does not read"),
        (overwrite(MATRIX, 24, bytes(8)), "attn_q.weight is at offset 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, edit, message):
    path = write_gguf(tmp_path / "m.gguf")
    path.write_bytes(edit(path.read_bytes()))
    with pytest.raises(SetupError, match=message):
        folder_of(path)


# Any exception other than SetupError, such as MemoryError, fails the test.
FUZZ = """
import json, random, resource, sys
from pathlib import Path
import psutil
from baton.errors import SetupError
from baton.models.hub import find_folder

path, header_bytes, rounds = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
find_folder(str(path))
cap = psutil.Process().memory_info().vms + (100 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
original, rng, errors = path.read_bytes(), random.Random(0), []
tokens = range(original.index(b"<|im_end|>") + 40, original.index(b"tokenizer.ggml.merges") - 40)
places = [place for place in range(header_bytes) if place not in tokens or place % 16 == 0]
for _ in range(rounds):
    content, place = bytearray(original), rng.choice(places)
    if rng.random() < 0.1:
        del content[place:]
    else:
        value = rng.choice([bytes(1), bytes(4), b"\\xff" * 4, b"\\x7f", rng.randbytes(1)])
        content[place : place + len(value)] = value
    path.write_bytes(content)
    try:
        find_folder(str(path))
    except SetupError as error:
        errors.append(str(error))
print(json.dumps(errors))
"""


def test_random_damage_to_the_header_is_refused_in_little_memory(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", vocab_size=260, num_hidden_layers=1)
    header_bytes = min(tensor.offset for tensor in read_header(path).tensors.values())
    command = [sys.executable, "-c", FUZZ, path, str(header_bytes), "600"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    errors = json.loads(done.stdout)
    assert len(errors) > 400
    assert [error for error in errors if str(path) not in error or len(error) > 1000] == []


def test_memory_is_planned_by_the_stored_size(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "baton")
    monkeypatch.setattr("baton.cluster.host.topology.free_memory", lambda: 310 << 20)

    def pages(name, **options):
        path = write_gguf(tmp_path / f"{name}.gguf", types={"": name}, **WIDE)
        return LaunchPlan(Settings(str(path), **options)).limits.pages

    assert pages("Q4_0") == pages("IQ4_NL") > pages("Q8_0") > pages("BF16") == pages("TQ2_0")
    assert pages("BF16", quantization="int8") == pages("Q8_0")
    assert "the weights are int4 (from GGUF's Q4_0): 0.00 GB, 4.5 bits each" in caplog.text
    assert caplog.text.count("no kernel for") == caplog.text.count("no kernel for TQ2_0") == 1


def test_settings_that_do_not_suit_a_gguf_are_refused(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", types={"": "Q4_0"}, **WIDE)
    settings = read_settings({"model": path, "quantization": "gguf", "load_format": "gguf"})
    assert LaunchPlan(settings).config.hidden == 256
    for change, message in [
        ({"engine": "vllm"}, "is a GGUF, which only Baton's own engine serves"),
        ({"quantization": "int8"}, r"already quantized \(Q4_0\)"),
        ({"quant_method": "awq"}, "asks for awq.*has gguf weights"),
    ]:
        with pytest.raises(SetupError, match=message):
            LaunchPlan(replace(settings, **change))


def test_llm_chats_with_the_template_in_the_file(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "qwen3", types={"": "Q8_0"}, **WIDE)
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    with LLM(path) as llm:
        [chat] = llm.chat([{"role": "user", "content": "the"}], params)
        [plain] = llm.generate("user: the<|im_end|>assistant:", params)
    assert chat.prompt_token_ids == plain.prompt_token_ids
    assert chat.outputs[0].token_ids == plain.outputs[0].token_ids
