"""What a worker says when its GPU, or NCCL, has something to tell."""

import subprocess
import sys

import pytest
import torch

from baton.backends.torch import backend, tp_group
from baton.backends.torch.rank import Rank
from baton.errors import SetupError
from baton.protocol.workers import Limits, Placement, WorkerSpec

SPEC = WorkerSpec("a", "both", "", "", (), "", None, Limits(2, 2, 2), Placement(1, platform="cuda"))


def raising(error):
    def fail(*_):
        raise error

    return fail


def test_a_gpu_that_is_counted_but_cannot_be_used_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", raising(RuntimeError("the driver is too old")))
    with pytest.raises(SetupError, match="cannot use its GPU: the driver is too old"):
        tp_group.take_device(SPEC)


def test_a_later_rank_says_that_the_model_does_not_fit(monkeypatch):
    monkeypatch.setattr(tp_group, "join", lambda _: (Rank(torch.device("cpu"), 1, 2), iter(())))
    with pytest.raises(SetupError, match="use a larger slice"):
        backend.follow(None, raising(torch.OutOfMemoryError("CUDA out of memory")), SPEC)


def test_what_a_library_prints_goes_to_the_log_and_is_no_cause_of_death():
    code = "from baton.worker import ranks; ranks.divert_library_output(); print('cause'); "
    code += "import os; os.write(1, b'NCCL INFO')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("cause\n", "NCCL INFO")
