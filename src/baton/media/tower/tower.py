"""Runs a model's tower and projector, one tile at a time.

torch's bits vary with the shape of a batch and with the number of threads. So a tile is always
encoded alone and on one thread, and the caller gets its speed from encoding several at once.
On a GPU the tower multiplies in bf16, on a separate CUDA stream.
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

from baton.backends.torch.streams import SideStream
from baton.errors import SetupError
from baton.media.families import find_family
from baton.media.fused import can_fuse, fuse
from baton.media.payload import EMBEDS, Piece, unpack
from baton.media.threads import work_alone
from baton.media.tower.weights import load_weights

# Workers can be threads of one process, and transformers patches torch while it builds a model.
_BUILDING = threading.Lock()


@dataclass(frozen=True)
class Tile:
    """The smallest part of an item that can be encoded alone."""

    rows: int
    encode: Callable[[], NDArray[np.float32]]  # [rows, media_width], on the calling thread only


class Tower:
    def __init__(self, folder: Path, gpu: torch.device | None = None) -> None:
        # Called on the encoding thread before each layer. It may raise, to abandon the tile.
        self.interrupt: Callable[[], None] = lambda: None
        self._device, self._in_bf16 = gpu or torch.device("cpu"), gpu is not None
        self._stream = SideStream(self._device)
        work_alone()
        with _BUILDING:
            module, config = find_family(folder)
            with no_init_weights():
                self._network: nn.Module = module.Network(config).float().eval()
        load_weights(self._network, folder)
        if gpu:
            self._move_to_gpu()
        stacks = [m for m in self._network.modules() if isinstance(m, nn.ModuleList)]
        fusing = not gpu and can_fuse()
        for layer in itertools.chain(*stacks):
            layer.register_forward_pre_hook(self._before_layer)
            if fusing:
                fuse(layer)

    def tiles(self, payload: bytes) -> list[Tile]:
        """In the order of the item's rows."""
        return [Tile(piece.rows, partial(self._encode, piece)) for piece in unpack(payload)]

    def _move_to_gpu(self) -> None:
        for layer in self._network.modules():
            if isinstance(layer, nn.Linear):  # or autocast would convert them for every tile
                layer.bfloat16()
        try:
            self._network.to(self._device)
        except torch.OutOfMemoryError as error:
            raise SetupError(f"the model's tower does not fit on {self._device}") from error

    def _before_layer(self, layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        self.interrupt()
        # A convolution leaves the rows transposed in memory. Each residual sum would keep them so,
        # and each norm would pay for a copy.
        return (inputs[0].contiguous(), *inputs[1:]) if inputs else inputs

    def _encode(self, piece: Piece) -> NDArray[np.float32]:
        work_alone()
        precision = torch.autocast(self._device.type, torch.bfloat16, enabled=self._in_bf16)
        with self._stream.current(), precision:
            tensors = piece.tensors()
            if (rows := tensors.get(EMBEDS)) is None:
                rows = self._network({name: t.to(self._device) for name, t in tensors.items()})
            if len(rows) != piece.rows:
                raise ValueError(f"the tower made {len(rows)} rows for {piece.rows} placeholders")
            return rows.float().cpu().contiguous().numpy()
