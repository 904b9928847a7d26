"""One rank's KV pages, and their conversion to the wire's layout, which is not sharded."""

import torch
from torch import Tensor

from baton.backends.sharding import kv_heads_of
from baton.backends.torch.pages import codes_and_scales
from baton.backends.torch.rank import Rank
from baton.protocol.model import PAGE_TOKENS, ModelConfig
from baton.protocol.page_layout import page_layout


def shard_bytes(config: ModelConfig, rank: Rank) -> int:
    """The size of this rank's part of one page."""
    return page_layout(config).page_bytes // config.kv_heads * len(rank.kv_heads(config.kv_heads))


class KVCache:
    """Every rank must make the same calls in the same order."""

    def __init__(self, config: ModelConfig, rank: Rank, pages: int) -> None:
        self._config, self._rank = config, rank
        heads = len(rank.kv_heads(config.kv_heads))
        dtype = torch.int8 if config.kv_type == "int8" else torch.bfloat16
        width = config.head_bytes // PAGE_TOKENS // dtype.itemsize
        shape = config.layers, 2, pages, heads, PAGE_TOKENS, width
        self.kv = torch.empty(shape, dtype=dtype, device=rank.device)
        self._shards = [kv_heads_of(config.kv_heads, n, rank.count) for n in range(rank.count)]

    def copy(self, source: int, target: int) -> None:
        self.kv[:, :, target] = self.kv[:, :, source]

    def read_pages(self, pages: list[int]) -> Tensor:
        """Gives rank 0 the whole pages, as uint8 [pages, page_bytes]."""
        own = self.kv[:, :, pages].movedim(2, 0)
        paired = torch.empty_like(own, memory_format=torch.contiguous_format)
        for source, target in zip(_as_pairs(own), _on_wire(paired), strict=True):
            target.copy_(source)
        parts = self._rank.gather(paired.view(torch.uint8))
        if len(parts) > 1:
            parts = [torch.cat([*dict(zip(self._shards, parts, strict=True)).values()], dim=3)]
        return parts[0].flatten(1) if parts else paired

    def write_pages(self, pages: list[int], data: Tensor | None) -> None:
        """Rank 0 has `data`, as `read_pages` gave it."""
        config, rank = self._config, self._rank
        shape = len(pages), config.layers, 2, -1, PAGE_TOKENS, config.head_bytes // PAGE_TOKENS
        parts = (
            []
            if data is None
            else [data.view(shape)[:, :, :, h.start : h.stop] for h in self._shards]
        )
        if rank.group:
            shape = *shape[:3], self.kv.shape[3], *shape[4:]
            paired = torch.empty(shape, dtype=torch.uint8, device=rank.device)
            rank.scatter(paired, [part.contiguous() for part in parts])
        else:
            [paired] = parts
        paired = paired.view(self.kv.dtype)
        own = torch.empty_like(paired)
        for source, target in zip(_on_wire(paired), _as_pairs(own), strict=True):
            target.copy_(source)
        self.kv[:, :, pages] = own.movedim(0, 2)


def clear_tail(config: ModelConfig, page: Tensor, kept: int) -> None:
    """Zeroes an exported page past its first tokens, where native kernels need finite values."""
    if config.kv_type == "int8":  # whose bytes there may be anything
        return
    shape = 1, config.layers, 2, config.kv_heads, PAGE_TOKENS, config.head_dim
    keys, values = _on_wire(page.view(torch.bfloat16).view(shape))
    keys[..., kept:, :] = 0
    values[..., (kept + 1) // 2 :, :, 0] = 0
    values[..., kept // 2 :, :, 1] = 0


def _as_pairs(pages: Tensor) -> list[Tensor]:
    """Views of [page, layer, K or V, head, ...] in the order of `_on_wire`."""
    codes, scales = codes_and_scales(pages)
    keys, values = codes.unbind(2)
    keys, values = keys.unflatten(4, (-1, 2)), values.unflatten(3, (-1, 2))
    return [keys.transpose(3, 4), values.transpose(4, 5), *([] if scales is None else [scales])]


def _on_wire(pages: Tensor) -> list[Tensor]:
    """A head's keys are [dim / 2, token, 2] there, and its values [token / 2, dim, 2].

    In int8, the scales follow them as they do on the device.
    """
    codes, scales = codes_and_scales(pages)
    keys, values = codes.flatten(4).unbind(2)
    keys = keys.unflatten(3, (-1, PAGE_TOKENS, 2))
    values = values.unflatten(3, (PAGE_TOKENS // 2, -1, 2))
    return [keys, values, *([] if scales is None else [scales])]
