"""The disk tier's index: which blocks there are, in what order of use, and what has changed.

It is SQLite with a rollback journal, which survives a killed process. A write-ahead log would be
mapped into memory, where a failing disk would end the worker with SIGBUS. Nothing is synced, since
an index that a power cut has damaged is made again from the files.
"""

import os
import secrets
import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

# A worker that falls further behind than this lists the keys again.
_KEPT_CHANGES = 4096
_SETTINGS = ["synchronous = OFF", "journal_mode = PERSIST", "journal_size_limit = 262144"]
_TABLES = [
    "CREATE TABLE blocks (name BLOB PRIMARY KEY, size INTEGER, used INTEGER) WITHOUT ROWID",
    "CREATE INDEX by_use ON blocks (used)",
    "CREATE TABLE changes (number INTEGER PRIMARY KEY, name BLOB, stored INTEGER)",
    "CREATE TABLE summary (id TEXT, bytes INTEGER)",
]
_TRIGGERS = [
    f"""CREATE TRIGGER on_{event} AFTER {event} ON blocks BEGIN
        UPDATE summary SET bytes = bytes {sign} {row}.size;
        INSERT INTO changes VALUES (NULL, {row}.name, {int(sign == "+")});
        DELETE FROM changes WHERE number <= (SELECT max(number) FROM changes) - {_KEPT_CHANGES};
    END"""
    for event, row, sign in [("insert", "new", "+"), ("delete", "old", "-")]
]


class Position(NamedTuple):
    """A moment in an index's history."""

    index_id: str
    change: int


class Index:
    """The caller holds the folder's lock, and commits."""

    def __init__(self, path: Path, blocks: Iterable[tuple[bytes, int, int]]) -> None:
        """If there is no index yet, it is made from `blocks`: names, sizes and times of use."""
        self.connection = sqlite3.connect(f"{path.absolute().as_uri()}?nolock=1", uri=True)
        self._run, self._run_each = self.connection.execute, self.connection.executemany
        try:
            for setting in _SETTINGS:
                self._run(f"PRAGMA {setting}")
            if not self._run("PRAGMA user_version").fetchone()[0]:
                self._create(blocks)
            self._path, self._file = path, path.stat()
        except BaseException:
            self.connection.close()
            raise

    @property
    def is_current(self) -> bool:
        """False once its file has been deleted or replaced."""
        try:
            return os.path.samestat(self._file, self._path.stat())
        except FileNotFoundError:
            return False

    def _create(self, blocks: Iterable[tuple[bytes, int, int]]) -> None:
        self._run("BEGIN")
        for statement in _TABLES:
            self._run(statement)
        self._run_each("INSERT INTO blocks VALUES (?, ?, ?)", blocks)
        total = "INSERT INTO summary SELECT ?, coalesce(sum(size), 0) FROM blocks"
        self._run(total, [secrets.token_hex(8)])
        for statement in [*_TRIGGERS, "PRAGMA user_version = 1"]:
            self._run(statement)
        self.connection.commit()

    @property
    def total_bytes(self) -> int:
        [(total,)] = self._run("SELECT bytes FROM summary")
        return int(total)

    def add(self, name: bytes, size: int) -> bool:
        """False if it is there already. Call `touch` next."""
        row = "INSERT OR IGNORE INTO blocks VALUES (?, ?, 0)"
        return self._run(row, [name, size]).rowcount > 0

    def touch(self, names: Sequence[bytes]) -> None:
        """The last becomes the most recently used."""
        [(latest,)] = self._run("SELECT coalesce(max(used), 0) FROM blocks")
        uses = enumerate(names, latest + 1)
        self._run_each("UPDATE blocks SET used = ? WHERE name = ?", uses)

    def remove(self, names: Iterable[bytes]) -> None:
        self._run_each("DELETE FROM blocks WHERE name = ?", zip(names))

    def least_used(self, size: int) -> list[bytes]:
        """The blocks to evict to free `size` bytes."""
        names: list[bytes] = []
        rows = self._run("SELECT name, size FROM blocks ORDER BY used")
        while size > 0 and (row := rows.fetchone()):
            names.append(row[0])
            size -= row[1]
        rows.close()
        return names

    def names(self, after: bytes, before: bytes, count: int) -> list[bytes]:
        query = "SELECT name FROM blocks WHERE name > ? AND name < ? ORDER BY name LIMIT ?"
        return [name for (name,) in self._run(query, [after, before, count])]

    def position(self) -> Position:
        latest = "SELECT coalesce(max(number), 0) FROM changes"
        [row] = self._run(f"SELECT id, ({latest}) FROM summary")
        return Position(*row)

    def changes_between(self, position: Position, now: Position) -> dict[bytes, bool] | None:
        """Whether each name that has changed is now stored. None if that is no longer known."""
        if now.index_id != position.index_id:
            return None
        if not 0 <= now.change - position.change <= _KEPT_CHANGES:
            return None
        query = "SELECT name, stored FROM changes WHERE number > ? ORDER BY number"
        return dict(self._run(query, [position.change]))
