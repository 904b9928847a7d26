"""Packed weights on disk, written once and mapped by every worker on a NUMA node.

A file holds each packed tensor in turn, aligned to a cache line. It ends with a checksum: the
128-bit XXH3 of the source's digest and all the bytes before it. Each worker verifies that as it
maps the file, and packs the weights again if it fails. The file's name carries the format version
and the source's digest, so a file that is stale or of another version is never opened.
"""

import contextlib
import fcntl
import hashlib
import logging
import mmap
import os
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from baton.backends.native.packing import Packed
from baton.backends.ops import Checkpoint
from baton.errors import SetupError
from baton.progress import Progress

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
_DIGEST_BYTES = 16
_BLOCK_BYTES = 16 << 20


class PackedWeights(NamedTuple):
    tensors: dict[Packed, NDArray[Any]]
    digest: str  # covers only the content, so it is the same on every host


def load(
    checkpoint: Checkpoint, tensors: Sequence[Packed], cache_dir: Path, node: int
) -> PackedWeights:
    offsets = [0, *accumulate(tensor.nbytes + -tensor.nbytes % 64 for tensor in tensors)]
    size = offsets[-1] + _DIGEST_BYTES
    # The kernel keeps one copy of a file in memory, so each NUMA node needs a separate file.
    prefix = f"{_short_hash(checkpoint.name + repr(tensors))}-node{node}"
    path = cache_dir / f"{prefix}-{_suffix(checkpoint)}"
    try:
        if (data := _map_if_intact(path, size, checkpoint)) is None:
            from filelock import FileLock  # slow to import, and a second start does not need it

            cache_dir.mkdir(parents=True, exist_ok=True)
            with FileLock(cache_dir / f"{prefix}.lock"):
                # Another worker may have packed the file while this one waited.
                if (data := _map_if_intact(path, size, checkpoint)) is None:
                    if path.exists():
                        log.warning("%s is damaged, so the weights are packed again", path)
                    remove_unmapped(cache_dir.glob(f"{prefix}-*"))
                    for version in range(1, FORMAT_VERSION):
                        remove_unmapped(cache_dir.glob(f"*-node*.v{version}.weights"))
                    _write(path, checkpoint, tensors, offsets)
                    data = _map_if_intact(path, size, checkpoint)
        if data is None:
            raise OSError(0, "the file does not read back as it was written")
    except OSError as error:
        raise SetupError(
            f"cannot keep {size / 1e9:.1f} GB of packed weights in {cache_dir}: "
            f"{error.strerror}. Choose another folder with --cache-dir."
        ) from error
    return PackedWeights(
        {t: data[i : i + t.nbytes].view(t.dtype) for t, i in zip(tensors, offsets, strict=False)},
        data[-_DIGEST_BYTES:].tobytes().hex(),
    )


def files_of(checkpoint: Checkpoint, cache_dir: Path) -> list[Path]:
    """The checkpoint's packed copies, for any quantization and any NUMA node."""
    return list(cache_dir.glob(f"*-{_suffix(checkpoint)}"))


def is_packed(checkpoint: Checkpoint, cache_dir: Path) -> bool:
    """Whether an intact packed copy exists. It reads the whole copy."""
    paths = files_of(checkpoint, cache_dir)
    sizes = {path: size for path in paths if (size := path.stat().st_size) > _DIGEST_BYTES}
    return any(_map_if_intact(path, size, checkpoint) is not None for path, size in sizes.items())


def _suffix(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.digest[:32]}.v{FORMAT_VERSION}.weights"


def _short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def remove_unmapped(paths: Iterable[Path]) -> None:
    """A file that a worker has mapped stays, since that worker's replacement will need it."""
    for path in paths:
        with contextlib.suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


def _write(
    path: Path, checkpoint: Checkpoint, tensors: Sequence[Packed], offsets: list[int]
) -> None:
    partial = path.with_suffix(".partial")
    try:
        # Only this user may read the file, since the source weights may be private.
        partial.touch(0o600, exist_ok=False)
        with partial.open("r+b") as file:
            for tensor, start in zip(tensors, offsets, strict=False):
                for offset, piece in tensor.pack(checkpoint):
                    file.seek(start + offset)
                    file.write(piece.data)
            file.truncate(offsets[-1])
            file.seek(0)
            checksum = _checksum(
                iter(lambda: file.read(_BLOCK_BYTES), b""), offsets[-1], checkpoint
            )
            file.write(checksum)
            file.flush()
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):
                # Drop the file from the page cache, so that it can be read back into huge pages.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _map_if_intact(path: Path, size: int, checkpoint: Checkpoint) -> NDArray[np.uint8] | None:
    """The check also reads the file into memory, which the first request would otherwise do."""
    if not path.is_file() or path.stat().st_size != size:
        return None
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)  # held for as long as the mapping
        mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    data = np.frombuffer(mapping, np.uint8)
    body, stated = data[:-_DIGEST_BYTES].data, data[-_DIGEST_BYTES:].tobytes()
    blocks = (body[at : at + _BLOCK_BYTES] for at in range(0, len(body), _BLOCK_BYTES))
    return data if _checksum(blocks, len(body), checkpoint) == stated else None


def _checksum(blocks: Iterable[Any], size: int, checkpoint: Checkpoint) -> bytes:
    checksum = xxhash.xxh3_128(checkpoint.digest.encode())
    progress = Progress("checking the packed weights", size)
    for block in blocks:
        checksum.update(block)
        progress.add(len(block))
    return checksum.digest()
