"""What a worker says when its GPU, or NCCL, has something to tell."""

import sys

import pytest
import torch
from msgspec.structs import replace

from baton.backends.torch import backend, tp_group
from baton.backends.torch.memory import pool_size, room_for_kv
from baton.backends.torch.rank import Rank
from baton.cluster.launch.processes import start_worker
from baton.errors import SetupError
from baton.protocol.page_layout import page_layout
from baton.protocol.workers import Limits, Part, Placement, WorkerSpec
from tests.support.steps import ONE_TABLE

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


def test_a_part_of_a_shared_gpu_does_not_depend_on_what_the_others_have_loaded():
    def room(free):
        return room_for_kv(80 << 30, free << 30, 10 << 30, 12 << 30, 0.9, workers=2) >> 30

    assert room(free=69) == room(free=33) == 23
    assert room(free=20) == 18  # another program has taken more than the workers leave


def test_a_part_that_is_too_small_names_the_sharing():
    spec = replace(SPEC, placement=Placement(1, platform="cuda", workers_per_device=4))
    with pytest.raises(SetupError, match=r"among 4 workers on each GPU.*use fewer workers"):
        pool_size(spec, page_layout(ONE_TABLE), -7)


def test_what_a_library_prints_goes_to_the_log_and_is_no_cause_of_death(capfd):
    code = """
import os
from baton.ipc import connect_to_parent
from baton.protocol.workers import WorkerSpec
from baton.worker.ranks import Ranks
owner = connect_to_parent(WorkerSpec)
with Ranks(owner.receive()[0], owner).running():
    os.write(1, b"NCCL INFO")
"""
    spec = replace(SPEC, ranks=2, part=Part(0, 1, ""))
    assert start_worker([sys.executable, "-c", code], spec).ended.result() == "exit code 0"
    assert capfd.readouterr() == ("", "NCCL INFO")
