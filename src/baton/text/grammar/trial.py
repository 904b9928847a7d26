"""Tries a grammar in a separate process, before any worker receives it.

llguidance recurses through rules and `$ref`s without a bound, so a long chain of them overflows the
stack and kills the process. A trial has less stack than a worker's threads, and little time and
memory. When this module is run, it reads a grammar from stdin and writes a verdict to stdout.
"""

import contextlib
import json
import re
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark

from baton.text.grammar.embedding import embed

_LIMITS = {resource.RLIMIT_CPU: 3, resource.RLIMIT_AS: 1 << 30, resource.RLIMIT_CORE: 0}
STACK = 1 << 20
_UNLIMITED = 1 << 40


def parser_limits(vocab: int) -> LLParserLimits:
    """The limits for both trials and workers.

    llguidance's default limits on a step's work would end a valid reply half-way, for example in an
    object with 500 optional properties. So they are raised, and CPU time is limited instead.
    """
    return LLParserLimits(
        max_items_in_row=_UNLIMITED,
        # The largest schemas need a fifth of this. It stops a rule that forces text without end.
        step_max_items=1_000_000,
        step_lexer_fuel=_UNLIMITED,
        initial_lexer_fuel=10_000_000,
        max_lexer_states=250_000 + 3 * vocab,  # one mask may add a state for each prefix of a token
        precompute_large_lexemes=False,  # its cost depends on the vocabulary, which a trial lacks
        verbose_errors=False,
    )


class _Bytes:
    """Stands in for a tokeniser: each byte, an EOS, and special tokens up to `vocab`."""

    eos_token_id = 256
    bos_token_id = None

    def __init__(self, vocab: int) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)]
        self.tokens += [b"\xff%d" % token for token in range(256, max(vocab, 257))]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _build(parts: list[dict[str, Any]], vocab: int) -> str:
    for part in parts:
        if re.search(r"(?m)^[ \t]*root[ \t]*::=", part.get("lark_grammar", "")):
            part["lark_grammar"] = gbnf_to_lark(part["lark_grammar"])
        if options := part.pop("embed", None):
            part["lark_grammar"] = embed(part["lark_grammar"], _first_bytes, **options)
    grammar = json.dumps({"grammars": parts})
    _first_mask(grammar, vocab)
    return grammar


def _first_bytes(lark: str) -> set[int]:
    mask = int.from_bytes(_first_mask(LLMatcher.grammar_from_lark(lark), 0), "little")
    return {byte for byte in range(256) if mask >> byte & 1}


def _first_mask(grammar: str, vocab: int) -> bytes:
    tokenizer = LLTokenizer(TokenizerWrapper(_Bytes(vocab)), slices=[])
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=parser_limits(vocab))
    mask = matcher.compute_bitmask()
    if error := matcher.get_error():
        if error.startswith("NoExtension"):
            error = "no text matches it"
        elif "unknown special token" in error or "Token range" in error:
            error = "it names a special token, and may only describe text"
        raise ValueError(error)
    return mask


def try_grammar(parts: list[dict[str, Any]], vocab: int, stack: int = STACK) -> tuple[bool, str]:
    """Returns (True, grammar) or (False, error). It permanently lowers this process's limits."""
    for kind, limit in _LIMITS.items():
        with contextlib.suppress(ValueError):  # it is lower already, or this system lacks it
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(stack)
    built = ThreadPoolExecutor().submit(_build, parts, vocab)
    error = built.exception()
    return (False, str(error)) if error else (True, built.result())


if __name__ == "__main__":
    json.dump(try_grammar(*json.load(sys.stdin.buffer)), sys.stdout)
