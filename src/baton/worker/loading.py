"""Gives a worker the back end that it was told to have. torch is imported only if that is torch."""

from dataclasses import dataclass
from pathlib import Path

from baton.backends.backend import Backend
from baton.backends.native.backend import NativeBackend, choose_isa
from baton.models.config import read_config
from baton.models.loading import load_model, outline
from baton.protocol.model import Fingerprint
from baton.protocol.workers import WorkerSpec
from baton.transfer.arena import Arena


@dataclass(frozen=True)
class Loaded:
    backend: Backend | None  # an encode worker has none, and says what its cluster's have
    fingerprint: Fingerprint
    pages: int
    store: Arena | None  # where transfers find the pages
    arithmetic: str
    isa: str


def load(spec: WorkerSpec, *, shared: bool) -> Loaded:
    """`shared` is whether its pages may be pulled over shm."""
    folder = Path(spec.folder)
    config = read_config(folder)
    if spec.backend == "torch" and spec.role != "encode":
        return _load_torch(spec, outline(folder, config, spec.quantization), shared)
    pages = spec.limits.pages
    arena = Arena(pages, config.page_bytes, shared=shared)
    if spec.role == "encode":
        fingerprint = outline(folder, config, spec.quantization)
        if spec.backend == "native":
            return Loaded(None, fingerprint, pages, arena, NativeBackend.arithmetic, choose_isa())
        isa = "cpu" if spec.placement.platform == "cpu" else "cuda"
        return Loaded(None, fingerprint, pages, arena, f"torch-{isa}", isa)
    backend = load_model(
        folder,
        config,
        pages=arena.memory,
        placement=spec.placement,
        cache_dir=Path(spec.cache_dir),
        quantization=spec.quantization,
    )
    return Loaded(backend, backend.fingerprint, pages, arena, backend.arithmetic, backend.isa)


def _load_torch(spec: WorkerSpec, fingerprint: Fingerprint, shared: bool) -> Loaded:
    from baton.backends.torch.backend import TorchBackend
    from baton.models.networks import builder

    backend = TorchBackend(fingerprint, builder(Path(spec.folder), fingerprint.config), spec)
    return Loaded(backend, fingerprint, backend.pages, None, backend.arithmetic, backend.isa)
