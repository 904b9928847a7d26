"""Puts a folder's model on the native back end. networks.py is for the torch one."""

from functools import partial
from pathlib import Path

from baton.backends.native.backend import NativeBackend
from baton.models import decoder, rotary
from baton.models.checkpoint import Safetensors
from baton.protocol.model import Fingerprint, ModelConfig, Quantization
from baton.protocol.workers import Placement


def outline(folder: Path, config: ModelConfig, quantization: Quantization) -> Fingerprint:
    """As much of the fingerprint as is known without loading the weights."""
    checkpoint = Safetensors(folder)
    return Fingerprint("", config, quantization, checkpoint.tower, checkpoint.sample)


def load_model(
    folder: Path,
    config: ModelConfig,
    *,
    pages: memoryview,
    placement: Placement,
    cache_dir: Path,
    quantization: Quantization = "none",
) -> NativeBackend:
    return NativeBackend(
        config,
        partial(decoder.forward, config),
        rotary.frequencies(config.rope, config.head_dim),
        Safetensors(folder),
        pages=pages,
        placement=placement,
        cache_dir=cache_dir,
        quantization=quantization,
    )
