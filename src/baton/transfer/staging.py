"""A store for KV pages that a back end keeps on its devices. They travel through staging slots.

Each copy has a slot to itself until it ends. If a copy keeps others waiting for too long, its
connection is cut. Its taker may still be reading the slot then, but never gets `Intact` and so
discards the data. No transport writes to a page: the pull's thread does that, after `Intact`.
"""

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any, Protocol

from baton.errors import SetupError
from baton.protocol.workers import Transfer, TransportName
from baton.transfer import wire
from baton.transfer.arena import Arena
from baton.transfer.cuda import CudaError, Driver, Mapping
from baton.transfer.store import Place

log = logging.getLogger(__name__)

# For each direction, so that two workers which pull from each other cannot deadlock.
_SLOTS = 4
_SLOT_BYTES = 64 << 20  # large, since a tensor-parallel worker may copy only one slot between steps
_PATIENCE_SECONDS = 2.0  # how long a peer may hold a slot that others are waiting for


class PageCopier(Protocol):
    """Copies between a back end's KV pages and staging memory.

    `target` and `source` are slices of what `allot` or `view` returned, or of what `pin` was given.
    Any thread may call these methods, and a copy is complete when its call returns.
    """

    gpu: int | None
    cuda: str | None  # on a GPU, the version of CUDA that the back end was built for

    def pin(self, memory: memoryview) -> None:
        """Makes copies to and from this memory faster, or raises SetupError."""

    def allot(self, size: int) -> tuple[Any, int]:
        """Allocates bytes on the device. Returns them, and their address."""

    def view(self, mapping: Mapping) -> Any:
        """Gives bytes on the GPU in the same form as `allot` does."""

    def read_pages(self, pages: list[int], target: Any) -> None: ...

    def write_pages(self, pages: list[int], source: Any) -> None: ...

    def copy(self, target: Any, source: Any) -> None: ...


class DeviceArena:
    """Equal blocks on a back end's device, for NIXL."""

    def __init__(self, blocks: int, block_bytes: int, copier: PageCopier) -> None:
        self.block_bytes, self.size = block_bytes, blocks * block_bytes
        self.copier, self.gpu = copier, copier.gpu
        self.memory, self.start = copier.allot(self.size)


class SharedDeviceArena:
    """Equal blocks on a GPU, which other processes can map through `fd`, for CUDA IPC."""

    def __init__(self, blocks: int, block_bytes: int, copier: PageCopier) -> None:
        assert copier.gpu is not None
        self.block_bytes, self.size = block_bytes, blocks * block_bytes
        self.gpu: int | None = copier.gpu
        self.driver = Driver(copier.gpu)
        self.mapping, self.fd = self.driver.create(self.size)
        os.set_inheritable(self.fd, False)
        self.memory, self.start = copier.view(self.mapping), self.mapping.start


class _Slots:
    def __init__(self, numbers: range) -> None:
        self._free = list(numbers)
        self._freed = threading.Condition()
        self._waiting_on: dict[socket.socket, float] = {}  # peers, with deadlines, earliest first

    @contextlib.contextmanager
    def taking(self, timeout: float) -> Iterator[int | None]:
        slot = self._take(time.monotonic() + timeout)
        try:
            yield slot
        finally:
            if slot is not None:
                with self._freed:
                    self._free.append(slot)
                    self._freed.notify()

    @contextlib.contextmanager
    def waiting_on(self, connection: socket.socket) -> Iterator[None]:
        """Marks the time spent waiting for a peer, which alone counts against its deadline."""
        with self._freed:
            self._waiting_on[connection] = time.monotonic() + _PATIENCE_SECONDS
        try:
            yield
        finally:
            with self._freed:
                self._waiting_on.pop(connection, None)

    def _take(self, deadline: float) -> int | None:
        with self._freed:
            while not self._free:
                if (now := time.monotonic()) > deadline:
                    return None
                oldest = next(iter(self._waiting_on), None)
                if oldest and self._waiting_on[oldest] < now:
                    del self._waiting_on[oldest]
                    with contextlib.suppress(OSError):
                        oldest.shutdown(socket.SHUT_RDWR)
                self._freed.wait(_PATIENCE_SECONDS / 8)
            return self._free.pop()  # the last freed, so that few slots ever take up memory


class Staging:
    def __init__(
        self,
        copier: PageCopier,
        pages: int,
        page_bytes: int,
        transfer: Transfer | None,
        *,
        shared: bool,
    ) -> None:
        """The slots are in host memory, and also on the device if `transfer` can reach it there."""
        self.batch = max(1, min(pages, _SLOT_BYTES // page_bytes))
        self._copier = copier
        self._out, self._in = _Slots(range(_SLOTS)), _Slots(range(_SLOTS, 2 * _SLOTS))
        blocks = 2 * _SLOTS * self.batch
        self._host = Arena(blocks, page_bytes, shared=shared)
        self._pinning, self._needs_pinning = threading.Lock(), True
        self.exposed: Arena | DeviceArena | SharedDeviceArena = self._host
        if transfer == "nixl":
            self.exposed = DeviceArena(blocks, page_bytes, copier)
        elif transfer is None and shared and copier.gpu is not None:
            try:
                self.exposed = SharedDeviceArena(blocks, page_bytes, copier)
            except CudaError as error:
                log.warning("pages will move through host memory, without CUDA IPC: %s", error)
        if self.exposed is self._host:  # otherwise the host's slots may never be used
            self._pin()

    def expect(self, targets: list[int]) -> None:
        pass

    @contextlib.contextmanager
    def lending(
        self, blocks: list[int], transfer: TransportName, connection: socket.socket
    ) -> Iterator[Place]:
        pages, patience = blocks[: self.batch], wire.KEEPALIVE_SECONDS
        with self._out.taking(patience) if pages else contextlib.nullcontext() as slot:
            if slot is None:  # nothing is ready, or no slot came free
                yield self._host, []
                return
            place, memory = self._place(slot, len(pages), transfer)
            self._copier.read_pages(pages, memory)
            with self._out.waiting_on(connection):
                yield place

    @contextlib.contextmanager
    def landing(
        self, targets: list[int], transfer: TransportName, connection: socket.socket
    ) -> Iterator[Place]:
        with self._in.taking(wire.SILENCE_SECONDS) as slot:
            if slot is None:
                raise wire.TransferError("no staging slot came free")
            place, memory = self._place(slot, len(targets), transfer)
            with self._in.waiting_on(connection):
                yield place
            self._copier.write_pages(targets, memory)

    def read_pages(self, pages: list[int], target: memoryview) -> None:
        self._copier.read_pages(pages, target)

    def write_pages(self, pages: list[int], source: memoryview) -> None:
        self._copier.write_pages(pages, source)

    def pin(self, memory: memoryview) -> None:
        self._copier.pin(memory)

    def close(self) -> None:
        self._host.close()
        if isinstance(self.exposed, SharedDeviceArena):
            os.close(self.exposed.fd)

    def _pin(self) -> None:
        """Tries only once. Copies work without it, though more slowly."""
        with self._pinning:
            if self._needs_pinning:
                self._needs_pinning = False
                self._copier.pin(self._host.memory)

    def _place(self, slot: int, count: int, transfer: TransportName) -> tuple[Place, Any]:
        arena = self.exposed if transfer in ("nixl", "ipc") else self._host
        if arena is self._host:
            try:
                self._pin()
            except SetupError as error:
                # This copy must end: CUDA would report the error again in its thread's next call.
                log.warning("%s", error)
                raise wire.TransferError(str(error)) from error
        first, size = slot * self.batch, arena.block_bytes
        memory = arena.memory[first * size : (first + count) * size]
        return (arena, list(range(first, first + count))), memory
