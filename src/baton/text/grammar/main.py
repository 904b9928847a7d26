"""The entry point of a worker's grammar process, which worker/grammar.py starts.

llguidance holds the GIL while it reads a tokeniser, and a grammar may take any time or memory, so
none of this runs in the worker itself. A grammar that is new, or whose last mask was slow, runs on
low-priority threads, so that it does not delay quick ones. A thread cannot be stopped, so when a
mask takes too long, its grammar fails and the process exits. The worker then starts another.

Work on drafts changes no mask and fails no grammar. It gives way to the sequence's next request.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

from baton.ipc import Channel, connect_to_parent
from baton.protocol.masks import (
    GUESS_SECONDS,
    DraftMasks,
    DraftMasksRequest,
    Guess,
    MaskReply,
    MaskRequest,
    ToGrammars,
)
from baton.protocol.sequence import Grammar
from baton.text.grammar.guesses import Guesser
from baton.text.grammar.lookahead import Lookahead
from baton.text.grammar.trial import parser_limits
from baton.text.grammar.vocabulary import grammar_tokenizer, writable
from baton.text.tokenizer.tokenizer import Tokenizer

_QUICK_SECONDS = 0.005
_MAX_SECONDS = 5  # of CPU time, to read a token and work out the next mask
_CHECK_SECONDS = 1
_DRAFT_SECONDS = 0.02  # of CPU time, after which no further draft gets a mask
_MAX_GUESS = 12
_LEAST_REACH = 0.1  # a guess ends where its chance of being right so far falls below this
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
    lock: threading.Lock = field(default_factory=threading.Lock)  # held by the thread at work
    latest: ToGrammars | None = None
    lookahead: Lookahead | None = None  # from its last mask
    guesser: Guesser | None = None
    has_looked_ahead: bool = False  # with this matcher


class _Matchers:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._worker: Channel[ToGrammars] = connect_to_parent(ToGrammars)
        self._loading = threading.Lock()
        self._tokenizer = cache(self._load_tokenizer)
        # For each key that is being worked on: its thread's CPU clock, the deadline on it, and
        # whether the grammar fails if that is missed.
        self._deadlines: dict[int, tuple[int, float, bool]] = {}

    def serve(self) -> None:
        threading.stack_size(_STACK_BYTES)
        states: dict[int, _State] = {}
        quick = ThreadPoolExecutor(_MAX_THREADS)
        slow = ThreadPoolExecutor(_MAX_THREADS, initializer=_lower_priority)
        threading.Thread(target=self._watch_deadlines, daemon=True).start()
        for request, _ in iter(self._worker.receive, None):
            if isinstance(request, MaskRequest) and request.grammar:
                states[request.key] = _State(request.grammar)
            if (state := states.get(request.key)) is None:  # one that an earlier process had
                continue
            state.latest, threads = request, quick if state.quick else slow
            if isinstance(request, DraftMasksRequest):
                threads.submit(self._mask_drafts, state, request)
            elif request.tokens is None:
                del states[request.key]
            else:
                threads.submit(self._answer, state, request)

    def _load_tokenizer(self, end_ids: tuple[int, ...]) -> tuple[LLTokenizer, int]:
        tokenizer = Tokenizer(self._folder)
        return grammar_tokenizer(tokenizer, end_ids), tokenizer.vocab

    def _answer(self, state: _State, request: MaskRequest) -> None:
        with state.lock:
            reply = self._advance(request.key, state, request.tokens or [])
            reply.guesses = request.guess is not None and reply.quick and not reply.error
            self._worker.send(reply)
            if reply.guesses:
                self._guess(state, request)

    def _advance(self, key: int, state: _State, tokens: list[int]) -> MaskReply:
        state.lookahead = None
        try:
            with self._loading if state.matcher is None else contextlib.nullcontext():
                tokenizer, vocab = self._tokenizer(state.grammar.end_ids)
            state.tokens += tokens
            start = time.thread_time()
            bits, failure = self._mask(key, state, tokenizer, tokens)
            # The lexer's cache is full, or a draft may have broken the lexer. A new one is empty.
            if "too many states" in failure or (failure and state.has_looked_ahead):
                state.matcher, state.has_looked_ahead = None, False
                bits, failure = self._mask(key, state, tokenizer, state.tokens)
            mask = writable(bits, tokenizer, vocab)
            state.quick = time.thread_time() - start < _QUICK_SECONDS
            answer = MaskReply(key, mask, state.quick, failure or None)
            if state.matcher and not failure:
                state.lookahead = Lookahead(state.matcher, mask, tokenizer, vocab)
        except BaseException as error:  # a panic in Rust is not an Exception
            answer = MaskReply(key, b"", error=str(error))
        self._deadlines.pop(key, None)
        return answer

    def _mask_drafts(self, state: _State, request: DraftMasksRequest) -> None:
        reply = DraftMasks(request.key, request.number, [])
        with state.lock, self._looking_ahead(state, reply):
            end = time.thread_time() + _DRAFT_SECONDS
            for count in range(1, len(request.drafts) + 1):
                if state.latest is not request or time.thread_time() > end or not state.lookahead:
                    break
                if not (mask := state.lookahead.mask_after(request.drafts[:count])):
                    break
                reply.masks.append(mask)

    def _guess(self, state: _State, request: MaskRequest) -> None:
        reply = Guess(request.key, request.guess or 0, [], [])
        with self._looking_ahead(state, reply):
            state.guesser = state.guesser or Guesser(self._tokenizer(state.grammar.end_ids)[0])
            state.guesser.learn(state.tokens)
            tokens, reach, end = reply.tokens, 1.0, time.thread_time() + GUESS_SECONDS
            while state.lookahead and (mask := state.lookahead.mask_after(tokens)):
                token, prior = state.guesser.guess(tokens or state.tokens, mask) or (0, 0.0)
                if (reach := reach * prior) < _LEAST_REACH or token in state.grammar.end_ids:
                    break
                tokens.append(token)
                reply.priors.append(prior)
                if len(tokens) == _MAX_GUESS or time.thread_time() > end:
                    break

    @contextlib.contextmanager
    def _looking_ahead(self, state: _State, reply: DraftMasks | Guess) -> Iterator[None]:
        """Sends the reply as far as it was filled in, whatever goes wrong."""
        state.has_looked_ahead = True
        self._renew_deadline(reply.key, fails=False)
        with contextlib.suppress(BaseException):  # a panic in Rust is not an Exception
            yield
        del self._deadlines[reply.key]
        self._worker.send(reply)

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

    def _renew_deadline(self, key: int, *, fails: bool = True) -> None:
        clock = time.pthread_getcpuclockid(threading.get_ident())
        self._deadlines[key] = clock, time.clock_gettime(clock) + _MAX_SECONDS, fails

    def _watch_deadlines(self) -> None:
        while True:
            time.sleep(_CHECK_SECONDS)
            deadlines = self._deadlines.copy().items()
            late = {
                k: fails for k, (clock, end, fails) in deadlines if time.clock_gettime(clock) > end
            }
            if late:
                error = f"one token took more than {_MAX_SECONDS} s of CPU time; simplify it"
                for key in filter(late.get, late):
                    self._worker.send(MaskReply(key, b"", error=error))
                os._exit(1)


def _lower_priority() -> None:
    if sys.platform == "linux":  # elsewhere it would lower the whole process
        os.nice(_SLOW_NICENESS)


if __name__ == "__main__":
    _Matchers(Path(sys.argv[1])).serve()
    os._exit(0)  # with the worker gone, no mask is worth finishing
