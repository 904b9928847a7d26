from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from baton.backends.quantized import Layout

BLOCK: int
PANEL: int
PLANES: int
STEP: int
DEPTH_UNIT: int
PAGE_TOKENS: int
MAX_EXPERTS: int
MAX_HEAD_DIM: int
CORE_WORDS: int

def supported_isas() -> list[str]: ...
def matrix_bytes(columns: int, depth: int, layout: Layout | None) -> tuple[int, int]:
    """The bytes from one plane to the next, and in the whole matrix."""

def mark_cores(board: NDArray[np.uint64], cores: Sequence[int], busy: bool) -> None: ...

class Ending(Enum):
    STORE = 0
    ADD = 1
    GATED = 2
    GLU = 3

class Activation(Enum):
    SILU = 0
    GELU = 1
    CLAMPED = 2

_Vector = NDArray[np.float32] | None
_Order = NDArray[np.int32] | None
_Product = tuple[NDArray[np.uint32], int, Layout | None, _Order, _Vector, Ending, Activation]
_Source = tuple[int, _Vector, float]

class Machine:
    def __init__(self, isa: str, threads: int) -> None: ...
    def arrange(
        self,
        threads: int,
        board: NDArray[np.uint64] | None,
        own: Sequence[int],
        others: Sequence[int],
    ) -> None: ...
    def progress(self) -> int: ...
    def rest(self) -> None: ...
    def own_share(self) -> float: ...
    def buffer(self, width: int, /) -> int: ...
    def embed(
        self,
        table: NDArray[np.uint32],
        columns: int,
        layout: Layout | None,
        order: NDArray[np.int32] | None,
        out: int,
    ) -> None: ...
    def merge_media(self, buffer: int, slice: int, /) -> None: ...
    def linear(self, product: _Product, source: _Source, out: int, column: int) -> None: ...
    def add(self, source: _Source, factor: float, out: int) -> None: ...
    def scale(self, buffer: int, factor: float, /) -> None: ...
    def experts(
        self,
        experts: Sequence[Sequence[_Product]],
        inner: int,
        chosen: int,
        renormalise: bool,
        source: _Source,
        scores: int,
        out: int,
    ) -> None: ...
    def attention(
        self,
        pages: NDArray[np.uint32],
        int8: bool,
        layer: int,
        heads: int,
        source: int,
        out: int,
        wanted_only: bool,
        window: int,
        query_norm: NDArray[np.float32] | None,
        key_norm: NDArray[np.float32] | None,
        epsilon: float,
        scale: float,
        sinks: _Vector,
        rope: int,
    ) -> None: ...
    def keep_wanted(self, buffer: int, /) -> None: ...
    def take_pooled(
        self, buffer: int, norm: NDArray[np.float32], epsilon: float, out: int
    ) -> None: ...
    def rows(self, buffer: int, /) -> NDArray[np.float32]: ...
    def run(
        self,
        tokens: NDArray[np.int32],
        rotary: NDArray[np.float32],
        chunks: Sequence[tuple[int, int, int, bool]],
        pages: NDArray[np.int32],
        media: Sequence[tuple[int, NDArray[np.float32]]] = (),
    ) -> NDArray[np.float32]: ...
    def sample(
        self,
        logits: NDArray[np.float32],
        requests: Sequence[tuple[int, tuple[float, ...], tuple[object, ...] | None]],
        /,
    ) -> list[tuple[int, float, list[tuple[int, float]], int]]: ...
    def seconds(self) -> list[float]: ...
