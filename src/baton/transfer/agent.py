"""A worker's NIXL agent: its registered memory, its staging slots and the peers that it has loaded.

A peer stays loaded for as long as a read from it is under way, because NIXL would otherwise stop
saying whether that read has ended.
"""

import contextlib
import importlib
import ipaddress
import os
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from baton.addresses import resolve
from baton.errors import SetupError
from baton.extras import find_nixl
from baton.transfer.arena import Arena
from baton.transfer.staging import DeviceArena
from baton.transfer.store import Memory
from baton.transfer.wire import Region, TransferError

_SLOT_BYTES = 4 << 20
_SLOTS = 32
_SLOTS_OF_A_PEER = 6  # so that an unreachable peer leaves slots for the others
_MAX_PEERS = 256  # each costs a connection; an unloaded peer is loaded again when it is needed
_AVOID_SECONDS = 30.0  # after NIXL fails with a peer, pulls from that peer use tcp for this long
# How long NIXL's thread sleeps unless traffic wakes it. The default of 0 would spin on a core.
_IDLE_MICROSECONDS = 200_000
_UCX_DEFAULTS = {
    "UCX_TCP_CONN_NB": "y",  # or a peer that is cut off would hold up all reads for minutes
    "UCX_DEBUG_SIGNO": "0",  # or UCX would catch SIGHUP, which must end a worker
    "UCX_LOG_FILE": "stderr",  # which is the worker's log; UCX's default is stdout
}


@dataclass(eq=False)
class Read:
    peer: str
    slot: int
    handle: int
    blocks: Any  # the slot's memory, a row for each block: an array, or a tensor on the device


@dataclass
class _Peer:
    address: object  # of its data port
    reads: set[Read] = field(default_factory=set)
    landed: float = 0.0  # when the latest read finished
    is_stale: bool = False


class Agent:
    def __init__(self, incarnation: str, arenas: list[Memory], host: str) -> None:
        versions = (arena.copier.cuda for arena in arenas if isinstance(arena, DeviceArena))
        build = find_nixl(next(versions, None))
        self.slot_bytes = max(_SLOT_BYTES, *(arena.block_bytes for arena in arenas))
        self._staging = Arena(_SLOTS, self.slot_bytes, shared=False)
        # Staging memory on each device. A slot's number is taken in all of these at once.
        self._on_device = {
            arena: DeviceArena(_SLOTS, self.slot_bytes, arena.copier)
            for arena in arenas
            if isinstance(arena, DeviceArena)
        }
        # Referenced here, because the memory must outlive its registration with NIXL.
        self._arenas: list[Memory] = [*arenas, self._staging, *self._on_device.values()]
        self._free = list(range(_SLOTS))
        self._peers: dict[str, _Peer] = {}  # by incarnation, the least recently used first
        self._unwanted: set[Read] = set()  # reads that are no longer wanted, but may be under way
        self._avoided: dict[str, float] = {}
        self._lock = threading.RLock()
        _configure_ucx(host)
        try:
            self._nixl: Any = importlib.import_module(f"{build}._bindings")
            config = self._nixl.nixlAgentConfig()
            config.useProgThread, config.pthrDelay = True, _IDLE_MICROSECONDS
            self._agent: Any = self._nixl.nixlAgent(incarnation, config)
            self._agent.createBackend("UCX", {})
            for arena in self._arenas:
                regions = [(arena.start, arena.size, arena.gpu or 0, "")]
                self._agent.registerMem(self._nixl.nixlRegDList(self._kind(arena.gpu), regions), [])
            self.metadata: bytes = self._agent.getLocalMD()
        except Exception as error:  # NIXL's errors have no common class
            raise SetupError(
                f"NIXL cannot start ({error}): check UCX_TLS, UCX_NET_DEVICES and `ulimit -l`"
            ) from error

    def close(self) -> None:
        with self._lock:
            for peer in self._peers.values():
                for read in peer.reads:
                    self._agent.releaseXferReq(read.handle)
            self._peers.clear()
            self._unwanted.clear()
            self._agent = None

    def reaches(self, incarnation: str) -> bool:
        """Whether to try NIXL with this peer now."""
        with self._lock:
            self._reap()
            if incarnation in self._avoided:
                stuck = any(read.peer == incarnation for read in self._unwanted)
                if stuck or time.monotonic() < self._avoided[incarnation]:
                    return False
                del self._avoided[incarnation]
            return len(self._unwanted) < _SLOTS

    def avoid(self, incarnation: str) -> None:
        with self._lock:
            self._avoided[incarnation] = time.monotonic() + _AVOID_SECONDS
            if len(self._avoided) > _MAX_PEERS:
                del self._avoided[next(iter(self._avoided))]

    def post(
        self, region: Region, address: object, blocks: list[int], target: Arena | DeviceArena
    ) -> Read | None:
        """Starts to read at most one slot's worth of blocks. None if it must wait for a slot."""
        name, size = region.incarnation, target.block_bytes
        staging = self._on_device[target] if isinstance(target, DeviceArena) else self._staging
        with self._calling(name) as agent:
            peer = self._load(region, address)
            self._reap()
            if peer.is_stale or not self._free or len(peer.reads) >= _SLOTS_OF_A_PEER:
                return None
            slot = self._free[-1]  # the last freed, so that few slots ever take up memory
            at = slot * self.slot_bytes
            here = self._spans(staging.start + at, range(len(blocks)), size, staging.gpu)
            there = self._spans(region.start, blocks, size, region.gpu)
            handle = agent.createXferReq(self._nixl.NIXL_READ, here, there, name, b"", [])
            memory = staging.memory[at : at + len(blocks) * size]
            rows = np.frombuffer(memory, np.uint8) if isinstance(memory, memoryview) else memory
            read = Read(name, self._free.pop(), handle, rows.reshape(-1, size))
            peer.reads.add(read)
            self._unwanted.add(read)  # if posting fails
            agent.postXferReq(handle, b"")
            self._unwanted.remove(read)
            return read

    def has_landed(self, read: Read) -> bool:
        with self._calling(read.peer) as agent:
            if agent.getXferStatus(read.handle) != self._nixl.NIXL_SUCCESS:
                return False
            self._peers[read.peer].landed = time.monotonic()
            return True

    def last_landed(self, incarnation: str) -> float:
        """When a read from that peer last finished, for any pull."""
        peer = self._peers.get(incarnation)
        return peer.landed if peer else 0.0

    def release(self, read: Read) -> None:
        """Gives up a read. Its slot is freed as soon as the read has ended."""
        with self._lock:
            if self._agent:
                self._unwanted.add(read)
                self._reap()

    def _kind(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG

    def _spans(self, start: int, blocks: Iterable[int], size: int, gpu: int | None) -> Any:
        spans = [(start + block * size, size, gpu or 0) for block in blocks]
        return self._nixl.nixlXferDList(self._kind(gpu), spans)

    @contextlib.contextmanager
    def _calling(self, incarnation: str) -> Iterator[Any]:
        """Locks the agent for calls about one peer. A failure marks that peer to be avoided."""
        with self._lock:
            if not self._agent:
                raise TransferError("the worker is stopping")
            try:
                yield self._agent
            except Exception as error:
                self.avoid(incarnation)
                if peer := self._peers.get(incarnation):
                    peer.is_stale = True
                raise TransferError(f"a NIXL read failed: {error}") from error

    def _load(self, region: Region, address: object) -> _Peer:
        if not (peer := self._peers.pop(region.incarnation, None)):
            for other in self._peers.values():
                other.is_stale |= other.address == address
            self._agent.loadRemoteMD(region.metadata)
            peer = _Peer(address)
        self._peers[region.incarnation] = peer
        return peer

    def _reap(self) -> None:
        """Frees the slots of unwanted reads that have ended, and unloads unwanted peers."""
        for read in list(self._unwanted):
            with contextlib.suppress(TransferError), self._calling(read.peer) as agent:
                if agent.getXferStatus(read.handle) == self._nixl.NIXL_IN_PROG:
                    continue
            self._agent.releaseXferReq(read.handle)
            self._unwanted.remove(read)
            self._peers[read.peer].reads.remove(read)
            self._free.append(read.slot)
        excess = len(self._peers) - _MAX_PEERS
        for age, (name, peer) in enumerate(list(self._peers.items())):
            if (peer.is_stale or age < excess) and not peer.reads:
                del self._peers[name]
                # NIXL itself unloads one whose connection has failed.
                with contextlib.suppress(self._nixl.nixlNotFoundError):
                    self._agent.invalidateRemoteMD(name)


def _configure_ucx(host: str) -> None:
    """Sets defaults for UCX's environment variables. The operator's values take precedence."""
    for name, value in _UCX_DEFAULTS.items():
        os.environ.setdefault(name, value)
    # By default UCX listens on every interface, even if the data port is on loopback.
    address = ipaddress.ip_address(resolve(host) or host)
    if address.version == 6 and not address.is_unspecified:
        os.environ.setdefault("UCX_TCP_AF_PRIO", "inet6")  # or it would take an IPv4 address first
    if address.is_loopback:
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
        return
    ports = Path("/sys/class/infiniband").glob("*/ports/*")
    rdma = [f"{port.parents[1].name}:{port.name}" for port in ports]
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == str(address) for each in addresses):
            os.environ.setdefault("UCX_NET_DEVICES", ",".join([name.partition(":")[0], *rdma]))
