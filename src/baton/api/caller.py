"""What a client says about a request, apart from what it asks for."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

_TRACE_HEADERS = ("traceparent", "tracestate")


@dataclass(frozen=True)
class Caller:
    request_id: str | None = None  # the client's own name for it
    trace: Mapping[str, str] = field(default_factory=dict)
    arrived: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, headers: Mapping[str, str]) -> "Caller":
        trace = {name: headers[name] for name in _TRACE_HEADERS if name in headers}
        return cls(headers.get("x-request-id"), trace)
