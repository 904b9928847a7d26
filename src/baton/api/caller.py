"""Who sent a request, and what they say about it apart from what it asks for."""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from starlette.requests import Request

# The user of the first API key, and of every request if there is no key.
OPERATOR = ""
_TRACE_HEADERS = ("traceparent", "tracestate")
_LARGE_BYTES = 128 << 10


@dataclass(frozen=True)
class Caller:
    user: str = OPERATOR  # each API key is one
    request_id: str | None = None  # the client's own name for the request
    trace: Mapping[str, str] = field(default_factory=dict)
    body_bytes: int = 0
    arrived: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, http: Request) -> "Caller":
        headers = http.headers
        trace = {name: headers[name] for name in _TRACE_HEADERS if name in headers}
        size = int(headers.get("content-length", _LARGE_BYTES))  # a chunked body may have any
        return cls(http.scope.get("user", OPERATOR), headers.get("x-request-id"), trace, size)

    @property
    def is_large(self) -> bool:
        return self.body_bytes >= _LARGE_BYTES

    def salted(self, salt: bytes) -> bytes:
        """The cache salt for a request that asks for `salt`. No two users ever get the same."""
        if self.user == OPERATOR:
            return salt
        return hashlib.sha256(self.user.encode() + salt).hexdigest().encode()
