"""A LoRA adapter, as it travels from a frontend to its workers."""

import hashlib

from msgspec import Struct

DEFAULT_MAX_LORAS = 16


class Adapter(Struct, frozen=True):
    """An adapter's whole content, so that nothing depends on its folder once it has been read."""

    digest: str  # `adapter_digest(data)`. It is a sequence's `Scope.adapter`.
    data: bytes
    rank: int

    def __repr__(self) -> str:
        return f"Adapter({self.digest!r}, {len(self.data)} bytes, rank {self.rank})"


def adapter_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
