"""The entry point of a worker's grammar process, which worker/grammar.py starts.

llguidance holds the GIL while it reads a tokeniser, and a grammar may take any time or memory, so
none of this runs in the worker itself. A grammar that is new, or whose last mask was slow, runs on
low-priority threads, so that it does not delay quick ones. A thread cannot be stopped, so when a
mask takes too long, its grammar fails and the process exits. The worker then starts another.
"""

import contextlib
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

from baton.ipc import Channel, connect_to_parent
from baton.protocol.masks import MaskReply, MaskRequest
from baton.protocol.sequence import Grammar
from baton.text.grammar.trial import parser_limits
from baton.text.grammar.vocabulary import grammar_tokenizer, writable
from baton.text.tokenizer.tokenizer import Tokenizer

_QUICK_SECONDS = 0.005
_MAX_SECONDS = 5  # of CPU time, to read a token and work out the next mask
_CHECK_SECONDS = 1
# Threads start only when needed. With one for each mask, none waits in a queue behind slow ones.
_MAX_THREADS = 1024
_SLOW_NICENESS = 10
_STACK_BYTES = 16 << 20  # far more than trial.py gave the grammar


@dataclass
class _State:
    grammar: Grammar
    matcher: LLMatcher | None = None
    quick: bool = False
    tokens: list[int] = field(default_factory=list)


class _Matchers:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._worker: Channel[MaskRequest] = connect_to_parent(MaskRequest)
        self._loading = threading.Lock()
        self._tokenizer = cache(self._load_tokenizer)
        # For each key that is being worked on: its thread's CPU clock, and the deadline on it.
        self._deadlines: dict[int, tuple[int, float]] = {}

    def serve(self) -> None:
        threading.stack_size(_STACK_BYTES)
        states: dict[int, _State] = {}
        quick = ThreadPoolExecutor(_MAX_THREADS)
        slow = ThreadPoolExecutor(_MAX_THREADS, initializer=_lower_priority)
        threading.Thread(target=self._watch_deadlines, daemon=True).start()
        for request, _ in iter(self._worker.receive, None):
            key, tokens = request.key, request.tokens
            if request.grammar:
                states[key] = _State(request.grammar)
            if tokens is None:
                states.pop(key, None)
            else:
                state = states[key]
                (quick if state.quick else slow).submit(self._answer, key, state, tokens)

    def _load_tokenizer(self, end_ids: tuple[int, ...]) -> tuple[LLTokenizer, int]:
        tokenizer = Tokenizer(self._folder)
        return grammar_tokenizer(tokenizer, end_ids), tokenizer.vocab

    def _answer(self, key: int, state: _State, tokens: list[int]) -> None:
        try:
            with self._loading if state.matcher is None else contextlib.nullcontext():
                tokenizer, vocab = self._tokenizer(state.grammar.end_ids)
            state.tokens += tokens
            start = time.thread_time()
            bits, failure = self._mask(key, state, tokenizer, tokens)
            if "too many states" in failure:  # the lexer's cache is full, and a new one is empty
                state.matcher = None
                bits, failure = self._mask(key, state, tokenizer, state.tokens)
            mask = writable(bits, tokenizer, vocab)
            state.quick = time.thread_time() - start < _QUICK_SECONDS
            answer = MaskReply(key, mask, state.quick, failure or None)
        except BaseException as error:  # a panic in Rust is not an Exception
            answer = MaskReply(key, b"", error=str(error))
        self._deadlines.pop(key, None)
        self._worker.send(answer)

    def _mask(
        self, key: int, state: _State, tokenizer: LLTokenizer, tokens: list[int]
    ) -> tuple[bytes, str]:
        """The mask after `tokens`, and llguidance's error if there is one."""
        self._renew_deadline(key)
        if state.matcher is None:
            limits = parser_limits(tokenizer.vocab_size)
            state.matcher = LLMatcher(tokenizer, state.grammar.source, log_level=0, limits=limits)
        for token in tokens:  # one by one, since a sequence that has moved here brings many
            self._renew_deadline(key)
            state.matcher.consume_tokens([token])
        return state.matcher.compute_bitmask(), state.matcher.get_error()

    def _renew_deadline(self, key: int) -> None:
        clock = time.pthread_getcpuclockid(threading.get_ident())
        self._deadlines[key] = clock, time.clock_gettime(clock) + _MAX_SECONDS

    def _watch_deadlines(self) -> None:
        while True:
            time.sleep(_CHECK_SECONDS)
            deadlines = self._deadlines.copy().items()
            if late := [key for key, (clock, end) in deadlines if time.clock_gettime(clock) > end]:
                error = f"one token took more than {_MAX_SECONDS} s of CPU time; simplify it"
                for key in late:
                    self._worker.send(MaskReply(key, b"", error=error))
                os._exit(1)


def _lower_priority() -> None:
    if sys.platform == "linux":  # elsewhere it would lower the whole process
        os.nice(_SLOW_NICENESS)


if __name__ == "__main__":
    _Matchers(Path(sys.argv[1])).serve()
    os._exit(0)  # with the worker gone, no mask is worth finishing
