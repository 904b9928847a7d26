"""Follows a grammar past a sequence's last token, through tokens that may never be sampled.

It works on a copy of the matcher. A rollback would not do: llguidance keeps its last mask through
one, refuses it for some grammars, and never recovers from an error. A copy shares the matcher's
lexer, so the two must not be used at once, and a copy that breaks the lexer breaks both.
"""

from llguidance import LLMatcher, LLTokenizer

from baton.text.grammar.vocabulary import writable


def allows(mask: bytes, token: int) -> bool:
    return 0 <= token < 8 * len(mask) and bool(mask[token >> 3] >> (token & 7) & 1)


class Lookahead:
    def __init__(self, matcher: LLMatcher, mask: bytes, tokenizer: LLTokenizer, vocab: int) -> None:
        """`mask` is the matcher's. The matcher must not move on while this is in use."""
        self._matcher, self._tokenizer, self._vocab = matcher, tokenizer, vocab
        self._copy: LLMatcher | None = None  # after `_tokens`
        self._tokens: list[int] = []
        self._masks = [mask]

    def mask_after(self, tokens: list[int]) -> bytes | None:
        """None if the last token is forbidden, or the grammar fails there.

        The mask after all but the last token must be the one that was last asked for.
        """
        if tokens == self._tokens[: len(tokens)]:
            return self._masks[len(tokens)]
        *before, token = tokens
        if not allows(self._masks[len(before)], token):
            return None
        copy, self._copy = self._copy, None
        if copy is None or before != self._tokens:
            del self._tokens[len(before) :], self._masks[len(before) + 1 :]
            copy = self._matcher.deep_copy()
            for each in before:
                copy.consume_tokens([each])
        copy.consume_tokens([token])
        bits = copy.compute_bitmask()
        if copy.is_error():
            return None
        self._masks.append(writable(bits, self._tokenizer, self._vocab))
        self._tokens.append(token)
        self._copy = copy
        return self._masks[-1]
