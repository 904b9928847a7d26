"""Guesses a sequence's next token from its grammar's mask and from its answer so far.

Few tokens of JSON are strictly forced: a key's name is, but the punctuation and whitespace around
it can be spaced and cut into tokens in many ways. A model keeps to one way. So the guess is the
allowed token that has most often followed tokens of the same shape, where all words have one shape.
"""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from llguidance import LLTokenizer

from baton.text.grammar.lookahead import allows

_FORCED = 0.99
_FEW_CHOICES = 24
_REMEMBERED = 24  # the latest tokens that followed each shape
_MAX_READ = 256  # tokens at once; a sequence that has moved here brings many
_DOUBT = 0.3  # counts as this many votes against any guess
# What an answer is expected to look like until it shows otherwise.
_USUAL = '{\n  "a": "b c",\n  "d": 1,\n  "e": false,\n  "f": true,\n  "g": "h"\n}'
_WORD, _DIGITS = re.compile(rb" ?[A-Za-z_\x80-\xff]+"), re.compile(rb"[0-9]+")


class Guesser:
    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._followers: dict[bytes, deque[int]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self._read = 0
        self._count(tokenizer.tokenize_str(_USUAL), 0)

    def learn(self, answer: Sequence[int]) -> None:
        """`answer` only ever grows."""
        self._count(answer, max(self._read, len(answer) - _MAX_READ))
        self._read = len(answer)

    def guess(self, before: Sequence[int], mask: bytes) -> tuple[int, float] | None:
        """A token that `mask` allows after the tokens `before`, and the chance that it is right."""
        bits = int.from_bytes(mask, "little")
        if (choices := bits.bit_count()) == 1:
            return bits.bit_length() - 1, _FORCED
        followers = reversed(self._followers[self._shape(before)])  # so that the latest wins a tie
        if seen := Counter(token for token in followers if allows(mask, token)):
            # A space was chosen where ` "` was forbidden, and says nothing against that.
            texts = {token: self._text(token) for token in seen}
            votes = {
                token: sum(seen[other] for other in seen if text.startswith(texts[other]))
                for token, text in texts.items()
            }
            best = max(votes, key=votes.__getitem__)
            return best, votes[best] / (seen.total() + _DOUBT)
        if not 0 < choices <= _FEW_CHOICES:
            return None
        # These are the starts of a few texts, and a model prefers to take a text in long tokens.
        texts = {}
        while bits:
            token = bits.bit_length() - 1
            texts[token], bits = self._text(token), bits ^ 1 << token
        starts = {text[:1] for text in texts.values()}
        return max(texts, key=lambda token: len(texts[token])), 1 / (len(starts) + _DOUBT)

    def _count(self, tokens: Sequence[int], start: int) -> None:
        for at in range(start, len(tokens)):
            self._followers[self._shape(tokens[max(0, at - 1) : at])].append(tokens[at])

    def _shape(self, before: Sequence[int]) -> bytes:
        return _DIGITS.sub(b"0", _WORD.sub(b"a", self._text(before[-1]))) if before else b""

    def _text(self, token: int) -> bytes:
        return self._tokenizer.decode_bytes([token])
