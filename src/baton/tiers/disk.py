"""The tier on disk, which any number of processes may share.

Format 1 is a folder `baton-kv-v1`, with a file for each block (blocks.py) and an index (index.py).
A block's name is its 16-byte namespace and then its key.

- A read uses only the block's file, and trusts only its checksum. It takes no lock.
- Everything else holds an exclusive lock on the folder.
- A block is in the index before its file is written, and until its file is deleted. So a crash
  leaves no file uncounted. An entry without a whole file is removed when a read of it fails.
- An index that is missing or damaged is made again from the files.
- Only files with this format's names are ever deleted.
"""

import contextlib
import fcntl
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from baton.tiers.blocks import (
    block_files,
    cost,
    file_name,
    list_blocks,
    prefetch_block,
    read_block,
    write_block,
)
from baton.tiers.folder import SUBFOLDER, open_subfolder
from baton.tiers.index import Index, Position
from baton.tiers.tier import Changes

NAMESPACE_BYTES = 16
_INDEX = "index.sqlite"
_CLEARING = "clearing"  # while this file exists, the blocks are to be deleted
# The tier leaves this much of its file system free, or this share if that is less.
_SPARE_BYTES, _SPARE_SHARE = 1 << 30, 0.02
_LISTED_KEYS = 10_000  # at a time, so that neither the folder nor the worker is locked for long
# With these errors the index may well be intact.
_DISK_ERRORS = (
    *(sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN),
    *(sqlite3.SQLITE_READONLY, sqlite3.SQLITE_BUSY),
)


class DiskTier:
    """Implements `Tier`. It sees one namespace's blocks, and bounds and clears those of all."""

    def __init__(
        self, folder: Path, capacity_bytes: int, namespace: bytes, warn: Callable[[str], None]
    ) -> None:
        """Touches no file."""
        self.capacity_bytes, self.used_bytes = capacity_bytes, 0
        self._folder, self._namespace, self._warn = folder, namespace, warn
        self._subfolder = folder / SUBFOLDER
        self._index: Index | None = None
        self._reported: Position | None = None  # the changes up to here
        self._listed: bytes | None = None  # the last name so far, while the keys are being listed

    def expect(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            prefetch_block(self._subfolder, self._namespace + key)

    def read(self, key: bytes, target: memoryview) -> bool:
        return read_block(self._subfolder, self._namespace + key, target)

    def write(self, blocks: Sequence[tuple[bytes, memoryview]]) -> None:
        named = {self._namespace + key: data for key, data in blocks}
        with self._opened() as (folder, index):
            room = self._room(folder, index)
            new = {name: data for name, data in named.items() if index.add(name, cost(len(data)))}
            index.touch(list(reversed(named)))
            for name in _evict(folder, index, room):
                new.pop(name, None)
            index.connection.commit()
            try:
                for name in list(new):
                    write_block(folder, name, new[name])
                    del new[name]
            except OSError:
                _remove(folder, index, list(new))
                index.connection.commit()
                raise

    def touch(self, keys: Sequence[bytes]) -> None:
        with self._opened() as (_, index):
            index.touch([self._namespace + key for key in keys])

    def remove(self, keys: Sequence[bytes]) -> None:
        with self._opened() as (folder, index):
            _remove(folder, index, [self._namespace + key for key in keys])

    def clear(self) -> None:
        with open_subfolder(self._folder) as folder:
            # Marked before waiting for the lock, so that a process which ends now is still obeyed.
            os.close(os.open(_CLEARING, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=folder))
        with self._opened() as (folder, _):  # which does the deleting
            os.fsync(folder)  # or a power cut could bring the blocks back

    def changes(self) -> Changes:
        with self._opened() as (folder, index):
            if not self._reported:  # the bound may be lower than at the last start
                _evict(folder, index, self.capacity_bytes)
            self.used_bytes, position = index.total_bytes, index.position()
            changed = index.changes_between(self._reported, position) if self._reported else None
            cleared = changed is None and self._reported is not None
            listed = self._namespace if changed is None else self._listed
            names = []
            if listed:
                names = index.names(listed, self._namespace + b"\xff" * 33, _LISTED_KEYS)
        self._reported, self._listed = position, names[-1] if len(names) == _LISTED_KEYS else None
        ours = {
            name[NAMESPACE_BYTES:]: is_stored
            for name, is_stored in ((changed or {}) | dict.fromkeys(names, True)).items()
            if name.startswith(self._namespace)
        }
        return Changes.of(ours)._replace(cleared=cleared, has_more=self._listed is not None)

    def close(self) -> None:
        if self._index:
            self._index.connection.close()
            self._index = None

    def _room(self, folder: int, index: Index) -> int:
        """The bound, or less if the file system would be full before that."""
        disk = os.fstatvfs(folder)
        spare = min(_SPARE_BYTES, int(_SPARE_SHARE * disk.f_blocks * disk.f_frsize))
        room = index.total_bytes + disk.f_bavail * disk.f_frsize - spare
        if room >= self.capacity_bytes or not disk.f_blocks:  # some file systems state no size
            return self.capacity_bytes
        self._warn("its file system has less room than --kv-cache-gb, so less is kept")
        return room

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[int, Index]]:
        """Locks the folder, which may have been deleted or replaced since the last time."""
        with open_subfolder(self._folder) as folder:
            fcntl.flock(folder, fcntl.LOCK_EX)
            if os.access(_CLEARING, os.F_OK, dir_fd=folder):
                _delete_index(folder)
                _delete(folder, (entry.name for entry in block_files(folder)))
                _delete(folder, [_CLEARING])
            try:
                if not (self._index and self._index.is_current):
                    self.close()
                    self._index = Index(self._subfolder / _INDEX, list_blocks(folder))
                with self._index.connection:
                    self._index.connection.execute("BEGIN")  # or each query would be a transaction
                    yield folder, self._index
            except (sqlite3.Error, TypeError, ValueError) as error:  # as from a garbled row
                self.close()
                if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _DISK_ERRORS:
                    _delete_index(folder)
                raise OSError(f"its index failed: {error}") from error


def _evict(folder: int, index: Index, room: int) -> list[bytes]:
    _remove(folder, index, names := index.least_used(index.total_bytes - room))
    return names


def _remove(folder: int, index: Index, names: list[bytes]) -> None:
    _delete(folder, map(file_name, names))
    index.remove(names)


def _delete_index(folder: int) -> None:
    _delete(folder, [_INDEX, f"{_INDEX}-journal"])


def _delete(folder: int, files: Iterable[str]) -> None:
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(file, dir_fd=folder)
