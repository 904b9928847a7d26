from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

BLOCK: int
PANEL: int
PLANES: int
PLANE_GAP: int
GROUP: int
PAGE_TOKENS: int
MAX_HEAD_DIM: int

def supported_isas() -> list[str]: ...

class Ending(Enum):
    STORE = 0
    ADD = 1
    SWIGLU = 2

class Machine:
    def __init__(self, isa: str, threads: int, int8: bool) -> None: ...
    def buffer(self, width: int, /) -> int: ...
    def embed(self, table: NDArray[np.uint32], out: int) -> None: ...
    def linear(
        self,
        weights: NDArray[np.uint32],
        ending: Ending,
        source: int,
        out: int,
        norm: NDArray[np.float32] | None,
        epsilon: float,
    ) -> None: ...
    def attention(
        self,
        pages: NDArray[np.uint32],
        layer: int,
        heads: int,
        source: int,
        out: int,
        wanted_only: bool,
    ) -> None: ...
    def keep_wanted(self, buffer: int, /) -> None: ...
    def run(
        self,
        tokens: NDArray[np.int32],
        rotary: NDArray[np.float32],
        chunks: Sequence[tuple[int, int, int]],
        pages: NDArray[np.int32],
        /,
    ) -> NDArray[np.float32]: ...
    def sample(
        self,
        logits: NDArray[np.float32],
        draws: Sequence[tuple[int, float, int, float, int, int, int, int]],
        /,
    ) -> list[tuple[int, float, list[tuple[int, float]]]]: ...
    def seconds(self) -> list[float]: ...
