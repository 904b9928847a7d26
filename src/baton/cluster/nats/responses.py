"""A `Store` of responses in a JetStream stream, which every frontend of a cluster shares.

- A response has a subject for its head, and one for each chunk of each part. Parts are written
  first, so a head names only parts that exist. A head's revision is its sequence number.
- An empty head marks a response that is deleted, or not yet written. Whatever is still marked a
  minute later is purged, which also removes what a frontend left half done.
- Each frontend follows the heads into an `Index`, to choose what to evict and to adopt.
- Messages are encrypted with a key from the cluster token, so the broker reads no user's text.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Mapping, Sequence

import msgspec
from msgspec.structs import replace
from nacl.exceptions import CryptoError
from nacl.secret import Aead
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import JetStreamContext
from nats.js.api import Header, StorageType
from nats.js.errors import APIError, NotFoundError

from baton.cluster.nats.connection import FAULTS, REPLY_SECONDS, NatsConnection, cancel
from baton.errors import SetupError
from baton.protocol.credentials import derive
from baton.store.base import EXPIRY_BATCH, FORMAT_VERSION, Head, Limits, StoreError, newer_format
from baton.store.index import Index

log = logging.getLogger(__name__)

_DESCRIPTION = "Baton's stored responses, format "
_CHUNK_BYTES = 256 << 10  # or half of the broker's max_payload, if that is less
_PARALLEL_READS = 32
_MARK_SECONDS = 60.0
_CHECK_SECONDS = 5.0
_WRONG_SEQUENCE = 10071  # JetStream's code for a write whose expected revision is out of date


class NatsStore:
    def __init__(
        self, connection: NatsConnection, token: str, namespace: str, limits: Limits
    ) -> None:
        self._connection, self._limits = connection, limits
        self._cipher = Aead(derive(token, b"responses " + namespace.encode()))
        self._stream = f"baton_{namespace}_responses"
        self._prefix = f"baton.{namespace}.responses"
        self._index = Index()
        self._marks: dict[str, tuple[int, float]] = {}  # each empty head's revision, and when seen
        self._reads = asyncio.Semaphore(_PARALLEL_READS)
        self._ready = asyncio.Event()
        self._away_since: float | None = None  # when a call first found no session
        self._trouble = f"cannot reach the broker at {connection.address}"
        self._tasks: list[asyncio.Task[None]] = []

    async def get(self, id: str) -> Head | None:
        async with self._connected() as js:
            try:
                message = await js.get_msg(self._stream, subject=self._head_subject(id))
            except NotFoundError:
                self._index.remove(id)
                return None
        return self._note(id, message.seq or 0, message.data)

    async def chain(self, id: str) -> list[Head]:
        heads, head = [], await self.get(id)
        while head:
            heads.append(head)
            before = head.previous
            head = self._index.heads.get(before) or await self.get(before) if before else None
        return heads

    async def read(self, parts: Sequence[tuple[str, str]]) -> list[bytes | None]:
        async def one(id: str, name: str) -> bytes | None:
            chunks: list[bytes] = []
            with contextlib.suppress(NotFoundError):
                while not chunks or chunks[-1][0]:  # a chunk's first byte says whether more follow
                    subject = self._part_subject(id, name, len(chunks))
                    async with self._reads:
                        message = await js.get_msg(self._stream, subject=subject)
                    chunks.append(self._cipher.decrypt(message.data or b"", subject.encode()))
                return b"".join(chunk[1:] for chunk in chunks)
            return None

        async with self._connected() as js:
            return await asyncio.gather(*(one(*part) for part in parts))

    async def write(
        self, head: Head, parts: Mapping[str, bytes] = {}, *, durable: bool = True
    ) -> Head | None:
        async with self._connected() as js:
            while victim := self._index.victim(head, self._limits):
                await self._remove(victim.id, victim.revision)
            revision = head.revision or await self._publish_head(head.id, b"", 0)
            if not revision:
                return None
            for name, data in parts.items():
                for number, start in enumerate(range(0, len(data) or 1, self._chunk_bytes)):
                    end = start + self._chunk_bytes
                    subject = self._part_subject(head.id, name, number)
                    chunk = bytes([end < len(data)]) + data[start:end]
                    await js.publish(subject, self._cipher.encrypt(chunk, subject.encode()))
            sealed = self._cipher.encrypt(msgspec.json.encode(head), head.id.encode())
            if revision := await self._publish_head(head.id, sealed, revision):
                return replace(head, revision=revision)
            if parts:  # if the broker has lost the head, nothing else would ever remove them
                await self._remove(head.id, 0)
            return None

    async def delete(self, id: str) -> None:
        async with self._connected():
            await self._remove(id, None)

    async def lapsed(self, now: float) -> list[Head]:
        async with self._connected():
            return self._index.lapsed(now)

    async def expire(self, now: float) -> None:
        async with self._connected() as js:
            for _ in range(EXPIRY_BATCH):
                if not (head := self._index.unused_since(now - self._limits.seconds)):
                    break
                await self._remove(head.id, head.revision)
            due = [id for id, (_, seen) in self._marks.items() if seen < now - _MARK_SECONDS]
            for id in due[:EXPIRY_BATCH]:
                if not await self.get(id):
                    self._marks.pop(id, None)
                    await js.purge_stream(self._stream, subject=f"{self._prefix}.{id}.>")

    async def close(self) -> None:
        await cancel(self._tasks)

    @contextlib.asynccontextmanager
    async def _connected(self) -> AsyncIterator[JetStreamContext]:
        """Connects on first use, so a process that serves no responses keeps no index.

        Only the calls at the start of an outage wait for the broker. Later ones fail at once.
        """
        self._tasks = self._tasks or [asyncio.create_task(self._run())]
        if not self._ready.is_set():
            self._away_since = self._away_since or asyncio.get_running_loop().time()
            try:
                async with asyncio.timeout_at(self._away_since + REPLY_SECONDS):
                    await self._ready.wait()
            except TimeoutError:
                raise StoreError(self._trouble) from None
        try:
            yield self._js
        except (*FAULTS, CryptoError) as error:
            raise StoreError(f"has failed on the broker: {error or 'no answer'}") from error

    async def _run(self) -> None:
        """A refusal fails only the requests that need the store."""
        while True:
            try:
                await self._connection.run(self._session)
            except SetupError as error:
                if self._trouble != (trouble := f"is unusable: {error}"):
                    log.error("the store of responses %s", trouble)
                self._trouble = trouble
            await asyncio.sleep(_CHECK_SECONDS)

    async def _session(self, client: Client) -> None:
        self._js = js = client.jetstream(timeout=REPLY_SECONDS)
        self._chunk_bytes = min(_CHUNK_BYTES, client.max_payload // 2)
        last_sequence = await self._check_stream()
        self._index, self._marks, loaded = Index(), {}, asyncio.Event()

        async def heard(message: Msg) -> None:
            with contextlib.suppress(StoreError):  # it is another token's
                id = message.subject.split(".")[-2]
                self._note(id, message.metadata.sequence.stream, message.data)
            if not message.metadata.num_pending:
                loaded.set()

        heads = self._head_subject("*")
        following = await js.subscribe(heads, cb=heard, stream=self._stream, ordered_consumer=True)
        info = await following.consumer_info()
        if info.num_pending or (info.delivered and info.delivered.consumer_seq):
            with contextlib.suppress(TimeoutError):  # the index is a hint, and may fill later
                await asyncio.wait_for(loaded.wait(), REPLY_SECONDS / 2)
        self._connection.working()
        self._away_since = None
        self._ready.set()
        try:
            while True:
                await asyncio.sleep(_CHECK_SECONDS)
                before, last_sequence = last_sequence, await self._check_stream()
                if last_sequence < before:  # the stream was deleted, so start again
                    return
        finally:
            self._ready.clear()

    async def _check_stream(self) -> int:
        """Creates the stream if there is none. Returns its last sequence number."""
        try:
            info = await self._js.stream_info(self._stream)
        except NotFoundError:
            info = await self._js.add_stream(
                name=self._stream,
                description=f"{_DESCRIPTION}{FORMAT_VERSION}",
                subjects=[f"{self._prefix}.>"],
                storage=StorageType.FILE,
                max_msgs_per_subject=1,
            )
        version = (info.config.description or "unknown").removeprefix(_DESCRIPTION)
        if version != str(FORMAT_VERSION):
            raise SetupError(f"the stream {self._stream} {newer_format(version)}")
        return info.state.last_seq

    async def _publish_head(self, id: str, data: bytes, expected: int | None) -> int:
        """Returns the new revision, or 0 if the head's was not `expected`."""
        check = {Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: str(expected)}
        try:
            ack = await self._js.publish(
                self._head_subject(id), data, headers=None if expected is None else check
            )
        except APIError as error:
            if error.err_code != _WRONG_SEQUENCE:
                raise
            return 0
        self._note(id, ack.seq, data)
        return ack.seq

    async def _remove(self, id: str, revision: int | None) -> None:
        if await self._publish_head(id, b"", revision):
            await self._js.purge_stream(self._stream, subject=f"{self._prefix}.{id}.parts.>")
        else:
            await self.get(id)  # which brings the index up to date

    def _note(self, id: str, revision: int, data: bytes | None) -> Head | None:
        """Decodes a head, and puts it in the index unless a later one is known."""
        try:
            plain = self._cipher.decrypt(data, id.encode()) if data else None
        except CryptoError:
            raise StoreError("cannot read what was written with another cluster token") from None
        head = replace(msgspec.json.decode(plain, type=Head), revision=revision) if plain else None
        known = self._index.heads.get(id)
        if revision > (known.revision if known else self._marks.get(id, (0,))[0]):
            if head:
                self._marks.pop(id, None)
                self._index.put(head)
            else:
                self._marks[id] = revision, time.time()
                self._index.remove(id)
        return head

    def _head_subject(self, id: str) -> str:
        return f"{self._prefix}.{id}.head"

    def _part_subject(self, id: str, name: str, chunk: int) -> str:
        return f"{self._prefix}.{id}.parts.{name}.{chunk}"
