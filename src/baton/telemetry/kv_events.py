"""Publishes the workers' cache events on ZeroMQ, in vLLM's format.

- All workers share one socket and one series of batch numbers. A batch's rank names its worker.
- A subscriber may miss a stored page, but never keeps one that is gone. If a worker leaves or some
  of its events are lost, its rank is cleared.
- Publishing never waits. A subscriber that falls behind sees a gap, and asks for a replay.
"""

import asyncio
import itertools
import logging
import re
import time
from collections import deque
from collections.abc import Callable
from socket import AF_INET6
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from baton.addresses import family_of, zmq_endpoint
from baton.errors import SetupError
from baton.protocol.cache_events import (
    CacheEvent,
    Cleared,
    PartRemoved,
    PartStored,
    Removed,
    Stored,
)
from baton.protocol.messages import CacheEvents
from baton.protocol.model import PAGE_TOKENS
from baton.router.dispatcher import Observer

log = logging.getLogger(__name__)

KEPT_BATCHES = 10_000
_MEDIUM = "CPU"
_END = (-1).to_bytes(8, "big", signed=True)
_REPLAY_BURST = 64  # a replay yields to the event loop after this many batches
_PRIVATE = ("ipc://", "tcp://127.", "tcp://[::1]:")


class KvEvents(Observer):
    def __init__(self, endpoint: str, replay: str | None = None, topic: str = "") -> None:
        # The served name of the adapter with this digest, if it still has one.
        self.adapter_name: Callable[[str], str | None] = lambda _: None
        self._topic = topic.encode()
        self._kept: deque[tuple[bytes, bytes]] = deque(maxlen=KEPT_BATCHES)
        self._numbers = itertools.count()
        self._ranks: dict[str, int] = {}
        self._next_numbers: dict[str, int] = {}  # the number of each worker's next batch
        self._adapters: dict[int, dict[int, str]] = {}  # by rank; see `translate`
        self._replaying: asyncio.Task[None] | None = None
        self._context = zmq.Context()
        self._publisher = self._context.socket(zmq.PUB)
        self._replayer = zmq.asyncio.Socket(self._context, zmq.ROUTER)
        for socket in (self._publisher, self._replayer):
            socket.linger = 0
            socket.sndhwm = 2 * KEPT_BATCHES  # for each peer; a whole replay must fit
            socket.maxmsgsize = 4096  # peers send only topics and numbers
        self.replay_address: str | None = None
        try:
            self.address = _bind_or_connect(self._publisher, endpoint, "--kv-events")
            if (replay := replay or _default_replay_endpoint(endpoint)) != "none":
                self.replay_address = _bind_or_connect(self._replayer, replay, "--kv-events-replay")
                self._replaying = asyncio.create_task(self._replay())
        except SetupError:
            self.close()
            raise
        log.info("KV events at %s, replay at %s", self.address, self.replay_address or "none")

    def close(self) -> None:
        if self._replaying:
            self._replaying.cancel()
        self._replayer.close()
        self._publisher.close()
        self._context.term()

    def cached(self, worker: str, batch: CacheEvents) -> None:
        if worker not in self._ranks:
            taken = set(self._ranks.values())
            self._ranks[worker] = next(rank for rank in itertools.count() if rank not in taken)
            log.info("%s has rank %d in KV events", worker, self._ranks[worker])
        missed = self._next_numbers.get(worker, batch.number) != batch.number
        self._next_numbers[worker] = batch.number + 1
        self._publish(self._ranks[worker], [Cleared(), *batch.events] if missed else batch.events)

    def left(self, worker: str) -> None:
        if worker in self._ranks:
            del self._next_numbers[worker]
            self._publish(self._ranks.pop(worker), [Cleared()])

    def _publish(self, rank: int, events: list[CacheEvent]) -> None:
        translated = translate(events, self._adapters.setdefault(rank, {}), self.adapter_name)
        if translated and not self._publisher.closed:
            number = next(self._numbers).to_bytes(8, "big")
            payload = msgspec.msgpack.encode([time.time(), translated, rank])
            self._kept.append((number, payload))
            self._publisher.send_multipart([self._topic, number, payload])

    async def _replay(self) -> None:
        send = self._replayer.send_multipart
        while True:
            await asyncio.sleep(0)  # a receive that is ready does not yield
            client, *asked = await self._replayer.recv_multipart()
            if [len(frame) for frame in asked] != [0, 8]:
                continue
            for count, batch in enumerate([kept for kept in self._kept if kept[0] >= asked[1]], 1):
                await send([client, b"", self._topic, *batch])
                if count % _REPLAY_BURST == 0:
                    await asyncio.sleep(0)
            await send([client, b"", b"", _END, b""])


def translate(
    events: list[CacheEvent], adapters: dict[int, str], adapter_name: Callable[[str], str | None]
) -> list[dict[str, Any]]:
    """Converts events to vLLM's.

    A chain of stored pages, or a run of removals, becomes one event. Only a page's first block is
    reported, which is that of full attention if the model has any.

    Only a first page names its adapter, so `adapters` keeps the name for each cached page with one.
    """
    translated: list[dict[str, Any]] = []
    last: CacheEvent | None = None
    for event in events:
        match event:
            case Stored():
                adapter = None if event.parent is None else adapters.get(event.parent)
                if event.scope and (digest := event.scope.adapter):
                    adapter = adapter_name(digest) or digest
                if adapter:
                    adapters[event.key] = adapter
                if not (isinstance(last, Stored) and last.key == event.parent):
                    translated.append(_empty_stored_event(event.parent, adapter))
                salt = event.scope.salt.decode(errors="replace") if event.scope else ""
                translated[-1]["block_hashes"].append(event.key)
                translated[-1]["token_ids"] += event.tokens
                extra = list(filter(None, [adapter, *(key.hex() for key in event.media), salt]))
                translated[-1]["extra_keys"].append(extra or None)
            case Removed():
                adapters.pop(event.key, None)
                if not isinstance(last, Removed):
                    translated.append(
                        {"type": "BlockRemoved", "block_hashes": [], "medium": _MEDIUM}
                    )
                translated[-1]["block_hashes"].append(event.key)
            case Cleared():
                adapters.clear()
                translated.append({"type": "AllBlocksCleared"})
            case PartStored() | PartRemoved():
                continue
        last = event
    return translated


def _empty_stored_event(parent: int | None, adapter: str | None) -> dict[str, Any]:
    return {
        "type": "BlockStored",
        "block_hashes": [],
        "parent_block_hash": parent,
        "token_ids": [],
        "block_size": PAGE_TOKENS,
        "lora_id": None,
        "medium": _MEDIUM,
        "lora_name": adapter,
        "extra_keys": [],
        "group_idx": 0,
    }


def _default_replay_endpoint(endpoint: str) -> str:
    """The replay endpoint when --kv-events-replay is not given: the next port, or PATH-replay."""
    if endpoint.startswith(">"):
        return "none"
    if endpoint.startswith("ipc://"):
        return f"{endpoint}-replay"
    return re.sub(r"\d+$", lambda port: str(int(port[0]) and int(port[0]) + 1), endpoint)


def _bind_or_connect(socket: zmq.Socket[Any], endpoint: str, flag: str) -> str:
    """Binds, or connects if the endpoint starts with `>`. Returns the address."""
    address = endpoint.removeprefix(">")
    if not address.startswith("ipc://"):
        found = re.fullmatch(r"(?:tcp://)?(?:([^/]*):)?(\d{1,5})", address)
        if not found or int(found[2]) > 65535:
            raise SetupError(f"{flag} takes PORT, tcp://HOST:PORT or ipc://PATH, not {endpoint!r}")
        host = "127.0.0.1" if found[1] in (None, "", "localhost") else found[1]
        host = host.strip("[]")
        address = zmq_endpoint(host, int(found[2]))
        socket.ipv6 = family_of(host) == AF_INET6
    try:
        if endpoint.startswith(">"):
            socket.connect(address)
        else:
            socket.bind(address)
            address = socket.getsockopt_string(zmq.LAST_ENDPOINT)
    except zmq.ZMQError as error:
        raise SetupError(f"{flag} cannot use {address}: {zmq.strerror(error.errno or 0)}") from None
    if not address.startswith(_PRIVATE):
        log.warning("KV events show prompts' token ids at %s, with no key", address)
    return address
