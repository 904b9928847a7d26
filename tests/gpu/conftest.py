"""What `make test-gpu` runs. Without a GPU the same tests run on the CPU, as far as they can."""

import os
from pathlib import Path

import pytest
import torch

from tests.support.models import write_llama2_tokenizer, write_model

HAS_GPU = torch.cuda.is_available()
INTERPRETS = os.environ.get("TRITON_INTERPRET") == "1"


def pytest_collection_modifyitems(config, items):
    """tests/backends/test_triton.py runs the `triton` tests in a process of their own."""
    lacking = {"cuda": not HAS_GPU, "triton": not (HAS_GPU or INTERPRETS)}
    unfit = {
        item
        for item in items
        if Path(__file__).parent in item.path.parents
        and any(lacking.get(mark.name) for mark in item.iter_markers())
    }
    config.hook.pytest_deselected(items=list(unfit))
    items[:] = [item for item in items if item not in unfit]


@pytest.fixture(scope="session")
def device():
    if INTERPRETS:
        from tests.gpu.interpreter import teach_bf16

        teach_bf16()
    return torch.device("cuda", 0) if HAS_GPU and not INTERPRETS else torch.device("cpu")


@pytest.fixture(autouse=True)
def unroll_less(request, monkeypatch):
    """The interpreter computes an unrolled loop's idle turns too. They change no result."""
    if INTERPRETS and request.path.name != "test_kernels.py":
        from baton.backends.torch.kernels import attention, rows

        monkeypatch.setattr(attention, "_MERGED_AT_ONCE", 2)
        monkeypatch.setattr(rows, "_PARTS_AT_ONCE", type(rows._PARTS_AT_ONCE)(2))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Nothing of it is downloaded."""
    tokenizer = write_llama2_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    folder = tmp_path_factory.mktemp("model")
    return write_model(folder, tokenizer=tokenizer, hidden_size=128, max_position_embeddings=2048)
