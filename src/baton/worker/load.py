"""Loads a worker's model onto its back end, and its media tower.

torch and transformers are slow to import and may be absent, so they are imported only where needed.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from baton.backends.backend import Backend
from baton.backends.drafting import DraftNetwork, draft_pages, draft_quantization
from baton.backends.native import cache
from baton.backends.native.backend import NativeBackend, choose_isa
from baton.backends.native.overlapped import OverlappedBackend
from baton.errors import SetupError
from baton.extras import require_extra
from baton.models import rotary
from baton.models.checkpoint import open_checkpoint
from baton.models.config import forward_of, read_config, read_fingerprint
from baton.models.draft_head import find_head
from baton.models.hub import find_folder
from baton.models.multimodal import optional_tower
from baton.models.sizes import measure_head, measure_weights
from baton.protocol.model import Fingerprint, ModelConfig, Quantization
from baton.protocol.page_layout import page_layout
from baton.protocol.workers import Placement, WorkerSpec
from baton.transfer.arena import Arena
from baton.transfer.staging import Staging
from baton.transfer.store import Store

if TYPE_CHECKING:
    from baton.backends.torch.backend import Build, Draft
    from baton.media.tower.tower import Tower


class Loaded(NamedTuple):
    backend: Backend | None  # an encode worker has none, and no arithmetic class
    fingerprint: Fingerprint
    pages: int
    store: Store  # where transfers find the pages
    arithmetic: str
    isa: str
    draft: DraftNetwork | None = None


def load(spec: WorkerSpec, *, shared: bool) -> Loaded:
    """`shared` says whether other workers may pull this worker's pages through shared memory."""
    config = config_of(spec, folder := weights_folder(spec))
    fingerprint = read_fingerprint(folder, config, spec.quantization)
    if spec.backend == "torch" and spec.role != "encode":
        return _load_torch(spec, folder, fingerprint, shared)
    pages = spec.limits.pages
    arena = Arena(pages, page_layout(config).page_bytes, shared=shared)
    if spec.role != "encode":
        native = load_native(
            folder, fingerprint, arena.memory, spec.placement, Path(spec.cache_dir)
        )
        loaded = Loaded(native, native.fingerprint, pages, arena, native.arithmetic, native.isa)
        return loaded._replace(draft=_load_native_draft(spec, folder, native))
    isa = choose_isa() if spec.backend == "native" else spec.placement.platform
    return Loaded(None, fingerprint, pages, arena, "", isa)


def config_of(spec: WorkerSpec, folder: Path) -> ModelConfig:
    return replace(read_config(folder), kv_type=spec.kv_type)


def bytes_per_weight(spec: WorkerSpec, config: ModelConfig) -> float:
    return measure_weights(weights_folder(spec), config, spec.quantization).bytes_per_value


def load_native(
    folder: Path,
    fingerprint: Fingerprint,
    pages: memoryview,
    placement: Placement,
    cache_dir: Path,
    host: NativeBackend | None = None,
) -> NativeBackend:
    config, checkpoint = fingerprint.config, open_checkpoint(folder)
    forward = forward_of(checkpoint.resolve_tie(config))
    frequencies = rotary.frequencies_by_rope(config)
    model = fingerprint, forward, frequencies, checkpoint
    kind = OverlappedBackend if os.environ.get("BATON_OVERLAP") == "1" else NativeBackend
    return kind(*model, pages=pages, placement=placement, cache_dir=cache_dir, host=host)


def network_builder(
    folder: Path, config: ModelConfig, quantization: Quantization = "none"
) -> "Build":
    """The function that each rank of the torch back end calls to load its part of the model."""
    if config.transformers_model:
        from baton.models.transformers.model import TransformersModel

        return partial(TransformersModel, folder, config)
    from baton.backends.torch.ops import TorchOps

    checkpoint = open_checkpoint(folder)
    forward = forward_of(checkpoint.resolve_tie(config))
    frequencies = rotary.frequencies_by_rope(config)
    return partial(TorchOps, config, forward, frequencies, checkpoint, quantization=quantization)


def tower_loader(spec: WorkerSpec) -> "Callable[[], Tower]":
    """Call this before `load`: a GPU loads its tower now, and the KV pool takes what is left."""

    def load_tower() -> "Tower":
        require_extra("multimodal", "the model's tower")
        from baton.backends.torch.tp_group import take_device
        from baton.media.tower.tower import Tower

        return Tower(weights_folder(spec), take_device(spec) if on_gpu else None)

    on_gpu = spec.backend == "torch" and spec.placement.platform != "cpu"
    if on_gpu and spec.limits.embedding_blocks:
        tower = load_tower()
        return lambda: tower
    return load_tower


def loads_tower_at_start(spec: WorkerSpec, config: ModelConfig) -> bool:
    """An optional tower waits for the first item, except on a worker that has no other job."""
    is_wanted = spec.encodes and spec.limits.embedding_blocks > 0
    return is_wanted and (spec.role == "encode" or not optional_tower(config))


def weights_folder(spec: WorkerSpec) -> Path:
    return find_folder(*spec.download) if spec.download else Path(spec.folder)


def check_can_start(spec: WorkerSpec) -> None:
    """Raises if a new worker of this spec could not get the model that the server started with."""
    if spec.download:
        return
    checkpoint = open_checkpoint(Path(spec.folder))
    try:
        if spec.role != "encode":
            checkpoint.check_unwritten()
    except SetupError:
        if spec.backend != "native" or not cache.is_packed(checkpoint, Path(spec.cache_dir)):
            raise


def torch_head(spec: WorkerSpec, folder: Path, config: ModelConfig) -> "Draft | None":
    """The model's multi-token head, which every rank of a slice loads."""
    from baton.backends.torch.backend import Draft
    from baton.backends.torch.ops import TorchOps

    if not (spec.draft_head and (head := find_head(folder, config))):
        return None
    model = head.config, head.forward, rotary.frequencies_by_rope(head.config), head.checkpoint
    return Draft(head.config, partial(TorchOps, *model, quantization=spec.quantization), True)


def _load_native_draft(spec: WorkerSpec, folder: Path, host: NativeBackend) -> DraftNetwork | None:
    def pool(config: ModelConfig) -> memoryview:
        return Arena(draft_pages(config), page_layout(config).page_bytes, shared=False).memory

    placement, cache_dir = spec.placement, Path(spec.cache_dir)
    if spec.draft_folder:
        config = read_config(folder := Path(spec.draft_folder))
        outline = Fingerprint("", config, draft_quantization("native"))
        draft = load_native(folder, outline, pool(config), placement, cache_dir, host)
        size = measure_weights(folder, config, outline.quantization).bytes_per_value
        return DraftNetwork(config, draft_pages(config), size, draft.submit)
    if not (spec.draft_head and (head := find_head(folder, host.fingerprint.config))):
        return None
    config = head.config
    draft = NativeBackend(
        Fingerprint("", config, spec.quantization),
        head.forward,
        rotary.frequencies_by_rope(config),
        head.checkpoint,
        pages=pool(config),
        placement=placement,
        cache_dir=cache_dir,
        host=host,
        is_head=True,
    )
    size = measure_head(head, spec.quantization).bytes_per_value
    return DraftNetwork(config, draft_pages(config), size, draft.submit, is_head=True)


def _load_torch(spec: WorkerSpec, folder: Path, fingerprint: Fingerprint, shared: bool) -> Loaded:
    from baton.backends.torch.backend import Draft, TorchBackend
    from baton.backends.torch.page_copier import TorchPageCopier

    build = network_builder(folder, fingerprint.config, spec.quantization)
    draft = torch_head(spec, folder, fingerprint.config)
    if spec.draft_folder:
        config = read_config(own := Path(spec.draft_folder))
        draft = Draft(config, network_builder(own, config, draft_quantization("torch")))
    backend = TorchBackend(fingerprint, build, spec, draft)
    store: Store = Arena(0, 0, shared=False)
    if page_bytes := page_layout(fingerprint.config).page_bytes:
        copier = TorchPageCopier(backend)
        store = Staging(copier, backend.pages, page_bytes, spec.transfer, shared=shared)
    loaded = Loaded(backend, fingerprint, backend.pages, store, backend.arithmetic, backend.isa)
    if not draft:
        return loaded
    pages, submit = draft_pages(draft.config), backend.submit_draft
    return loaded._replace(draft=DraftNetwork(draft.config, pages, 2, submit, draft.is_head))
