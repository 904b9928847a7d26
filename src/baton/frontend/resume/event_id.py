"""The `id` of a stream's event: `VERSION.HEAD.COUNTS.DIGEST`.

Clients keep ids across an upgrade. So a change to this layout, to what a check or the digest
covers, or to the order in lanes.py, needs a new version.

An id is not signed. Nothing in it is trusted further than the same field of a request would be.
"""

import base64
import re
import struct
from typing import NamedTuple

from baton.errors import RequestError
from baton.frontend.origin import SEED_BYTES
from baton.frontend.resume.lanes import MAX_LANES

HEADER = "Last-Event-ID"
CANNOT_RESUME = "cannot_resume"
VERSION = 1
CHECK_BYTES = 4
DIGEST_BYTES = 6
_HEAD = struct.Struct(f">I{SEED_BYTES}s" + f"{CHECK_BYTES}s" * 3)
_VERSIONED = re.compile(r"([1-9][0-9]{0,2})\.([!-~]{16,1024})")
_FIELDS = re.compile(
    rf"([\w-]{{38}})\.((?:[0-9]{{1,10}}-){{0,{MAX_LANES - 1}}}[0-9]{{1,10}})\.([0-9a-f]{{12}})"
)


class Head(NamedTuple):
    """The part that all of a stream's ids share. The checks say at once why a resume must fail."""

    created: int
    seed: bytes
    request_check: bytes  # of the route, the body and the user
    prompt_check: bytes  # of what admission made of them
    weights_check: bytes

    def line_format(self) -> bytes:
        """The format of an event's `id` line, given its counts and digest. It ends the event."""
        head = base64.urlsafe_b64encode(_HEAD.pack(*self)).rstrip(b"=")
        return b"id: %d.%b.%%b.%%012x\n\n" % (VERSION, head)


class EventId(NamedTuple):
    head: Head
    counts: list[int]  # of the events in each lane, this one included
    digest: int  # of those events

    @classmethod
    def parse(cls, text: str) -> "EventId":
        versioned = _VERSIONED.fullmatch(text)
        if versioned and int(versioned[1]) != VERSION:
            raise cannot_resume("its id is from another release of Baton")
        fields = versioned and _FIELDS.fullmatch(versioned[2])
        if not fields or not any(counts := list(map(int, fields[2].split("-")))):
            message = f"{HEADER} is not the id of an event; send the last `id` line's whole value"
            raise RequestError(message, param=HEADER)
        head = Head(*_HEAD.unpack(base64.urlsafe_b64decode(fields[1] + "==")))
        return cls(head, counts, int(fields[3], 16))


def cannot_resume(cause: str) -> RequestError:
    message = f"the stream cannot be resumed: {cause}. For a new answer, leave out {HEADER}"
    return RequestError(message, param=HEADER, status=409, code=CANNOT_RESUME)
