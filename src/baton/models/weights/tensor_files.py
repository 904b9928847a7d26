"""Records where each tensor of a safetensors file is, with a digest of all of its bytes.

If the file changes later, `WeightFile.find` raises an error, so the new bytes are never loaded.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import safetensors
import xxhash
from msgspec import Struct
from msgspec.structs import replace

from baton.errors import SetupError
from baton.model_files import read_json
from baton.progress import Progress

MANIFEST = "baton-snapshot.v1.json"
_BLOCK_BYTES = 1 << 20
_DIGEST_BYTES = 16
# NumPy has neither bf16 nor fp8, so those are read as their bits.
NUMPY_TYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "F8_E4M3": "u1"}
NUMPY_TYPES |= {"I8": "i1", "U8": "u1", "I32": "<i4", "I64": "<i8"}


class Stamp(NamedTuple):
    """What `stat` says of a file."""

    inode: int
    size: int
    written: int
    changed: int  # also moves when the file is renamed, unlinked or given other permissions

    def is_unwritten_since(self, earlier: "Stamp") -> bool:
        return self._replace(changed=earlier.changed) == earlier


def stamp_of(path: str | Path) -> Stamp | None:
    try:
        stat = Path(path).stat()
    except OSError:
        return None
    return Stamp(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


class Tensor(Struct, frozen=True):
    offset: int
    size: int
    dtype: str
    shape: tuple[int, ...]
    digest: bytes = b""

    @property
    def row_shape(self) -> tuple[int, ...]:
        """A vector's rows are single values. A stack of matrices has all of their rows."""
        return self.shape[1:][-1:]

    def repeats(self, pattern: bytes) -> bool:
        """Whether the tensor's bytes are this pattern over and over. It reads no file."""
        return self.digest == _digest_of_repeats(pattern, self.size)


def digest_of(content: bytes) -> bytes:
    return xxhash.xxh3_128_digest(content)


@functools.lru_cache(maxsize=64)
def _digest_of_repeats(pattern: bytes, size: int) -> bytes:
    return digest_of(pattern * (size // len(pattern)))


class WeightFile(Struct, frozen=True):
    paths: tuple[str, ...]  # ways to reach the file; the last is its own name
    stamp: Stamp
    tensors: dict[str, Tensor]

    def find(self) -> tuple[str, Stamp]:
        """Finds a path that holds the recorded tensors. A file with a new stamp is hashed again."""
        for path in self.paths:
            stamp = stamp_of(path)
            if stamp and stamp.size == self.stamp.size:
                recorded = b"".join(tensor.digest for tensor in self.tensors.values())
                if stamp == self.stamp or _digests(path, self.tensors) == recorded:
                    return path, stamp
        raise self.overwritten()

    def check_unwritten(self) -> None:
        """Raises if the file was written to. It compares only stamps, so it is quick."""
        if not any(s and s.is_unwritten_since(self.stamp) for s in map(stamp_of, self.paths)):
            raise self.overwritten()

    def overwritten(self) -> SetupError:
        return SetupError(
            f"{self.paths[-1]} has changed since the server started; "
            "restart the server to serve the new weights"
        )


class Manifest(Struct, frozen=True):
    """Marks a folder as a snapshot (see snapshot.py), and says where its weights are."""

    source: str  # the model's own folder
    files: list[WeightFile]  # empty if the snapshot has no weights


def read_manifest(folder: Path) -> Manifest | None:
    return read_json(folder / MANIFEST, Manifest) if (folder / MANIFEST).exists() else None


def scan(path: Path, cache_dir: Path | None = None) -> WeightFile:
    """Reads the whole file, unless `cache_dir` has its digests from an earlier start."""
    return _scan(path, stamp_of(path), cache_dir)


@functools.lru_cache(maxsize=1024)
def _scan(path: Path, stamp: Stamp | None, cache_dir: Path | None) -> WeightFile:
    return with_digests(path, stamp, read_header(path), cache_dir)


def with_digests(
    path: Path, stamp: Stamp | None, tensors: dict[str, Tensor], cache_dir: Path | None = None
) -> WeightFile:
    """Hashes the tensors that the file's header lists. `stamp` is from before that was read."""
    tensors = dict(tensors)
    digests = _cached_digests(path, tensors, cache_dir) if cache_dir else _digests(path, tensors)
    if not stamp or stamp != stamp_of(path):
        raise SetupError(f"{path} is being written; start again when it is complete")
    for number, (name, tensor) in enumerate(tensors.items()):
        digest = digests[number * _DIGEST_BYTES : (number + 1) * _DIGEST_BYTES]
        tensors[name] = replace(tensor, digest=digest)
    return WeightFile((str(path),), stamp, tensors)


def _cached_digests(path: Path, tensors: dict[str, Tensor], cache_dir: Path) -> bytes:
    """The cache's file holds the digests, and then a checksum of them and the source's stamp."""
    kept = cache_dir / "digests" / f"{xxhash.xxh3_64_hexdigest(os.fsencode(path))}.v1"
    stamp = repr(stamp_of(path)).encode()
    with contextlib.suppress(FileNotFoundError):
        content = kept.read_bytes()
        digests, checksum = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
        if xxhash.xxh3_128_digest(stamp + digests) == checksum:
            return digests
    digests = _digests(path, tensors)
    kept.parent.mkdir(0o700, exist_ok=True)
    kept.write_bytes(digests + xxhash.xxh3_128_digest(stamp + digests))
    return digests


def _digests(path: str | Path, tensors: dict[str, Tensor]) -> bytes:
    """The tensors' digests, concatenated."""
    progress = Progress(f"checking {path}", sum(tensor.size for tensor in tensors.values()))
    digests = []
    for tensor in tensors.values():
        digest = xxhash.xxh3_128()
        for block in _blocks(path, tensor, progress):
            digest.update(block)
        digests.append(digest.digest())
    return b"".join(digests)


def _blocks(path: str | Path, tensor: Tensor, progress: Progress) -> Iterator[bytes]:
    with Path(path).open("rb") as file:
        file.seek(tensor.offset)
        for start in range(0, tensor.size, _BLOCK_BYTES):
            yield (block := file.read(min(_BLOCK_BYTES, tensor.size - start)))
            progress.add(len(block))


def copy_tensors(chosen: list[tuple[WeightFile, str]], target: Path) -> WeightFile:
    """Writes these tensors, each given by its file and name, as one safetensors file."""
    header, size = {}, 0
    for file, name in chosen:
        tensor = file.tensors[name]
        offsets = size, size + tensor.size
        size += tensor.size
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
    encoded = msgspec.json.encode(header)
    encoded += b" " * (-len(encoded) % 8)  # so that the tensors are aligned
    progress = Progress(f"copying weights to {target.parent}", size)
    with target.open("wb") as output:
        output.write(len(encoded).to_bytes(8, "little") + encoded)
        for file, name in chosen:
            output.writelines(_blocks(file.paths[-1], file.tensors[name], progress))
    placed, stamp = read_header(target), stamp_of(target)
    assert stamp
    tensors = {n: replace(placed[n], digest=file.tensors[n].digest) for file, n in chosen}
    return WeightFile((str(target),), stamp, tensors)


def read_header(path: Path) -> dict[str, Tensor]:
    """Lists the tensors in file order, without digests. The safetensors library checks the file."""
    try:
        with path.open("rb") as file:
            if file.read(24) == b"version https://git-lfs.":
                raise SetupError(f"{path} is a git-lfs pointer, not weights; run `git lfs pull`")
            safetensors.safe_open(path, "numpy")
            file.seek(0)
            length = int.from_bytes(file.read(8), "little")
            header = msgspec.json.decode(file.read(length))
    except OSError as error:
        raise SetupError(f"cannot read weights from {path}: {error.strerror}") from error
    except safetensors.SafetensorError as error:
        raise SetupError(f"{path} is damaged or half downloaded ({error})") from error
    header.pop("__metadata__", None)
    tensors = {}
    for name, t in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        start, end = t["data_offsets"]
        tensors[name] = Tensor(8 + length + start, end - start, t["dtype"], tuple(t["shape"]))
    return tensors
