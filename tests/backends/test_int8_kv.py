import numpy as np
import pytest

from baton.models.arch import llama
from baton.models.config import read_config
from tests.backends.test_kernels import SHAPES, PlainOps, some_tokens
from tests.support.models import all_logits, load, write_model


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
