"""`Store`: what every store of responses does, and the rule by which all of them make room.

- A response is a small `Head`, which changes, and named parts, which are bytes and never change.
- A write succeeds only if the head has not changed since it was read. That makes a lease exclusive.
- A response is evicted or expires only if no other continues it. So a chain is kept whole for as
  long as its end is in use, and a turn writes no more at the end of a long chain than of a short.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from baton.errors import RequestError

# Covers the heads, the parts (api/responses/records.py), and how each store lays them out.
FORMAT_VERSION = 1
EXPIRY_BATCH = 256  # the most that one call of `expire` removes, so that other calls get a turn

Status = Literal["in_progress", "completed", "incomplete", "cancelled", "failed"]


class Head(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    owner: str  # a digest of the API key
    used: float  # when it was made or last continued, in Unix time
    previous: str | None = None  # the response that it continues
    size: int = 0  # the bytes that it counts for
    chain_bytes: int = 0  # of the items in its chain, up to its own input
    status: Status = "in_progress"
    background: bool = False
    # Until this time a frontend is computing it. None if no frontend has to.
    lease: float | None = None
    # Each frontend that has computed it: a random name, and the number of its first `Progress`.
    holders: tuple[tuple[str, int], ...] = ()
    saves: int = 0  # how many `Progress` parts it has
    handed_on: bool = False  # its last holder saved every event that it sent
    weights: str | None = None  # a hash of those that compute it, once a worker is known
    exact: bool = False  # those workers would give the same tokens again
    cancelling: bool = False
    result: str | None = None  # the holder that wrote its result, if any did
    error: str | None = None  # why it failed, if it has no result
    revision: int = 0  # set by the store; 0 until the first write


class Limits(NamedTuple):
    bytes: int
    seconds: float


class Store(Protocol):
    """Any method may raise a `StoreError`. None blocks the event loop."""

    async def get(self, id: str) -> Head | None: ...

    async def chain(self, id: str) -> list[Head]:
        """The response and those before it, newest first, up to the first that is missing."""

    async def read(self, parts: Sequence[tuple[str, str]]) -> list[bytes | None]:
        """Each part is given as a response's id and a name."""

    async def write(
        self, head: Head, parts: Mapping[str, bytes] = {}, *, durable: bool = True
    ) -> Head | None:
        """Writes all or nothing. Returns the new head, or None if `head.revision` is out of date.

        A write that is not `durable` survives the process, but may not survive the machine.
        """

    async def delete(self, id: str) -> None: ...

    async def lapsed(self, now: float) -> list[Head]:
        """The responses whose lease has run out."""

    async def expire(self, now: float) -> None: ...

    async def close(self) -> None: ...


class StoreError(RequestError):
    def __init__(self, problem: str, *, status: int = 503, code: str = "store_unavailable") -> None:
        message = f"the store of responses {problem}; a request with `store: false` needs none"
        super().__init__(message, status=status, code=code)
        self.problem = problem


def newer_format(version: object) -> str:
    return (
        f"has format version {version}, and this release of Baton reads version {FORMAT_VERSION}; "
        "install the release that wrote it"
    )


def choose_victim(
    head: Head,
    growth: int,
    usage: Mapping[str, int],
    oldest: Callable[[str], Head | None],
    limits: Limits,
) -> Head | None:
    """The next response to evict so that `head` can grow, or None if there is room.

    `usage` has each owner's bytes, and `oldest` gives an owner's first response that may go. Only
    the writer and those who have more than the writer lose any. A writer within an equal share is
    never refused, even if others' running work has filled the store.
    """
    if growth <= 0 or sum(usage.values()) + growth <= limits.bytes:
        return None
    if head.size <= limits.bytes:
        own = usage.get(head.owner, 0) + growth
        larger = sorted((o for o in usage if usage[o] > own), key=lambda o: -usage[o])
        if victim := next(filter(None, map(oldest, larger)), None):
            return victim
        if own * len({head.owner, *(o for o in usage if usage[o])}) <= limits.bytes:
            return None
        if (victim := oldest(head.owner)) and victim.id != head.previous:
            return victim
    problem = f"is full, at {limits.bytes / 2**30:.4g} GB (--response-store-gb)"
    raise StoreError(problem, status=507, code="store_full")
