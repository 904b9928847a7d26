"""A tokeniser as llguidance needs it.

llguidance can read tokenizer.json, but misreads some SentencePiece layouts. Given the bytes that
the detokeniser uses, a grammar describes exactly the text that the client gets.
"""

from collections.abc import Sequence

from llguidance import LLTokenizer, TokenizerWrapper

from baton.text.tokenizer import Tokenizer

# Put before a text, it takes the space that a tokeniser may add at the start.
_LEAD = "\x02"
_LONGEST = 32  # bytes of a token, where text is matched greedily


def grammar_tokenizer(tokenizer: Tokenizer, end_ids: Sequence[int]) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, end_ids)), eos_token=list(end_ids))


class _Vocabulary:
    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, end_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = end_ids[0]
        self.tokens = list(map(tokenizer.token_bytes, range(tokenizer.vocab)))
        # A tag such as </think> is never part of a text that a grammar describes.
        tags = {t for t in tokenizer.added_ids if self.tokens[t][:1] + self.tokens[t][-1:] == b"<>"}
        unspoken = {token for token, spelt in enumerate(self.tokens) if not spelt}
        special = tokenizer.special_ids.union(tags, unspoken, end_ids)
        self.special_token_ids = sorted(special)
        self._by_bytes = {spelt: t for t, spelt in enumerate(self.tokens) if t not in special}
        self._special = special
        self._lead = len(tokenizer.encode(_LEAD, add_special_tokens=False))

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly `text`: the tokeniser's own, or else the longest."""
        ids = self._tokenizer.encode(
            _LEAD + text.decode(errors="replace"), add_special_tokens=False
        )
        ids = ids[self._lead :]
        if self._special.isdisjoint(ids) and b"".join(self.tokens[token] for token in ids) == text:
            return ids
        ids = []
        while text:
            starts = (text[:length] for length in range(min(len(text), _LONGEST), 0, -1))
            start = next((start for start in starts if start in self._by_bytes), b"")
            ids += [self._by_bytes[start]] if start else []
            text = text[len(start) or 1 :]
        return ids
