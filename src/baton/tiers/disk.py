"""The tier on disk, which any number of processes may share.

Format 1 is a folder `baton-kv-v1`, with a file for each block and an index (index.py). A block's
name is its 16-byte namespace and then its key, and its file is NAME.kv, in hex. The file has the
block's pages, and then the 128-bit XXH3 of the name and the pages.

- A read uses only the block's file, and trusts only its checksum. It takes no lock.
- Everything else holds an exclusive lock on the folder.
- A block is in the index before its file is written, and until its file is deleted. So a crash
  leaves no file uncounted. An entry without a whole file is removed when a read of it fails.
- An index that is missing or damaged is made again from the files.
- Only files with this format's names are ever deleted.
"""

import contextlib
import errno
import fcntl
import os
import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import xxhash

from baton.tiers.folder import SUBFOLDER, open_subfolder
from baton.tiers.index import Index, Position
from baton.tiers.tier import Changes

NAMESPACE_BYTES = 16
_CHECKSUM_BYTES = 16
_BLOCK_FILE = re.compile(r"[0-9a-f]{96}\.kv")
_INDEX = "index.sqlite"
_CLEARING = "clearing"  # while this file exists, the blocks are to be deleted
_SECTOR_BYTES = 4096
_ENTRY_BYTES = 512  # what a block takes in the index and the directory, with room to spare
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
        self._reported: Position | None = None  # the changes up to here
        self._listed: bytes | None = None  # the last name so far, while the keys are being listed

    def read(self, key: bytes, target: memoryview) -> bool:
        name, stated = self._namespace + key, bytearray(_CHECKSUM_BYTES)
        try:
            with open(f"{self._folder}/{SUBFOLDER}/{name.hex()}.kv", "rb", buffering=0) as file:  # noqa: PTH123
                if os.fstat(file.fileno()).st_uid != os.geteuid():
                    raise PermissionError("a block belongs to another account")
                # One call moves at most 2 GB, which is far more than a block.
                size = os.readv(file.fileno(), [target, stated])
        except FileNotFoundError:
            return False
        if size != len(target) + _CHECKSUM_BYTES or stated != _checksum(name, target):
            raise OSError(errno.EBADMSG, "a block is damaged")
        return True

    def write(self, blocks: Sequence[tuple[bytes, memoryview]]) -> None:
        named = {self._namespace + key: data for key, data in blocks}
        with self._opened() as (folder, index):
            room = self._room(folder, index)
            new = {name: data for name, data in named.items() if index.add(name, _cost(len(data)))}
            index.touch(list(reversed(named)))
            for name in _evict(folder, index, room):
                new.pop(name, None)
            index.commit()
            try:
                for name in list(new):
                    _write_block(folder, name, new[name])
                    del new[name]
            finally:
                _remove(folder, index, list(new))
                index.commit()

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
        with self._opened():
            pass

    def changes(self) -> Changes:
        with self._opened() as (folder, index):
            if not self._reported:  # the bound may be lower than at the last start
                _evict(folder, index, self.capacity_bytes)
            self.used_bytes = index.total_bytes
            changed = index.changes_since(self._reported) if self._reported else None
            cleared = changed is None and self._reported is not None
            listed = self._namespace if changed is None else self._listed
            names = []
            if listed:
                names = index.names(listed, self._namespace + b"\xff" * 33, _LISTED_KEYS)
            position = index.position()
        self._reported, self._listed = position, names[-1] if len(names) == _LISTED_KEYS else None
        ours = {
            name[NAMESPACE_BYTES:]: is_stored
            for name, is_stored in ((changed or {}) | dict.fromkeys(names, True)).items()
            if name.startswith(self._namespace)
        }
        return Changes.of(ours)._replace(cleared=cleared, has_more=self._listed is not None)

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
        """Opens everything afresh, since the folder may have been deleted or replaced."""
        with open_subfolder(self._folder) as folder:
            fcntl.flock(folder, fcntl.LOCK_EX)
            if os.access(_CLEARING, os.F_OK, dir_fd=folder):
                _delete_index(folder)
                _delete(folder, (entry.name for entry in _block_files(folder)))
                _delete(folder, [_CLEARING])
            path = self._folder / SUBFOLDER / _INDEX
            try:
                with contextlib.closing(sqlite3.connect(path)) as connection, connection:
                    if (index := Index(connection)).is_new:
                        index.create(map(_describe, _block_files(folder)))
                    yield folder, index
            except (sqlite3.Error, TypeError, ValueError) as error:  # as from a garbled row
                if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _DISK_ERRORS:
                    _delete_index(folder)
                raise OSError(f"its index failed: {error}") from error


def _checksum(name: bytes, data: memoryview) -> bytes:
    checksum = xxhash.xxh3_128(name)
    checksum.update(data)
    return checksum.digest()


def _cost(block_bytes: int) -> int:
    """What a block takes of the bound."""
    size = block_bytes + _CHECKSUM_BYTES
    return size + -size % _SECTOR_BYTES + _ENTRY_BYTES


def _write_block(folder: int, name: bytes, data: memoryview) -> None:
    opener = partial(os.open, mode=0o600, dir_fd=folder)
    with open(f"{name.hex()}.kv", "wb", opener=opener) as file:
        file.write(data)
        file.write(_checksum(name, data))


def _block_files(folder: int) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if _BLOCK_FILE.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                yield entry


def _describe(entry: os.DirEntry[str]) -> tuple[bytes, int, int]:
    name, status = bytes.fromhex(entry.name.removesuffix(".kv")), entry.stat()
    return name, _cost(status.st_size - _CHECKSUM_BYTES), int(status.st_mtime)


def _evict(folder: int, index: Index, room: int) -> list[bytes]:
    _remove(folder, index, names := index.least_used(index.total_bytes - room))
    return names


def _remove(folder: int, index: Index, names: list[bytes]) -> None:
    _delete(folder, (f"{bytes.hex(name)}.kv" for name in names))
    index.remove(names)


def _delete_index(folder: int) -> None:
    _delete(folder, [_INDEX, f"{_INDEX}-journal"])


def _delete(folder: int, files: Iterable[str]) -> None:
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(file, dir_fd=folder)
