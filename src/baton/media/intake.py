"""Turns a request's media into items: checks the limits, fetches, hashes and preprocesses.

An item is identified by its content and never by its URL, which is fetched again for each request.
Requests share an item only if they have the same salt.
"""

import asyncio
import hashlib
import json
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

from baton.errors import RequestError
from baton.media.processor.messages import THREADS, Kind, ProcessRequest, Ready
from baton.media.quota import Quota, Reservation
from baton.protocol.media import Item, Modality

if TYPE_CHECKING:  # a text-only server does not load an HTTP client
    from baton.media.fetch import Fetcher
    from baton.media.limits import Limits

# Limits over all requests in progress. An item holds a connection or a file, and then a payload.
MAX_ITEMS = 512
MAX_BYTES = 2 << 30  # counts files as they arrive, and payloads
_MAX_OPTIONS = 4096  # characters
_ENTRY_BYTES = 1024  # what an item costs the cache besides its parts


class Attachment(Struct, frozen=True):
    kind: Kind
    url: str
    detail: str | None
    param: str  # the field of the request that holds the attachment

    @property
    def modality(self) -> Modality:
        return "image" if self.kind == "image_embeds" else self.kind

    def error(self, message: str, status: int = 400) -> RequestError:
        return RequestError(f"{self.param}: {message}", param=self.param, status=status)


class ItemProcessor(Protocol):
    """Turns a media file into an item."""

    async def ready(self) -> Ready: ...
    async def prepare(self, request: ProcessRequest, data: bytes) -> Item: ...
    async def close(self) -> None: ...


@dataclass
class _RequestState:
    """What a request holds while its media are being fetched and processed."""

    options: str
    salt: bytes
    user: str
    memory: Reservation
    downloads: dict[str, asyncio.Task[bytes]] = field(default_factory=dict)
    # A request may use only half the threads, so that its slow items hold up no other request.
    slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(THREADS // 2))


@dataclass
class _Flight:
    """An item that is being processed, and how many requests wait for it."""

    task: asyncio.Task[Item]
    waiting: int = 0


class Intake:
    def __init__(
        self,
        fetcher: "Fetcher",
        processor: ItemProcessor,
        limits: "Limits",
        counts: Mapping[Modality, int],
        shaping: bytes,
        cache_bytes: int,
        advice: str = "",
    ) -> None:
        """`counts` limit a request's items by modality. `advice` ends the refusal of a modality.

        `shaping` is a digest of the server's settings that affect items, and goes into their keys.
        """
        self._advice = advice
        self.limits = limits
        self._fetcher, self._processor = fetcher, processor
        self._counts = counts
        self._shaping = shaping
        self._modalities: Sequence[Modality] | None = None
        self._cache: OrderedDict[bytes, Item] = OrderedDict()
        self._cache_room = self._cache_bytes = cache_bytes
        self._flights: dict[bytes, _Flight] = {}
        self._items = Quota(max(MAX_ITEMS, 2 * limits.items))  # the largest request must fit
        self._bytes = Quota(MAX_BYTES)
        # A user's other items wait here, so that another user's need not queue behind them all.
        self._slots: dict[str, asyncio.Semaphore] = defaultdict(partial(asyncio.Semaphore, THREADS))

    async def start(self) -> Ready:
        ready = await self._processor.ready()
        self._modalities = list(ready.placeholders)
        return ready

    async def close(self) -> None:
        await self._processor.close()
        await self._fetcher.close()

    def clear(self) -> None:
        self._cache.clear()
        self._cache_room = self._cache_bytes

    async def take(
        self,
        attachments: Sequence[Attachment],
        options: Mapping[str, Any],
        salt: bytes = b"",
        *,
        user: str = "",
    ) -> dict[str, Item]:
        """Returns each attachment's item by its `param`. One failure cancels the others."""
        if self._modalities is None:
            raise RequestError("the server's media processor has not started", status=503)
        self._check(attachments, self._modalities)
        state = _RequestState(_canonical(options), salt, user, Reservation(self._bytes, user))
        item_count = Reservation(self._items, user)
        if not item_count.grow(len(attachments)):
            raise _busy()
        tasks = [asyncio.create_task(self._take(each, state)) for each in attachments]
        try:
            items = await asyncio.gather(*tasks)
        finally:
            for task in (*tasks, *state.downloads.values()):
                task.cancel()
            item_count.release()
            state.memory.release()
        return {each.param: item for each, item in zip(attachments, items, strict=True)}

    def _check(self, attachments: Sequence[Attachment], taken: Sequence[Modality]) -> None:
        seen: Counter[Modality] = Counter()
        for total, each in enumerate(attachments, 1):
            modality = each.modality
            seen[modality] += 1
            if modality not in taken:
                others = " and ".join(["text", *taken])
                raise each.error(f"this model takes no {modality}, only {others}{self._advice}")
            if seen[modality] > (most := self._counts.get(modality, total)):
                raise each.error(
                    f"a request may have {most} {modality} item(s); see --limit-mm-per-prompt"
                )
            if total > self.limits.items:
                raise each.error(f"a request may have {self.limits.items} media items in all")

    async def _take(self, attachment: Attachment, state: _RequestState) -> Item:
        kind, detail = attachment.kind, attachment.detail
        try:
            data = await self._fetch(attachment.url, state)
            settings = json.dumps([kind, detail, state.options]).encode()
            key = await asyncio.to_thread(_digest, self._shaping, settings, state.salt, data)
            if item := self._cache.get(key):
                self._cache.move_to_end(key)
                return item
            async with state.slots:
                request = ProcessRequest(kind, key, detail, state.options)
                item = self._cache.get(key) or await self._prepare(request, data, state.user)
            self._reserve(state, len(item.payload))
            return item
        except RequestError as error:
            named = attachment.error(str(error), error.status)
            named.param, named.code = error.param or named.param, error.code
            raise named from None

    async def _fetch(self, url: str, state: _RequestState) -> bytes:
        fetch = partial(self._fetcher.fetch, url, partial(self._reserve, state), state.user)
        if url[:5].lower() == "data:":  # too long to use as a key
            return await fetch()
        if url not in state.downloads:
            state.downloads[url] = asyncio.create_task(fetch())
        return await state.downloads[url]

    def _reserve(self, state: _RequestState, count: int) -> None:
        if state.memory.amount + count > (most := self._bytes.most_for_a_request):
            message = f"the request's media take more than {most:,} bytes; send fewer"
            raise RequestError(message, status=413)
        if not state.memory.grow(count):
            raise _busy()

    async def _prepare(self, request: ProcessRequest, data: bytes, user: str) -> Item:
        """Processes an item once for all requests that want it, or cancels it if they all leave."""
        if request.key not in self._flights:
            task = asyncio.create_task(self._prepare_in_slot(request, data, user))
            self._flights[request.key] = _Flight(task)
        flight = self._flights[request.key]
        flight.waiting += 1
        try:
            return self._keep(await asyncio.shield(flight.task))
        finally:
            flight.waiting -= 1
            if not flight.waiting:
                self._flights.pop(request.key).task.cancel()

    async def _prepare_in_slot(self, request: ProcessRequest, data: bytes, user: str) -> Item:
        async with self._slots[user]:
            return await self._processor.prepare(request, data)

    def _keep(self, item: Item) -> Item:
        if item.key not in self._cache and _size(item) <= self._cache_bytes:
            self._cache[item.key] = item
            self._cache_room -= _size(item)
            while self._cache_room < 0:
                self._cache_room += _size(self._cache.popitem(last=False)[1])
        return item


def _canonical(options: Mapping[str, Any]) -> str:
    given = {name: value for name, value in options.items() if value is not None}
    if len(text := json.dumps(given, sort_keys=True)) > _MAX_OPTIONS:
        param = "mm_processor_kwargs"
        raise RequestError(f"{param} may have {_MAX_OPTIONS} characters", param=param)
    return text


def _digest(*pieces: bytes) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(len(piece).to_bytes(8))
        digest.update(piece)
    return digest.digest()


def _size(item: Item) -> int:
    places = sum(len(stretch.places) for stretch in item.stretches)
    return _ENTRY_BYTES + len(item.payload) + len(item.text) + places


def _busy() -> RequestError:
    return RequestError("too many media items are waiting; try again shortly", status=429)
