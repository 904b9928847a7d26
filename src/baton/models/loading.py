"""Puts a folder's model on the native back end. networks.py is for the torch one."""

from pathlib import Path

import xxhash

from baton.backends.native import cache
from baton.backends.native.backend import NativeBackend
from baton.errors import SetupError
from baton.models import rotary
from baton.models.config import forward_of
from baton.models.hub import find_folder, folder_stamp
from baton.models.weights.safetensors import Safetensors, has_weights
from baton.protocol.model import Fingerprint, ModelConfig, Quantization
from baton.protocol.workers import Placement, WorkerSpec


def outline(folder: Path, config: ModelConfig, quantization: Quantization) -> Fingerprint:
    """All of the fingerprint but the digest of the packed weights.

    For a folder without weights, their digests are left empty too.
    """
    file = folder / "tokenizer.json"
    tokenizer = xxhash.xxh3_128_hexdigest(file.read_bytes()) if file.exists() else ""
    if not has_weights(folder):
        return Fingerprint("", config, quantization, tokenizer=tokenizer)
    checkpoint = Safetensors(folder)
    return Fingerprint("", config, quantization, checkpoint.tower, checkpoint.digest, tokenizer)


def weights_folder(spec: WorkerSpec) -> Path:
    return find_folder(*spec.download) if spec.download else Path(spec.folder)


def check_can_start(spec: WorkerSpec) -> None:
    """Raises if a new worker of this spec could not get the model that the server started with."""
    if spec.vllm:
        if spec.vllm.stamp and spec.vllm.stamp != folder_stamp(Path(spec.vllm.model)):
            raise SetupError(
                f"{spec.vllm.model} has changed since the server started; "
                "restart the server to serve the new model"
            )
    elif not spec.download:
        checkpoint = Safetensors(Path(spec.folder))
        is_packed = spec.backend == "native" and cache.is_packed(checkpoint, Path(spec.cache_dir))
        if spec.role != "encode" and not is_packed:
            checkpoint.check_unwritten()


def load_model(
    folder: Path,
    config: ModelConfig,
    *,
    pages: memoryview,
    placement: Placement,
    cache_dir: Path,
    quantization: Quantization = "none",
) -> NativeBackend:
    checkpoint = Safetensors(folder)
    return NativeBackend(
        outline(folder, config, quantization),
        forward_of(checkpoint.resolve_tie(config)),
        rotary.frequencies(config.rope, config.head_dim),
        checkpoint,
        pages=pages,
        placement=placement,
        cache_dir=cache_dir,
    )
