"""`quant_method: fp8`: e4m3 weights, with a scale for each block or for the whole matrix.

The tensors are those of compressed-tensors. The scales may be called weight_scale_inv, and they
multiply the codes all the same.
"""

from typing import Any

import msgspec

from baton.backends.quantized import Layout
from baton.models.weights.quantized.compressed_tensors import CompressedMatrix
from baton.models.weights.quantized.matrix import ALL, Scheme, Unsupported


class _Config(msgspec.Struct):
    weight_block_size: tuple[int, int] | None = None
    fmt: str | None = None


def read_schemes(fields: dict[str, Any]) -> list[Scheme]:
    config = msgspec.convert(fields, _Config)
    if config.fmt not in (None, "e4m3"):
        raise Unsupported(f"the format {config.fmt!r}")
    # If the config gives no size, vLLM expects one scale, and transformers blocks of 128x128.
    blocks = [config.weight_block_size] if config.weight_block_size else [(ALL, ALL), (128, 128)]
    return [Scheme("fp8", 8, group, height) for height, group in blocks]


class Fp8Matrix(CompressedMatrix):
    PARTS = ("weight", "weight_scale", "weight_scale_inv")

    def _check(self) -> tuple[tuple[int, int], Layout]:
        if "weight_scale" not in self.parts.tensors:
            self._scale = "weight_scale_inv"
        return super()._check()
