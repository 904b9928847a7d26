"""AWQ, in AutoAWQ's "gemm" version.

Its tensors are GPTQ's, but qweight is [inputs, outputs / 8], and each word of qweight and qzeros
holds its four even outputs before its four odd ones.
"""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from baton.backends.quantized import Layout
from baton.models.weights.quantized.bits import covering, unpack
from baton.models.weights.quantized.gptq import GptqMatrix
from baton.models.weights.quantized.matrix import ALL, Scheme, Unsupported


class _Config(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    # AutoAWQ's quant_config.json has these names for the two.
    w_bit: int | None = None
    q_group_size: int | None = None
    version: str | None = None
    format: str | None = None  # GPTQModel's name for the version
    backend: str | None = None


def read_schemes(fields: dict[str, Any]) -> list[Scheme]:
    config = msgspec.convert(fields, _Config)
    for version in (config.version, config.format):
        if version and version.lower() != "gemm":
            raise Unsupported(f"the version {version!r}")
    if config.backend == "llm-awq":
        raise Unsupported("the backend 'llm-awq'")
    if (bits := config.w_bit or config.bits) != 4:
        raise Unsupported(f"{bits} bits")
    group = config.q_group_size or config.group_size
    return [Scheme("int", 4, ALL if group == -1 else group)]


class AwqMatrix(GptqMatrix):
    PARTS = ("qweight", "qzeros", "scales")

    def _check(self) -> tuple[tuple[int, int], Layout]:
        inputs, words = self.parts.matrix_shape("qweight", "I32")
        return self._check_groups(8 * words, inputs)

    def _codes(self, start: int, stop: int) -> NDArray[np.uint8]:
        return _outputs(self.parts.array("qweight"), start, stop)

    def _zero_points(self, start: int, stop: int) -> NDArray[np.uint8]:
        return _outputs(self._packed_zero_points(), start, stop)


def _outputs(packed: NDArray[np.int32], start: int, stop: int) -> NDArray[np.uint8]:
    words, wanted = covering(4, start, stop)
    codes = unpack(packed[:, words], 4).reshape(len(packed), -1, 2, 4)  # even, then odd
    return codes.transpose(1, 3, 2, 0).reshape(-1, len(packed))[wanted]
