"""How a sequence's KV and recurrent state are divided among pages.

Every page has the same size and comes from one pool, so memory that a window frees can hold
anything else. "Formats" in docs/architecture.md describes the bytes.
"""

from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from baton.protocol.model import PAGE_TOKENS, AttentionLayers, KvType, ModelConfig, RecurrentLayers

# A page is as large as it can be while no group's pages are more than this share unused.
_UNUSED_SHARE = 0.06
_STRIPE_UNIT = 64  # a cache line


class PageLayout(Struct, frozen=True):
    """A sequence has a page table for each of `tables`, and `state_pages` for recurrent state.

    A table's page holds PAGE_TOKENS tokens of its layers, as [layer][K or V][head], and may end in
    unused bytes. A model whose layers are all alike has one table.

    A state page starts with a stripe for each key head. A head's stripes, joined in the pages'
    order, hold its state in fp32. For each layer in turn, that is its value heads' matrices as
    [value head][key dim][value dim], and then the convolution's last inputs as [token][channel]:
    oldest first, with the query's channels, the key's, and then the values'.

    Any page may have held anything before, so bytes that a sequence has not written may be NaN.
    """

    page_bytes: int
    tables: tuple[AttentionLayers, ...]  # with sizes and ropes filled in
    state_pages: int = 0
    stripe_bytes: int = 0
    state_layer_bytes: int = 0  # of one key head

    def place(self, layer: int) -> tuple[int, int]:
        """An attention layer's table, and its number among that table's layers."""
        [number] = (i for i, table in enumerate(self.tables) if layer in table.layers)
        return number, self.tables[number].layers.index(layer)

    def pages_read(self, start: int, stop: int) -> list[range]:
        """For each table, the pages that the tokens from `start` to `stop` read or write."""
        return [range(table.first_page(start), -(-stop // PAGE_TOKENS)) for table in self.tables]


def head_bytes(head_dim: int, kv_type: KvType) -> int:
    """One head's keys in a page, or its values. In int8, each token has an fp32 scale too."""
    return PAGE_TOKENS * (head_dim + 4 if kv_type == "int8" else 2 * head_dim)


def page_layout(config: ModelConfig) -> PageLayout:
    if not config.cache:
        return PageLayout(0, ())
    return _lay_out(tuple(config.attention), config.recurrent, config.kv_type)


@lru_cache
def _lay_out(
    groups: tuple[AttentionLayers, ...], state: RecurrentLayers | None, kv_type: KvType
) -> PageLayout:
    layer_bytes = {g: 2 * g.kv_heads * head_bytes(g.head_dim, kv_type) for g in groups}

    def tables_of(group: AttentionLayers, page_bytes: int) -> list[AttentionLayers]:
        fitting = page_bytes // layer_bytes[group]
        starts = range(0, len(group.layers), fitting)
        return [replace(group, layers=group.layers[first : first + fitting]) for first in starts]

    def unused_shares(page_bytes: int) -> list[float]:
        """The worst group's comes first. Small shares all count alike."""
        shares = (
            1 - len(group.layers) * size / (len(tables_of(group, page_bytes)) * page_bytes)
            for group, size in layer_bytes.items()
        )
        return sorted((max(share, _UNUSED_SHARE) for share in shares), reverse=True)

    sizes = {n * size for g, size in layer_bytes.items() for n in range(1, len(g.layers) + 1)}
    page_bytes = min(
        (size for size in sizes if size >= max(layer_bytes.values())),
        key=lambda size: (unused_shares(size), -size),
    )
    tables = tuple(table for group in groups for table in tables_of(group, page_bytes))
    if state is None:
        return PageLayout(page_bytes, tables)
    values = state.value_heads // state.key_heads * state.value_dim
    floats = state.key_dim * values + (state.conv_width - 1) * (2 * state.key_dim + values)
    stripe_bytes = page_bytes // state.key_heads // _STRIPE_UNIT * _STRIPE_UNIT
    state_pages = -(-len(state.layers) * 4 * floats // stripe_bytes)
    return PageLayout(page_bytes, tables, state_pages, stripe_bytes, 4 * floats)
