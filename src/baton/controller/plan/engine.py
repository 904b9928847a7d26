"""`EnginePlan`: everything in a launch that differs between Baton's engine and vLLM's servers.

baton.py and vllm.py implement it, and `LaunchPlan` chooses one. No other code in the controller or
the frontend asks which engine is in use.
"""

from pathlib import Path
from typing import Protocol

from baton.cluster.host.devices import Devices
from baton.config.slices import WorkerShape
from baton.controller.plan.drafts import DraftModel
from baton.models.snapshot import Snapshot
from baton.protocol.defaults import GenerationDefaults
from baton.protocol.model import Fingerprint, ModelConfig
from baton.protocol.workers import Limits, Role, WorkerSpec
from baton.router.router import Router


class EnginePlan(Protocol):
    source: Path  # the model's own folder
    keeps_tokenizer: bool = False  # that of the weights that it replaces, since `source` has none
    snapshot: Snapshot  # a stable copy of that folder, which every process reads
    draft_model: DraftModel | None = None
    config: ModelConfig
    defaults: GenerationDefaults
    fingerprint: Fingerprint  # a worker that joins must match it
    arithmetic: str | None  # the workers' arithmetic class, if it is known before they start
    devices: Devices  # this host's accelerators that workers may use
    limits: Limits  # of a worker that is started at launch
    max_length: int  # of prompt plus answer, until workers report their own limits
    replica_max_model_len: int | None  # the --max-model-len to give a frontend replica
    encoder_refusal: str | None  # why no encode worker can be added, if none can
    can_repin: bool  # whether a running worker can be moved to other cores
    decodes_media: bool  # whether the frontend decodes media; if not, workers are sent the files
    loads_weights: bool  # if not, a worker's server fetches the model and sizes its KV pool
    wants_gpus: bool  # whether workers ask Ray for GPUs
    mapped_bytes: int = 0  # of weights that workers map from files on this host

    def default_ranks(self, role: Role) -> int:
        """The size of a worker whose pool has no --prefill-slices or --decode-slices."""

    def uses_devices(self, role: Role) -> bool:
        """Whether a new worker with this role is given some of `devices`."""

    def complete(self, spec: WorkerSpec) -> WorkerSpec:
        """Fills in the parts of a new worker's spec that depend on the engine."""

    def worker_kind(self, spec: WorkerSpec) -> object:
        """Workers of equal kind and size can take each other's roles without a restart."""

    def label(self, spec: WorkerSpec) -> tuple[str, str]:
        """The back end and instruction set to show for a worker that is still starting."""

    def pages_for_more(self, held: list[WorkerSpec], added: list[WorkerShape]) -> int:
        """The KV pages that each added worker gets in host memory, beside the `held` workers."""

    def length_limits(self, router: Router) -> list[int]:
        """The limits that the router's workers put on a request's length. The least applies."""

    def check_can_start(self, spec: WorkerSpec) -> None:
        """Raises if a new worker could not get the model that the server started with."""

    def worker_loaded(self) -> None:
        """Called whenever one of this process's workers has become ready."""

    def check_ray(self) -> None:
        """Raises if the settings do not suit `--launcher ray`."""

    def close(self) -> None:
        """Removes temporary files. Call it once the workers have ended."""
