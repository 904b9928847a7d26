"""Who sent a request, and what they say about it apart from what it asks for."""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from baton.protocol.sequence import OPERATOR

LARGE_BYTES = 128 << 10


@dataclass(frozen=True)
class RequestContext:
    user: str = OPERATOR  # each API key is one
    request_id: str | None = None  # the client's own name for the request
    trace: Mapping[str, str] = field(default_factory=dict)
    body_bytes: int = 0
    arrived: float = field(default_factory=time.monotonic)

    @property
    def is_large(self) -> bool:
        return self.body_bytes >= LARGE_BYTES

    def salted(self, salt: bytes) -> bytes:
        """The cache salt for a request that asks for `salt`. No two users ever get the same."""
        if self.user == OPERATOR:
            return salt
        return hashlib.sha256(self.user.encode() + salt).hexdigest().encode()
