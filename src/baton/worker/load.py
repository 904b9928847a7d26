"""Gives a worker its back end and its tower. torch is imported only for those that need it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from baton.backends.backend import Backend
from baton.backends.native.backend import NativeBackend, choose_isa
from baton.models.config import read_config
from baton.models.loading import load_model, outline, weights_folder
from baton.protocol.model import Fingerprint
from baton.protocol.workers import WorkerSpec
from baton.transfer.arena import Arena
from baton.transfer.staging import Staging
from baton.transfer.store import Store

if TYPE_CHECKING:
    from baton.media.tower.tower import Tower


@dataclass(frozen=True)
class Loaded:
    backend: Backend | None  # an encode worker has none, and says what its cluster's have
    fingerprint: Fingerprint
    pages: int
    store: Store  # where transfers find the pages
    arithmetic: str
    isa: str


def load(spec: WorkerSpec, *, shared: bool) -> Loaded:
    """`shared` is whether its pages may be pulled over shm."""
    folder = weights_folder(spec)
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


def tower_loader(spec: WorkerSpec) -> "Callable[[], Tower]":
    """On a GPU it loads at once, and must come before `load`, whose pool takes what is left."""

    def load_tower() -> "Tower":
        from baton.backends.torch.tp_group import take_device
        from baton.media.tower.tower import Tower

        return Tower(weights_folder(spec), take_device(spec) if on_gpu else None)

    on_gpu = spec.backend == "torch" and spec.placement.platform != "cpu"
    if on_gpu and spec.limits.embedding_blocks:
        tower = load_tower()
        return lambda: tower
    return load_tower


def _load_torch(spec: WorkerSpec, fingerprint: Fingerprint, shared: bool) -> Loaded:
    from baton.backends.torch.backend import TorchBackend
    from baton.backends.torch.page_copier import TorchPageCopier
    from baton.models.networks import builder

    backend = TorchBackend(fingerprint, builder(weights_folder(spec), fingerprint.config), spec)
    store = Staging(
        TorchPageCopier(backend),
        backend.pages,
        fingerprint.config.page_bytes,
        shared=shared,
        direct=spec.transfer == "nixl",
    )
    return Loaded(backend, fingerprint, backend.pages, store, backend.arithmetic, backend.isa)
