"""Gets token masks from the grammar process (text/grammar/main.py), which starts when first needed.

That process holds only derived state. If it exits or hangs, a new one is sent everything again.
Any sequence whose mask was pending may have caused the failure. These suspects are retried one at a
time, and a sequence fails only if processes keep dying while it is the one being retried.
"""

import concurrent.futures
import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import psutil

from baton.engine.engine import Engine
from baton.engine.state import SequenceState
from baton.ipc import Child, python_module
from baton.protocol.masks import MaskReply, MaskRequest

log = logging.getLogger(__name__)

_COMMAND = python_module("baton.text.grammar.main")
# A suspect fails when this many processes have died while it was being retried.
_MAX_LOSSES = 2
# The process is stuck if a mask is pending and it uses no CPU time for this long.
_IDLE_SECONDS = 3
# It is also stuck if one mask is pending for this long, however busy the process is.
_MASK_SECONDS = 60
_CHECK_SECONDS = 0.5


@dataclass
class _GrammarState:
    key: int
    sent: int | None = None  # how many of the sequence's tokens the process has
    quick: bool = False  # its last mask took little time
    losses: int = 0
    asked_at: float = 0.0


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
        self._closed = False
        self._keys = itertools.count()
        # Its queue is bounded by the running sequences, since each has at most one mask pending.
        self._process: Child[MaskReply] | None = None

    def ask(self, seq: SequenceState) -> None:
        if self._closed:  # a step that ends after `close` must not start a process
            return
        state = self._states.setdefault(seq, _GrammarState(next(self._keys)))
        if state.key in self._pending or seq in self._suspects[1:]:
            return  # it is requested again after the pending reply, or in its turn as a suspect
        grammar = seq.sampling.grammar if state.sent is None else None
        tokens = seq.tokens[state.sent or seq.prompt_length :]
        state.sent, state.asked_at = len(seq.tokens), time.monotonic()
        self._pending[state.key] = seq
        if self._process is None:
            self._process = Child([*_COMMAND, self._folder], MaskReply)
            self._start_thread("baton-masks", self._listen, self._process)
            self._start_thread("baton-masks-watch", self._kill_if_stuck, self._process)
        self._process.post(MaskRequest(state.key, tokens, grammar))

    def forget(self, seq: SequenceState) -> None:
        if state := self._states.pop(seq, None):
            self._pending.pop(state.key, None)
            if self._process:
                self._process.post(MaskRequest(state.key, None))
            self._end_turn(seq)

    def is_due(self, seq: SequenceState) -> bool:
        """Whether the sequence's mask is pending, and its last one came quickly."""
        return seq.mask is None and seq in self._states and self._states[seq].quick

    def close(self) -> None:
        self._closed = True
        self._suspects.clear()
        self._states.clear()
        self._pending.clear()
        if self._process:
            self._process.kill()

    def _listen(self, process: Child[MaskReply]) -> None:
        process.listen(self._receive)
        with self._changing() as engine:
            self._restart(engine)

    def _kill_if_stuck(self, process: Child[MaskReply]) -> None:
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

    def _receive(self, reply: MaskReply, _payload: bytes) -> None:
        with self._changing() as engine:
            self._apply(engine, reply)

    def _apply(self, engine: Engine, reply: MaskReply) -> None:
        if (seq := self._pending.pop(reply.key, None)) is None:
            return
        self._end_turn(seq)
        if reply.error is not None:
            cause = reply.error.partition("\n")[0][:500]
            reason = f"its grammar could not be followed: {cause}"
            engine.mask_failed(seq, reason, time.monotonic())
            return
        state = self._states[seq]
        state.quick, state.losses = reply.quick, 0
        if state.sent == len(seq.tokens):
            engine.masked(seq, reply.mask.ljust(-(-seq.sampling.vocab // 8), b"\0"))
        else:
            self.ask(seq)

    def _restart(self, engine: Engine) -> None:
        self._process = None
        pending, self._pending = self._pending, {}
        if self._states:
            log.warning("the process that runs grammars has ended; starting another")
        for state in self._states.values():
            state.sent, state.quick = None, False
        retried = next(iter(self._suspects), None)
        self._suspects += [seq for seq in pending.values() if seq not in self._suspects]
        if retried:
            self._states[retried].losses += 1
            if self._states[retried].losses == _MAX_LOSSES:
                self._suspects.remove(retried)
                reason = f"its grammar ended {_MAX_LOSSES + 1} processes in a row"
                engine.mask_failed(retried, reason, time.monotonic())
        if self._suspects:
            self.ask(self._suspects[0])

    def _end_turn(self, seq: SequenceState) -> None:
        """If the sequence is a suspect, clears it and retries the next one."""
        if seq in self._suspects:
            self._suspects.remove(seq)
            if self._suspects:
                self.ask(self._suspects[0])
