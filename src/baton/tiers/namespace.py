"""Names everything besides its key that decides a block's bytes."""

import contextlib
import hashlib
from importlib import metadata
from pathlib import Path

import msgspec

from baton import _native
from baton.protocol.model import Fingerprint
from baton.tiers.disk import NAMESPACE_BYTES

_PACKAGE = Path(__file__).parent.parent
# The code that computes pages, lays them out and names them.
_SOURCES = (
    "backends/**/*.py",
    "models/**/*.py",
    "media/**/*.py",
    "protocol/page*.py",
    "protocol/cache_shape.py",
)
_TORCH_LIBRARIES = ("torch", "triton", "transformers", "torchvision", "pillow")


def namespace(fingerprint: Fingerprint, arithmetic: str, *, mixed: bool, uses_torch: bool) -> bytes:
    """With `mixed`, a page may derive from the pages of another arithmetic class.

    An arithmetic class promises the same bits only within a release, so the code itself is hashed.
    An upgrade that leaves this code alone keeps the cache.
    """
    sources = sorted(path for pattern in _SOURCES for path in _PACKAGE.glob(pattern))
    code = [
        hashlib.sha256(path.read_bytes()).digest() for path in [*sources, Path(_native.__file__)]
    ]
    versions = {}
    for library in ("numpy", *_TORCH_LIBRARIES * uses_torch):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    described = msgspec.msgpack.encode([fingerprint, arithmetic, mixed, code, versions])
    return hashlib.sha256(described).digest()[:NAMESPACE_BYTES]
