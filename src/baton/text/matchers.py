"""The process in which a worker's grammars run. worker/masks.py has the other side.

llguidance holds the GIL while it reads a tokeniser, and a grammar may take any time or memory, so
none of this happens in the worker itself. A grammar that is new, or whose last mask was slow, runs
on threads of low priority, and leaves the others theirs.
"""

import contextlib
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from baton.protocol.masks import Answer, Ask
from baton.protocol.sequence import Grammar
from baton.text.tokenizer import Tokenizer
from baton.text.vocabulary import grammar_tokenizer, writable

_QUICK_SECONDS = 0.005
_LANE_THREADS = 8
_SLOW_NICENESS = 10
_STACK_BYTES = 16 << 20  # far more than the grammar had in its trial
_LIMITS = LLParserLimits(verbose_errors=False)


@dataclass
class _State:
    grammar: Grammar
    matcher: LLMatcher | None = None
    quick: bool = False


class _Matchers:
    def __init__(self, folder: Path, connection: Connection) -> None:
        self._folder = folder
        self._connection = connection
        self._sending, self._loading = threading.Lock(), threading.Lock()
        self._tokenizer = cache(self._load_tokenizer)

    def serve(self) -> None:
        threading.stack_size(_STACK_BYTES)
        states: dict[int, _State] = {}
        quick = ThreadPoolExecutor(_LANE_THREADS)
        slow = ThreadPoolExecutor(_LANE_THREADS, initializer=_lower_priority)
        while True:
            ask = msgspec.msgpack.decode(self._connection.recv_bytes(), type=Ask)
            if ask.grammar:
                states[ask.key] = _State(ask.grammar)
            if ask.tokens is None:
                states.pop(ask.key, None)
            else:
                state = states[ask.key]
                (quick if state.quick else slow).submit(self._answer, ask.key, state, ask.tokens)

    def _load_tokenizer(self, end_ids: tuple[int, ...]) -> tuple[LLTokenizer, int]:
        tokenizer = Tokenizer(self._folder)
        return grammar_tokenizer(tokenizer, end_ids), tokenizer.vocab

    def _answer(self, key: int, state: _State, tokens: list[int]) -> None:
        try:
            with self._loading if state.matcher is None else contextlib.nullcontext():
                lexicon, vocab = self._tokenizer(state.grammar.end_ids)
            if state.matcher is None:
                source = state.grammar.source
                state.matcher = LLMatcher(lexicon, source, log_level=0, limits=_LIMITS)
            start = time.thread_time()
            state.matcher.consume_tokens(tokens)
            mask = writable(state.matcher.compute_bitmask(), lexicon, vocab)
            state.quick = time.thread_time() - start < _QUICK_SECONDS
            answer = Answer(key, mask, state.quick, state.matcher.get_error() or None)
        except BaseException as error:  # a panic in Rust is not an Exception
            answer = Answer(key, b"", error=str(error))
        with self._sending:
            self._connection.send_bytes(msgspec.msgpack.encode(answer))


def _lower_priority() -> None:
    if sys.platform == "linux":  # elsewhere it would lower the whole process
        os.nice(_SLOW_NICENESS)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, OSError):
        _Matchers(Path(sys.argv[1]), Connection(sys.stdin.fileno())).serve()
    os._exit(0)  # with the worker gone, no mask is worth finishing
