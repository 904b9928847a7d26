"""Follows one rank's KV events, and asks for a replay of those that it missed."""

import asyncio
import logging
from collections.abc import Callable
from socket import AF_INET6
from typing import Any

import msgspec
import zmq
import zmq.asyncio
from msgspec import Struct

from baton.addresses import family_of

log = logging.getLogger(__name__)

Hash = int | bytes
_REPLAY_SECONDS = 2.0


class BlockStored(Struct, tag=True):
    block_hashes: list[Hash]
    parent_block_hash: Hash | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None


class BlockRemoved(Struct, tag=True):
    block_hashes: list[Hash]
    medium: str | None = None
    group_idx: int | None = None


class AllBlocksCleared(Struct, tag=True):
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared
_KINDS: dict[str, type[Event]] = {
    kind.__name__: kind for kind in (BlockStored, BlockRemoved, AllBlocksCleared)
}


def read_batch(payload: bytes) -> list[Event]:
    """An event is a map, or in older releases an array that starts with its type."""
    events = []
    for given in msgspec.msgpack.decode(payload)[1]:
        if kind := _KINDS.get(given["type"] if isinstance(given, dict) else given[0]):
            if not isinstance(given, dict):
                given = dict(zip(kind.__struct_fields__, given[1:], strict=False))
            events.append(msgspec.convert(given, kind))
    return events


class Subscriber:
    def __init__(self, endpoint: str, replay: str | None, *, binds: bool) -> None:
        self._replay = replay
        self._next = 0
        self._replay_is_ipv6 = _is_ipv6(replay or "")
        self._socket = _socket(zmq.SUB, ipv6=_is_ipv6(endpoint))
        self._socket.subscribe(b"")
        (self._socket.bind if binds else self._socket.connect)(endpoint)

    async def follow(self, tell: Callable[[list[Event]], None]) -> None:
        """Passes each batch of events to `tell`. A gap that no replay fills clears the cache."""
        try:
            await self._catch_up(tell)
            while True:
                *_, number, payload = await self._socket.recv_multipart()
                if int.from_bytes(number) > self._next:
                    await self._catch_up(tell)
                self._take(int.from_bytes(number), payload, tell)
        finally:
            self._socket.close()

    def _take(self, number: int, payload: bytes, tell: Callable[[list[Event]], None]) -> None:
        if number < self._next:
            return
        missed, self._next = number > self._next, number + 1
        try:
            events = read_batch(payload)
        except (msgspec.DecodeError, LookupError, TypeError) as error:
            log.warning("a batch of vLLM's KV events cannot be read: %s", error)
            events, missed = [], True
        tell([AllBlocksCleared(), *events] if missed else events)

    async def _catch_up(self, tell: Callable[[list[Event]], None]) -> None:
        if not self._replay:
            return
        with _socket(zmq.DEALER, ipv6=self._replay_is_ipv6) as asker:
            asker.connect(self._replay)
            await asker.send_multipart([b"", self._next.to_bytes(8)])
            while await asker.poll(1000 * _REPLAY_SECONDS):
                *_, number, payload = await asker.recv_multipart()
                if int.from_bytes(number, signed=True) < 0:
                    return
                self._take(int.from_bytes(number), payload, tell)
                await asyncio.sleep(0)  # a receive that is ready does not yield


def _is_ipv6(endpoint: str) -> bool:
    host = endpoint.removeprefix("tcp://").rpartition(":")[0].strip("[]")
    return endpoint.startswith("tcp://") and family_of(host) == AF_INET6


def _socket(kind: int, *, ipv6: bool) -> zmq.asyncio.Socket:
    socket = zmq.asyncio.Context.instance().socket(kind)
    socket.linger = socket.rcvhwm = 0
    socket.ipv6 = ipv6
    return socket
