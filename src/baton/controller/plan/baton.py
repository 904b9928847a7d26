"""The part of a blueprint that is particular to Baton's own engine."""

import logging

from msgspec.structs import replace

from baton.backends.native.backend import NativeBackend, choose_isa
from baton.backends.native.packing import WEIGHT_BYTES
from baton.cluster.host import topology as host
from baton.cluster.host.placement import choose_nodes
from baton.config.settings import Settings
from baton.config.slices import WorkerShape, initial_shapes
from baton.controller.plan.backends import (
    backend_of,
    check_backends,
    check_room,
    choose_devices,
    mention_transformers,
)
from baton.controller.plan.defaults import choose_defaults
from baton.controller.plan.memory import (
    encoder_bytes,
    kv_copies,
    kv_pages,
    kv_pages_for_more,
    most_pages,
    torch_bytes,
)
from baton.errors import SetupError
from baton.extras import missing_packages, require_extra
from baton.models.config import parameter_count, read_config
from baton.models.hub import find_folder, find_small_files
from baton.models.loading import outline
from baton.models.snapshot import Snapshot
from baton.models.weights.safetensors import Safetensors, has_weights
from baton.protocol.model import PAGE_TOKENS, ModelConfig
from baton.protocol.pages import pages_for
from baton.protocol.workers import BackendName, Limits, Role, WorkerSpec

log = logging.getLogger(__name__)


class BatonPlan:
    def __init__(self, settings: Settings, topology: host.Topology) -> None:
        self.settings = settings
        if settings.transfer == "nixl":
            require_extra("nixl", "--transfer nixl")
        self.isa = choose_isa()
        self._topology, self._first = topology, initial_shapes(settings)
        self.devices = choose_devices(settings)
        if settings.roles:
            self.source = find_folder(settings.model, settings.revision, check=self._check)
        else:
            self.source = find_small_files(settings.model, settings.revision)
        self.config = read_config(self.source)
        self.defaults = choose_defaults(settings, self.source)
        self._check_model(self.config)
        with_weights = bool(settings.roles) or has_weights(self.source)
        self.snapshot = Snapshot(settings.cache_dir)
        self.snapshot.fill(
            self.source,
            weights=with_weights,
            writable=bool(settings.local_folder),
            copy_all=settings.launcher != "ray" and any(map(self._is_torch_on_cpu, settings.roles)),
        )
        self.folder = self.snapshot.folder
        # A worker that is added later fetches the weights by itself.
        is_fetched = not (with_weights or settings.local_folder)
        self.download = (settings.model, self.source.name) if is_fetched else None
        self.fingerprint = outline(self.folder, self.config, settings.quantization)

        self.max_length = settings.max_model_len or self.config.max_positions
        if self.max_length > self.config.max_positions:
            raise SetupError(
                f"--max-model-len is {self.max_length}, "
                f"but the model has {self.config.max_positions} positions"
            )
        mention_transformers(settings, self.config)
        nodes = set(choose_nodes(topology, [], len(settings.roles)))
        if 0 < len(nodes) < len(topology.nodes) and not self.devices.names:
            log.info("a worker uses one NUMA node; start %d to use all", len(topology.nodes))
        parameters, tower_parameters, blocks, media_bytes = parameter_count(self.config), 0, 0, 0
        if with_weights:
            checkpoint = Safetensors(self.folder)
            parameters, tower_parameters = checkpoint.parameters, checkpoint.tower_parameters
        if self.config.media_depth and not missing_packages("multimodal"):
            cache_bytes = int(settings.mm_cache_gb * 2**30)
            blocks = max(1, cache_bytes // self.config.embedding_block_bytes)
            media_bytes = encoder_bytes(settings, tower_parameters, cache_bytes)
        elif settings.encode:
            raise SetupError(f"{settings.model} reads only text, so --encode has nothing to do")
        self._free_bytes, self._parameters = host.free_memory() - media_bytes, parameters
        pages = self._pages(self.config, self._parameters, media_bytes)
        self.limits = Limits(
            pages,
            settings.step_tokens,
            settings.max_num_seqs,
            settings.gap_seconds,
            blocks,
        )
        if pages * PAGE_TOKENS < self.max_length:
            self.max_length = pages * PAGE_TOKENS
            log.warning("the KV pool limits the context to %d tokens", self.max_length)

    def backend_of(self, role: Role) -> BackendName:
        return backend_of(self.settings, self.config, role)

    def uses_devices(self, role: Role) -> bool:
        return bool(self.devices.names) and self.settings.asked_backend(role) == "torch"

    def _is_torch_on_cpu(self, role: Role) -> bool:
        return self.backend_of(role) == "torch" and not self.uses_devices(role)

    def limits_of(self, role: Role, pages: int) -> Limits:
        """`pages` is for a worker whose pool is in the host's memory."""
        limits = replace(self.limits, pages=pages)
        if self.uses_devices(role):
            most = most_pages(self.settings, self.config)
            limits = replace(limits, pages=most, step_tokens=self.settings.gpu_step_tokens)
        return replace(limits, pages=0) if role == "encode" else limits

    @property
    def arithmetic(self) -> str | None:
        """Of its first worker, unless only that worker's node can tell."""
        role = next((role for role in self.settings.roles if role != "encode"), None)
        if role and self.backend_of(role) == "native":
            return NativeBackend.arithmetic
        if role and self.settings.launcher != "ray":
            return f"torch-{self.devices.platform if self.uses_devices(role) else 'cpu'}"
        return None

    def pages_for_more(self, held: list[WorkerSpec], added: list[WorkerShape]) -> int:
        config, settings, topology = self.config, self.settings, self._topology
        slices = self._in_memory(added)
        if not slices:
            return self.limits.pages
        natives = [s.placement.node for s in held if s.backend == "native"]
        count = sum(self.backend_of(role) == "native" for role, _ in added if role != "encode")
        natives += choose_nodes(topology, natives, count)
        torches = [(s.ranks, bool(s.placement.devices)) for s in held if s.backend == "torch"]
        torches += self._torches(config, added)
        spare = self._free_bytes - self._weight_bytes(self._parameters, natives, torches)
        pools = [
            s.limits.pages * kv_copies(config, s.ranks) for s in held if not s.placement.devices
        ]
        least = self.limits.pages if settings.kv_tokens else pages_for(self.max_length)
        copies = sum(kv_copies(config, ranks) for ranks in slices)
        return min(self.limits.pages, kv_pages_for_more(config, spare, pools, copies, least))

    def _check(self, config: ModelConfig) -> None:
        """Refuses a model that could not be served here, before its weights are downloaded."""
        self._check_model(config)
        self._pages(config, parameter_count(config))

    def _check_model(self, config: ModelConfig) -> None:
        check_backends(self.settings, config)
        check_room(self.devices, config, [n for role, n in self._first if self.uses_devices(role)])
        only_decodes = self.settings.join and set(self.settings.roles) == {"decode"}
        if config.media_depth and not only_decodes:
            require_extra("multimodal", "this model")

    def _pages(self, config: ModelConfig, parameters: int, media_bytes: int = 0) -> int:
        settings, slices = self.settings, self._in_memory(self._first)
        if settings.launcher == "ray" or not slices:
            # None of this host's memory is needed for KV yet.
            return pages_for(settings.kv_tokens or settings.max_model_len or config.max_positions)
        count = sum(backend_of(settings, config, role) == "native" for role in settings.roles)
        natives = choose_nodes(self._topology, [], count)
        taken = self._weight_bytes(parameters, natives, self._torches(config, self._first))
        return kv_pages(settings, config, taken + media_bytes, host.free_memory(), slices)

    def _in_memory(self, shapes: list[WorkerShape]) -> list[int]:
        """The sizes of those whose KV is in the host's memory."""
        return [
            ranks for role, ranks in shapes if not (role == "encode" or self.uses_devices(role))
        ]

    def _torches(self, config: ModelConfig, shapes: list[WorkerShape]) -> list[tuple[int, bool]]:
        return [
            (ranks, self.uses_devices(role))
            for role, ranks in shapes
            if role != "encode" and backend_of(self.settings, config, role) == "torch"
        ]

    def _weight_bytes(
        self, parameters: int, natives: list[int], torches: list[tuple[int, bool]]
    ) -> int:
        """Takes native workers' NUMA nodes, and each torch one's size and whether it has GPUs."""
        shared = len(set(natives)) * WEIGHT_BYTES[self.settings.quantization] * parameters
        own = sum(torch_bytes(parameters, ranks, on_cpu=not gpus) for ranks, gpus in torches)
        return int(shared) + own
