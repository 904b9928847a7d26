"""Gets grammars' masks from the process of text/grammar/main.py, which starts when first needed.

That process holds only derived state. If it ends or is stuck, another is started and told
everything again. Any grammar whose mask was awaited may have been the cause. So these suspects are
asked for one at a time, and only one that goes on losing processes in its own turn is failed.
"""

import contextlib
import itertools
import logging
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from queue import SimpleQueue

import msgspec
import psutil

from baton.engine.engine import Engine
from baton.engine.state import SequenceState
from baton.protocol.masks import Answer, Ask

log = logging.getLogger(__name__)

# How many processes may be lost in a suspect's own turns, before its sequence is failed.
_MAX_LOSSES = 2
# The process is stuck if it owes a mask and uses no CPU time for this long.
_IDLE_SECONDS = 3
# It is also stuck if it owes one mask for this long, however busy it is.
_MASK_SECONDS = 60
_CHECK_SECONDS = 0.5


@dataclass
class _Followed:
    key: int
    sent: int | None = None  # how many of the slot's tokens the process has
    quick: bool = False
    losses: int = 0
    asked_at: float = 0.0


class Masks:
    """The worker's lock is held for every call. `changing` takes it, on this class's threads."""

    def __init__(
        self,
        folder: str,
        changing: Callable[[], AbstractContextManager[Engine]],
        start_thread: Callable[..., None],
    ) -> None:
        self._folder = folder
        self._changing = changing
        self._start_thread = start_thread
        self._followed: dict[SequenceState, _Followed] = {}
        self._awaited: dict[int, SequenceState] = {}  # the oldest comes first
        self._suspects: list[SequenceState] = []  # it is the first one's turn
        self._closed = False
        self._keys = itertools.count()
        # Bounded by the slots, since each has at most one mask asked for.
        self._outbox: SimpleQueue[Ask | None] | None = None

    def ask(self, seq: SequenceState) -> None:
        followed = self._followed.setdefault(seq, _Followed(next(self._keys)))
        if followed.key in self._awaited or seq in self._suspects[1:]:
            return  # it is asked for when that answer comes, or in its turn
        grammar = seq.sampling.grammar if followed.sent is None else None
        tokens = seq.tokens[followed.sent or seq.prompt_length :]
        followed.sent, followed.asked_at = len(seq.tokens), time.monotonic()
        self._awaited[followed.key] = seq
        if self._outbox is None:
            self._outbox = SimpleQueue()
            self._start_thread("baton-masks", self._run_process, self._outbox)
        self._outbox.put(Ask(followed.key, tokens, grammar))

    def forget(self, seq: SequenceState) -> None:
        if followed := self._followed.pop(seq, None):
            self._awaited.pop(followed.key, None)
            if self._outbox:
                self._outbox.put(Ask(followed.key, None))
            self._end_turn(seq)

    def is_due(self, seq: SequenceState) -> bool:
        """Whether its mask is still to come, and likely to come at once."""
        return seq.mask is None and seq in self._followed and self._followed[seq].quick

    def close(self) -> None:
        self._closed = True
        self._suspects.clear()
        self._followed.clear()
        self._awaited.clear()
        if self._outbox:
            self._outbox.put(None)

    def _run_process(self, outbox: "SimpleQueue[Ask | None]") -> None:
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-m", "baton.text.grammar.main", self._folder]
        with theirs:
            process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True
            )
        with process, Connection(ours.detach()) as connection:
            writer = threading.Thread(
                target=_write, args=(outbox, connection, process), daemon=True
            )
            writer.start()
            ended = threading.Event()
            self._start_thread("baton-masks-watch", self._kill_if_stuck, process, ended)
            with contextlib.suppress(EOFError, OSError):
                while True:
                    answer = msgspec.msgpack.decode(connection.recv_bytes(), type=Answer)
                    with self._changing() as engine:
                        self._receive(engine, answer)
            ended.set()
            outbox.put(None)
            writer.join()
        with self._changing() as engine:
            self._start_again(engine)

    def _kill_if_stuck(self, process: "subprocess.Popen[bytes]", ended: threading.Event) -> None:
        used, busy_at = 0.0, time.monotonic()
        with contextlib.suppress(psutil.NoSuchProcess):
            while not ended.wait(_CHECK_SECONDS) and not self._closed:
                now = time.monotonic()
                if (total := sum(psutil.Process(process.pid).cpu_times()[:2])) > used:
                    used, busy_at = total, now
                owed = now - self._owed_since(now)
                if min(owed, now - busy_at) > _IDLE_SECONDS or owed > _MASK_SECONDS:
                    log.warning("the process that runs grammars has owed a mask for %.0f s", owed)
                    break
        process.kill()

    def _owed_since(self, now: float) -> float:
        """When the oldest mask that is still awaited was asked for."""
        if not self._awaited:  # an idle worker is not woken
            return now
        with self._changing():
            return next((self._followed[seq].asked_at for seq in self._awaited.values()), now)

    def _receive(self, engine: Engine, answer: Answer) -> None:
        if (seq := self._awaited.pop(answer.key, None)) is None:
            return
        self._end_turn(seq)
        if answer.error is not None:
            cause = answer.error.partition("\n")[0][:500]
            reason = f"its grammar could not be followed: {cause}"
            engine.mask_failed(seq, reason, time.monotonic())
            return
        followed = self._followed[seq]
        followed.quick, followed.losses = answer.quick, 0
        if followed.sent == len(seq.tokens):
            engine.masked(seq, answer.mask.ljust(-(-seq.sampling.vocab // 8), b"\0"))
        else:
            self.ask(seq)

    def _start_again(self, engine: Engine) -> None:
        self._outbox = None
        awaited, self._awaited = self._awaited, {}
        if self._followed:
            log.warning("the process that runs grammars has ended; starting another")
        for followed in self._followed.values():
            followed.sent, followed.quick = None, False
        on_trial = next(iter(self._suspects), None)
        self._suspects += [seq for seq in awaited.values() if seq not in self._suspects]
        if on_trial:
            self._followed[on_trial].losses += 1
            if self._followed[on_trial].losses == _MAX_LOSSES:
                self._suspects.remove(on_trial)
                reason = f"its grammar ended {_MAX_LOSSES + 1} processes in a row"
                engine.mask_failed(on_trial, reason, time.monotonic())
        if self._suspects:
            self.ask(self._suspects[0])

    def _end_turn(self, seq: SequenceState) -> None:
        """Takes a slot off the suspects, if it is one, and asks for the next."""
        if seq in self._suspects:
            self._suspects.remove(seq)
            if self._suspects:
                self.ask(self._suspects[0])


def _write(
    outbox: "SimpleQueue[Ask | None]", connection: Connection, process: "subprocess.Popen[bytes]"
) -> None:
    """A thread of its own, so that a step never waits for the process to read."""
    with contextlib.suppress(OSError):
        for ask in iter(outbox.get, None):
            connection.send_bytes(msgspec.msgpack.encode(ask))
    process.kill()
