"""The `EnginePlan` for `--engine vllm`, where each worker runs a vLLM server. Reads no weights."""

import math
import os
import shutil
import tempfile
from pathlib import Path

from msgspec.structs import replace

from baton.cluster.host import topology as host
from baton.cluster.host.devices import Devices, find_devices
from baton.config import vllm_settings
from baton.config.settings import Settings
from baton.config.slices import WorkerShape
from baton.controller.plan import memory
from baton.controller.plan.defaults import choose_defaults
from baton.controller.plan.engine import EnginePlan
from baton.errors import SetupError
from baton.models.config import parameter_count
from baton.models.gguf.names import names_gguf
from baton.models.hub import find_small_files, folder_stamp
from baton.models.snapshot import Snapshot
from baton.models.stamp import check_unchanged
from baton.models.vllm_config import read_rough_config
from baton.protocol import vllm_args
from baton.protocol.model import Fingerprint
from baton.protocol.page_layout import page_layout
from baton.protocol.pages import pages_for
from baton.protocol.workers import Role, VllmSpec, WorkerSpec
from baton.router.router import Router

# A server may be silent for this many times --worker-timeout: vLLM's steps can be far longer.
_PATIENCE = 6


class VllmPlan(EnginePlan):
    arithmetic: str | None = "vllm"
    can_repin = decodes_media = loads_weights = False
    wants_gpus = True

    def __init__(self, settings: Settings) -> None:
        if names_gguf(settings.model):
            raise SetupError(
                f"{settings.model} is a GGUF, which only Baton's own engine serves; leave out "
                "--engine vllm, or give the model's safetensors"
            )
        self._settings = settings
        self._model = settings.local_folder or settings.model
        self._command = vllm_settings.command(settings)
        starts_here = not settings.url and settings.launcher != "ray"
        if starts_here and settings.roles and not shutil.which(self._command[0]):
            raise SetupError(
                f"--engine vllm cannot find the command {self._command[0]}; put vLLM's on PATH, "
                "or name it with --vllm-command"
            )
        self.devices = find_devices(os.environ) if starts_here else Devices()
        self._encoder_cache = _given_cache(settings, starts_here)
        self._temporary: str | None = None
        refusal = "the servers have no encoder cache; start with --encoder-cache-dir"
        self.encoder_refusal = None if self._encoder_cache or settings.encode else refusal
        self.source = find_small_files(settings.model, settings.revision)
        self.config = config = read_rough_config(self.source)
        if settings.encode and not config.media_depth:
            raise SetupError(
                f"the config.json of {settings.model} names no token for media, "
                "so --encode has nothing to do"
            )
        self.defaults = choose_defaults(settings, self.source)
        self.snapshot = Snapshot(settings.cache_dir)
        self.snapshot.fill(self.source, weights=False)
        # vLLM reads the model's own folder, so no server may start once that has changed.
        self._stamp = folder_stamp(self.source) if starts_here and settings.local_folder else ""
        self.fingerprint = Fingerprint("", config, engine="vllm")
        # `max_length` and `limits` are estimates, until a worker reports what its server has.
        self.max_length = settings.max_model_len or config.max_positions
        self.replica_max_model_len = settings.max_model_len
        free_bytes = host.free_memory() if starts_here else None
        # A page's size assumes two bytes a value, so float32 counts as heads twice as wide.
        is_wide = vllm_args.value(settings.vllm_args, "dtype") in ("float32", "float")
        sized = replace(config, head_dim=config.head_dim * (1 + is_wide))
        self._kv_bytes = memory.server_kv_bytes(settings, sized, self._weight_bytes(), free_bytes)
        self.limits = memory.limits(
            settings, max(1, self._kv_bytes // page_layout(sized).page_bytes)
        )

    def default_ranks(self, role: Role) -> int:
        arguments = vllm_settings.server_arguments(self._settings, role)
        return math.prod(vllm_settings.parallel_sizes(arguments))

    def uses_devices(self, role: Role) -> bool:
        return bool(self.devices.names)

    def complete(self, spec: WorkerSpec) -> WorkerSpec:
        return replace(spec, vllm=self.server_spec(spec.role, spec.ranks))

    def worker_kind(self, spec: WorkerSpec) -> object:
        return spec.vllm

    def label(self, spec: WorkerSpec) -> tuple[str, str]:
        return "vllm", ""

    def pages_for_more(self, held: list[WorkerSpec], added: list[WorkerShape]) -> int:
        """Each server finds out for itself whether it fits."""
        return self.limits.pages

    def length_limits(self, router: Router) -> list[int]:
        workers = [each for each in router.workers.values() if each.capacity]
        return [min(n, each.capacity) for each in workers if (n := each.info.limits.max_length)]

    def check_can_start(self, spec: WorkerSpec) -> None:
        check_unchanged(self._model, self._stamp)

    def worker_loaded(self) -> None:
        pass

    def check_ray(self) -> None:
        if self._settings.placement == "span":
            raise SetupError("a vLLM server runs on one node, so --placement takes strict or fill")
        if self._settings.worker_gpus:
            raise SetupError(
                "a vLLM server gets a GPU for each rank; in place of --worker-gpus, give "
                "--prefill-slices and --decode-slices, or vLLM's --tensor-parallel-size"
            )

    def server_spec(self, role: Role, ranks: int) -> VllmSpec:
        settings = self._settings
        arguments = vllm_settings.server_arguments(settings, role)
        tensor, pipeline, data = vllm_settings.parallel_sizes(arguments)
        if not vllm_args.given(arguments, "tensor_parallel_size"):
            tensor = max(1, ranks // (pipeline * data))
        if tensor * pipeline * data != ranks:
            raise SetupError(
                f"a {role} slice of {ranks} disagrees with that pool's arguments, which give "
                f"{tensor} x {pipeline} x {data} (tensor x pipeline x data-parallel size)"
            )
        # vLLM would refuse to start with KV for less than a whole context.
        is_short = self.limits.pages < pages_for(self.max_length + memory.SERVER_SPARE_TOKENS)
        if is_short and not vllm_args.given(arguments, "max_model_len"):
            arguments = ("--max-model-len", "auto", *arguments)
        is_split = {"prefill", "decode"} & set(settings.roles)
        return VllmSpec(
            model=self._model,
            names=settings.model_names,
            fingerprint=self.fingerprint,
            patience=_PATIENCE * settings.worker_timeout,
            url=settings.url,
            events=vllm_settings.events(settings),
            command=self._command,
            arguments=() if settings.url else arguments,
            connects=bool(is_split or settings.join or settings.cluster or settings.autoscale),
            passthrough=settings.passthrough,
            encoder_cache=self._open_cache(),
            kv_bytes=-(-self._kv_bytes // (min(tensor, self.config.kv_heads) * pipeline)),
            stamp=self._stamp,
        )

    def close(self) -> None:
        self.snapshot.close()
        if self._temporary:
            shutil.rmtree(self._temporary, ignore_errors=True)

    def _open_cache(self) -> str | None:
        if self._settings.encode and not self._encoder_cache:
            self._encoder_cache = self._temporary = tempfile.mkdtemp(prefix="baton-encoders-")
        return self._encoder_cache

    def _weight_bytes(self) -> int:
        """An estimate from the config, or the files' size if larger (a mixture of experts)."""
        files = [file for file in self.source.glob("*.safetensors") if file.exists()]
        return max(2 * parameter_count(self.config), sum(file.stat().st_size for file in files))


def _given_cache(settings: Settings, is_here: bool) -> str | None:
    if not settings.encoder_cache_dir:
        return None
    folder = Path(settings.encoder_cache_dir).expanduser().absolute()
    try:
        if is_here:
            folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"--encoder-cache-dir {folder}: {error.strerror}") from error
    return str(folder)
