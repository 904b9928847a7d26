"""What a stored response's parts hold. Each is JSON, compressed with zlib, which also checks it.

| part | holds |
|---|---|
| `input` | the request's own items |
| `start` | a `Start`, if the response is streamed or in the background |
| `N-HOLDER` | its Nth `Progress` |
| `output-HOLDER`, `result-HOLDER` | the finished response's `output`, and its other fields |

A name has its holder in it, so a frontend that has lost its lease cannot overwrite its successor's
parts. A change to any of this needs a new `FORMAT_VERSION`.
"""

import asyncio
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from baton.errors import RequestError
from baton.frontend.openai.common import Json, named_event
from baton.frontend.origin import Origin
from baton.store.base import Head, Store, StoreError

T = TypeVar("T")

HEAD_BYTES = 1024  # what a response counts for, apart from its parts
_PART_BYTES = 128  # what a part counts for, apart from its data
_INLINE_BYTES = 16 << 10  # more than this is compressed or read on a thread
_ITEM_DONE = "event: response.output_item.done\n"
_ID = re.compile(r"resp_[0-9a-f]{32}")


class Start(Struct):
    """With the input items, this is enough to compute the response again."""

    fields: Json  # the request's, without `input`
    origin: Origin
    prompt: str  # a hash of what admission made of the request


class Progress(Struct):
    """More of the stream. It may overlap the one before, if a write was tried again."""

    first_event: int
    events: list[str]
    first_token: int
    tokens: list[int]


class Log:
    """A response's events, by sequence number, and the output ids that gave them."""

    def __init__(self) -> None:
        self.events: list[str] = []
        self.tokens: list[int] = []
        self.saves = 0  # how many `Progress` parts have been read
        self._forgotten = 1

    def forget(self, end: int) -> None:
        """Frees the events before `end`, apart from those that `snapshot` needs."""
        for number in range(self._forgotten, end := min(end, len(self.events))):
            if not self.events[number].startswith(_ITEM_DONE):
                self.events[number] = ""
        self._forgotten = max(end, 1)

    def snapshot(self) -> Json:
        """The response with the items that are whole."""
        response: Json = _data(self.events[0])["response"]
        done = (e for e in self.events if e.startswith(_ITEM_DONE))
        return response | {"output": [_data(event)["item"] for event in done]}

    def ending(self, number: int, error: str | None) -> str:
        """The last event of a stream that stops short: cancelled, or failed with `error`."""
        if not self.events:  # the store failed before it gave any
            fields = {"sequence_number": number, "code": "server_error", "message": error}
            return named_event("error", fields | {"error": fields}).decode()
        kind = "response.failed" if error else "response.incomplete"
        response = self.snapshot() | outcome(error)
        return named_event(kind, {"sequence_number": number, "response": response}).decode()


class Records:
    """Reads and writes the parts of responses."""

    def __init__(self, store: Store) -> None:
        self.store = store

    async def find(self, id: str, owner: str, param: str | None = None) -> Head:
        """Another key's response looks like one that does not exist."""
        head = await self.store.get(id) if _ID.fullmatch(id) else None
        if not head or head.owner != owner:
            raise not_found(id, param)
        return head

    async def write(
        self, head: Head, parts: Mapping[str, object], *, durable: bool = True
    ) -> Head | None:
        texts = {name: json.encode(part) for name, part in parts.items()}
        packed = await _sized(
            sum(map(len, texts.values())),
            lambda: {name: zlib.compress(text, 1) for name, text in texts.items()},
        )
        size = head.size + sum(len(data) + _PART_BYTES for data in packed.values())
        return await self.store.write(replace(head, size=size), packed, durable=durable)

    async def read(self, names: Sequence[tuple[str, str]], kind: type[T]) -> list[T]:
        packed: list[bytes] = []
        for (id, _), data in zip(names, await self.store.read(names), strict=True):
            if data is None:  # it was deleted just now
                raise not_found(id)
            packed.append(data)
        try:
            return await _sized(
                4 * sum(map(len, packed)),
                lambda: [json.decode(zlib.decompress(data), type=kind) for data in packed],
            )
        except zlib.error as error:
            raise StoreError("has a damaged copy of this response", status=500) from error

    async def catch_up(self, log: Log, head: Head) -> Log:
        names = [(head.id, progress_name(head, n)) for n in range(log.saves, head.saves)]
        for progress in await self.read(names, Progress) if names else ():
            log.events[progress.first_event :] = progress.events
            log.tokens[progress.first_token :] = progress.tokens
        log.saves = head.saves
        return log

    async def response(self, head: Head) -> object:
        """The response as `GET` gives it."""
        if head.result:
            names = [(head.id, f"{part}-{head.result}") for part in ("result", "output")]
            result, output = await self.read(names, Raw)
            return json.decode(result, type=dict[str, Raw]) | {"output": output}
        if head.status == "in_progress" and head.lease is not None:  # polling must stay cheap
            return (await self.catch_up(Log(), replace(head, saves=1))).snapshot()
        response = (await self.catch_up(Log(), head)).snapshot()
        is_paused = head.status == "in_progress"
        return response | ({"status": "incomplete"} if is_paused else outcome(head.error))


def result_parts(holder: str, response: bytes) -> dict[str, object]:
    """`output` is a part of its own, since a chain needs nothing else of the response."""
    fields = json.decode(response, type=dict[str, Raw])
    return {f"output-{holder}": fields.pop("output"), f"result-{holder}": fields}


def progress_name(head: Head, number: int) -> str:
    return f"{number}-{next(name for name, first in reversed(head.holders) if first <= number)}"


def stopped(head: Head, error: str | None) -> Head:
    """Ends a response without a result. This needs no room, so it works in a full store."""
    return replace(head, status="failed" if error else "cancelled", error=error, lease=None)


def outcome(error: str | None) -> Json:
    if error:
        return {"status": "failed", "error": {"code": "server_error", "message": error}}
    return {"status": "cancelled"}


def as_unsaved(event: str) -> str:
    """An event that carries the response, changed to say that it is not stored."""
    data = _data(event)
    data["response"]["store"] = False
    return named_event(data.pop("type"), data).decode()


def split_events(events: bytes) -> list[str]:
    return [event + "\n\n" for event in events.decode().split("\n\n")[:-1]]


def not_found(id: str, param: str | None = None) -> RequestError:
    message = f"there is no stored response {id[:100]!r}; it may have expired or been deleted"
    if param == "previous_response_id":  # as at OpenAI, whose clients then send the whole input
        return RequestError(message, param=param, code="previous_response_not_found")
    return RequestError(message, param=param, status=404)


def _data(event: str) -> Json:
    return json.decode(event.partition("\ndata: ")[2], type=Json)


async def _sized(size: int, work: Callable[[], T]) -> T:
    return work() if size <= _INLINE_BYTES else await asyncio.to_thread(work)
