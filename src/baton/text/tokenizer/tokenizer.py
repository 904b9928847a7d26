"""A model folder's tokeniser and special tokens."""

import copy
import functools
import re
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import tokenizers

from baton.errors import SetupError
from baton.text import cancel
from baton.text.tokenizer.files import TokenizerSpec, read_spec
from baton.text.tokenizer.spelling import Spelling
from baton.text.traced import Traced, is_trusted, plain

# An added token such as <tool_call> marks a prompt's structure even if it is not called special.
# Other added tokens are pieces of ordinary text: words, runs of spaces, and Gemma's HTML tags.
_MARKUP = re.compile(r"[^\w\s].*\w.*[^\w\s]")
_HTML = re.compile(
    r"</?(a|b|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|ol|p|s|span"
    r"|strong|sub|sup|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)
# A prefix for text from the middle of a prompt, so that it is not tokenised as the start of one.
_MIDDLE = secrets.token_hex(16)
_BATCH = 64  # texts that are tokenised between two checks that the request is still wanted
_NO_TOKEN = 2**32 - 1


class PairLayout(NamedTuple):
    """The special tokens around the two texts of a pair."""

    before: list[int]
    between: list[int]
    after: list[int]
    # How many of `between` have token type 0. Later tokens have type 1, unless this is None.
    first_type_between: int | None


class Tokenizer:
    """An id that is not in the vocabulary has no text, and is never an error."""

    def __init__(self, folder: Path) -> None:
        spec = read_spec(folder)
        try:
            self._inner = tokenizers.Tokenizer.from_str(spec.json)
        except Exception as error:  # the library raises nothing narrower
            raise SetupError(f"{folder / 'tokenizer.json'} is not a tokeniser: {error}") from error
        self._inner.encode_special_tokens = bool(spec.config.get("split_special_tokens"))
        # The special tokens, such as BOS and EOS, that go before and after a text.
        self.prefix_ids, self.suffix_ids = _added_around(self._inner, spec)
        self._post_processor = self._inner.post_processor
        self._has_token_types = spec.has_token_types
        self._inner.post_processor = None  # `encode` adds its tokens
        self._spelling = Spelling(spec.decoders)
        self._bytes: dict[int, bytes] = {}  # filled as tokens are met
        self._added = self._inner.get_added_tokens_decoder()

        self.config = spec.config
        self.special_tokens = spec.special_tokens
        self.added_ids = frozenset(self._added)
        self.special_ids = frozenset(i for i, token in self._added.items() if token.special)
        # The tokens that a client's text in a chat cannot spell.
        self.control_ids = self.special_ids.union(
            i
            for i, token in self._added.items()
            if _MARKUP.fullmatch(token.content) and not _HTML.fullmatch(token.content)
        )
        self.media_ids: frozenset[int] = frozenset()  # no client text at all can spell these
        self.strips_space = self._spelling.strips_space
        self.base_vocab: int = self._inner.get_vocab_size(False)  # without later added tokens
        self.vocab: int = max(self.base_vocab - 1, *self._added, 0) + 1

    @property
    def stop_ids(self) -> set[int]:
        token = self.token_id(self.special_tokens.get("eos_token", ""))
        return set() if token is None else {token}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """In a `Traced` text, only trusted characters spell a control token."""
        guarded = self.control_ids if isinstance(text, Traced) else self.media_ids
        # The batch forms release the GIL.
        ids: list[int] = (
            self._encode_guarded(text, guarded)
            if guarded
            else self._inner.encode_batch_fast([text])[0].ids
        )
        return self.prefix_ids + ids + self.suffix_ids if add_special_tokens else ids

    def encode_each(self, texts: Sequence[str], *, add_special_tokens: bool) -> list[list[int]]:
        """`encode` for many plain texts, in less time for each."""
        if self.media_ids:
            return [self.encode(text, add_special_tokens=add_special_tokens) for text in texts]
        before, after = (self.prefix_ids, self.suffix_ids) if add_special_tokens else ([], [])
        encoded = []
        for start in range(0, len(texts), _BATCH):
            cancel.check()
            batch = self._inner.encode_batch_fast(texts[start : start + _BATCH])
            encoded += [before + each.ids + after for each in batch]
        return encoded

    @functools.cached_property
    def pair_layout(self) -> PairLayout:
        if self._post_processor is None:
            return PairLayout([], [], [], None)
        pair = self._post_processor.process(_placeholder_text(), _placeholder_text())
        ids, types = pair.ids, pair.type_ids
        first, second = (index for index, token in enumerate(ids) if token == _NO_TOKEN)
        is_typed = self._has_token_types and types[second] == 1
        typed = types[first + 1 : second].count(0) if is_typed else None
        return PairLayout(ids[:first], ids[first + 1 : second], ids[second + 1 :], typed)

    def with_media_tokens(self, spellings: Iterable[str]) -> Self:
        other = copy.copy(self)
        other.media_ids = self.added_ids & frozenset(map(self._inner.token_to_id, spellings))
        other.control_ids = self.control_ids | other.media_ids
        return other

    def _encode_guarded(self, text: str, guarded: frozenset[int]) -> list[int]:
        """Encodes `text`, treating a `guarded` token as ordinary text wherever a client typed it.

        Added tokens split a text into stretches that are tokenised separately. So only the stretch
        between the two nearest trusted added tokens has to be encoded again.
        """
        [encoding] = self._inner.encode_batch([text])
        found, characters = encoding.ids, plain(text)
        ids: list[int] = []
        next_index = next_character = 0  # just after the last added token that was kept
        typed = False
        for index in [i for i, token in enumerate(found) if token in self.added_ids]:
            start, end = encoding.token_to_chars(index) or (0, 0)
            spelling = characters[start:end]  # a token may take in the spaces beside it
            core = end - len(spelling.lstrip()), start + len(spelling.rstrip())
            if found[index] in guarded and not is_trusted(text, *core):
                typed = True
                continue
            if typed:
                ids += self._encode_literally(characters, next_character, start, guarded)
            ids += found[index if typed else next_index : index + 1]
            next_index, next_character, typed = index + 1, end, False
        if typed:
            return ids + self._encode_literally(characters, next_character, len(text), guarded)
        return [*ids, *found[next_index:]]

    def _encode_literally(
        self, text: str, start: int, end: int, guarded: frozenset[int]
    ) -> list[int]:
        cancel.check()
        stretch = text[start:end]
        [encoding] = self._literal.encode_batch_fast([_MIDDLE + stretch if start else stretch])
        found: list[int] = encoding.ids[1:] if start else encoding.ids
        if guarded.isdisjoint(found):
            return found
        # Some vocabularies, such as Unigram ones, yield a control token without added tokens. Spell
        # it letter by letter, unless it is the unknown token standing for some other character.
        if (normalizer := self._literal.normalizer) is not None:
            stretch = normalizer.normalize_str(stretch)
        letters = {
            token: [i for i in map(self.token_id, self.piece(token)) if i is not None]
            for token in guarded.intersection(found)
            if self.piece(token) in stretch
        }
        return [i for token in found for i in letters.get(token, (token,))]

    @functools.cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        """The same tokeniser without its added tokens. The vocabulary is shared."""
        literal = tokenizers.Tokenizer(self._inner.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if (value := getattr(self._inner, stage)) is not None:
                setattr(literal, stage, value)
        literal.add_tokens([tokenizers.AddedToken(_MIDDLE, normalized=False)])
        return literal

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
        """The bytes that a token, special or not, adds in the middle of a text."""
        if token not in self._bytes and 0 <= token < self.vocab:
            # An added token that is normalised stands for the space before it too.
            piece = self._inner.id_to_token(token) or ""
            self._bytes[token] = self._spelling.of(piece, added=token in self._added)
        return self._bytes.get(token, b"")

    def spell(self, token: int) -> str:
        """`token_bytes` as text."""
        return self.token_bytes(token).decode(errors="replace")


def _placeholder_text() -> tokenizers.Encoding:
    """A text of one token that no vocabulary has, to see what a post-processor puts around it."""
    text = tokenizers.Encoding()
    text.pad(1, pad_id=_NO_TOKEN)
    return text


def _added_around(inner: tokenizers.Tokenizer, spec: TokenizerSpec) -> tuple[list[int], list[int]]:
    """The ids before and after a text: the post-processor's, and those that the config asks for."""
    ids = inner.post_process(_placeholder_text()).ids
    before, after = ids[: ids.index(_NO_TOKEN)], ids[ids.index(_NO_TOKEN) + 1 :]

    def missing(role: str, present: list[int]) -> list[int]:
        if not (spec.config.get(f"add_{role}") and role in spec.special_tokens):
            return []
        token = inner.token_to_id(spec.special_tokens[role])
        return [] if token is None or token in present else [token]

    return missing("bos_token", before) + before, after + missing("eos_token", after)
