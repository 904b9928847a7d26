"""What is known of a request apart from its body: its user, id, trace headers and size."""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from baton.protocol.sequence import OPERATOR

LARGE_BYTES = 128 << 10


@dataclass(frozen=True)
class RequestContext:
    user: str = OPERATOR  # each API key is one user
    request_id: str | None = None  # the id that the client chose, if any
    trace: Mapping[str, str] = field(default_factory=dict)
    body_bytes: int = 0
    arrived: float = field(default_factory=time.monotonic)

    @property
    def size(self) -> Literal["small", "large"]:
        return "large" if self.body_bytes >= LARGE_BYTES else "small"

    def salted(self, salt: bytes) -> bytes:
        """Mixes the user into a request's cache salt, so that users never share cached pages."""
        if self.user == OPERATOR:
            return salt
        return hashlib.sha256(self.user.encode() + salt).hexdigest().encode()
