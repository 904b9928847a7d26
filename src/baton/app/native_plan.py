"""The part of a blueprint that is particular to Baton's own engine."""

import logging

from baton.app.defaults import choose_defaults
from baton.app.settings import Settings
from baton.app.sizing import encoder_bytes, kv_pages, kv_pages_for_more
from baton.backends.native.backend import check_shapes, choose_isa
from baton.backends.native.packing import WEIGHT_BYTES
from baton.cluster import host
from baton.cluster.placement import choose_nodes
from baton.models.checkpoint import Safetensors
from baton.models.config import parameter_count, read_config
from baton.models.folder import find_folder
from baton.models.loading import outline
from baton.protocol.errors import SetupError
from baton.protocol.extras import missing_packages, require_extra
from baton.protocol.model import PAGE_TOKENS, ModelConfig
from baton.protocol.pages import pages_for
from baton.protocol.workers import Limits

log = logging.getLogger(__name__)


class NativePlan:
    backend = "native"

    def __init__(self, settings: Settings, topology: host.Topology) -> None:
        self.settings = settings
        if settings.transfer == "nixl":
            require_extra("nixl", "--transfer nixl")
        self.isa = choose_isa()
        self._nodes = len(set(choose_nodes(topology, [], len(settings.roles))))
        self.folder = find_folder(settings.model, settings.revision, check=self._check)
        self.config = read_config(self.folder)
        self.defaults = choose_defaults(settings, self.folder)
        self._check_model(self.config)
        self.fingerprint = outline(self.folder, self.config, settings.quantization)

        self.max_length = settings.max_model_len or self.config.max_positions
        if self.max_length > self.config.max_positions:
            raise SetupError(
                f"--max-model-len is {self.max_length}, "
                f"but the model has {self.config.max_positions} positions"
            )
        if 0 < self._nodes < len(topology.nodes):
            log.info("a worker uses one NUMA node; start %d to use all", len(topology.nodes))
        checkpoint, blocks, media_bytes = Safetensors(self.folder), 0, 0
        if self.config.media_depth and not missing_packages("multimodal"):
            cache_bytes = int(settings.mm_cache_gb * 2**30)
            blocks = max(1, cache_bytes // self.config.embedding_block_bytes)
            media_bytes = encoder_bytes(settings, checkpoint.tower_parameters, cache_bytes)
        elif settings.encode:
            raise SetupError(f"{settings.model} reads only text, so --encode has nothing to do")
        self._free_bytes, self._parameters = host.free_memory() - media_bytes, checkpoint.parameters
        pages = self._pages(self.config, self._parameters, media_bytes)
        self.limits = Limits(
            pages,
            settings.step_tokens,
            settings.max_num_seqs,
            settings.gap_target and settings.gap_target / 1000,
            blocks,
        )
        if pages * PAGE_TOKENS < self.max_length:
            self.max_length = pages * PAGE_TOKENS
            log.warning("the KV pool limits the context to %d tokens", self.max_length)

    def pages_for_more(self, held: list[int], nodes: list[int]) -> int:
        weight_bytes = len(set(nodes)) * WEIGHT_BYTES[self.settings.quantization] * self._parameters
        spare, count = self._free_bytes - int(weight_bytes), len(nodes) - len(held)
        least = self.limits.pages if self.settings.kv_tokens else pages_for(self.max_length)
        return min(self.limits.pages, kv_pages_for_more(self.config, spare, held, count, least))

    def _check(self, config: ModelConfig) -> None:
        """Refuses a model that could not be served here, before its weights are downloaded."""
        self._check_model(config)
        self._pages(config, parameter_count(config))

    def _check_model(self, config: ModelConfig) -> None:
        check_shapes(config)
        only_decodes = self.settings.join and set(self.settings.roles) == {"decode"}
        if config.media_depth and not only_decodes:
            require_extra("multimodal", "this model")

    def _pages(self, config: ModelConfig, parameters: int, media_bytes: int = 0) -> int:
        settings = self.settings
        if settings.launcher == "ray" or len(settings.roles) == settings.encode:
            # None of this host's memory is needed yet.
            return pages_for(settings.kv_tokens or settings.max_model_len or config.max_positions)
        weight_bytes = int(self._nodes * WEIGHT_BYTES[self.settings.quantization] * parameters)
        return kv_pages(self.settings, config, weight_bytes + media_bytes, host.free_memory())
