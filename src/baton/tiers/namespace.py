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


def namespace(fingerprint: Fingerprint, arithmetic: str) -> bytes:
    """An arithmetic class promises the same bits only within a release, so the code is hashed too.

    An upgrade that leaves this code alone keeps the cache.
    """
    sources = sorted(path for pattern in _SOURCES for path in _PACKAGE.glob(pattern))
    code = [
        hashlib.sha256(path.read_bytes()).digest() for path in [*sources, Path(_native.__file__)]
    ]
    # Only the native back end has packed weights. A tower runs on torch with either.
    uses_torch, versions = bool(fingerprint.tower or not fingerprint.weights), {}
    for library in ("numpy", *_TORCH_LIBRARIES * uses_torch):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    described = msgspec.msgpack.encode([fingerprint, arithmetic, code, versions])
    return hashlib.sha256(described).digest()[:NAMESPACE_BYTES]
