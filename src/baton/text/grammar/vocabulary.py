"""Adapts Baton's tokeniser to llguidance.

llguidance can read tokenizer.json, but misreads some SentencePiece layouts. So it is given the same
token bytes that the detokeniser uses, and a grammar describes exactly the client's text.

llguidance expects a token for every byte. A byte that has none gets a stand-in token, with an id
beyond the vocabulary. `writable` removes the stand-ins from a mask.
"""

from collections.abc import Sequence

from llguidance import LLTokenizer, TokenizerWrapper

from baton.text.tokenizer.tokenizer import Tokenizer

# A prefix that absorbs the space that some tokenisers add at the start of a text.
_LEAD = "\x02"
_LONGEST = 32  # the longest token, in bytes, that greedy matching tries
_BYTES = [bytes([byte]) for byte in range(0xFF)]  # llguidance keeps 0xFF to mark special tokens


def grammar_tokenizer(tokenizer: Tokenizer, end_ids: Sequence[int]) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, end_ids)), eos_token=list(end_ids))


def writable(mask: bytes, ll_tokenizer: LLTokenizer, vocab: int) -> bytes:
    """Cuts a mask to the real vocabulary. Raises if the mask allows only stand-ins."""
    bits = int.from_bytes(mask, "little")
    real = bits & ((1 << vocab) - 1)
    if bits and not real:
        [byte] = ll_tokenizer.decode_bytes([bits.bit_length() - 1])
        what = repr(chr(byte)) if byte < 0x80 else f"that has the byte {byte:#x} in UTF-8"
        raise ValueError(f"the model cannot write the character {what}: it has no token for it")
    return real.to_bytes(-(-vocab // 8), "little")


def is_tag(tokenizer: Tokenizer, token: int) -> bool:
    """Whether an added token, such as </think>, is never part of a grammar's text."""
    spelling = tokenizer.token_bytes(token)
    return token in tokenizer.special_ids or spelling[:1] + spelling[-1:] == b"<>"


class _Vocabulary:
    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, end_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = end_ids[0]
        self.tokens = list(map(tokenizer.token_bytes, range(tokenizer.vocab)))
        tags = {token for token in tokenizer.added_ids if is_tag(tokenizer, token)}
        textless = {token for token, spelling in enumerate(self.tokens) if not spelling}
        special = tokenizer.special_ids.union(tags, textless, end_ids)
        self.special_token_ids = sorted(special)
        self._by_bytes = {spelling: t for t, spelling in enumerate(self.tokens) if t not in special}
        for byte in _BYTES:
            if self._by_bytes.setdefault(byte, len(self.tokens)) == len(self.tokens):
                self.tokens.append(byte)
        self._special = special
        self._lead = len(tokenizer.encode(_LEAD, add_special_tokens=False))

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly `text`: the tokeniser's if they do, or else a greedy match."""
        ids = self._tokenizer.encode(
            _LEAD + text.decode(errors="replace"), add_special_tokens=False
        )
        ids = ids[self._lead :]
        if self._special.isdisjoint(ids) and b"".join(self.tokens[token] for token in ids) == text:
            return ids
        ids = []
        while text:
            starts = (text[:length] for length in range(min(len(text), _LONGEST), 0, -1))
            start = next(start for start in starts if start in self._by_bytes)
            ids.append(self._by_bytes[start])
            text = text[len(start) :]
        return ids
