"""Cuts a prompt to `truncate_prompt_tokens`.

- The tokens that the tokeniser puts around a text, such as BOS and EOS, are kept and counted.
- Of a long text, only the end that is kept is tokenised, so the cost follows the tokens kept.
"""

from typing import Literal, NamedTuple

from baton.errors import RequestError
from baton.text.tokenizer.tokenizer import Tokenizer

FIRST_WINDOW = 1 << 16  # characters; a text up to this long is tokenised whole
_LARGEST_WINDOW = 1 << 20  # the caller's `max_characters` may raise it
# This much of the end that is cut is tokenised too, in case a template wrote BOS or EOS there.
_EDGE_CHARACTERS = 64
# Tokens near the place where a text was cut may differ from the whole text's, so this many more
# are made than are kept.
_SPARE_TOKENS = 512
_SPARE_CHARACTERS = 1 << 16  # room for those tokens, beyond the largest window


class Truncation(NamedTuple):
    tokenizer: Tokenizer
    tokens: int  # how many to keep
    side: Literal["left", "right"]  # the end to cut off

    def cut_text(self, text: str, max_characters: int, *, add_special_tokens: bool) -> list[int]:
        """Tokenises only about `max_characters` of the text, even if that gives too few tokens."""
        window, largest = FIRST_WINDOW, max(max_characters, _LARGEST_WINDOW) + _SPARE_CHARACTERS
        while len(text) > window + _EDGE_CHARACTERS:
            start, end = window, _EDGE_CHARACTERS
            if self.side == "left":
                start, end = end, start
            ends = text[:start] + text[-end:]
            ids = self.tokenizer.encode(ends, add_special_tokens=add_special_tokens)
            usable = len(ids) - _SPARE_TOKENS
            if usable <= 0 and window == largest:
                raise RequestError(
                    f"a text of {len(text)} characters cannot be cut to length, since {window} of "
                    f"them give only {len(ids)} tokens; send a shorter text",
                    code="context_length_exceeded",
                )
            if usable >= self.tokens or window == largest:
                return self._replace(tokens=min(self.tokens, usable)).cut_ids(ids)
            # Go straight to the size that this window's characters per token suggest.
            needed = window * (self.tokens + 2 * _SPARE_TOKENS) // max(len(ids), 1)
            window = min(max(2 * window, needed), largest)
        return self.cut_ids(self.tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def cut_ids(self, ids: list[int]) -> list[int]:
        if len(ids) <= self.tokens:
            return ids
        before, after = self.tokenizer.prefix_ids, self.tokenizer.suffix_ids
        before = before if ids[: len(before)] == before else []
        after = after if ids[len(ids) - len(after) :] == after else []
        room = self.tokens - len(before) - len(after)
        if room < 1:
            raise RequestError(
                "truncate_prompt_tokens leaves no room for text beside the "
                f"{len(before) + len(after)} special tokens that the model needs",
                param="truncate_prompt_tokens",
            )
        text = ids[len(before) : len(ids) - len(after)]
        return before + (text[-room:] if self.side == "left" else text[:room]) + after
