"""Runs a model's tower and projector, one tile at a time.

torch's bits vary with the shape of a batch and with the number of threads. So a tile is always
encoded alone and on one thread, and the caller gets its speed from encoding several at once.
"""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from transformers.initialization import no_init_weights

from baton.media.families import find_family
from baton.media.fused import can_fuse, fuse
from baton.media.payload import EMBEDS, Piece, unpack
from baton.media.threads import work_alone
from baton.media.weights import load_weights

# Workers can be threads of one process, and transformers patches torch while it builds a model.
_BUILDING = threading.Lock()


@dataclass(frozen=True)
class Tile:
    """The least of an item that can be encoded alone."""

    rows: int
    encode: Callable[[], NDArray[np.float32]]  # [rows, media_width], on the calling thread only


class Tower:
    def __init__(self, folder: Path) -> None:
        # Called on the encoding thread before each layer. It may raise, to abandon the tile.
        self.interrupt: Callable[[], None] = lambda: None
        work_alone()
        with _BUILDING:
            module, config = find_family(folder)
            with no_init_weights():
                self._network: nn.Module = module.Network(config).float().eval()
        load_weights(self._network, folder)
        stacks = [m for m in self._network.modules() if isinstance(m, nn.ModuleList)]
        fusing = can_fuse()
        for layer in itertools.chain(*stacks):
            layer.register_forward_pre_hook(self._before_layer)
            if fusing:
                fuse(layer)

    def tiles(self, payload: bytes) -> list[Tile]:
        """In the order of the item's rows."""
        return [Tile(piece.rows, partial(self._encode, piece)) for piece in unpack(payload)]

    def _before_layer(self, layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        self.interrupt()
        # A convolution leaves the rows transposed in memory. Each residual sum would keep them so,
        # and each norm would pay for a copy.
        return (inputs[0].contiguous(), *inputs[1:]) if inputs else inputs

    def _encode(self, piece: Piece) -> NDArray[np.float32]:
        work_alone()
        with torch.inference_mode():
            tensors = piece.tensors()
            rows = tensors[EMBEDS].float() if EMBEDS in tensors else self._network(tensors)
            if len(rows) != piece.rows:
                raise ValueError(f"the tower made {len(rows)} rows for {piece.rows} placeholders")
            return rows.contiguous().numpy()
