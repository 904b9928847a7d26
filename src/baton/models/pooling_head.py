"""Computes what follows the reduction of a text's hidden states, up to an embedding or logits.

A text's result depends on nothing else in its step. It is computed in float64 and without BLAS,
whose order of addition varies with the CPU and its threads.
"""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from baton.errors import SetupError
from baton.models.checkpoint import bidirectional_of, open_classifier
from baton.models.head_layers import Dense, HeadActivation, HeadLayer, LayerNorm, Normalize
from baton.models.multimodal import read_fields
from baton.models.pooling import describe_pooling
from baton.models.weights.safetensors import Safetensors
from baton.protocol.defaults import PoolingMode, mean_divisor

Vector = NDArray[np.float64]
Tensors = Mapping[str, NDArray[np.float32]]  # a layer's `weight`, as [inputs, outputs], and `bias`

_BLOCK = 64  # inputs whose products are held at once, so that they stay in the CPU's cache


def _sigmoid(x: float) -> float:
    return (1 + math.tanh(x / 2)) / 2


# NumPy's own functions differ in their last bit from one instruction set to another.
_ACTIVATIONS: dict[HeadActivation, Callable[[float], float]] = {
    "identity": float,
    "tanh": math.tanh,
    "relu": lambda x: max(x, 0.0),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu_erf": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "gelu": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}


class Head:
    def __init__(self, mode: PoolingMode, layers: Sequence[tuple[HeadLayer, Tensors]]) -> None:
        self._mode, self._layers = mode, layers
        digest = hashlib.sha256(msgspec.msgpack.encode([mode, [layer for layer, _ in layers]]))
        for _, tensors in layers:
            for values in tensors.values():
                digest.update(values.data)
        self.digest = digest.hexdigest()

    def apply(self, pooled: bytes, rows: int, unpooled: int = 0) -> bytes:
        """`pooled` is the reduction of `rows` hidden states, which follow `unpooled` others."""
        x: Vector = np.frombuffer(pooled) / mean_divisor(self._mode, rows, unpooled)
        for layer, tensors in self._layers:
            x = _apply(layer, tensors, x)
        return x.tobytes()


def read_head(folder: Path) -> Head | None:
    """None if nothing follows the pooling, or if the model only generates.

    Raises SetupError for a bidirectional model that Baton cannot pool, since it has no other use.
    """
    try:
        pooling, layers = describe_pooling(folder)
    except SetupError:
        if bidirectional_of(read_fields(folder)):
            raise
        return None  # `read_pooling` has the reason
    if not layers:
        return None
    tensors: dict[HeadLayer, Tensors] = {}
    weighted = [layer for layer in layers if not isinstance(layer, Normalize)]
    for subfolder in dict.fromkeys(layer.folder for layer in weighted):
        saved = Safetensors(folder / subfolder) if subfolder else open_classifier(folder)
        own = [layer for layer in weighted if layer.folder == subfolder]
        saved.require({name: shape for layer in own for name, shape in layer.shapes.items()})
        for layer in own:
            tensors[layer] = {
                name.rpartition(".")[2]: np.ascontiguousarray(saved.read(name, 0, shape[0]).T)
                for name, shape in layer.shapes.items()
            }
    return Head(pooling.mode, [(layer, tensors.get(layer, {})) for layer in layers])


def _apply(layer: HeadLayer, tensors: Tensors, x: Vector) -> Vector:
    match layer:
        case Dense():
            total = np.zeros(layer.outputs) + tensors.get("bias", 0)
            for start in range(0, layer.inputs, _BLOCK):
                block = slice(start, start + _BLOCK)
                total += np.add.reduce(tensors["weight"][block] * x[block, None])
            return np.fromiter(map(_ACTIVATIONS[layer.activation], total.tolist()), np.float64)
        case LayerNorm():
            x = x - math.fsum(x.tolist()) / len(x)
            deviation = math.sqrt(_sum_of_squares(x) / len(x) + layer.epsilon)
            return x / deviation * tensors["weight"] + tensors.get("bias", 0)
        case Normalize():
            return x / max(math.sqrt(_sum_of_squares(x)), 1e-12)


def _sum_of_squares(x: Vector) -> float:
    return math.fsum((x * x).tolist())
