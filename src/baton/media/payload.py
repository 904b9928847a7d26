"""What the frontend sends to a tower: an item, cut into pieces that are encoded one by one."""

import msgspec
import safetensors.torch
from torch import Tensor

Tensors = dict[str, Tensor]

EMBEDS = "image_embeds"  # a piece with a tensor of this name is encoded already


class Piece(msgspec.Struct, frozen=True, array_like=True):
    rows: int
    file: memoryview  # safetensors; a view, so that listing the pieces copies nothing

    @classmethod
    def of(cls, rows: int, tensors: Tensors) -> "Piece":
        saved = safetensors.torch.save({name: t.contiguous() for name, t in tensors.items()})
        return cls(rows, memoryview(saved))

    def tensors(self) -> Tensors:
        return safetensors.torch.load(bytes(self.file))


def pack(pieces: list[Piece]) -> bytes:
    return msgspec.msgpack.encode(pieces)


def unpack(payload: bytes) -> list[Piece]:
    return msgspec.msgpack.decode(payload, type=list[Piece])
