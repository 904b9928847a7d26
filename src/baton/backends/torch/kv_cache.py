"""One rank's pages, and their conversion to the wire's layout, which is not sharded.

How a page is divided among ranks and arranged on a device depends on its form: the shape of its KV
heads, or recurrent state. Transfers name pages only by number. So if a model has several forms:

- The cache remembers each page's form from the last step that listed the page.
- A page that arrives is kept as it came, in an equal run of bytes on each rank. The first step that
  lists it shows its form, and converts it.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from baton.backends.batch import ModelInput
from baton.backends.sharding import kv_heads_of
from baton.backends.torch.pages import codes_and_scales
from baton.backends.torch.rank import Rank
from baton.backends.torch.step import listed_pages
from baton.protocol.model import PAGE_TOKENS, AttentionLayers, ModelConfig
from baton.protocol.page_layout import head_bytes, page_layout

_WORD = 4  # pages are moved as int32
_ALIGNMENT = 32  # of a page, in words
_CONVERTED_BYTES = 64 << 20  # at a time, which bounds the temporary memory


class _Form(NamedTuple):
    """A page on the wire is [runs, heads, words], and then unused bytes. Ranks divide the heads."""

    runs: int
    heads: int
    words: int
    is_kv: bool = False  # the runs are then each layer's keys and values


class LayerPages(NamedTuple):
    """Each is [pages, this rank's kv heads, ...], where `pages.py` describes the rest."""

    keys: Tensor
    values: Tensor
    table: int  # which of a sequence's page tables lists them


class KVCache:
    """Every rank must make the same calls in the same order.

    A check that needs unrounded KV may give a `dtype`. Such pages cannot be sent.
    """

    state: Tensor  # of a recurrent model: fp32 [pages, this rank's key heads, a stripe]

    def __init__(
        self, config: ModelConfig, rank: Rank, pages: int, dtype: torch.dtype | None = None
    ) -> None:
        self._rank, self._layout = rank, (layout := page_layout(config))
        self._dtype = dtype or (torch.int8 if config.kv_type == "int8" else torch.bfloat16)

        def form_of(table: AttentionLayers) -> _Form:
            size = head_bytes(table.head_dim, config.kv_type)
            layers = layout.page_bytes // (2 * table.kv_heads * size)
            size = PAGE_TOKENS * table.head_dim * dtype.itemsize if dtype else size
            return _Form(2 * layers, table.kv_heads, size // _WORD, True)

        listed = [form_of(table) for table in layout.tables]
        if config.recurrent:
            listed.append(_Form(1, config.recurrent.key_heads, layout.stripe_bytes // _WORD))
        self._forms = list(dict.fromkeys(listed))
        self._is_mixed = len(self._forms) > 1
        if self._is_mixed:
            self._forms.append(_Form(1, rank.count, -(-layout.page_bytes // _WORD // rank.count)))
        # Forms by their numbers. The last is that of a page that has just arrived.
        self._arrived = len(self._forms) - 1
        self._listed_forms = np.resize([*map(self._forms.index, listed)], len(layout.tables) + 1)
        self._page_forms = np.zeros(pages, np.int8)
        self._lock, self._last_use = threading.Lock(), list[torch.cuda.Event]()

        self.memory, self._views = self._allocate(pages)  # both have a row for each page
        self.shard_bytes = self.memory.shape[1:].numel() * _WORD  # this rank's part of one page
        self.layers: dict[int, LayerPages] = {}
        for number, table in enumerate(layout.tables):
            runs = self._typed(self._views[listed[number]])
            for place, layer in enumerate(table.layers):
                self.layers[layer] = LayerPages(runs[:, 2 * place], runs[:, 2 * place + 1], number)
        if config.recurrent:
            self.state = self._views[listed[-1]][:, 0].view(torch.float32)

    def prepare(self, inputs: ModelInput) -> None:
        """Makes a step's copies, and gives each page that it lists the form that it is used in."""
        for source, target in inputs.copies:
            self.memory[target] = self.memory[source]
            self._page_forms[target] = self._page_forms[source]
        if not self._is_mixed:
            return
        _, counts = listed_pages(inputs, self._layout)
        pages = np.array(inputs.pages)
        forms = np.tile(self._listed_forms, len(counts)).repeat(counts.ravel())
        has_arrived = self._page_forms[pages] == self._arrived
        if has_arrived.any():
            with self._in_turn():
                for number in np.unique(forms[has_arrived]):
                    self._convert(
                        np.unique(pages[has_arrived & (forms == number)]).tolist(), number
                    )
        self._page_forms[pages] = forms

    def read_pages(self, pages: list[int]) -> Tensor:
        """Gives rank 0 the whole pages, as uint8 [pages, page_bytes]."""
        if not self._is_mixed:
            return self._read(pages, self._forms[0]).view(torch.uint8)
        data = self.memory.new_empty((len(pages), self._layout.page_bytes // _WORD))
        with self._in_turn():
            forms = self._page_forms[pages]
            for number in np.unique(forms):
                rows = np.flatnonzero(forms == number).tolist()
                data[rows] = self._read([pages[row] for row in rows], self._forms[number])
        return data.view(torch.uint8)

    def write_pages(self, pages: list[int], data: Tensor | None) -> None:
        """Rank 0 has `data`, as `read_pages` gave it."""
        words = None if data is None else data.view(torch.int32)
        self._write(pages, self._forms[self._arrived], words)
        self._page_forms[pages] = self._arrived

    def _allocate(self, pages: int) -> tuple[Tensor, dict[_Form, Tensor]]:
        """The pool, and for each form a view of it as [pages, runs, this rank's heads, words]."""
        rank = self._rank
        shapes = {
            f: torch.Size([f.runs, len(rank.kv_heads(f.heads)), f.words]) for f in self._forms
        }
        if not shapes:  # the model keeps no KV
            return torch.empty(pages, 0, dtype=torch.int32, device=rank.device), {}
        if not self._is_mixed:  # a layer's pages can then lie together, as attention reads them
            [(form, (runs, *rest))] = shapes.items()
            memory = torch.empty(runs, pages, *rest, dtype=torch.int32, device=rank.device)
            return memory.transpose(0, 1), {form: memory.transpose(0, 1)}
        size = -(-max(shape.numel() for shape in shapes.values()) // _ALIGNMENT) * _ALIGNMENT
        memory = torch.empty(pages, size, dtype=torch.int32, device=rank.device)
        return memory, {f: memory[:, : s.numel()].unflatten(1, s) for f, s in shapes.items()}

    def _convert(self, pages: list[int], number: int) -> None:
        at_once = max(1, _CONVERTED_BYTES // self._layout.page_bytes)
        for first in range(0, len(pages), at_once):
            some = pages[first : first + at_once]
            data = self._read(some, self._forms[self._arrived])
            self._write(some, self._forms[number], None if self._rank.number else data)
        self._page_forms[pages] = number

    def _read(self, pages: list[int], form: _Form) -> Tensor:
        """As [pages, words] on the wire. Only rank 0's result is whole."""
        own = self._views[form][pages]
        if form.is_kv:
            plain, own = own, own.new_empty(own.shape)
            targets = _on_wire(self._typed(own))
            for source, target in zip(_as_pairs(self._typed(plain)), targets, strict=True):
                target.copy_(source)
            if self._dtype != torch.int8:
                # The native kernels multiply the values past a page's last token by zero.
                targets[1].nan_to_num_(0, 0, 0)
        if len(parts := self._rank.gather(own.contiguous())) > 1:
            own = torch.cat([*dict(zip(self._shards(form), parts, strict=True)).values()], dim=2)
        return _resized(own.flatten(1), self._layout.page_bytes // _WORD)

    def _write(self, pages: list[int], form: _Form, data: Tensor | None) -> None:
        view, parts = self._views[form], []
        if data is not None:
            whole = _resized(data, form.runs * form.heads * form.words).unflatten(1, form[:3])
            parts = [whole[:, :, heads.start : heads.stop] for heads in self._shards(form)]
        if self._rank.group:
            own = view.new_empty((len(pages), *view.shape[1:]))
            self._rank.scatter(own, [part.contiguous() for part in parts])
        else:
            [own] = parts
        if form.is_kv:
            sources, own = _on_wire(self._typed(own)), own.new_empty(own.shape)
            for source, target in zip(sources, _as_pairs(self._typed(own)), strict=True):
                target.copy_(source)
        view[pages] = own

    def _shards(self, form: _Form) -> list[range]:
        return [kv_heads_of(form.heads, n, self._rank.count) for n in range(self._rank.count)]

    def _typed(self, words: Tensor) -> Tensor:
        return torch.unflatten(words.view(self._dtype), -1, (PAGE_TOKENS, -1))

    @contextlib.contextmanager
    def _in_turn(self) -> Iterator[None]:
        """Keeps a page from being sent while it is converted, on another thread and stream."""
        device = self._rank.device
        streams = [torch.cuda.current_stream(device)] if device.type == "cuda" else []
        with self._lock:
            for stream, event in zip(streams, self._last_use, strict=False):
                stream.wait_event(event)
            yield
            self._last_use = [stream.record_event() for stream in streams]


def _resized(rows: Tensor, width: int) -> Tensor:
    return (
        rows[:, :width]
        if rows.shape[1] >= width
        else functional.pad(rows, (0, width - rows.shape[1]))
    )


def _as_pairs(pages: Tensor) -> list[Tensor]:
    """Views of [page, run, head, ...] in the order of `_on_wire`."""
    codes, scales = codes_and_scales(pages)
    keys, values = codes[:, ::2].unflatten(4, (-1, 2)), codes[:, 1::2].unflatten(3, (-1, 2))
    return [keys.transpose(3, 4), values.transpose(4, 5), *([] if scales is None else [scales])]


def _on_wire(pages: Tensor) -> list[Tensor]:
    """A head's keys are [dim / 2, token, 2] there, and its values [token / 2, dim, 2].

    In int8, the scales follow them as they do on the device.
    """
    codes, scales = codes_and_scales(pages)
    keys = codes[:, ::2].flatten(3).unflatten(3, (-1, PAGE_TOKENS, 2))
    values = codes[:, 1::2].flatten(3).unflatten(3, (PAGE_TOKENS // 2, -1, 2))
    return [keys, values, *([] if scales is None else [scales])]
