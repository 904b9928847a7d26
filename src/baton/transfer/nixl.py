"""The NIXL transport. The taker reads over whatever UCX finds: RDMA, shared memory or TCP.

A posted read cannot be cancelled, and after a network partition it may finish minutes later. So a
read never targets a KV page. It lands in a staging slot, and the pull's thread copies it out.
A pull that gives up leaves only that slot behind, which is not reused until the read has ended.

Blocks on a GPU have no checksums, since computing those would need a copy to the host.
"""

import select
import socket
import time
from collections import deque

import numpy as np

from baton.transfer import wire
from baton.transfer.agent import Agent, Read
from baton.transfer.arena import Arena
from baton.transfer.staging import DeviceArena
from baton.transfer.store import Memory
from baton.transfer.transports import CHECKSUM_BYTES, checksum

_READS_AHEAD = 3  # for each pull, so that the network stays busy while a slot is copied out
_PAUSE_SECONDS = (50e-6, 1e-3)  # the least and most between polls; NIXL has nothing to wait on


class Nixl:
    pushes = False

    def __init__(self, incarnation: str, arenas: list[Memory], host: str) -> None:
        self.agent = Agent(incarnation, arenas, host)
        self._incarnation = incarnation

    def send(
        self, connection: socket.socket, arena: Arena | DeviceArena, blocks: list[int]
    ) -> None:
        where = self._incarnation, self.agent.metadata, arena.start, arena.gpu
        wire.send(connection, wire.Region(*where, checksums=isinstance(arena, Arena)))
        if isinstance(arena, Arena):
            connection.sendall(b"".join(checksum(arena.block(block)) for block in blocks))

    def receive(
        self,
        connection: socket.socket,
        arena: Arena | DeviceArena,
        blocks: list[int],
        targets: list[int],
    ) -> None:
        agent, size = self.agent, arena.block_bytes
        region, address = wire.receive(connection, wire.Region), connection.getpeername()
        step = agent.slot_bytes // size
        batches = deque(blocks[first : first + step] for first in range(0, len(blocks), step))
        reads: deque[Read] = deque()
        digests: list[bytes] = []
        places = iter(targets)
        poller = _Poller(connection)
        try:
            while batches or reads:
                if not poller.goes_on(agent.last_landed(region.incarnation)):
                    agent.avoid(region.incarnation)
                    raise wire.TransferError("the holder went silent in a NIXL read")
                may_post = batches and len(reads) < _READS_AHEAD
                if may_post and (read := agent.post(region, address, batches[0], arena)):
                    reads.append(read)
                    batches.popleft()
                elif reads and agent.has_landed(reads[0]):
                    for landed in reads[0].blocks:
                        at = next(places) * size
                        target = arena.memory[at : at + size]
                        if isinstance(arena, DeviceArena):
                            arena.copier.copy(target, landed)
                        else:
                            # Unlike an assignment to the view, this copies without the GIL.
                            np.copyto(np.frombuffer(target, np.uint8), landed)
                            digests += [checksum(target)] if region.checksums else []
                    agent.release(reads.popleft())
                else:
                    poller.pause()
        finally:
            for read in reads:
                agent.release(read)
        theirs = wire.receive_bytes(connection, CHECKSUM_BYTES * len(blocks) * region.checksums)
        if digests and b"".join(digests) != theirs:
            raise wire.TransferError("a block failed its checksum")


class _Poller:
    """Paces the polling of NIXL reads, and watches the pull's connection meanwhile."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._hang_up = select.poll()
        self._hang_up.register(connection, select.POLLRDHUP)
        self._began = self._told = time.monotonic()
        self._waited = 0.0

    def goes_on(self, progressed: float) -> bool:
        """False once the reads have been silent for too long. Also sends the holder keepalives."""
        if self._hang_up.poll(0):  # the holder has hung up, or the pull was abandoned
            raise wire.TransferError("the connection was cut short")
        if (now := time.monotonic()) - self._told > wire.KEEPALIVE_SECONDS:
            self._told = now
            wire.send(self._connection, wire.Reading())
        self._waited = now - max(self._began, progressed)
        return self._waited < wire.SILENCE_SECONDS

    def pause(self) -> None:
        least, most = _PAUSE_SECONDS
        time.sleep(min(max(least, self._waited / 4), most))
