"""Works out how much memory a model's weights take, from the layout that each matrix is kept in."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from baton.backends.ops import Weight, trace_weights
from baton.backends.quantize import layout_of
from baton.backends.quantized import F16, Layout
from baton.models.checkpoint import open_checkpoint
from baton.models.config import forward_of, parameter_count
from baton.models.draft_head import DraftHead
from baton.models.multimodal import read_fields
from baton.models.weights.quantized.methods import read_quantization
from baton.protocol.model import ModelConfig, Quantization


class WeightSizes(NamedTuple):
    """The language model's weights. A tower's are not counted."""

    values: Counter[Layout | None]  # how many are in each layout; None is plain floats

    def total_bytes(self, float_bytes: int = 2) -> int:
        """`float_bytes` is the size that the back end gives to a weight that is not quantized."""
        total = 0.0
        for layout, count in self.values.items():
            total += count * (layout.bytes_per_value if layout and layout != F16 else float_bytes)
        return int(total)

    @property
    def bytes_per_value(self) -> float:
        return self.total_bytes() / self.values.total()

    @property
    def is_quantized(self) -> bool:
        return any(layout and layout.codes != "f16" for layout in self.values)


def measure_weights(folder: Path, config: ModelConfig, quantization: Quantization) -> WeightSizes:
    """Reads no weights. Raises SetupError if the tensors are not those that the config needs."""
    checkpoint = open_checkpoint(folder)
    if config.transformers_model:
        return WeightSizes(Counter({None: checkpoint.parameters}))
    weights = dict.fromkeys(trace_weights(forward_of(checkpoint.resolve_tie(config))))
    checkpoint.require({weight.name: weight.shape for weight in weights})
    return _count(weights, lambda weight: layout_of(checkpoint, weight, quantization))


def measure_head(head: DraftHead, quantization: Quantization) -> WeightSizes:
    return _count(head.weights, lambda weight: layout_of(head.checkpoint, weight, quantization))


def estimate_weights(folder: Path, config: ModelConfig, quantization: Quantization) -> WeightSizes:
    """For a folder whose weights have not been downloaded. It errs on the small side."""
    if config.transformers_model:
        return WeightSizes(Counter({None: parameter_count(config)}))
    weights = set(trace_weights(forward_of(config)))
    if (saved := read_quantization(folder, read_fields(folder))) and saved.schemes:
        least = Layout("int", min(scheme.bits for scheme in saved.schemes), scales="f16")
        return _count(weights, lambda weight: None if weight.split == "vocab" else least)
    in_bf16: Any = SimpleNamespace(layout=lambda _: None)
    return _count(weights, lambda weight: layout_of(in_bf16, weight, quantization))


def _count(weights: Iterable[Weight], layout: Callable[[Weight], Layout | None]) -> WeightSizes:
    values: Counter[Layout | None] = Counter()
    for weight in weights:
        values[layout(weight) if len(weight.shape) > 1 else None] += math.prod(weight.shape)
    return WeightSizes(values)
