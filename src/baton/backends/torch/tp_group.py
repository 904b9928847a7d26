"""Connects the ranks of a tensor-parallel slice, and sends rank 0's commands to the others."""

import contextlib
import datetime
import hmac
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed

from baton.addresses import open_listener, split_address
from baton.backends.torch.rank import Rank, reporting_lost_ranks
from baton.backends.torch.runner import RankCommand
from baton.errors import SetupError
from baton.ipc import Channel, encode_frame
from baton.protocol.credentials import derive
from baton.protocol.workers import WorkerSpec

# Another node may have to download the model first. A rank that dies or hangs is noticed sooner.
_TIMEOUT = datetime.timedelta(hours=1)
_PROOF_SECONDS = 2.0


def take_device(spec: WorkerSpec) -> torch.device:
    """Selects this rank's device. The process sees only the devices of its own node."""
    if spec.placement.platform == "cpu":
        return torch.device("cpu")
    number = spec.rank - (spec.part.first if spec.part else 0)
    if number >= torch.cuda.device_count():
        raise SetupError(
            f"torch {torch.__version__} sees {torch.cuda.device_count()} of its GPUs; check the "
            "driver and that this build of torch has CUDA, or set CUDA_VISIBLE_DEVICES= for the CPU"
        )
    try:
        torch.cuda.set_device(number)
    except RuntimeError as error:  # counting them does not start CUDA, so an old driver shows here
        cause = str(error).partition("\n")[0]
        raise SetupError(f"torch {torch.__version__} cannot use its GPU: {cause}") from error
    return torch.device("cuda", number)


class TPGroup:
    """Rank 0's side of the group. With one rank, it costs nothing."""

    def __init__(self, spec: WorkerSpec) -> None:
        self.rank = Rank(take_device(spec), 0, spec.ranks)
        self._links: dict[int, socket.socket] = {}
        self._turn, self._next = threading.Lock(), threading.Lock()
        if spec.ranks > 1:
            self._accept_ranks(spec)

    @contextlib.contextmanager
    def broadcast(self, command: RankCommand) -> Iterator[None]:
        """The caller runs rank 0's part inside. A lock keeps two commands' collectives apart."""
        if not self._links:
            yield
            return
        with self._next:  # so that the step thread cannot take every turn
            self._turn.acquire()
        try:
            frame = encode_frame(command)
            with reporting_lost_ranks():
                for link in self._links.values():
                    link.sendall(frame)
            yield
        finally:
            self._turn.release()

    def _accept_ranks(self, spec: WorkerSpec) -> None:
        host, port = _meeting(spec)
        with open_listener(host, port) as listener:
            while len(self._links) < spec.ranks - 1:
                link, _ = listener.accept()
                if (number := _identify(link, spec)) and number not in self._links:
                    self._links[number] = link
                else:
                    link.close()
        # Without this socket, the store would listen on every address.
        listener = open_listener(host, 0)
        port = listener.getsockname()[1]
        store = _store(host, port, spec, is_master=True, master_listen_fd=listener.detach())
        for link in self._links.values():
            link.sendall(port.to_bytes(2))
        self.rank.group = _group(store, self.rank, host)


def join(spec: WorkerSpec) -> tuple[Rank, Iterator[RankCommand]]:
    """The side of any rank but 0. The commands end when rank 0 exits."""
    rank, (host, port) = Rank(take_device(spec), spec.rank, spec.ranks), _meeting(spec)
    deadline = time.monotonic() + _TIMEOUT.total_seconds()
    while True:
        try:
            link = socket.create_connection((host, port))
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise SetupError(f"rank 0 cannot be reached at {host}:{port}: {error}") from error
            time.sleep(0.1)
    link.sendall(spec.rank.to_bytes(2) + _proof(spec, spec.rank))
    if not (port := int.from_bytes(link.recv(2, socket.MSG_WAITALL))):
        raise SetupError("rank 0 has refused this rank's connection")
    rank.group = _group(_store(host, port, spec), rank, link.getsockname()[0])
    channel: Channel[RankCommand] = Channel(link, RankCommand)
    return rank, (command for command, _ in iter(channel.receive, None))


def _meeting(spec: WorkerSpec) -> tuple[str, int]:
    assert spec.part
    return split_address(spec.part.meeting)


def _proof(spec: WorkerSpec, number: int) -> bytes:
    return derive(spec.token, f"rank {number} of {spec.id}".encode())


def _identify(link: socket.socket, spec: WorkerSpec) -> int:
    """The rank that has connected, or 0 if the peer cannot prove that it has the cluster token."""
    with contextlib.suppress(OSError), link.makefile("rb") as stream:
        link.settimeout(_PROOF_SECONDS)
        number = int.from_bytes(stream.read(2))
        if hmac.compare_digest(stream.read(32), _proof(spec, number)):
            link.settimeout(None)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return number
    return 0


def _store(host: str, port: int, spec: WorkerSpec, **more: Any) -> Any:
    untyped: Any = distributed
    return untyped.TCPStore(
        host, port, spec.ranks, timeout=_TIMEOUT, wait_for_workers=False, **more
    )


def _group(store: Any, rank: Rank, own_host: str) -> Any:
    """Builds the process group directly, so that gloo uses only `own_host` and none is global."""
    untyped: Any = distributed
    with reporting_lost_ranks():
        if rank.device.type == "cuda":
            options = untyped.ProcessGroupNCCL.Options()
            options._timeout = _TIMEOUT
            return untyped.ProcessGroupNCCL(store, rank.number, rank.count, options)
        options = untyped.ProcessGroupGloo._Options()
        options._devices = [untyped.ProcessGroupGloo.create_device(hostname=own_host)]
        options._timeout, options._threads = _TIMEOUT, 1
        return untyped.ProcessGroupGloo(store, rank.number, rank.count, options)
