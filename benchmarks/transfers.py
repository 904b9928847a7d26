"""Measures pulls between two processes, and the tokens a second that one frontend can carry.

python benchmarks/transfers.py [rates] [nixl] [frontend]

UCX looks for addresses by itself, so give `nixl` a network namespace that has only loopback:
unshare -n sh -c 'ip link set lo up && HF_HUB_OFFLINE=1 python benchmarks/transfers.py'
"""

import contextlib
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import numpy as np
from overheads import SMOL, TINY, Server, cpu_seconds, random_model

from baton.bench.jobs import Job
from baton.models.config import read_config
from baton.models.hub import find_folder
from baton.protocol.lease import Extent
from baton.protocol.messages import Source
from baton.protocol.page_layout import page_layout
from baton.protocol.sequence import LegId
from baton.protocol.workers import Transfer
from baton.transfer.arena import Arena
from baton.transfer.holder import Holder
from baton.transfer.selection import Transports
from baton.transfer.taker import Taker
from baton.transfer.wire import receive_into

LOOPBACK = "127.0.0.1"
PAGES = 256  # 8,192 tokens, and far more than a CPU's caches hold
ORDER = [int(page) for page in np.random.default_rng(0).permutation(PAGES)]
ROUNDS = 15


class Lender:
    def wait_for_blocks(
        self, lease: LegId, selection: object, first: int, timeout: float
    ) -> Extent:
        return Extent(ORDER[first:], PAGES, True)

    def has_lease(self, lease: LegId) -> bool:
        return True


def _side(transfer: Transfer, page_bytes: int, name: str) -> tuple[Arena, Transports]:
    arena = Arena(PAGES, page_bytes, shared=transfer == "shm")
    np.frombuffer(arena.memory, np.uint8).fill(ord(name[0]))
    return arena, Transports(
        transfer, {b"": arena}, token="t", incarnation=name, bind_host=LOOPBACK
    )


def _hold(transfer: Transfer, page_bytes: int, pipe: Connection) -> None:
    """Serves pulls, and sends the same bytes in one call to whoever dials a plain socket."""
    arena, transports = _side(transfer, page_bytes, "holder")
    with socket.create_server((LOOPBACK, 0)) as plain:
        pipe.send((Holder(transports, Lender(), LOOPBACK).endpoint, plain.getsockname()))
        while True:
            with plain.accept()[0] as connection:
                connection.sendall(arena.memory)


@contextlib.contextmanager
def _copies(transfer: Transfer, page_bytes: int) -> Iterator[dict[str, Callable[[], object]]]:
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    holder = context.Process(target=_hold, args=(transfer, page_bytes, there), daemon=True)
    holder.start()
    there.close()
    arena, transports = _side(transfer, page_bytes, "taker")
    endpoint, plain = here.recv()
    target = np.frombuffer(arena.memory, np.uint8).reshape(PAGES, -1)
    own = target.copy()

    def pull() -> None:
        taker = Taker(transports, Source(endpoint, LegId("", 0, 0)), arena, b"")
        assert list(taker.pull(0, list(range(PAGES)))) == [PAGES]
        assert transports.towards(endpoint, arena)[0] == transfer

    def by_page() -> None:
        for index, page in enumerate(ORDER):
            np.copyto(target[index], own[page])

    def receive() -> None:
        with socket.create_connection(plain) as connection:
            receive_into(connection, arena.memory)

    try:
        yield {
            transfer: pull,
            "one memcpy": lambda: np.copyto(target, own),
            "memcpy by page": by_page,
            "a plain socket": receive,
        }
    finally:
        transports.close()
        holder.kill()


def _compare(transfer: Transfer, *baselines: str, label: str = "") -> None:
    """They take turns, so that a noisy moment falls on all."""
    page_bytes = page_layout(read_config(find_folder(SMOL))).page_bytes
    rates: dict[str, list[float]] = {name: [] for name in (transfer, *baselines)}
    with _copies(transfer, page_bytes) as copies:
        for _ in range(ROUNDS):
            for name, measured in rates.items():
                start = time.perf_counter()
                copies[name]()
                measured.append(PAGES * page_bytes / (time.perf_counter() - start) / 1e9)
    ours, *others = map(statistics.median, rates.values())
    print(f"{label or transfer}: {ours:.2f} GB/s in pages of {page_bytes // 1024} KiB")
    for name, theirs in zip(baselines, others, strict=True):
        print(f"  {ours / theirs:.0%} of {name} ({theirs:.2f} GB/s)")


def rates() -> None:
    _compare("shm", "one memcpy", "memcpy by page")
    _compare("tcp", "a plain socket")


def nixl() -> None:
    os.environ["UCX_TLS"] = "tcp"  # as between hosts without RDMA
    _compare("nixl", "a plain socket", label="nixl over UCX's tcp")


def frontend() -> None:
    """A worker that has joined over TCP, with a model whose arithmetic is next to nothing."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    with random_model(**TINY) as folder, contextlib.ExitStack() as stack:

        def start(verb: str, *flags: str, **options: int) -> subprocess.Popen[str]:
            command = [sys.executable, "-m", "baton", verb, folder, "--cache-dir", folder, *flags]
            command.append("--no-speculate")  # random prompts would flatter it
            process = stack.enter_context(subprocess.Popen(command, text=True, **options))
            stack.callback(process.terminate)
            return process

        flags = "--workers", "0", "--min-workers", "1", "--port", str(port)
        process = start("serve", *flags, stderr=subprocess.PIPE)
        start("worker", "--join", f"http://{LOOPBACK}:{port}", stderr=subprocess.DEVNULL)
        server = Server(process)
        for users in (16, 64, 256):
            before = cpu_seconds(server.frontend)
            run = server.run(Job(8, 128), users, 512)
            tokens = sum(outcome.tokens for outcome in run.outcomes)
            each = (cpu_seconds(server.frontend) - before) / tokens
            print(
                f"{users} streams: {1e6 * each:.0f} us of the frontend a token, so {1 / each:,.0f} "
                f"tokens/s on a core of its own ({tokens / run.seconds:,.0f} in this run)"
            )


if __name__ == "__main__":
    parts = {"rates": rates, "nixl": nixl, "frontend": frontend}
    for part in sys.argv[1:] or list(parts):
        parts[part]()
