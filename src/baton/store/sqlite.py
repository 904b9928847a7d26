"""A `Store` in a SQLite file, which the processes of one host can share.

One thread makes every call, in order. A file that is damaged, or is not ours, is left as it is.
"""

import asyncio
import contextlib
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import msgspec
from filelock import FileLock
from msgspec.structs import replace

from baton.errors import SetupError
from baton.store.base import (
    EXPIRY_BATCH,
    FORMAT_VERSION,
    Head,
    Limits,
    StoreError,
    choose_victim,
    newer_format,
)

T = TypeVar("T")

FILE_NAME = "responses.sqlite3"
_APPLICATION_ID = int.from_bytes(b"BATR")
_LOCK_SECONDS = 10.0  # how long to wait for another process's transaction
_MAX_CALLS = 8192  # that wait for the thread; each write holds its parts in memory
_FAULTS = (sqlite3.Error, OSError, msgspec.DecodeError)
_MAY_GO = "lease IS NULL AND children = 0"
_SCHEMA = f"""
BEGIN;
CREATE TABLE heads (
    id TEXT PRIMARY KEY, owner TEXT, previous TEXT, used REAL, size INTEGER, lease REAL, head BLOB,
    children INTEGER DEFAULT 0
);
CREATE TABLE parts (id TEXT, name TEXT, data BLOB, PRIMARY KEY (id, name));
CREATE TABLE usage (owner TEXT PRIMARY KEY, size INTEGER);
CREATE INDEX by_owner ON heads (owner, used) WHERE {_MAY_GO};
CREATE INDEX by_use ON heads (used) WHERE {_MAY_GO};
CREATE INDEX by_lease ON heads (lease) WHERE lease IS NOT NULL;
CREATE TRIGGER added AFTER INSERT ON heads BEGIN
    INSERT INTO usage VALUES (new.owner, new.size)
        ON CONFLICT (owner) DO UPDATE SET size = size + new.size;
    UPDATE heads SET children = children + 1 WHERE id = new.previous;
END;
CREATE TRIGGER grown AFTER UPDATE OF size ON heads BEGIN
    UPDATE usage SET size = size + new.size - old.size WHERE owner = new.owner;
END;
CREATE TRIGGER removed AFTER DELETE ON heads BEGIN
    UPDATE usage SET size = size - old.size WHERE owner = old.owner;
    DELETE FROM usage WHERE owner = old.owner AND size = 0;
    UPDATE heads SET children = children - 1 WHERE id = old.previous;
    DELETE FROM parts WHERE id = old.id;
END;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_PUT = """
INSERT INTO heads (id, owner, previous, used, size, lease, head) VALUES (?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (id) DO UPDATE
SET used = excluded.used, size = excluded.size, lease = excluded.lease, head = excluded.head
"""
_decode = msgspec.json.Decoder(Head).decode


class SqliteStore:
    def __init__(self, folder: Path, limits: Limits) -> None:
        self._path = folder.absolute() / FILE_NAME
        self._limits = limits
        self._thread = ThreadPoolExecutor(1, "baton-store")
        self._db = sqlite3.connect(":memory:", check_same_thread=False)  # until `open`
        self._calls = 0

    async def open(self, contents: Iterable[tuple[Head, Mapping[str, bytes]]] = ()) -> None:
        """Adds `contents`, oldest first. Calls that are made meanwhile wait their turn."""

        def open_and_fill() -> None:
            self._connect()
            with self._transaction(durable=False):
                for head, parts in contents:
                    self._put(head, parts)

        try:
            await asyncio.wrap_future(self._thread.submit(open_and_fill))
        except _FAULTS as error:
            is_damaged = type(error) is sqlite3.DatabaseError
            advice = "; it is damaged, so restore it, or move it away to start empty" * is_damaged
            raise SetupError(f"cannot open {self._path}: {error}{advice}") from None

    async def get(self, id: str) -> Head | None:
        return await self._run(lambda: self._get(id))

    async def chain(self, id: str) -> list[Head]:
        def walk() -> list[Head]:
            heads: list[Head] = []
            while head := self._get(heads[-1].previous or "" if heads else id):
                heads.append(head)
            return heads

        return await self._run(walk)

    async def read(self, parts: Sequence[tuple[str, str]]) -> list[bytes | None]:
        def one(part: tuple[str, str]) -> bytes | None:
            rows = self._db.execute("SELECT data FROM parts WHERE id = ? AND name = ?", part)
            return next((data for (data,) in rows.fetchall()), None)

        return await self._run(lambda: list(map(one, parts)))

    async def write(
        self, head: Head, parts: Mapping[str, bytes] = {}, *, durable: bool = True
    ) -> Head | None:
        def oldest(owner: str) -> Head | None:
            found = self._select(f"owner = ? AND {_MAY_GO} ORDER BY used LIMIT 1", owner)
            return found[0] if found else None

        def write() -> Head | None:
            with self._transaction(durable=durable):
                old = self._get(head.id)
                if head.revision != (old.revision if old else 0):
                    return None
                growth = head.size - (old.size if old else 0)
                while victim := choose_victim(head, growth, self._usage(), oldest, self._limits):
                    self._remove(victim.id)
                self._put(written := replace(head, revision=head.revision + 1), parts)
                return written

        return await self._run(write)

    async def delete(self, id: str) -> None:
        def delete() -> None:
            with self._transaction(durable=True):
                self._remove(id)

        await self._run(delete)

    async def lapsed(self, now: float) -> list[Head]:
        return await self._run(lambda: self._select("lease <= ?", now))

    async def expire(self, now: float) -> None:
        def due() -> list[Head]:
            return self._select(f"used < ? AND {_MAY_GO} LIMIT 1", now - self._limits.seconds)

        def expire() -> None:
            if due():  # an idle server takes no write lock
                with self._transaction(durable=False):
                    for _ in range(EXPIRY_BATCH):
                        if not (found := due()):
                            break
                        self._remove(found[0].id)

        await self._run(expire)

    async def close(self) -> None:
        await self._run(lambda: self._db.close())
        self._thread.shutdown(wait=False)

    async def _run(self, work: Callable[[], T]) -> T:
        if self._calls >= _MAX_CALLS:
            raise StoreError(f"is too slow: {_MAX_CALLS} calls are waiting for it")
        self._calls += 1
        try:
            return await asyncio.wrap_future(self._thread.submit(work))
        except _FAULTS as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                raise StoreError("has a full disk", status=507, code="store_full") from error
            raise StoreError(f"has failed: {error}") from error
        finally:
            self._calls -= 1

    def _connect(self) -> None:
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(f"{self._path}.lock", _LOCK_SECONDS, 0o600):
            with contextlib.suppress(FileExistsError):
                self._path.touch(0o600, exist_ok=False)  # SQLite gives its other files this mode
            is_new = self._inspect()
            self._db.close()
            self._db = sqlite3.connect(self._path, _LOCK_SECONDS, isolation_level=None)
            self._db.execute("PRAGMA journal_mode = WAL").fetchall()
            self._db.execute("PRAGMA secure_delete = ON").fetchall()
            self._db.execute(f"PRAGMA journal_size_limit = {16 << 20}").fetchall()
            if is_new:
                self._db.executescript(_SCHEMA)

    def _inspect(self) -> bool:
        """Checks the file without writing to it. Returns whether it is still empty."""
        uri = f"{self._path.as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, _LOCK_SECONDS, uri=True)) as db:
            [(application,)] = db.execute("PRAGMA application_id")
            [(version,)] = db.execute("PRAGMA user_version")
            [(tables,)] = db.execute("SELECT count(*) FROM sqlite_master")
        if tables and application != _APPLICATION_ID:
            raise SetupError(f"{self._path} is not a store of Baton's; choose another --state-dir")
        if tables and version != FORMAT_VERSION:
            raise SetupError(f"{self._path} {newer_format(version)}")
        return not tables

    @contextlib.contextmanager
    def _transaction(self, *, durable: bool) -> Iterator[None]:
        self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            [(version,)] = self._db.execute("PRAGMA user_version")
            if version != FORMAT_VERSION:  # a later release has converted the file since `open`
                raise StoreError(newer_format(version))
            yield

    def _select(self, condition: str, value: object) -> list[Head]:
        rows = self._db.execute(f"SELECT head FROM heads WHERE {condition}", [value]).fetchall()
        return [_decode(data) for (data,) in rows]

    def _get(self, id: str) -> Head | None:
        return next(iter(self._select("id = ?", id)), None)

    def _usage(self) -> dict[str, int]:
        return dict(self._db.execute("SELECT owner, size FROM usage"))

    def _put(self, head: Head, parts: Mapping[str, bytes]) -> None:
        columns = head.id, head.owner, head.previous, head.used, head.size, head.lease
        self._db.execute(_PUT, [*columns, msgspec.json.encode(head)])
        rows = ((head.id, name, data) for name, data in parts.items())
        self._db.executemany("INSERT OR REPLACE INTO parts VALUES (?, ?, ?)", rows)

    def _remove(self, id: str) -> None:
        self._db.execute("DELETE FROM heads WHERE id = ?", [id])
