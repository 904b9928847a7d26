"""Describes the layers that follow pooling: a classifier's, or sentence-transformers' modules.

A description comes from config files alone, so a frontend needs no weights to know it.
"""

from typing import Literal

from msgspec import Struct

HeadActivation = Literal["identity", "tanh", "relu", "sigmoid", "silu", "gelu_erf", "gelu"]


class Dense(Struct, frozen=True, tag=True):
    """activation(weight @ x + bias)."""

    name: str  # of the module whose tensors are `weight` and `bias`
    inputs: int
    outputs: int
    activation: HeadActivation = "identity"
    bias: bool = True
    folder: str = ""  # the subfolder that holds the tensors; empty for the model's own files

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        bias = {f"{self.name}.bias": (self.outputs,)} if self.bias else {}
        return {f"{self.name}.weight": (self.outputs, self.inputs), **bias}


class LayerNorm(Struct, frozen=True, tag=True):
    name: str
    outputs: int
    epsilon: float
    bias: bool = True
    folder: str = ""

    @property
    def inputs(self) -> int:
        return self.outputs

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        parts = ("weight", "bias") if self.bias else ("weight",)
        return {f"{self.name}.{part}": (self.outputs,) for part in parts}


class Normalize(Struct, frozen=True, tag=True):
    """Scales a vector to length 1, where another layer follows."""


HeadLayer = Dense | LayerNorm | Normalize
