import random
from functools import partial

import numpy as np
import pytest

from baton import _native
from baton.backends.batch import Chunk
from baton.errors import SetupError
from baton.models.arch import llama
from baton.models.config import read_config
from tests.support.hybrid_models import write_hybrid
from tests.support.models import all_logits, chunk_pages, family, load, pages_needed, write_model
from tests.support.plain_ops import PlainInt8Ops, PlainOps
from tests.support.steps import step_logits
from tests.support.windowed_models import GEMMA4, write_windowed

SHAPES = {
    "grouped": {},
    "odd widths": {"hidden_size": 80, "num_attention_heads": 3, "num_key_value_heads": 1}
    | {"head_dim": 48, "vocab_size": 1001},
    "wide heads": {"num_attention_heads": 2, "head_dim": 512, "tie_word_embeddings": True},
    "one KV head for many": {"num_attention_heads": 75, "num_key_value_heads": 1, "head_dim": 16},
    "biases and head norms": family("Qwen3") | {"attention_bias": True, "head_dim": 48},
    "a window within a block": family("Mistral") | {"num_key_value_heads": 1, "sliding_window": 20},
    "a window across blocks": family("Mistral") | {"num_key_value_heads": 1, "sliding_window": 270},
}


def some_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(1000, size=count).tolist()


@pytest.mark.parametrize("shape", SHAPES)
def test_the_kernels_agree_with_numpy(isa, shape, tmp_path):
    folder = write_model(tmp_path, num_hidden_layers=1, **SHAPES[shape])
    config, tokens = read_config(folder), some_tokens(300)
    expected = llama.forward(config, PlainOps(config, tokens))
    error = all_logits(load(folder, tmp_path), tokens) - expected
    # What is left is attention's bf16 weights, and the roundings that they tip.
    assert error.std() < 0.005 * expected.std()
    assert np.abs(error).max() < 0.05 * expected.std()


@pytest.mark.parametrize("shape", SHAPES)
def test_the_int8_kernels_agree_with_numpy(isa, shape, tmp_path):
    # With attention's output left out, only a rare rounding that tips can differ.
    def silence(tensors):
        tensors["model.layers.0.self_attn.o_proj.weight"][:] = 1e-20

    folder = write_model(tmp_path, num_hidden_layers=1, edit=silence, **SHAPES[shape])
    ops = PlainInt8Ops(read_config(folder), some_tokens(50))
    silence(ops.tensors)
    ours = all_logits(load(folder, tmp_path, quantization="int8"), ops.tokens)
    error = np.abs(ours - llama.forward(ops.config, ops)).max(axis=1)
    assert np.quantile(error, 0.8) < 1e-4
    assert error.max() < 0.1


@pytest.fixture(params=["none", "int8"])
def load_each(request):
    return partial(load, quantization=request.param)


@pytest.mark.parametrize("shape", SHAPES)
def test_bits_do_not_depend_on_chunks_threads_or_the_cpu(
    isa, load_each, shape, tmp_path, monkeypatch
):
    folder, tokens = write_model(tmp_path, **SHAPES[shape]), some_tokens(290)
    backends = {threads: load_each(folder, tmp_path, threads=threads) for threads in (1, 2, 5)}
    monkeypatch.setenv("BATON_ISA", "portable")
    expected = all_logits(load_each(folder, tmp_path), tokens)
    for threads, chunk in [(1, 1), (2, 1), (2, 7), (5, 33), (1, 256), (2, 290)]:
        assert np.array_equal(all_logits(backends[threads], tokens, chunk), expected)


WRITERS = {
    "dense": write_model,
    "recurrent": write_hybrid,
    "shared KV": partial(write_windowed, fields=GEMMA4),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_bits_do_not_depend_on_neighbours_or_on_which_pages_are_used(
    isa, load_each, kind, tmp_path
):
    config, rng = read_config(folder := WRITERS[kind](tmp_path)), random.Random(0)
    each = pages_needed(config, 320)
    backend = load_each(folder, tmp_path, pages=16 * each)
    prompts = [some_tokens(rng.randrange(1, 320), seed) for seed in range(16)]
    alone = [all_logits(backend, prompt) for prompt in prompts]
    shuffled, done = rng.sample(range(16 * each), 16 * each), [0] * 16
    while active := [i for i in range(16) if done[i] < len(prompts[i])]:
        chunks, wanted, expected = [], [], []
        for i in active:
            end = min(len(prompts[i]), done[i] + rng.choice([1, 1, 5, 70]))
            pages = [shuffled[page] for page in chunk_pages(config, done[i], end, each * i)]
            chunks.append(Chunk(prompts[i][done[i] : end], done[i], pages, None))
            wanted.append(rng.randint(0, min(2, end - done[i])))
            expected.append(alone[i][end - wanted[-1] : end])
            done[i] = end
        assert np.array_equal(
            step_logits(backend, chunks, wanted)[:, :1000], np.concatenate(expected)
        )


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        (Chunk([1 << 20], 0, [0], None), "outside the vocabulary"),
        (Chunk([-1], 0, [0], None), "outside the vocabulary"),
        (Chunk([1], 0, [64], None), "outside the pool"),
        (Chunk([1], 32, [0], None), "must cover the chunks"),
        (Chunk([], 0, [], None), "empty"),
    ],
)
def test_the_binding_refuses_what_is_out_of_bounds(chunk, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        step_logits(load(write_model(tmp_path), tmp_path), [chunk], [0])


def test_the_fastest_kernels_are_the_default_and_an_unknown_name_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("BATON_ISA", raising=False)
    assert load(write_model(tmp_path), tmp_path).isa == _native.supported_isas()[0] != "portable"
    monkeypatch.setenv("BATON_ISA", "sse9")
    with pytest.raises(SetupError, match=r"sse9.*portable"):
        load(tmp_path, tmp_path)


def test_a_window_gives_the_same_bits_when_threads_share_its_keys(isa, tmp_path):
    folder = write_model(tmp_path, **family("Mistral"), sliding_window=300)
    backend, tokens = load(folder, tmp_path, threads=3), some_tokens(830)
    assert np.array_equal(all_logits(backend, tokens, 1), all_logits(backend, tokens))


def test_tabled_and_computed_rotary_angles_give_the_same_bits(tmp_path):
    backend = load(write_model(tmp_path / "model"), tmp_path, pages=300)
    tokens = np.random.default_rng(0).integers(0, 1000, 4200).tolist()
    # In one chunk, even the first positions are computed, since the last are beyond the table.
    assert np.array_equal(all_logits(backend, tokens), all_logits(backend, tokens, 512))
