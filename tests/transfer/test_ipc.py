"""CUDA IPC, with a mock of the driver. tests/gpu/test_sharing.py uses the real one."""

import importlib.util
import logging
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from baton.errors import SetupError
from baton.protocol.workers import Endpoint
from baton.transfer import cuda, wire
from tests.support.lender import BLOCK, Rig
from tests.support.tools import ROOT, eventually, require_module
from tests.transfer.ipc_holder import GpuCopier, GpuRig
from tests.transfer.test_staging import FILLED, arrived

TARGETS, WHOLE = [0, 1, 2, 3, 4], [64, 128, FILLED]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    require_module("triton")  # which has a copy of cuda.h
    include = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    source, built = Path(__file__).with_name("mock_cuda.c"), tmp_path_factory.mktemp("cuda") / "so"
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{include}", source, "-o", built], check=True)
    return str(built)


@pytest.fixture(autouse=True)
def driver(library, monkeypatch, caplog):
    monkeypatch.setattr(cuda, "LIBRARY", library)
    caplog.set_level(logging.INFO, "baton.transfer")


@pytest.fixture
def rig():
    with GpuRig() as rig:
        yield rig


def used(caplog):
    return [text.split()[-1] for text in caplog.messages if text.startswith("pulling")]


def warnings(caplog):
    return [each.message for each in caplog.records if each.levelno >= logging.WARNING]


def mappings():
    """The inodes of the mock GPU's memory that this process has mapped."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "mock-gpu" in line}


def test_pages_go_from_device_to_device_and_no_host_memory_is_pinned(rig, caplog):
    assert list(rig.taker().pull(0, TARGETS)) == WHOLE
    assert arrived(rig, rig.arena)
    assert used(caplog) == ["ipc"]
    assert not any(copier.is_pinned for copier in rig.copiers)


def test_a_copy_that_is_not_confirmed_reaches_no_page(rig):
    rig.confirmations = 1
    pull = rig.taker().pull(0, TARGETS)
    assert next(pull) == 64
    with pytest.raises(wire.Denial, match="ended during the copy"):
        next(pull)
    assert not any(rig.arena.memory[2 * BLOCK :])


def test_a_holder_may_die_just_before_a_copy_and_its_memory_is_then_let_go(rig, library):
    command = [sys.executable, "-m", "tests.transfer.ipc_holder", library]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=ROOT, **pipes) as holder:
        endpoint, own = msgspec.json.decode(holder.stdout.readline(), type=Endpoint), mappings()
        assert list(rig.taker(of=endpoint).pull(0, TARGETS)) == WHOLE
        assert arrived(rig, rig.arena)
        [theirs] = mappings() - own
        rig.arena.clear(TARGETS)
        copy = rig.target.exposed.driver.copy

        def copy_from_the_dead(*arguments):
            holder.kill()
            eventually(lambda: not rig.taking._ipc._peers)
            copy(*arguments)

        rig.target.exposed.driver.copy = copy_from_the_dead
        with pytest.raises(wire.TransferError):
            list(rig.taker(of=endpoint).pull(0, TARGETS))
    assert not any(rig.arena.memory)
    assert theirs not in mappings()


@pytest.mark.parametrize(
    "call", ["cuMemImportFromShareableHandle", "cuMemSetAccess", "cuMemcpyDtoDAsync_v2"]
)
def test_a_peer_that_cannot_be_read_is_explained_once_and_no_pull_is_lost(
    rig, call, monkeypatch, caplog
):
    monkeypatch.setenv("MOCK_CUDA_FAILS", call)
    for _ in range(2):
        rig.arena.clear(TARGETS)
        assert list(rig.taker().pull(0, TARGETS)) == WHOLE
        assert arrived(rig, rig.arena)
    assert used(caplog) == ["shm"]
    [warning] = warnings(caplog)
    assert f"{call} failed with 801: operation not supported" in warning
    assert all(copier.is_pinned for copier in rig.copiers)


def test_a_failure_partway_does_not_write_again_the_pages_that_count(rig, monkeypatch):
    pull = rig.taker().pull(0, TARGETS)
    assert next(pull) == 64
    monkeypatch.setenv("MOCK_CUDA_FAILS", "cuMemcpyDtoDAsync_v2")
    with pytest.raises(wire.Unusable):
        next(pull)
    assert list(rig.taker().pull(0, TARGETS)) == WHOLE


def test_a_gpu_that_cannot_share_memory_uses_the_hosts(monkeypatch, caplog):
    monkeypatch.setenv("MOCK_CUDA_FAILS", "cuMemCreate")
    with GpuRig() as rig:
        assert list(rig.taker().pull(0, TARGETS)) == WHOLE
    assert used(caplog) == ["shm"]
    assert "without CUDA IPC: cuMemCreate failed" in warnings(caplog)[0]


def test_embeddings_and_peers_without_ipc_use_the_other_transports(rig, caplog):
    assert list(rig.taker(fingerprint=b"embeddings", into=rig.arena).pull(0, TARGETS)) == [FILLED]
    assert list(rig.taker(socket="of another host").pull(0, TARGETS)) == WHOLE
    with Rig(None, incarnation="cpu") as cpu:
        assert list(cpu.taker(of=rig.holder.endpoint).pull(0, TARGETS)) == WHOLE
        assert arrived(rig, cpu.target)
        assert list(rig.taker(of=cpu.holder.endpoint).pull(0, [0, 1, 2])) == [1, 2, 3]
    assert used(caplog) == ["shm", "tcp", "shm", "shm"]


def test_memory_that_cannot_be_pinned_late_costs_one_pull(rig):
    def refuse(_):
        raise SetupError("cannot pin")

    rig.copiers[1].pin = refuse
    with pytest.raises(wire.TransferError, match="cannot pin"):
        list(rig.taker(socket="").pull(0, TARGETS))
    assert list(rig.taker(socket="").pull(0, TARGETS)) == WHOLE


@pytest.mark.slow
async def test_torch_workers_hand_off_by_ipc_unless_told_otherwise(tmp_path, monkeypatch, caplog):
    import torch

    from baton.backends.torch import page_copier
    from tests.worker.test_torch import hand_off

    class OnMockGpu(page_copier.TorchPageCopier):
        def __init__(self, backend):
            super().__init__(backend)
            self.gpu = 0

        def view(self, mapping):
            return torch.frombuffer(GpuCopier.view(self, mapping), dtype=torch.uint8)

        pin = GpuCopier.pin

    monkeypatch.setattr(page_copier, "TorchPageCopier", OnMockGpu)
    for transfer in (None, "shm"):
        await hand_off(tmp_path / str(transfer), "torch", "torch", transfer)
    assert used(caplog) == ["ipc", "shm"]
