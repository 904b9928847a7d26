"""Drafts by finding a sequence's last tokens in a text, and copying what follows them there.

The text is the sequence itself, or the request's `prediction`. Tokens are kept as the characters of
a string, so that searching needs no index and runs in C.
"""

from collections.abc import Sequence

from baton.engine.speculation.drafts import MAX_DRAFT, Draft, DraftSource

# By the length of the match, the chance that the text's next token is the sequence's too.
_PRIORS = (0.0, 0.15, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.8, 0.85, 0.85, 0.85, 0.92)
_LONG_MATCH = len(_PRIORS) - 1  # one this long is followed without looking for a better one
_SEARCHED_TOKENS = 1 << 16


def _as_text(tokens: Sequence[int]) -> str:
    return "".join([chr(token & 0xFFFFF) for token in tokens])


class TextMatch:
    """Implements `Drafter`. With no `prediction`, it searches the sequence's own tokens."""

    def __init__(self, prediction: Sequence[int] = (), prompt_length: int = 0) -> None:
        self._prediction = prediction
        self._source: DraftSource = "prediction" if prediction else "text"
        self._text = ""
        self._seen = prompt_length  # how many of the sequence's tokens
        self._cursor = 0  # the place in the text that the next token is expected from
        # How many tokens before the cursor equal the sequence's last. An answer is expected to
        # start as its prediction does.
        self._matched = _LONG_MATCH if prediction else 0

    def draft(self, tokens: Sequence[int]) -> Draft | None:
        text = self._prediction or tokens
        self._text += _as_text(text[len(self._text) :])
        new, self._seen = tokens[self._seen :], len(tokens)
        if self._matched and self._text.startswith(_as_text(new), self._cursor):
            self._cursor += len(new)
            self._matched += len(new)
        else:
            self._matched = 0
        if new and self._matched < _LONG_MATCH:
            self._search(_as_text(tokens[-_LONG_MATCH:]))
        if not (self._matched and (following := text[self._cursor : self._cursor + MAX_DRAFT])):
            return None
        priors = [_PRIORS[min(self._matched + i, _LONG_MATCH)] for i in range(len(following))]
        return Draft(self._source, len(tokens), following, priors)

    def _search(self, ending: str) -> None:
        """Moves to the longest match of `ending`'s end that has a token after it.

        After an edit, a copy goes on a little further down, so the first match after the cursor is
        preferred. Otherwise it is the latest.
        """
        text, anchor = self._text, self._cursor
        for length in range(self._matched + 1, len(ending) + 1):
            part, start = ending[-length:], max(0, anchor - length)
            stop = min(len(text) - 1, start + _SEARCHED_TOKENS)
            if not anchor or (found := text.find(part, start, stop)) < 0:
                found = text.rfind(part, max(0, len(text) - _SEARCHED_TOKENS), len(text) - 1)
            if found < 0:
                return
            self._cursor, self._matched = found + length, length
