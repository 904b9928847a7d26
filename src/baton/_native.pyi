from collections.abc import Sequence
from enum import Enum
from typing import overload

import numpy as np
from numpy.typing import NDArray

from baton.backends.quantized import Layout
from baton.protocol.model import RecurrentLayers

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
    ACTIVATED = 4

class Activation(Enum):
    SILU = 0
    GELU = 1
    SIGMOID = 2
    CLAMPED = 3
    GELU_ERF = 4

_Vector = NDArray[np.float32] | None
_Order = NDArray[np.int32] | None
_Product = tuple[NDArray[np.uint32], int, Layout | None, _Order, _Vector, Ending, Activation]
_Source = tuple[int, _Vector, float]
_Lora = tuple[int, int, int, NDArray[np.float32], NDArray[np.float32], float]

class Machine:
    @overload
    def __init__(self, isa: str, threads: int) -> None: ...
    @overload
    def __init__(self, host: Machine) -> None: ...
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
    def use_pages(
        self, pages: NDArray[np.uint32], int8: bool, windows: Sequence[int], state_pages: int
    ) -> None: ...
    def buffer(self, width: int, /) -> int: ...
    def embed(
        self,
        table: NDArray[np.uint32],
        columns: int,
        layout: Layout | None,
        order: NDArray[np.int32] | None,
        out: int,
    ) -> None: ...
    def embed_positions(self, table: NDArray[np.float32], offset: int, out: int) -> None: ...
    def embed_segments(self, table: NDArray[np.float32], out: int) -> None: ...
    def merge_media(self, buffer: int, slice: int, /) -> None: ...
    def rms_norm(self, source: int, norm: _Vector, epsilon: float, out: int) -> None: ...
    def layer_norm(
        self, source: int, scale: NDArray[np.float32], bias: _Vector, epsilon: float, out: int
    ) -> None: ...
    def linear(self, product: _Product, source: _Source, out: int, column: int) -> None: ...
    def add(self, source: _Source, factor: float, out: int) -> None: ...
    def scale(self, buffer: int, factor: NDArray[np.float32], /) -> None: ...
    def gate(self, buffer: int, gates: int, single: bool, activation: Activation, /) -> None: ...
    def softcap(self, buffer: int, cap: float, /) -> None: ...
    def columns(self, source: int, start: int, out: int, /) -> None: ...
    def experts(
        self,
        experts: Sequence[Sequence[_Product]],
        inner: int,
        chosen: int,
        renormalise: bool,
        scales: _Vector,
        source: _Source,
        scores: int,
        out: int,
    ) -> None: ...
    def attention(
        self,
        place: tuple[int, int],
        heads: int,
        kv_heads: int,
        source: int,
        out: int,
        wanted_only: bool,
        shares_kv: bool,
        norms: tuple[_Vector, _Vector, float, bool],
        scale: float,
        sinks: _Vector,
        rope_start: int,
        rotary_dims: int,
    ) -> None: ...
    def bidirectional_attention(
        self,
        heads: int,
        kv_heads: int,
        source: int,
        out: int,
        wanted_only: bool,
        window: int,
        rope_start: int,
        rotary_dims: int,
        /,
    ) -> None: ...
    def delta_net(
        self,
        shape: RecurrentLayers,
        layer: int,
        stripe_bytes: int,
        conv: Sequence[NDArray[np.float32]],
        log_rates: NDArray[np.float32],
        step_biases: NDArray[np.float32],
        qkv: int,
        betas: int,
        steps: int,
        out: int,
    ) -> None: ...
    def keep_wanted(self, buffer: int, /) -> None: ...
    def take_pooled(self, buffer: int, out: int, /) -> None: ...
    def load_adapter(self, slot: int, loras: Sequence[_Lora], /) -> None: ...
    def rows(self, buffer: int, /) -> NDArray[np.float32]: ...
    def run(
        self,
        tokens: NDArray[np.int32],
        rotary: NDArray[np.float32],
        chunks: Sequence[tuple[int, int, int, bool]],
        pages: NDArray[np.int32],
        media: Sequence[tuple[int, NDArray[np.float32]]] = (),
        bidirectional: Sequence[tuple[int, int]] = (),
        drafts: Sequence[int] = (),
        second_segments: Sequence[int] = (),
        adapters: Sequence[int] = (),
    ) -> NDArray[np.float32]: ...
    def sample(
        self,
        logits: NDArray[np.float32],
        requests: Sequence[tuple[int, tuple[float, ...], tuple[object, ...] | None]],
        /,
    ) -> list[tuple[int, float, list[tuple[int, float]], int]]: ...
    def seconds(self) -> list[float]: ...
