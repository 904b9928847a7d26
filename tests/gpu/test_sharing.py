"""Workers that share one GPU, and CUDA IPC. tests/transfer/test_ipc.py has the rest, on a mock."""

import os
import socket
import subprocess
import sys

import pytest
import torch

from baton.cluster.host.devices import find_devices
from baton.transfer.cuda import Driver
from tests.support.server import BATON, SPLIT, Server

pytestmark = pytest.mark.cuda
SIZE = 3 << 20
HOLDER = f"""
import socket, sys, torch
from baton.transfer.cuda import Driver
mapping, fd = Driver(0).create({SIZE})
torch.as_tensor(mapping, device="cuda:0").fill_(7)
torch.cuda.synchronize()
socket.send_fds(socket.socket(fileno=0), [mapping.size.to_bytes(8)], [fd])
"""


def seeing(*numbers):
    names = find_devices(os.environ).names
    if max(numbers) >= len(names):
        pytest.skip(f"it takes {max(numbers) + 1} GPUs")
    return os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(names[n] for n in numbers)}


def test_memory_can_be_read_after_its_holder_has_ended():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        subprocess.run([sys.executable, "-c", HOLDER], stdin=theirs, env=seeing(0), check=True)
        size, [fd], _, _ = socket.recv_fds(ours, 8, 1)
    driver = Driver(0)
    source, (target, own_fd) = driver.open(fd, int.from_bytes(size)), driver.create(SIZE)
    for each in (fd, own_fd):
        os.close(each)
    view = torch.as_tensor(target, device="cuda:0")
    assert view.data_ptr() == target.start
    driver.copy(target.start, source.start, SIZE)
    assert view[:SIZE].eq(7).all()


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [(0,), (0, 1)], ids=["one GPU", "each sees its own"])
def test_a_hand_off_goes_from_device_to_device_and_changes_no_bit(model, gpus):
    flags = ["--backend", "torch", "--kv-tokens", 4096, *SPLIT]
    request = {"prompt": list(range(3, 303)), "max_tokens": 20, "logprobs": 1, "seed": 1}
    with Server(model, *flags, env=seeing(*gpus)) as server:
        prefill, decode = server.wait_ready()
        split = server.complete(**request)
        assert server.legs(split)[1]["fetched_tokens"] == 300
        has_path = len(gpus) == 1 or torch.cuda.can_device_access_peer(1, 0)
        assert f"over {'ipc' if has_path else 'shm'}" in server.log
        assert (prefill["devices"] == decode["devices"]) == (len(gpus) == 1)
        server.call(f"/cluster/workers/{prefill['id']}/drain", {})
        server.wait_ready(without=[prefill])
        server.call("/reset_prefix_cache", {})
        assert server.complete(**request)["choices"] == split["choices"]


@pytest.mark.slow
def test_verify_passes_on_one_gpu(model):
    command = [*BATON, "verify", model, "--backend=torch", "--seconds=1", "--max-num-seqs=16"]
    run = subprocess.run(command, env=seeing(0), capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
