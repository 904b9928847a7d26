"""Gets token masks from the grammar process (text/grammar/main.py), which starts when first needed.

That process holds only derived state. If it exits or hangs, a new one is sent everything again.
Any sequence whose mask was pending may have caused the failure. These suspects are retried one at a
time, and a sequence fails only if processes keep dying while it is the one being retried.

If the process ends while it works on drafts, they may be the cause, so nobody becomes a suspect.
Their sequences get no more drafts, and nor does any other with a grammar until retries are over.
"""

import concurrent.futures
import contextlib
import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import psutil

from baton.engine.engine import Engine
from baton.engine.speculation.drafts import Draft
from baton.engine.state import SequenceState
from baton.ipc import Child, python_module
from baton.protocol.masks import (
    GUESS_SECONDS,
    DraftMasks,
    DraftMasksRequest,
    FromGrammars,
    Guess,
    MaskReply,
    MaskRequest,
)

log = logging.getLogger(__name__)

_COMMAND = python_module("baton.text.grammar.main")
# A suspect fails when this many processes have died while it was being retried.
_MAX_LOSSES = 2
# The process is stuck if a mask is pending and it uses no CPU time for this long.
_IDLE_SECONDS = 3
# It is also stuck if one mask is pending for this long, however busy the process is.
_MASK_SECONDS = 60
_CHECK_SECONDS = 0.5
# After this many waits in vain for a sequence's guesses, only one in `_RETRY_WAITS` is waited for.
_MAX_LATE_GUESSES = 3
_RETRY_WAITS = 8


@dataclass
class _GrammarState:
    key: int
    sent: int | None = None  # how many of the sequence's tokens the process has
    quick: bool = False  # its last mask took little time
    losses: int = 0
    asked_at: float = 0.0
    may_draft: bool = True
    # Changes with its tokens and with its drafts. `DraftMasks` count only if they have this.
    number: int = 0
    drafts: Sequence[int] = ()  # of its step in flight, until their masks arrive
    wants_guess: bool = False  # until the guess arrives
    late_guesses: int = 0  # in a row


class Masks:
    """Callers hold the worker's lock. This class's own threads take it through `changing`."""

    def __init__(
        self,
        folder: str,
        changing: Callable[[], AbstractContextManager[Engine]],
        start_thread: Callable[..., None],
    ) -> None:
        self._folder = folder
        self._changing = changing
        self._start_thread = start_thread
        self._states: dict[SequenceState, _GrammarState] = {}
        self._pending: dict[int, SequenceState] = {}  # the oldest comes first
        self._suspects: list[SequenceState] = []  # the first is being retried
        self._retries: set[int] = set()  # keys whose masks were lost while drafts were worked on
        self._owed: Counter[int] = Counter()  # replies about drafts, by key
        self._seqs: dict[int, SequenceState] = {}
        self._closed = False
        self._keys = itertools.count()
        # Its queue is bounded by the running sequences, since each has at most one mask pending,
        # and asks about drafts once for each mask.
        self._process: Child[FromGrammars] | None = None

    def ask(self, seq: SequenceState, guess_seconds: float) -> None:
        """Also asks for a draft, unless all sequences' would take more than `guess_seconds`."""
        if self._closed:  # a step that ends after `close` must not start a process
            return
        state = self._states.setdefault(seq, _GrammarState(next(self._keys)))
        self._seqs[state.key] = seq
        guess = (len(self._states) - 1) * GUESS_SECONDS < guess_seconds
        state.number, state.drafts, state.wants_guess = state.number + 1, (), guess
        self._request(seq)

    def ask_for_drafts(self, seq: SequenceState, drafts: Sequence[int]) -> None:
        """Fills in `seq.draft_masks`. The request follows the reply with `seq.mask`."""
        if state := self._states.get(seq):
            state.number, state.drafts = state.number + 1, drafts if self._may_draft(state) else ()
            if seq.mask:
                self._request_draft_masks(state)

    def _may_draft(self, state: _GrammarState) -> bool:
        is_known = state.sent is not None
        return state.may_draft and is_known and not (self._suspects or self._retries)

    def _request_draft_masks(self, state: _GrammarState) -> None:
        if state.drafts and self._process:
            self._owed[state.key] += 1
            self._process.post(DraftMasksRequest(state.key, state.number, list(state.drafts)))

    def _request(self, seq: SequenceState) -> None:
        state = self._states[seq]
        if state.key in self._pending or seq in self._suspects[1:]:
            return  # it is requested again after the pending reply, or in its turn as a suspect
        grammar = seq.sampling.grammar if state.sent is None else None
        tokens = seq.tokens[state.sent or seq.prompt_length :]
        state.wants_guess &= self._may_draft(state)
        state.sent, state.asked_at = len(seq.tokens), time.monotonic()
        seq.gets_draft_masks = self._may_draft(state)
        self._pending[state.key] = seq
        if self._process is None:
            self._process = Child([*_COMMAND, self._folder], FromGrammars)
            self._start_thread("baton-masks", self._listen, self._process)
            self._start_thread("baton-masks-watch", self._kill_if_stuck, self._process)
        guess = state.sent if state.wants_guess else None
        self._process.post(MaskRequest(state.key, tokens, grammar, guess))

    def forget(self, seq: SequenceState) -> None:
        if state := self._states.pop(seq, None):
            del self._seqs[state.key]
            self._pending.pop(state.key, None)
            if self._process:
                self._process.post(MaskRequest(state.key, None))
            self._end_turn(seq, state)

    def is_due(self, seq: SequenceState) -> bool:
        """Whether masks for the sequence's step are pending, and its last one came quickly."""
        state = self._states.get(seq)
        return state is not None and state.quick and (seq.mask is None or bool(state.drafts))

    def wait_for_guesses(self, changed: threading.Condition, seconds: float) -> None:
        """Waits for those that are pending and likely to come in time."""
        due = [state for state in self._states.values() if state.wants_guess and state.quick]
        awaited = [
            state
            for state in due
            if state.late_guesses < _MAX_LATE_GUESSES or not state.late_guesses % _RETRY_WAITS
        ]
        changed.wait_for(lambda: not any(state.wants_guess for state in awaited), seconds)
        for state in due:
            state.late_guesses = state.late_guesses + 1 if state.wants_guess else 0

    def close(self) -> None:
        self._closed = True
        self._suspects.clear()
        self._states.clear()
        self._seqs.clear()
        self._pending.clear()
        if self._process:
            self._process.kill()

    def _listen(self, process: Child[FromGrammars]) -> None:
        process.listen(self._receive)
        with self._changing() as engine:
            self._restart(engine)

    def _kill_if_stuck(self, process: Child[FromGrammars]) -> None:
        used, busy_at = 0.0, time.monotonic()
        with contextlib.suppress(psutil.NoSuchProcess):
            while not concurrent.futures.wait([process.ended], _CHECK_SECONDS).done:
                now = time.monotonic()
                if (total := sum(psutil.Process(process.pid).cpu_times()[:2])) > used:
                    used, busy_at = total, now
                owed = now - self._pending_since(now)
                if min(owed, now - busy_at) > _IDLE_SECONDS or owed > _MASK_SECONDS:
                    log.warning("the process that runs grammars has owed a mask for %.0f s", owed)
                    break
        process.kill()

    def _pending_since(self, now: float) -> float:
        """When the oldest mask that is still pending was requested."""
        if not self._pending:  # an idle worker is not woken
            return now
        with self._changing():
            return next((self._states[seq].asked_at for seq in self._pending.values()), now)

    def _receive(self, reply: FromGrammars, _payload: bytes) -> None:
        with self._changing() as engine:
            if isinstance(reply, MaskReply):
                self._apply(engine, reply)
            else:
                self._apply_to_drafts(engine, reply)

    def _apply(self, engine: Engine, reply: MaskReply) -> None:
        if reply.guesses:
            self._owed[reply.key] += 1
        if (seq := self._pending.pop(reply.key, None)) is None:
            return
        state = self._states[seq]
        self._end_turn(seq, state)
        if reply.error is not None:
            cause = reply.error.partition("\n")[0][:500]
            reason = f"its grammar could not be followed: {cause}"
            engine.mask_failed(seq, reason, time.monotonic())
            return
        state.quick, state.losses = reply.quick, 0
        if state.sent == len(seq.tokens):
            state.wants_guess &= reply.guesses
            engine.masked(seq, _padded(reply.mask, seq))
            self._request_draft_masks(state)
        else:
            self._request(seq)

    def _apply_to_drafts(self, engine: Engine, reply: DraftMasks | Guess) -> None:
        self._owed[reply.key] -= 1
        if not self._owed[reply.key]:
            del self._owed[reply.key]
        if (seq := self._seqs.get(reply.key)) is None:
            return
        state = self._states[seq]
        if isinstance(reply, DraftMasks):
            if reply.number == state.number:
                state.drafts, seq.draft_masks = (), [_padded(mask, seq) for mask in reply.masks]
        elif reply.position == len(seq.tokens):
            state.wants_guess = False
            if reply.tokens:
                engine.drafted(seq, Draft("grammar", reply.position, reply.tokens, reply.priors))

    def _restart(self, engine: Engine) -> None:
        self._process = None
        pending, self._pending = self._pending, {}
        owed, self._owed = self._owed, Counter()
        if self._states:
            log.warning("the process that runs grammars has ended; starting another")
        for state in self._states.values():
            state.sent, state.quick, state.drafts, state.wants_guess = None, False, (), False
            state.may_draft &= state.key not in owed
        self._retries = set(pending) if owed else set()
        if owed:
            for seq in pending.values():
                self._request(seq)
            return
        retried = next(iter(self._suspects), None)
        self._suspects += [seq for seq in pending.values() if seq not in self._suspects]
        if retried:
            self._states[retried].losses += 1
            if self._states[retried].losses == _MAX_LOSSES:
                self._suspects.remove(retried)
                reason = f"its grammar ended {_MAX_LOSSES + 1} processes in a row"
                engine.mask_failed(retried, reason, time.monotonic())
        if self._suspects:
            self._request(self._suspects[0])

    def _end_turn(self, seq: SequenceState, state: _GrammarState) -> None:
        """If the sequence is a suspect, clears it and retries the next one."""
        self._retries.discard(state.key)
        if seq in self._suspects:
            self._suspects.remove(seq)
            if self._suspects:
                self._request(self._suspects[0])


def _padded(mask: bytes, seq: SequenceState) -> bytes:
    return mask.ljust(-(-seq.sampling.vocab // 8), b"\0")
