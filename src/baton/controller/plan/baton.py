"""The `EnginePlan` for Baton's own engine: reads the model, and budgets the host's memory."""

import contextlib
import logging
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from baton.backends.native.backend import NativeBackend, choose_isa
from baton.backends.ops import Checkpoint
from baton.cluster.host import topology as host
from baton.cluster.host.placement import choose_nodes
from baton.config.settings import Settings
from baton.config.slices import WorkerShape
from baton.controller.plan import (
    backends,
    bidirectional,
    drafts,
    kept_tokenizer,
    memory,
    tiers,
    towers,
)
from baton.controller.plan.defaults import choose_defaults
from baton.controller.plan.engine import EnginePlan
from baton.controller.plan.packs import Packs
from baton.controller.plan.quantization import check_quantization, mention_weights
from baton.controller.plan.sharing import Needs, Room
from baton.errors import SetupError
from baton.extras import find_nixl, missing_packages, require_extra
from baton.models.checkpoint import open_checkpoint
from baton.models.config import read_config, read_fingerprint
from baton.models.draft_head import DraftHead
from baton.models.hub import find_folder, find_small_files
from baton.models.multimodal import optional_tower
from baton.models.sizes import WeightSizes, estimate_weights, measure_weights
from baton.models.snapshot import Snapshot
from baton.models.weights.safetensors import has_weights
from baton.protocol.cache_shape import CacheShape
from baton.protocol.model import ModelConfig
from baton.protocol.page_layout import page_layout
from baton.protocol.workers import Role, WorkerSpec
from baton.router.router import Router
from baton.tiers.folder import check_folder
from baton.worker.load import check_can_start

log = logging.getLogger(__name__)


class BatonPlan(EnginePlan):
    can_repin = decodes_media = loads_weights = True

    def __init__(
        self, settings: Settings, topology: host.Topology, replaces: "BatonPlan | None"
    ) -> None:
        """The model has the room of the one that it `replaces`, or else all memory and GPUs."""
        self._settings, self._topology = settings, topology
        self.room: Room = replaces.room if replaces else Room(host.free_memory())
        # A trainer sends new weights again and again, so they must leave nothing in the cache.
        self._is_temporary = replaces is not None
        if settings.transfer == "nixl":
            find_nixl()
        if settings.kv_cache_dir and settings.roles and settings.launcher != "ray" and not replaces:
            check_folder(settings.kv_cache_dir)
        self._isa = choose_isa()
        self._draft: Path | DraftHead | None = None  # a draft model's folder, or the head
        self._initial = settings.initial_shapes(self.default_ranks)
        self.devices = backends.choose_devices(settings)
        declines_gpus = "worker_gpus" in settings.given and not settings.worker_gpus
        self.wants_gpus = settings.asks_for_torch and not declines_gpus
        self.source, tokenizer_folder = self._find(replaces)
        self.keeps_tokenizer = tokenizer_folder != self.source
        self.config = config = replace(read_config(self.source), kv_type=settings.kv_type)
        check_quantization(settings, self.source)
        self.defaults = choose_defaults(settings, self.source)
        self._check_model(config)
        self._backend_of = partial(backends.backend_of, settings, config)
        self.arithmetic = self._first_arithmetic()

        backends.mention_sharing(settings, self.devices)
        with contextlib.ExitStack() as self._open:  # left open for `close`, unless this fails
            self._read_files(tokenizer_folder)
            self.fit_in(self.room)
            self._open = self._open.pop_all()
        backends.mention_transformers(settings, config)
        nodes = set(choose_nodes(topology, [], len(settings.roles)))
        if 0 < len(nodes) < len(topology.nodes) and not self.devices.names:
            log.info("a worker uses one NUMA node; start %d to use all", len(topology.nodes))

    def _find(self, replaces: "BatonPlan | None") -> tuple[Path, Path]:
        """The model's folder, and the folder that has its tokeniser."""
        settings = self._settings
        if replaces and replaces._is_plain_generator and settings.local_folder:
            folder = Path(settings.local_folder).resolve()
            if kept_tokenizer.lacks_tokenizer(folder):
                kept_tokenizer.check_fits(folder, replaces.snapshot.folder)
                return folder, replaces.snapshot.folder
        find = partial(find_folder, check=self._check_early) if settings.roles else find_small_files
        folder = find(settings.model, settings.revision, cache_dir=settings.cache_dir)
        return folder, folder

    @property
    def _is_plain_generator(self) -> bool:
        """Any other model has a processor or pooling, which saving the model alone leaves out."""
        return self.config.generates and bool(self.encoder_refusal or not self.config.media_depth)

    def _read_files(self, tokenizer_folder: Path) -> None:
        settings, config = self._settings, self.config
        roles: list[Role] = [role for role in settings.roles if role != "encode"] or ["both"]
        chosen = set(map(self._backend_of, roles))
        self.draft_model = draft = drafts.open_draft_model(settings, tokenizer_folder, chosen)
        if draft:
            self._open.callback(draft.snapshot.close)

        with_weights = bool(settings.roles) or has_weights(self.source)
        self.encoder_refusal = None
        if optional_tower(config):
            self.encoder_refusal = towers.refusal_from_setup(settings, self.source)
        self.snapshot = Snapshot(settings.cache_dir)
        self._open.callback(self.snapshot.close)
        self.snapshot.fill(
            self.source,
            weights=with_weights,
            writable=bool(settings.local_folder),
            copy_all=settings.launcher != "ray" and any(map(self._is_torch_on_cpu, settings.roles)),
            tower=config.media_depth > 0 and not self.encoder_refusal,
            save_digests=not self._is_temporary,
        )
        if self.keeps_tokenizer:
            kept_tokenizer.copy_tokenizer(tokenizer_folder, self.snapshot.folder)
        if optional_tower(config) and with_weights and not self.encoder_refusal:
            self.encoder_refusal = towers.refusal_from_weights(self.snapshot.folder)
        self._mention_tower()
        # If the weights have not been downloaded, a worker that is added later downloads them.
        is_remote = not (with_weights or settings.local_folder)
        self._download = (settings.model, self.source.name) if is_remote else None
        self.fingerprint = read_fingerprint(self.snapshot.folder, config, settings.quantization)

        if draft:
            self._draft = draft.snapshot.folder
        elif with_weights and any(map(self._speculates, roles)):
            self._draft = drafts.open_draft_head(settings, self.snapshot.folder, config)

        checkpoints: list[Checkpoint] = (
            [open_checkpoint(self.snapshot.folder)] if with_weights else []
        )
        if isinstance(self._draft, DraftHead):
            checkpoints.append(self._draft.checkpoint)
        self.packs = Packs(settings.cache_dir, checkpoints, is_temporary=self._is_temporary)
        self._open.callback(self.packs.close)
        self._measure(with_weights)

    def needs(self) -> Needs:
        settings, config, sizes = self._settings, self.config, self._sizes
        taken = self._weight_bytes(config, sizes, [], self._initial) + self._media_bytes
        taken += memory.process_bytes(len(self._initial))
        ranks = sum(ranks for role, ranks in self._initial if self.uses_devices(role))
        needs = Needs(taken, gpu_weight_bytes=sizes.total_bytes() if ranks else 0)
        if not config.causal:
            return needs._replace(other_gpus=ranks)
        slices = self._slices_in_host_memory(self._initial)
        page_bytes = page_layout(config).page_bytes * sum(
            memory.kv_copies(config, n) for n in slices
        )
        context = min(self.limits.pages, CacheShape(config).most_pages(self.max_length))
        return needs._replace(
            host_bytes=taken + (self.limits.pages * page_bytes if settings.kv_tokens else 0),
            context_bytes=context * page_bytes,
            kv_gpus=ranks,
        )

    def fit_in(self, room: Room) -> None:
        """Sizes the KV pools, and limits the context to what they hold."""
        settings, config, self.room = self._settings, self.config, room
        before, self.devices = self.devices, backends.share_devices(settings, self.devices, room)
        if self.devices.workers_each > before.workers_each:
            backends.mention_sharing(settings, self.devices)
        self.max_length = settings.max_model_len or config.max_positions
        if self.max_length > config.max_positions:
            raise SetupError(
                f"--max-model-len is {self.max_length}, "
                f"but the model has {config.max_positions} positions"
            )
        pages = self._pages(config, self._sizes, self._media_bytes)
        if not config.causal:
            self.limits = bidirectional.limits(settings, self.max_length)
        else:
            self.limits = memory.limits(settings, pages, self._embedding_blocks)
            if (capacity := CacheShape(config).capacity(pages)) < self.max_length:
                self.max_length = capacity
                log.warning("the KV pool limits the context to %d tokens", self.max_length)
        self.replica_max_model_len = self.max_length

    def default_ranks(self, role: Role) -> int:
        return 1

    def uses_devices(self, role: Role) -> bool:
        return bool(self.devices.names) and self._settings.asked_backend(role) == "torch"

    def complete(self, spec: WorkerSpec) -> WorkerSpec:
        limits = replace(spec.limits, speculate=self._speculates(spec.role))
        backend = self._backend_of(spec.role)
        if self.uses_devices(spec.role):  # the worker takes as many pages as its GPUs can hold
            pages = limits.pages and memory.most_pages(self._settings, self.config)
            limits = replace(limits, pages=pages, step_tokens=self._settings.gpu_step_tokens)
        if isinstance(self._draft, Path):
            spec = replace(spec, draft_folder=str(self._draft))
        elif limits.speculate and (self._draft or self._download):
            spec = replace(spec, draft_head=self._settings.wants_draft_head)
        spec = replace(spec, limits=limits, backend=backend, download=self._download)
        return tiers.with_tiers(spec, self._settings)

    def worker_kind(self, spec: WorkerSpec) -> object:
        return spec.backend

    def label(self, spec: WorkerSpec) -> tuple[str, str]:
        return spec.backend, self._isa if spec.backend == "native" else spec.placement.platform

    def pages_for_more(self, held: list[WorkerSpec], added: list[WorkerShape]) -> int:
        config, pages = self.config, self.limits.pages
        if not (config.causal and (slices := self._slices_in_host_memory(added))):
            return pages
        added = [shape for shape in added if shape.role != "encode"]
        spare = self.room.host_bytes - self._media_bytes
        spare -= self._weight_bytes(config, self._sizes, held, added)
        copies_of = partial(memory.kv_copies, config)
        pools = [s.limits.pages * copies_of(s.ranks) for s in held if not s.placement.devices]
        least = (
            pages if self._settings.kv_tokens else CacheShape(config).most_pages(self.max_length)
        )
        copies = sum(map(copies_of, slices))
        return min(pages, memory.kv_pages_for_more(config, spare, pools, copies, least))

    def length_limits(self, router: Router) -> list[int]:
        workers = [each for each in router.workers.values() if each.capacity]
        # A worker on a GPU sizes its own KV pool, which may be smaller than planned.
        on_gpus = [w.capacity for w in workers if w.info.backend == "torch" and w.info.devices]
        return [self.max_length, router.largest_capacity, *on_gpus] if workers else []

    def check_can_start(self, spec: WorkerSpec) -> None:
        check_can_start(spec)

    def worker_loaded(self) -> None:
        self.packs.hold()

    def check_ray(self) -> None:
        chosen = {self._backend_of(role) for role in ("both", "prefill", "decode")}
        if len(chosen) > 1:
            raise SetupError(
                "under Ray all pools have one back end; give --backend, and add other workers with "
                "`baton worker --join`"
            )
        if "torch" in chosen and self._settings.worker_gpus > 1:
            raise SetupError(
                "a rank of the torch back end uses one GPU; in place of --worker-gpus, give "
                "--prefill-slices and --decode-slices"
            )

    def close(self) -> None:
        self._open.close()

    def _speculates(self, role: Role) -> bool:
        """Drafts follow timing, so by default they are used only where they change no bits."""
        settings = self._settings
        if not self.config.causal:
            return False
        on_gpu = self.wants_gpus if settings.launcher == "ray" else self.uses_devices(role)
        is_exact = self._backend_of(role) == "native" or (
            on_gpu and not self.config.transformers_model
        )
        return settings.asks_for_drafts or (is_exact and settings.speculate is None)

    def _is_torch_on_cpu(self, role: Role) -> bool:
        return self._backend_of(role) == "torch" and not self.uses_devices(role)

    def _first_arithmetic(self) -> str | None:
        """The first worker's arithmetic class. On torch, only the worker itself can tell."""
        role: Role = next((each for each in self._settings.roles if each != "encode"), "both")
        return NativeBackend.arithmetic if self._backend_of(role) == "native" else None

    def _check_early(self, folder: Path, config: ModelConfig) -> None:
        """Refuses a model that could not be served here, before its weights are downloaded."""
        config = replace(config, kv_type=self._settings.kv_type)
        self._check_model(config)
        check_quantization(self._settings, folder)
        self._pages(config, estimate_weights(folder, config, self._settings.quantization))

    def _check_model(self, config: ModelConfig) -> None:
        if not config.causal:
            bidirectional.check_settings(self._settings)
        backends.check_backends(self._settings, config)
        roles: list[Role] = ["both", "prefill", "decode"]
        chosen = {backends.backend_of(self._settings, config, role) for role in roles}
        tiers.check_tiers(self._settings, config, has_torch="torch" in chosen)
        slices = [ranks for role, ranks in self._initial if self.uses_devices(role)]
        backends.check_room(self.devices, config, slices)
        only_decodes = self._settings.join and set(self._settings.roles) == {"decode"}
        needs_tower = self._settings.encode or not optional_tower(config)
        if config.media_depth and needs_tower and not only_decodes:
            require_extra("multimodal", "this model")

    def _mention_tower(self) -> None:
        settings, refusal = self._settings, self.encoder_refusal
        if refusal and settings.encode:
            raise SetupError(f"--encode cannot be used: {refusal}")
        if refusal:
            log.info("only text is served: %s", refusal)
        elif settings.language_model_only and self.config.media_depth:
            log.warning("--language-model-only is ignored, since this model's tower is required")

    def _measure(self, with_weights: bool) -> None:
        """Finds the memory that the weights and the embedding cache take."""
        settings, config, folder = self._settings, self.config, self.snapshot.folder
        count = measure_weights if with_weights else estimate_weights
        self._sizes = sizes = count(folder, config, settings.quantization)
        if settings.roles:
            mention_weights(settings, folder, sizes)
        tower_parameters = open_checkpoint(folder).tower_parameters if with_weights else 0
        blocks = media_bytes = 0
        if config.media_depth and not (self.encoder_refusal or missing_packages("multimodal")):
            cache_bytes = int(settings.mm_cache_gb * 2**30)
            blocks = max(1, cache_bytes // config.embedding_block_bytes)
            media_bytes = memory.encoder_bytes(settings, tower_parameters, cache_bytes)
        elif settings.encode:
            raise SetupError(f"{settings.model} reads only text, so --encode has nothing to do")
        self._media_bytes, self._embedding_blocks = media_bytes, blocks
        natives = sum(self._backend_of(role) == "native" for role in settings.roles)
        self.mapped_bytes = (
            len(set(choose_nodes(self._topology, [], natives))) * sizes.total_bytes()
        )

    def _pages(self, config: ModelConfig, sizes: WeightSizes, media_bytes: int = 0) -> int:
        settings, slices = self._settings, self._slices_in_host_memory(self._initial)
        if not config.causal:
            if settings.launcher != "ray" and slices:
                taken = self._weight_bytes(config, sizes, [], self._initial)
                memory.check_weights_fit(taken, self.room.host_bytes, len(slices))
            return 0
        taken = self._weight_bytes(config, sizes, [], self._initial) + media_bytes
        if settings.launcher != "ray":
            in_tiers = self._tier_bytes(config, [], self._initial)
            tiers.check_fits(settings, in_tiers, self.room.host_bytes - taken + in_tiers)
        if settings.launcher == "ray" or not slices:
            # None of this host's memory is needed for KV yet.
            tokens = settings.kv_tokens or settings.max_model_len or config.max_positions
            return CacheShape(config).pool_pages(tokens)
        try:
            return memory.kv_pages(
                settings, config, taken, self.room.host_bytes, slices, sizes.is_quantized
            )
        except SetupError as error:
            if not (media_bytes and optional_tower(config)):
                raise
            advice = f"--language-model-only frees the {media_bytes / 1e9:.1f} GB kept for images."
            raise SetupError(f"{str(error).removesuffix('.')}. {advice}") from None

    def _slices_in_host_memory(self, shapes: list[WorkerShape]) -> list[int]:
        """The number of ranks of each worker whose KV pool is in the host's memory."""
        return [n for role, n in shapes if not (role == "encode" or self.uses_devices(role))]

    def _weight_bytes(
        self,
        config: ModelConfig,
        sizes: WeightSizes,
        held: list[WorkerSpec],
        added: list[WorkerShape],
    ) -> int:
        """Native workers share one copy of the weights per NUMA node. Torch workers share none.

        A draft model's weights and KV are counted too, and so is the memory of the KV tiers.
        """
        nodes = [s.placement.node for s in held if s.backend == "native"]
        torches = [(s.ranks, bool(s.placement.devices)) for s in held if s.backend == "torch"]
        for role, ranks in added:
            if backends.backend_of(self._settings, config, role) == "native":
                nodes += choose_nodes(self._topology, nodes, 1)
            elif role != "encode":
                torches.append((ranks, self.uses_devices(role)))
        own = sum(memory.torch_bytes(sizes, n, on_cpu=not gpus) for n, gpus in torches)
        if self._draft:
            bytes_on = partial(
                drafts.draft_bytes, self._draft, quantization=self._settings.quantization
            )
            weights, kv = bytes_on("native")
            own += len(set(nodes)) * weights + len(nodes) * kv
            own += sum(not gpus for _, gpus in torches) * sum(bytes_on("torch"))
        return len(set(nodes)) * sizes.total_bytes() + own + self._tier_bytes(config, held, added)

    def _tier_bytes(
        self, config: ModelConfig, held: list[WorkerSpec], added: list[WorkerShape]
    ) -> int:
        roles = [spec.role for spec in held] + [shape.role for shape in added]
        chosen = [backends.backend_of(self._settings, config, r) for r in roles if r != "encode"]
        return tiers.host_bytes(self._settings, config, len(chosen), chosen.count("torch"))
