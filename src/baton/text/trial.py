"""Tries a grammar in a process of its own, before any worker is given it.

llguidance recurses through rules and `$ref`s without a bound, so a long chain of them overflows the
stack and takes the process with it. A trial has less stack than a worker's threads, and little time
and memory. This file is run as a script: grammars come on stdin, and a verdict goes to stdout.
"""

import contextlib
import json
import re
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark

_LIMITS = {resource.RLIMIT_CPU: 3, resource.RLIMIT_AS: 1 << 30, resource.RLIMIT_CORE: 0}
_STACK = 1 << 20


class _Bytes:
    """Stands in for a tokeniser: each byte, an EOS, and special tokens up to `vocab`."""

    eos_token_id = 256
    bos_token_id = None

    def __init__(self, vocab: int) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)]
        self.tokens += [b"\xff%d" % token for token in range(256, max(vocab, 257))]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _build(parts: list[dict[str, str]], vocab: int) -> str:
    for part in parts:
        if re.search(r"(?m)^[ \t]*root[ \t]*::=", part.get("lark_grammar", "")):
            part["lark_grammar"] = gbnf_to_lark(part["lark_grammar"])
    grammar = json.dumps({"grammars": parts})
    tokenizer = LLTokenizer(TokenizerWrapper(_Bytes(vocab)), slices=[])
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    if error := matcher.get_error():
        if error.startswith("NoExtension"):
            error = "no text matches it"
        elif "unknown special token" in error or "Token range" in error:
            error = "it names a special token, and may only describe text"
        raise ValueError(error)
    return grammar


def _main() -> None:
    for kind, limit in _LIMITS.items():
        with contextlib.suppress(ValueError):  # it is lower already, or this system lacks it
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK)
    built = ThreadPoolExecutor().submit(_build, *json.load(sys.stdin.buffer))
    error = built.exception()
    json.dump([False, str(error)] if error else [True, built.result()], sys.stdout)


if __name__ == "__main__":
    _main()
