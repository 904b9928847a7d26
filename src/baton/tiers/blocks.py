"""A block's file in the disk tier.

The file is NAME.kv, with the block's name in hex. It has the block's pages, then the 128-bit XXH3
of the name and the pages, and then any padding. It is not synced: the checksum shows what is torn.
"""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

_FILE_NAME = re.compile(r"[0-9a-f]{96}\.kv")
_CHECKSUM_BYTES = 16
_SECTOR_BYTES = 4096
_ENTRY_BYTES = 512  # what a block takes in the index and the directory, with room to spare
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


def file_name(name: bytes) -> str:
    return f"{bytes.hex(name)}.kv"


def cost(block_bytes: int) -> int:
    """What a block takes of the folder's bound."""
    return _whole_sectors(block_bytes + _CHECKSUM_BYTES) + _ENTRY_BYTES


def write_block(folder: int, name: bytes, data: memoryview) -> None:
    """Bypasses the page cache, which takes less CPU time and pushes no weights out of memory."""
    split = len(data) - len(data) % _SECTOR_BYTES
    parts = [data[:split], _aligned(bytes(data[split:]) + _checksum(name, data))]
    try:
        _write(folder, name, parts, _CREATE | getattr(os, "O_DIRECT", 0))
    except OSError as error:
        if error.errno != errno.EINVAL:  # the file system, or the data's address, rules it out
            raise
        _write(folder, name, parts, _CREATE)


def _aligned(data: bytes) -> memoryview:
    """A copy that starts and ends on a sector's boundary, as a direct write needs."""
    size = _whole_sectors(len(data))
    room = np.zeros(size + _SECTOR_BYTES, np.uint8)
    copy = room.data[-room.ctypes.data % _SECTOR_BYTES :][:size]
    copy[: len(data)] = data
    return copy


def _write(folder: int, name: bytes, parts: list[memoryview], flags: int) -> None:
    descriptor = os.open(file_name(name), flags, 0o600, dir_fd=folder)
    try:
        if os.writev(descriptor, parts) < sum(map(len, parts)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    finally:
        os.close(descriptor)


def prefetch_block(folder: Path, name: bytes) -> None:
    """Has the system start to read the file. macOS has no such call."""
    with (
        contextlib.suppress(OSError, AttributeError),
        (folder / file_name(name)).open("rb", 0) as f,
    ):
        os.posix_fadvise(f.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)


def read_block(folder: Path, name: bytes, target: memoryview) -> bool:
    """False if there is no such block."""
    stated = bytearray(_CHECKSUM_BYTES)
    try:
        with (folder / file_name(name)).open("rb", 0) as file:
            if os.fstat(file.fileno()).st_uid != os.geteuid():
                raise PermissionError("a block belongs to another account")
            size = os.readv(file.fileno(), [target, stated])
    except FileNotFoundError:
        return False
    if size != len(target) + _CHECKSUM_BYTES or stated != _checksum(name, target):
        raise OSError(errno.EBADMSG, "a block is damaged")
    return True


def block_files(folder: int) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if _FILE_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                yield entry


def list_blocks(folder: int) -> Iterator[tuple[bytes, int, int]]:
    """Each block's name, cost and time of writing."""
    for entry in block_files(folder):
        name, status = bytes.fromhex(entry.name.removesuffix(".kv")), entry.stat()
        yield name, _whole_sectors(status.st_size) + _ENTRY_BYTES, int(status.st_mtime)


def _checksum(name: bytes, data: memoryview) -> bytes:
    checksum = xxhash.xxh3_128(name)
    checksum.update(data)
    return checksum.digest()


def _whole_sectors(size: int) -> int:
    return size + -size % _SECTOR_BYTES
