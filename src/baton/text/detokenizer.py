"""Token ids to text, one token at a time."""

from collections.abc import Sequence

from baton.text.tokenizer import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT = 4
# A character has at most four bytes. Twice as many tokens that finish none are not going to.
_MAX_HELD = 8


class Detokenizer:
    """A token's text can depend on the one before it, so each is decoded after some context.

    The library's own stream cannot be flushed, and would lose an answer's unfinished last bytes.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        self._context = list(context[-_CONTEXT:])
        self._before = self._decode(self._context)
        if self._before.endswith(_UNFINISHED):
            self._context, self._before = [], ""
        self._held: list[int] = []

    def add(self, token: int) -> str:
        """The text that this token completes."""
        self._held.append(token)
        text = self.flush()
        if text.endswith(_UNFINISHED):
            return self._give_up_on_oldest(text) if len(self._held) > _MAX_HELD else ""
        if text:
            self._context, self._before = self._held, self._decode(self._held)
        self._held = []
        return text

    def flush(self) -> str:
        """What is held back, as it reads if no token follows."""
        return self._after_context(self._held) if self._held else ""

    def _after_context(self, ids: list[int]) -> str:
        text = self._decode(self._context + ids)
        # With byte fallback, one bad byte spoils the good ones before it.
        return text[len(self._before) :] if text.startswith(self._before) else self._decode(ids)

    def _give_up_on_oldest(self, text: str) -> str:
        """Lets go of the oldest tokens, at a cut that falls between two characters."""
        for cut in range(len(self._held) - 3, 0, -1):
            head, tail = self._after_context(self._held[:cut]), self._held[cut:]
            if head + self._decode(tail) == text:
                self._context, self._before, self._held = [], "", tail
                return head
        return ""
