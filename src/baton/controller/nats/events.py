"""Publishes the cache events of this process's workers on the broker, in vLLM's format.

A subscriber may miss a page, but never keeps one that is gone: if any of a worker's events were
lost on the way to the broker, the next batch begins with `Cleared`. Frontends do not read these.
"""

import asyncio
import re
import time
from collections import Counter

import msgspec
from nats.aio.client import Client

from baton.protocol.cache_events import CacheEvent, Cleared
from baton.protocol.messages import CacheEvents
from baton.telemetry.kv_events import translate

_BATCH_EVENTS = 512  # keeps a message well within a broker's usual limit of 1 MB
_WAITING_BATCHES = 1024  # for a slow broker; more are dropped


class BrokerEvents:
    def __init__(self, namespace: str, *, token_ids: bool) -> None:
        self._namespace = namespace
        self._token_ids = token_ids
        self._outbox: asyncio.Queue[tuple[str, int, list[CacheEvent]]] | None = None
        self._expected: dict[str, int] = {}  # the number of each worker's next batch
        self._numbers: Counter[str] = Counter()  # batches published for each worker
        self._in_sync: set[str] = set()  # workers with no event lost since their last `Cleared`
        self._adapters: dict[str, dict[int, str]] = {}  # by worker; see `translate`

    def cached(self, worker: str, batch: CacheEvents) -> None:
        if self._expected.get(worker) != batch.number:
            self._in_sync.discard(worker)
        self._expected[worker] = batch.number + 1
        for first in range(0, len(batch.events), _BATCH_EVENTS):
            self._send(worker, batch.events[first : first + _BATCH_EVENTS])

    def left(self, worker: str) -> None:
        if self._expected.pop(worker, None):
            self._in_sync.discard(worker)
            self._send(worker, [])
            self._in_sync.discard(worker)
            del self._numbers[worker]

    async def publish(self, client: Client) -> None:
        self._outbox = asyncio.Queue(_WAITING_BATCHES)
        try:
            for worker in list(self._numbers):
                self._send(worker, [])
            while True:
                worker, number, events = await self._outbox.get()
                subject = f"baton.{self._namespace}.kv.{re.sub('[^A-Za-z0-9_-]', '_', worker)}"
                await client.publish(
                    subject, self._encode(worker, events), headers={"Baton-Batch": str(number)}
                )
        finally:
            self._outbox = None
            self._in_sync.clear()
            self._adapters.clear()

    def _send(self, worker: str, events: list[CacheEvent]) -> None:
        number = self._numbers[worker]
        self._numbers[worker] += 1
        if self._outbox is None or self._outbox.full():
            self._in_sync.discard(worker)
            return
        in_sync = worker in self._in_sync
        self._outbox.put_nowait((worker, number, events if in_sync else [Cleared(), *events]))
        self._in_sync.add(worker)

    def _encode(self, worker: str, events: list[CacheEvent]) -> bytes:
        adapters = self._adapters.pop(worker, {})
        # Only a frontend knows an adapter's name, so its digest stands for that.
        translated = translate(events, adapters, lambda _: None)
        if adapters:
            self._adapters[worker] = adapters
        for event in translated:
            if "token_ids" in event and not self._token_ids:  # these reveal prompts and salts
                event |= {"token_ids": [], "extra_keys": None}
        return msgspec.msgpack.encode([time.time(), translated, 0])
