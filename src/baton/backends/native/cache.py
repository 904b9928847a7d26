"""Packed weights on disk, written once and mapped by every worker on a NUMA node.

A file holds each packed tensor in turn, aligned to a cache line, and ends with a SHA-256 of their
content. Its name carries the format version and a key of the source files, so a file that is stale
or of another version is never opened: the weights are packed again from their source.
"""

import contextlib
import hashlib
import mmap
import os
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.backends.native.packing import Packed
from baton.backends.ops import Checkpoint
from baton.protocol.errors import SetupError

FORMAT_VERSION = 1
_DIGEST_BYTES = 32
_HUGE_PAGE = 2 << 20


class PackedWeights(NamedTuple):
    tensors: dict[Packed, NDArray[Any]]
    digest: str  # of the content, so it is the same on every host


def load(
    checkpoint: Checkpoint, tensors: Sequence[Packed], cache_dir: Path, node: int
) -> PackedWeights:
    offsets = [0, *accumulate(tensor.nbytes + -tensor.nbytes % 64 for tensor in tensors)]
    size = offsets[-1] + _DIGEST_BYTES
    # The kernel keeps one copy of a file in memory, so each node needs a file of its own.
    family = f"{_short_hash(checkpoint.name + repr(tensors))}-node{node}"
    path = cache_dir / f"{family}-{_short_hash(checkpoint.stamp)}.v{FORMAT_VERSION}.weights"
    try:
        if not _is_whole(path, size):
            from filelock import FileLock  # slow to import, and a second start does not need it

            cache_dir.mkdir(parents=True, exist_ok=True)
            with FileLock(cache_dir / f"{family}.lock"):
                if not _is_whole(path, size):
                    for stale in cache_dir.glob(f"{family}-*"):
                        stale.unlink()
                    _write(path, checkpoint, tensors, offsets)
        data = _map(path)
    except OSError as error:
        raise SetupError(
            f"cannot keep {size / 1e9:.1f} GB of packed weights in {cache_dir}: "
            f"{error.strerror}. Choose another folder with --cache-dir."
        ) from error
    return PackedWeights(
        {t: t.view(data[at : at + t.nbytes]) for t, at in zip(tensors, offsets, strict=False)},
        data[-_DIGEST_BYTES:].tobytes().hex(),
    )


def _short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _is_whole(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def _write(
    path: Path, checkpoint: Checkpoint, tensors: Sequence[Packed], offsets: list[int]
) -> None:
    partial = path.with_suffix(".partial")
    digest = hashlib.sha256()
    try:
        with partial.open("wb") as file:
            for tensor, start in zip(tensors, offsets, strict=False):
                for offset, piece in tensor.pack(checkpoint):
                    digest.update(piece.data)
                    file.seek(start + offset)
                    file.write(piece.data)
            file.seek(offsets[-1])
            file.write(digest.digest())
            file.flush()
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):
                # Writing left it in small pages. Dropped, it can come back in huge ones.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _map(path: Path) -> NDArray[np.uint8]:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    data = np.frombuffer(mapping, np.uint8)
    data[::_HUGE_PAGE].sum()  # reads it in now, in order, rather than in the first request
    return data
