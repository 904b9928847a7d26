"""Token ids to text, one token at a time."""

import codecs
from collections.abc import Container, Sequence

from baton.text.tokenizer.tokenizer import Tokenizer


class Detokenizer:
    """Continues the text of `context`. Special tokens have no text, except those in `shown`."""

    def __init__(
        self, tokenizer: Tokenizer, context: Sequence[int] = (), shown: Container[int] = ()
    ) -> None:
        self._tokenizer, self._shown = tokenizer, shown
        self._held = b""  # the bytes of an incomplete character
        self._strip = tokenizer.strips_space and not any(map(self._bytes, context))

    def add(self, token: int) -> str:
        """The text that this token completes."""
        data = self._held + self._bytes(token)
        if self._strip and data:
            data, self._strip = data.removeprefix(b" "), False
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text

    def flush(self) -> str:
        """The text of any incomplete character, for when no more tokens follow."""
        return self._held.decode(errors="replace")

    def _bytes(self, token: int) -> bytes:
        hidden = token in self._tokenizer.special_ids and token not in self._shown
        return b"" if hidden else self._tokenizer.token_bytes(token)
