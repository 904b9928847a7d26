"""From the media that a request names to items: checked, fetched, identified and prepared.

An item is known by its content and never by its URL, which is fetched anew for each request.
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
from baton.media.quota import Holding, Quota
from baton.protocol.media import Item, Modality

if TYPE_CHECKING:  # a text-only server does not load an HTTP client
    from baton.media.fetch import Fetcher
    from baton.media.limits import Limits

# Of all requests that are here at once. Each item holds a connection or a file, and then a payload.
MAX_ITEMS = 512
MAX_BYTES = 2 << 30  # of files, counted as they arrive, and of payloads
_MAX_OPTIONS = 4096  # characters
_ENTRY_BYTES = 1024  # what an item costs the cache besides its parts


class Attachment(Struct, frozen=True):
    kind: Kind
    url: str
    detail: str | None
    param: str  # where the request has it

    @property
    def modality(self) -> Modality:
        return "image" if self.kind == "image_embeds" else self.kind

    def error(self, message: str, status: int = 400) -> RequestError:
        return RequestError(f"{self.param}: {message}", param=self.param, status=status)


class Preparing(Protocol):
    """Makes items of files."""

    async def ready(self) -> Ready: ...
    async def prepare(self, order: ProcessRequest, data: bytes) -> Item: ...
    async def close(self) -> None: ...


@dataclass
class _Visit:
    """One request's stay."""

    options: str
    salt: bytes
    user: str
    memory: Holding
    downloads: dict[str, asyncio.Task[bytes]] = field(default_factory=dict)
    # It may not take every thread, so that its slow items hold up no other request.
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(THREADS // 2))


@dataclass
class _Flight:
    task: asyncio.Task[Item]
    waiting: int = 0


class Intake:
    def __init__(
        self,
        fetcher: "Fetcher",
        processor: Preparing,
        limits: "Limits",
        counts: Mapping[Modality, int],
        shaping: bytes,
        cache_bytes: int,
        advice: str = "",
    ) -> None:
        """`counts` limit a request's items by modality. `shaping` is what else shapes an item.

        `advice` follows the refusal of a modality.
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
        self._turns: dict[str, asyncio.Semaphore] = defaultdict(partial(asyncio.Semaphore, THREADS))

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
        """Each attachment's item, by its `param`. The first to fail ends the others."""
        if self._modalities is None:
            raise RequestError("the server's media processor has not started", status=503)
        self._check(attachments, self._modalities)
        visit = _Visit(_canonical(options), salt, user, Holding(self._bytes, user))
        places = Holding(self._items, user)
        if not places.grow(len(attachments)):
            raise _busy()
        tasks = [asyncio.create_task(self._take(each, visit)) for each in attachments]
        try:
            items = await asyncio.gather(*tasks)
        finally:
            for task in (*tasks, *visit.downloads.values()):
                task.cancel()
            places.release()
            visit.memory.release()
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

    async def _take(self, attachment: Attachment, visit: _Visit) -> Item:
        kind, detail = attachment.kind, attachment.detail
        try:
            data = await self._fetch(attachment.url, visit)
            recipe = json.dumps([kind, detail, visit.options]).encode()
            key = await asyncio.to_thread(_digest, self._shaping, recipe, visit.salt, data)
            if item := self._cache.get(key):
                self._cache.move_to_end(key)
                return item
            async with visit.turns:
                order = ProcessRequest(kind, key, detail, visit.options)
                item = self._cache.get(key) or await self._prepare(order, data, visit.user)
            self._hold(visit, len(item.payload))
            return item
        except RequestError as error:
            named = attachment.error(str(error), error.status)
            named.param, named.code = error.param or named.param, error.code
            raise named from None

    async def _fetch(self, url: str, visit: _Visit) -> bytes:
        fetch = partial(self._fetcher.fetch, url, partial(self._hold, visit), visit.user)
        if url[:5].lower() == "data:":  # too long to look up
            return await fetch()
        if url not in visit.downloads:
            visit.downloads[url] = asyncio.create_task(fetch())
        return await visit.downloads[url]

    def _hold(self, visit: _Visit, count: int) -> None:
        if visit.memory.amount + count > (most := self._bytes.most_for_a_request):
            message = f"the request's media take more than {most:,} bytes; send fewer"
            raise RequestError(message, status=413)
        if not visit.memory.grow(count):
            raise _busy()

    async def _prepare(self, order: ProcessRequest, data: bytes, user: str) -> Item:
        """Once for all who ask meanwhile, and not at all if they leave before its turn."""
        if order.key not in self._flights:
            task = asyncio.create_task(self._prepare_in_turn(order, data, user))
            self._flights[order.key] = _Flight(task)
        flight = self._flights[order.key]
        flight.waiting += 1
        try:
            return self._keep(await asyncio.shield(flight.task))
        finally:
            flight.waiting -= 1
            if not flight.waiting:
                self._flights.pop(order.key).task.cancel()

    async def _prepare_in_turn(self, order: ProcessRequest, data: bytes, user: str) -> Item:
        async with self._turns[user]:
            return await self._processor.prepare(order, data)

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
