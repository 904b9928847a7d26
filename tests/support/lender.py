"""Both ends of a pull, with no worker around them."""

import random

from msgspec.structs import replace

from baton.protocol.lease import Extent
from baton.protocol.messages import Source
from baton.protocol.sequence import LegId
from baton.transfer.arena import Arena
from baton.transfer.holder import Holder
from baton.transfer.selection import Transports
from baton.transfer.taker import Taker

BLOCK = 100_000


class Rig:
    """A holder whose lease grows by `step` blocks each time that it is asked, and a taker."""

    def __init__(self, transfer, block_bytes=BLOCK, *, own=None, incarnation="i", host="127.0.0.1"):
        self.source = Arena(8, block_bytes, shared=transfer in (None, "shm"))
        self.target = Arena(8, block_bytes, shared=False)
        self.source.memory[:] = random.Random(0).randbytes(8 * block_bytes)
        self.blocks, self.step, self.confirmations = [5, 2, 7], 1, float("inf")
        self.lending, self.taking = (
            Transports(kind, {b"f": arena}, token="t", incarnation=name, bind_host=host)
            for kind, arena, name in [(transfer, self.source, incarnation), (own, self.target, "j")]
        )
        self.holder = Holder(self.lending, self, host)

    def wait_for_blocks(self, lease, selection, first, timeout):
        end = min(first + self.step, len(self.blocks))
        return Extent(self.blocks[first:end], end, end == len(self.blocks))

    def has_lease(self, lease):
        self.confirmations -= 1
        return self.confirmations >= 0

    def taker(self, token="t", fingerprint=b"f", of=None, into=None, **endpoint):
        self.taking.token = token
        source = Source(replace(of or self.holder.endpoint, **endpoint), LegId("f", 0, 1))
        return Taker(self.taking, source, into or self.target, fingerprint)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for part in (self.holder, self.taking, self.lending, self.source):
            part.close()
