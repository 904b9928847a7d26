"""A model folder's tokeniser and special tokens."""

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

import tokenizers

from baton.protocol.errors import SetupError
from baton.text.spelling import Spelling
from baton.text.tokenizer_spec import Spec, read_spec


class Tokenizer:
    """An id that is not in the vocabulary has no text, and is never an error."""

    def __init__(self, folder: Path) -> None:
        spec = read_spec(folder)
        try:
            self._inner = tokenizers.Tokenizer.from_str(spec.json)
        except Exception as error:  # the library raises nothing narrower
            raise SetupError(f"{folder / 'tokenizer.json'} is not a tokeniser: {error}") from error
        self._inner.encode_special_tokens = bool(spec.config.get("split_special_tokens"))
        self._before, self._after = _added_around(self._inner, spec)
        self._inner.post_processor = None  # `encode` adds its tokens
        self._encoder = self._inner
        self._meant: dict[int, int] = {}  # the encoder's ids that stand for others
        self._spelling = Spelling(spec.decoders)
        self._bytes: dict[int, bytes] = {}  # filled as tokens are met
        self._added = self._inner.get_added_tokens_decoder()

        self.config = spec.config
        self.special_tokens = spec.special_tokens
        self.added_ids = frozenset(self._added)
        self.special_ids = frozenset(i for i, token in self._added.items() if token.special)
        self.strips_space = self._spelling.strips_space
        self.vocab: int = max(self._inner.get_vocab_size(False) - 1, *self._added, 0) + 1

    @property
    def stop_ids(self) -> set[int]:
        token = self.token_id(self.special_tokens.get("eos_token", ""))
        return set() if token is None else {token}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch form releases the GIL.
        [encoding] = self._encoder.encode_batch_fast([text])
        ids: list[int] = encoding.ids
        ids = [self._meant.get(token, token) for token in ids] if self._meant else ids
        return self._before + ids + self._after if add_special_tokens else ids

    def with_aliases(self, aliases: Mapping[str, str]) -> Self:
        """One that takes these added tokens by their aliases, and their own spellings as text."""
        inner, other = self._inner, copy.copy(self)
        other._encoder = encoder = tokenizers.Tokenizer(inner.model)  # the vocabulary is shared
        for stage in ("normalizer", "pre_tokenizer", "post_processor", "encode_special_tokens"):
            if (value := getattr(inner, stage)) is not None:
                setattr(encoder, stage, value)

        def respelt(token: tokenizers.AddedToken) -> tokenizers.AddedToken:
            if token.content not in aliases:
                return token
            flags = ("single_word", "lstrip", "rstrip", "normalized")
            kept = {flag: getattr(token, flag) for flag in flags}
            return tokenizers.AddedToken(aliases[token.content], special=False, **kept)

        # An alias for an entry of the vocabulary takes a new id. It comes last, and moves no other.
        size = inner.get_vocab_size(False)
        order = sorted(self._added, key=lambda i: (i < size and self.piece(i) in aliases, i))
        tokens = {i: respelt(self._added[i]) for i in order}
        encoder.add_tokens(list(tokens.values()))
        meant = {encoder.token_to_id(token.content): i for i, token in tokens.items()}
        other._meant = {given: i for given, i in meant.items() if given is not None and given != i}
        return other

    def decode(self, ids: Iterable[int], *, keep_special: bool = False) -> str:
        kept = ids if keep_special else (token for token in ids if token not in self.special_ids)
        text = b"".join(map(self.token_bytes, kept)).decode(errors="replace")
        return text.removeprefix(" ") if self.strips_space else text

    def token_id(self, text: str) -> int | None:
        """The token whose vocabulary entry is `text`."""
        token: int | None = self._inner.token_to_id(text)
        return token

    def piece(self, token: int) -> str:
        """A token's entry in the vocabulary."""
        if token in self._added:
            return str(self._added[token].content)
        return (self._inner.id_to_token(token) or "") if 0 <= token < self.vocab else ""

    def token_bytes(self, token: int) -> bytes:
        """What a token, special or not, adds in the middle of a text."""
        if token not in self._bytes and 0 <= token < self.vocab:
            # An added token that is normalised stands for the space before it too.
            piece = self._inner.id_to_token(token) or ""
            self._bytes[token] = self._spelling.of(piece, added=token in self._added)
        return self._bytes.get(token, b"")

    def spell(self, token: int) -> str:
        """`token_bytes` as text."""
        return self.token_bytes(token).decode(errors="replace")


def _added_around(inner: tokenizers.Tokenizer, spec: Spec) -> tuple[list[int], list[int]]:
    """The ids before and after a text: the post-processor's, and those that the config asks for."""
    text, no_token = tokenizers.Encoding(), 2**32 - 1
    text.pad(1, pad_id=no_token)
    ids = inner.post_process(text).ids
    before, after = ids[: ids.index(no_token)], ids[ids.index(no_token) + 1 :]

    def missing(role: str, present: list[int]) -> list[int]:
        if not (spec.config.get(f"add_{role}") and role in spec.special_tokens):
            return []
        token = inner.token_to_id(spec.special_tokens[role])
        return [] if token in present else [token]

    return missing("bos_token", before) + before, after + missing("eos_token", after)
