"""Chooses each pool's back end and devices, and refuses what they cannot run. Imports no torch."""

import dataclasses
import logging
import math
import os

from baton.backends.native.backend import check_shapes
from baton.backends.sharding import check_size, fitting_sizes
from baton.cluster.host.devices import Devices, find_devices, wants_cpu
from baton.config.settings import Settings
from baton.controller.plan.sharing import Room
from baton.errors import SetupError
from baton.extras import missing_packages, require_extra
from baton.protocol.model import ModelConfig
from baton.protocol.workers import BackendName, Role

log = logging.getLogger(__name__)

# Whether a visible GPU is used without being asked for. False until the CUDA path has run on one.
GPU_BY_DEFAULT = False


def with_default_backend(settings: Settings) -> Settings:
    """Decides about accelerators that no flag asks for: uses them, or says how to."""
    is_local = settings.engine == "baton" and settings.roles and settings.launcher != "ray"
    if not is_local or settings.asks_for_torch or not (found := find_devices(os.environ)).names:
        return settings
    is_open = not (settings.backend or settings.prefill_backend or settings.decode_backend)
    suits_torch = settings.launcher == "process"
    is_cuda, missing = found.platform == "cuda", missing_packages("torch")
    if GPU_BY_DEFAULT and is_open and suits_torch and is_cuda and not missing:
        return dataclasses.replace(settings, backend="torch")
    way = "--backend torch" if is_cuda else "--engine vllm"
    if is_cuda and missing:
        way += f" after `pip install {' '.join(missing)}`"
    log.log(
        logging.WARNING if is_open else logging.INFO,
        "found %d %s device(s), but this runs on the CPU; to use them, give %s",
        *(len(found.names), found.platform, way),
    )
    return settings


def backend_of(settings: Settings, config: ModelConfig, role: Role) -> BackendName:
    return settings.asked_backend(role) or ("torch" if config.transformers_model else "native")


def check_backends(settings: Settings, config: ModelConfig) -> None:
    later: list[Role] = ["prefill", "decode"]  # an empty pool may be scaled up
    roles = dict.fromkeys([*settings.roles, *filter(settings.asked_backend, later)])
    for role in roles:
        if backend_of(settings, config, role) == "torch":
            _check_torch(settings, config, role)
        else:
            _check_native(settings, config, role)
    chosen = {backend_of(settings, config, role) for role in roles if role != "encode"}
    if len(chosen) > 1 and not settings.allow_mixed:
        raise SetupError(
            "these pools mix the native and torch back ends, whose answers differ a little; "
            "give --allow-mixed to accept that"
        )


def mention_transformers(settings: Settings, config: ModelConfig) -> None:
    if config.transformers_model and settings.roles and not settings.asks_for_torch:
        log.info(
            "%s runs on the torch back end, and on the CPU; --backend torch would use GPUs",
            _name(config),
        )


def choose_devices(settings: Settings) -> Devices:
    """This host's devices, if some pool was told to use torch. Under Ray, Ray assigns them."""
    if settings.launcher == "ray" or not settings.roles or not settings.asks_for_torch:
        return Devices()
    found = find_devices(os.environ)
    check_platform(found)
    if found.names and settings.launcher == "thread":
        raise SetupError("--launcher thread cannot give a worker its own GPU; use process")
    if not found.names:
        why = "VLLM_TARGET_DEVICE is cpu" if wants_cpu(os.environ) else "no GPU is visible"
        log.info("%s, so the torch back end runs on the CPU", why)
        return found
    shapes = settings.initial_shapes(lambda _: 1)
    ranks = sum(ranks for role, ranks in shapes if settings.asked_backend(role) == "torch")
    fewest = max(1, math.ceil(ranks / len(found.names)))
    return found._replace(workers_each=settings.workers_per_gpu or fewest)


def share_devices(settings: Settings, devices: Devices, room: Room) -> Devices:
    """Makes places for the other models' workers too."""
    if not devices.names:
        return devices
    fewest = math.ceil(room.kv_gpus / len(devices.names))
    count = settings.workers_per_gpu or max(devices.workers_each, fewest)
    if room.kv_gpus > count * len(devices.names):
        raise SetupError(
            f"the models' workers need {room.kv_gpus} places on {len(devices.names)} GPU(s); "
            f"raise --workers-per-gpu to {fewest}"
        )
    has_gpu_each = count == 1 and room.kv_gpus + room.other_gpus <= len(devices.names)
    reserved = 0 if has_gpu_each else room.reserved_gpu_bytes
    return devices._replace(workers_each=count, reserved_bytes=reserved)


def mention_sharing(settings: Settings, devices: Devices) -> None:
    if (count := devices.workers_each) > 1:
        log.warning(
            "up to %d workers share each GPU (%s), and take turns on it; each loads its own "
            "weights, and gets %.0f%% of the GPU's memory",
            *(count, ",".join(devices.names), 100 * settings.gpu_memory_utilization / count),
        )


def check_platform(devices: Devices) -> None:
    if devices.platform not in ("cpu", "cuda"):
        raise SetupError(
            f"the torch back end runs on CUDA or on a CPU, and the devices here are "
            f"{devices.platform}; use --engine vllm, or set CUDA_VISIBLE_DEVICES= for the CPU"
        )


def check_room(devices: Devices, config: ModelConfig, slices: list[int]) -> None:
    try:
        devices.allot(slices, ())
    except SetupError as error:
        sizes = ", ".join(str(n) for n in fitting_sizes(config) if n <= len(devices.names))
        raise SetupError(f"{error}. Slice sizes that fit them and the model: {sizes}") from None


def _name(config: ModelConfig) -> str:
    return config.transformers_model.partition(":")[0]


def _check_native(settings: Settings, config: ModelConfig, role: Role) -> None:
    if config.transformers_model:
        raise SetupError(f"the native back end cannot run {_name(config)}; use --backend torch")
    if max(settings.slices(role), default=1) > 1:
        raise SetupError(
            f"--{role}-slices: a worker of the native back end is one process, so a slice larger "
            "than 1 needs --backend torch or --engine vllm"
        )
    check_shapes(config)


def _check_torch(settings: Settings, config: ModelConfig, role: Role) -> None:
    user = "--backend torch" if settings.asked_backend(role) else _name(config)
    require_extra("torch", user)
    if settings.quantization != "none" and config.transformers_model:
        raise SetupError(
            f"--quantization {settings.quantization} is for Baton's own architectures, and "
            f"transformers computes {_name(config)}"
        )
    for ranks in settings.slices(role):
        check_size(config, ranks)
        if ranks > 1 and settings.launcher == "thread":
            raise SetupError("a slice's ranks are processes, so it cannot use --launcher thread")
