"""Translates a vLLM server's KV events into Baton's pages, as hints for routing.

- vLLM's blocks may have any size. A page counts as cached while the block in which it ends is.
- From a prompt's first item of media on, vLLM's tokens differ from the frontend's. Those pages
  count as cached while all the blocks of the prompt's last item are.
"""

from collections import Counter
from typing import Any, NamedTuple, TypeVar

from baton.protocol.cache_events import CacheEvent, Removed, Stored
from baton.protocol.media import page_marks
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import page_keys, root_key, short_key, short_keys, whole_pages
from baton.protocol.sequence import Scope, Sequence
from baton.worker.vllm.bodies import cache_salt
from baton.worker.vllm.subscriber import AllBlocksCleared, BlockRemoved, BlockStored, Event, Hash

T = TypeVar("T")

# How many salts, and how many prompts with media, are remembered until their events come.
_MAX_NOTED = 4096
_DEVICE = (None, "GPU")  # vLLM's word on every platform; any other `medium` is an offload cache


class _Block(NamedTuple):
    key: bytes  # of the last whole page up to this block's end, or else the root key
    rest: list[int]  # the tokens after that page
    is_root: bool
    scope: Scope
    pages: list[int]  # the short keys of the pages that end in this block


class _Rank:
    """The cache of one data-parallel rank."""

    def __init__(self) -> None:
        self.blocks: dict[Hash, _Block] = {}
        self.pages: Counter[int] = Counter()
        self.items: dict[Hash, list[str]] = {}  # the media items in each block that has any
        self.whole: dict[str, list[int]] = {}  # each cached item, with its prompts' pages


def _note(noted: dict[str, T], name: str, value: T) -> None:
    noted.pop(name, None)
    noted[name] = value
    if len(noted) > _MAX_NOTED:
        del noted[next(iter(noted))]


class CacheIndex:
    def __init__(self, fingerprint: bytes) -> None:
        self.events: list[CacheEvent] = []
        self.pages: Counter[int] = Counter()  # by short key, how many times the ranks have it
        self._fingerprint = fingerprint
        self._ranks: dict[int, _Rank] = {}
        self._prompts: dict[str, dict[int, Stored]] = {}  # by last item, the latest prompt's pages
        self._salts: dict[str, bytes] = {}  # by their `cache_salt`
        self._group: int | None = None

    def find(self, sequence: Sequence) -> tuple[int, int | None]:
        """Returns how many of the sequence's tokens are cached, and on which rank."""
        if sequence.needs_prompt_outputs or not self.pages:
            return 0, None
        tokens, marks = (sequence.prompt + sequence.output)[:-1], page_marks(sequence.media)
        keys = short_keys(self._fingerprint, sequence.scope, tokens, self.pages.__contains__, marks)

        def held(rank: _Rank) -> int:
            return next((n for n, key in enumerate(keys) if key not in rank.pages), len(keys))

        pages, number = max((held(rank), number) for number, rank in self._ranks.items())
        return pages * PAGE_TOKENS, number if pages else None

    def expect(self, sequence: Sequence) -> None:
        """Remembers a prompt's salt and media, which are needed to translate its events."""
        if salt := sequence.scope.salt:
            _note(self._salts, cache_salt(salt), salt)
        if not sequence.media:
            return
        last = sequence.media[-1]
        tokens, item = sequence.prompt[: whole_pages(last.end)], last.key.hex()
        root, marks = root_key(self._fingerprint, sequence.scope), page_marks(sequence.media)
        keys = [short_key(key) for key in page_keys(root, tokens, marks)]
        known: dict[int, Stored] = {}
        _note(self._prompts, item, known)
        for n, key in enumerate(keys):
            page = tokens[n * PAGE_TOKENS : (n + 1) * PAGE_TOKENS]
            parent, scope = (keys[n - 1], None) if n else (None, sequence.scope)
            known[key] = Stored(key, parent, page, scope)
        for rank in self._ranks.values():
            if item in rank.whole:
                self._count_media_pages(rank, item)

    def apply(self, number: int, events: list[Event]) -> None:
        rank = self._ranks.setdefault(number, _Rank())
        for event in events:
            match event:
                case BlockStored() if self._is_followed(event):
                    self._store(rank, event)
                case BlockRemoved() if event.medium in _DEVICE:
                    if event.group_idx in (None, self._group):
                        self._remove(rank, event.block_hashes)
                case AllBlocksCleared():
                    self._remove(rank, [*rank.blocks, *rank.items])
                case _:
                    pass

    def clear(self) -> None:
        for number in self._ranks:
            self.apply(number, [AllBlocksCleared()])

    def _is_followed(self, event: BlockStored) -> bool:
        """Follows only the device's blocks, with no LoRA, in a group of full-attention layers."""
        kind = event.kv_cache_spec_kind or ""
        if self._group is None and not ("sliding" in kind or "mamba" in kind):
            self._group = event.group_idx
        is_plain = event.medium in _DEVICE and not (event.lora_id or event.lora_name)
        return is_plain and event.group_idx == self._group

    def _store(self, rank: _Rank, event: BlockStored) -> None:
        size, name = event.block_size, event.parent_block_hash
        extras = event.extra_keys or [None] * len(event.block_hashes)
        parent = self._root(extras[0] or []) if name is None and extras else None
        parent = parent if name is None else rank.blocks.get(name)
        for n, (name, extra) in enumerate(zip(event.block_hashes, extras, strict=False)):
            if items := [str(each[0]) for each in extra or [] if isinstance(each, list)]:
                rank.items[name], parent = items, None
                for item in items:
                    self._count_media_pages(rank, item)
            elif name in rank.blocks:
                parent = rank.blocks[name]
            elif parent:
                tokens = event.token_ids[n * size : (n + 1) * size]
                parent = rank.blocks[name] = self._extend(rank, parent, tokens)

    def _root(self, extra: list[Any]) -> _Block:
        spelling = next((each for each in extra if isinstance(each, str)), "")
        scope = Scope(salt=self._salts.get(spelling, spelling.encode()))
        return _Block(root_key(self._fingerprint, scope), [], True, scope, [])

    def _extend(self, rank: _Rank, parent: _Block, tokens: list[int]) -> _Block:
        tokens, last, is_root, pages = parent.rest + tokens, parent.key, parent.is_root, []
        for n, key in enumerate(page_keys(last, tokens)):
            page = tuple(tokens[n * PAGE_TOKENS : (n + 1) * PAGE_TOKENS])
            before, scope = (None, parent.scope) if is_root else (short_key(last), None)
            pages.append(self._hold(rank, Stored(short_key(key), before, page, scope)))
            last, is_root = key, False
        return _Block(last, tokens[whole_pages(len(tokens)) :], is_root, parent.scope, pages)

    def _count_media_pages(self, rank: _Rank, item: str) -> None:
        """Counts the pages of the latest prompt that ends with this cached item."""
        held = rank.whole.setdefault(item, [])
        new = self._prompts.get(item, {}).keys() - held
        held += [self._hold(rank, s) for s in self._prompts.get(item, {}).values() if s.key in new]

    def _hold(self, rank: _Rank, page: Stored) -> int:
        if page.key not in self.pages:
            self.events.append(page)
        self.pages[page.key] += 1
        rank.pages[page.key] += 1
        return page.key

    def _remove(self, rank: _Rank, names: list[Hash]) -> None:
        keys: list[int] = []
        for name in names:
            keys += block.pages if (block := rank.blocks.pop(name, None)) else ()
            for item in rank.items.pop(name, ()):
                keys += rank.whole.pop(item, ())
        for key in keys:
            for counts in (rank.pages, self.pages):
                counts[key] -= 1
                if not counts[key]:
                    del counts[key]
            if key not in self.pages:
                self.events.append(Removed(key))
