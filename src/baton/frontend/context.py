"""What is known of a request apart from its body: its user, id, trace headers and size."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from baton.frontend.origin import Origin
from baton.protocol.messages import Token
from baton.protocol.sequence import OPERATOR

LARGE_BYTES = 128 << 10
# The start of each choice's answer. A request for logprobs needs whole tokens, and ignores ids.
KnownOutput = Sequence[Sequence[int | Token]]


@dataclass(frozen=True)
class RequestContext:
    user: str = OPERATOR  # each API key is one user
    request_id: str | None = None  # the id that the client chose, if any
    trace: Mapping[str, str] = field(default_factory=dict)
    body_bytes: int = 0
    arrived: float = field(default_factory=time.monotonic)
    # With these two, a request runs again from where it was, for the cost of a prefill.
    origin: Origin | None = None
    known_output: KnownOutput = ()
    resumed: bool = False  # an earlier request had the same response id

    @property
    def size(self) -> Literal["small", "large"]:
        return "large" if self.body_bytes >= LARGE_BYTES else "small"

    def salted(self, salt: bytes) -> bytes:
        """Mixes the user into a request's cache salt, so that users never share cached pages."""
        if self.user == OPERATOR:
            return salt
        return hashlib.sha256(self.user.encode() + salt).hexdigest().encode()
