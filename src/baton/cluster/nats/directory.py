"""Discovery on NATS: a record for each frontend and worker, in a bucket whose keys expire.

- Records are hints. Their writers renew them, so a broker that restarts empty fills up again.
- The broker does not announce an expiry, so each reader expires records itself. The reader's clock
  for that restarts on reconnecting, since an outage says nothing about a writer.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from nats.aio.client import Client
from nats.errors import ConnectionClosedError
from nats.js.api import StorageType
from nats.js.errors import BucketNotFoundError

from baton.cluster.nats.connection import FAULTS, REPLY_SECONDS
from baton.cluster.nats.records import RecordError, Seal, WorkerRecord
from baton.protocol.joining import FrontendAddress

log = logging.getLogger(__name__)

Record = FrontendAddress | WorkerRecord
RECORD_SECONDS = 6.0
_RENEW_SECONDS = RECORD_SECONDS / 3
_FAREWELL_SECONDS = 0.3
_MAX_BYTES = 16 << 20  # of the broker's memory; a record is a few hundred bytes


class Directory:
    """`own` returns this process's records. `changed` is called when others' may have changed."""

    def __init__(
        self, seal: Seal, own: Callable[[], list[Record]], changed: Callable[[], None]
    ) -> None:
        self.frontends: dict[str, FrontendAddress] = {}  # all five tables are by the bucket's key
        self.workers: dict[str, WorkerRecord] = {}
        self.rejected: dict[str, str] = {}  # rejected records, each with its mismatch
        self._heard: dict[str, float] = {}  # when each record was last written
        self._announced: dict[str, Record] = {}
        self._name = f"baton_{seal.namespace}"
        self._seal = seal
        self._own = own
        self._changed = changed
        self._stale = asyncio.Event()

    def renew(self) -> None:
        """Announces this process's records at once, because they have changed."""
        self._stale.set()

    async def open(self, client: Client, *, workers: bool) -> None:
        """Opens the bucket, and reads the frontends' records; with `workers`, the workers' too."""
        js, keys = client.jetstream(timeout=REPLY_SECONDS), ">" if workers else "frontends.*"
        try:
            self._bucket = await js.key_value(self._name)
        except BucketNotFoundError:
            self._bucket = await js.create_key_value(
                bucket=self._name,
                ttl=RECORD_SECONDS,
                storage=StorageType.MEMORY,
                max_bytes=_MAX_BYTES,
            )
        self._heard = dict.fromkeys(self._heard, time.monotonic())
        # Subscribe directly: a watcher would stop if the bucket were lost and then created again.
        self._writes = await client.subscribe(f"$KV.{self._name}.{keys}")
        watcher = await self._bucket.watch(keys)
        async with asyncio.timeout(REPLY_SECONDS):
            while entry := await anext(watcher):
                self._read(entry.key, entry.value)
        await watcher.stop()  # type: ignore[no-untyped-call]

    async def follow(self) -> None:
        async for write in self._writes.messages:
            if self._read(write.subject.removeprefix(f"$KV.{self._name}."), write.data):
                self._changed()
        raise ConnectionClosedError

    async def announce(self, done: Callable[[], None]) -> None:
        """Keeps this process's records in the bucket. Calls `done` after each round of writes."""
        due = 0.0
        while True:
            self._stale.clear()
            former, self._announced = (
                self._announced,
                {_key(record): record for record in self._own()},
            )
            if is_due := time.monotonic() >= due:
                due = time.monotonic() + _RENEW_SECONDS
            await asyncio.gather(
                *map(self._bucket.delete, former.keys() - self._announced.keys()),
                *(
                    self._bucket.put(key, self._seal.close(key, record))
                    for key, record in self._announced.items()
                    if is_due or former.get(key) != record
                ),
            )
            self._expire()
            done()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(due - time.monotonic()):
                    await self._stale.wait()

    async def withdraw(self) -> None:
        """Deletes this process's records, so that others need not wait for them to expire."""
        with contextlib.suppress(*FAULTS):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                await asyncio.gather(*map(self._bucket.delete, self._announced))

    def _read(self, key: str, value: bytes | None) -> bool:
        """Takes in one write to the bucket. Returns whether it changed anything."""
        known = self.frontends.get(key) or self.workers.get(key) or self.rejected.get(key)
        if not value:
            self._forget(key)
            return known is not None
        self._heard[key] = time.monotonic()
        try:
            if key.startswith("frontends."):
                self.frontends[key] = self._seal.open(key, value, FrontendAddress)
                return self.frontends[key] != known
            self.workers[key] = self._seal.open(key, value, WorkerRecord)
            return self.workers[key] != known
        except RecordError as error:
            if key not in self.rejected:
                log.warning("ignoring %r on the broker: it has %s", key, error)
            self.rejected[key] = str(error)
            return False

    def _expire(self) -> None:
        oldest = time.monotonic() - RECORD_SECONDS
        for key in [key for key, heard in self._heard.items() if heard < oldest]:
            self._forget(key)
        self._changed()

    def _forget(self, key: str) -> None:
        for table in (self.frontends, self.workers, self.rejected, self._heard):
            table.pop(key, None)


def _key(record: Record) -> str:
    if isinstance(record, FrontendAddress):
        return f"frontends.{record.name}"
    return f"workers.{record.endpoint.incarnation}"
