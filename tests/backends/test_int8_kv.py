import numpy as np
import pytest

from baton.models.arch import llama
from baton.models.config import read_config
from tests.backends.test_kernels import SHAPES, some_tokens
from tests.support.models import all_logits, load, write_model
from tests.support.plain_ops import PlainOps


@pytest.mark.parametrize("shape", SHAPES)
def test_int8_kv_is_close_to_bf16_kv(isa, shape, tmp_path):
    folder = write_model(tmp_path, num_hidden_layers=1, **SHAPES[shape])
    config, tokens = read_config(folder), some_tokens(300)
    expected = llama.forward(config, PlainOps(config, tokens))
    error = all_logits(load(folder, tmp_path, kv_type="int8"), tokens) - expected
    assert error.std() < 0.02 * expected.std()


@pytest.mark.parametrize("shape", SHAPES)
def test_bits_do_not_depend_on_chunks_threads_or_the_cpu(isa, shape, tmp_path, monkeypatch):
    folder, tokens = write_model(tmp_path, **SHAPES[shape]), some_tokens(290)
    backends = {n: load(folder, tmp_path, threads=n, kv_type="int8") for n in (1, 3)}
    monkeypatch.setenv("BATON_ISA", "portable")
    expected = all_logits(load(folder, tmp_path, kv_type="int8"), tokens)
    for threads, chunk in [(3, 1), (1, 7), (3, 33), (1, 256)]:
        assert np.array_equal(all_logits(backends[threads], tokens, chunk), expected)


@pytest.mark.parametrize("dim", [48, 64])
def test_a_page_holds_what_the_docs_say(isa, dim, tmp_path):
    folder = write_model(tmp_path, num_hidden_layers=1, head_dim=dim)

    def first_page(kv_type):
        backend = load(folder, tmp_path, kv_type=kv_type)
        all_logits(backend, some_tokens(32))
        return backend._pool[0].reshape(
            2, backend.fingerprint.config.kv_heads, -1
        )  # [K or V][head][word]

    def by_token(keys, values):
        keys = keys.reshape(-1, dim // 2, 32, 2).transpose(0, 2, 1, 3)
        values = values.reshape(-1, 16, dim, 2).transpose(0, 1, 3, 2)
        return np.stack([keys.reshape(-1, 32, dim), values.reshape(-1, 32, dim)])

    expected = by_token(*(first_page("bfloat16").view("u2").astype("u4") << 16).view("f4"))
    n = dim & -dim
    hadamard = (-1.0) ** np.bitwise_count(np.arange(n)[:, None] & np.arange(n))
    expected[0] = expected[0] @ np.kron(np.eye(dim // n), hadamard)

    page = first_page("int8")
    codes, scales = by_token(*page[..., :-32].view("i1")), page[..., -32:, None].view("f4")
    assert (np.abs(codes).max(-1) == 127).all()
    # Half a step is int8's own rounding, and the rest is bf16's in `expected`.
    assert np.abs(codes - expected / scales).max() < 1.1
