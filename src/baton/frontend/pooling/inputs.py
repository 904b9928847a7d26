"""Turns texts, and pairs of texts, into the token ids that sentence-transformers gives a model."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from baton.errors import RequestError
from baton.frontend.admission import MAX_TOKEN_CHARACTERS, ServedModel, read_prompt
from baton.frontend.requests import PromptRequest, prompt_param
from baton.frontend.truncation import FIRST_WINDOW, Truncation
from baton.text.traced import Traced, trust


class Input(NamedTuple):
    ids: tuple[int, ...]
    second_segment: int = 0  # where a pair's tokens of type 1 begin
    unpooled: int = 0  # how many leading tokens the pooling skips


@dataclasses.dataclass(frozen=True)
class InputReader:
    model: ServedModel
    tokens: int | None  # as `truncate_prompt_tokens`; with None, a long input is refused
    side: Literal["left", "right"]  # the end to cut off
    add_special_tokens: bool

    @property
    def limit(self) -> int:
        """The most tokens that an input may have, with its special tokens."""
        own = min(self.model.pooling.max_length or self.model.max_length, self.model.max_length)
        return min(own, self.tokens) if self.tokens and self.tokens > 0 else own

    def read(
        self, inputs: Sequence[str | list[int]], param: str, prompt: str, text_tokens: int = 0
    ) -> list[Input]:
        """Puts `prompt` before each text. `text_tokens`, if given, cuts each text to that many."""
        model, limit, unpooled = self.model, self.limit, self._count_unpooled(prompt)
        if text_tokens:
            limit = min(limit, len(self._encode_one(prompt)) + text_tokens)
        cuts = bool(self.tokens or limit < self.limit)
        model = dataclasses.replace(model, max_length=limit) if cuts else model
        how = PromptRequest(truncate_prompt_tokens=-1 if cuts else None, truncation_side=self.side)
        texts = [self._in_case(prompt + t) if isinstance(t, str) else t for t in inputs]
        read = []
        for index, each in enumerate(self._encode(texts, special=self.add_special_tokens)):
            name = prompt_param(param, index, len(inputs))
            ids = read_prompt(model, how, each, name, special=self.add_special_tokens)
            if len(ids) > limit:
                raise self._too_long(f"{name} has {len(ids)} tokens", name)
            skipped = min(unpooled, len(ids) - 1) if isinstance(inputs[index], str) else 0
            read.append(Input(ids, unpooled=skipped))
        return read

    def read_side(self, texts: Sequence[str], prompt: str, text_tokens: int) -> list[list[int]]:
        """The ids of one side of pairs, with no special tokens. `join` cuts them to fit.

        A text cannot spell a control token, so a document cannot imitate the layout of a pair.
        """
        traced = [trust(self._in_case(prompt)) + self._in_case(text) for text in texts]
        # Twice the limit still shows which side of a pair is the longer, unless both are huge.
        truncation = Truncation(self.model.tokenizer, 2 * self.limit, self.side)
        characters = self.limit * MAX_TOKEN_CHARACTERS
        sides = (
            truncation.cut_text(each, characters, add_special_tokens=False)
            if isinstance(each, str)
            else each
            for each in self._encode(traced, special=False)
        )
        return [self._cut(ids, text_tokens) if text_tokens else ids for ids in sides]

    def join(self, first: list[int], second: list[int], param: str) -> Input:
        """Lays out a pair for a cross-encoder. If it is too long, the longer side is cut first."""
        before, between, after, first_type_between = self.model.tokenizer.pair_layout
        special = len(before) + len(between) + len(after)
        if len(first) + len(second) > (room := self.limit - special):
            if not self.tokens:
                raise self._too_long(f"{param} and its query have too many tokens", param)
            if room < 2:
                raise RequestError(
                    "truncate_prompt_tokens leaves no room for two texts beside the "
                    f"{special} special tokens that the model needs",
                    param="truncate_prompt_tokens",
                )
            shorter = min(len(first), len(second), room // 2)
            kept = shorter if len(first) <= len(second) else room - shorter
            first, second = self._cut(first, kept), self._cut(second, room - kept)
        ids = (*before, *first, *between, *second, *after)
        if not ids:
            raise RequestError(f"{param} and its query are empty", param=param)
        if first_type_between is None:
            return Input(ids)
        return Input(ids, len(before) + len(first) + first_type_between)

    def _encode(self, inputs: Sequence[str | list[int]], *, special: bool) -> list[str | list[int]]:
        """Tokenises the texts together. A long one stays text, so that only a part need be read."""
        tokenizer, each = self.model.tokenizer, list(inputs)
        longest = min(FIRST_WINDOW, self.model.max_length * MAX_TOKEN_CHARACTERS)
        short = {i: t for i, t in enumerate(each) if isinstance(t, str) and len(t) <= longest}
        encoded = tokenizer.encode_each(list(short.values()), add_special_tokens=special)
        for (index, text), ids in zip(short.items(), encoded, strict=True):
            # Only `encode`, which is slower, keeps a typed control token as text.
            is_typed = isinstance(text, Traced) and not tokenizer.control_ids.isdisjoint(ids)
            each[index] = tokenizer.encode(text, add_special_tokens=special) if is_typed else ids
        return each

    def _encode_one(self, text: str) -> list[int]:
        special = self.add_special_tokens
        return self.model.tokenizer.encode(self._in_case(text), add_special_tokens=special)

    def _in_case(self, text: str) -> str:
        """Lowers the text if the folder asks for that, but not a special token in it."""
        if not self.model.pooling.lower_case:
            return text
        # The tokenizers library, unlike Python, has no rule for a sigma at the end of a word.
        sigmas = "\N{GREEK CAPITAL LETTER SIGMA}", "\N{GREEK SMALL LETTER SIGMA}"
        parts = self._special_token.split(text)
        parts[::2] = [part.replace(*sigmas).lower() for part in parts[::2]]
        return "".join(parts)

    @functools.cached_property
    def _special_token(self) -> re.Pattern[str]:
        tokenizer = self.model.tokenizer
        spellings = sorted(map(tokenizer.piece, tokenizer.special_ids), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, spellings)) or '$'})")

    def _count_unpooled(self, prompt: str) -> int:
        if not prompt or self.model.pooling.include_prompt:
            return 0
        ids = self._encode_one(prompt)
        return len(ids) - len(self.model.tokenizer.special_ids.intersection(ids[-1:]))

    def _cut(self, ids: list[int], count: int) -> list[int]:
        return ids[max(0, len(ids) - count) :] if self.side == "left" else ids[:count]

    def _too_long(self, cause: str, param: str) -> RequestError:
        return RequestError(
            f"{cause}, and this model's max_seq_length is {self.limit}; "
            "split it, or set truncate_prompt_tokens to -1 to have it cut",
            param=param,
            code="context_length_exceeded",
        )
