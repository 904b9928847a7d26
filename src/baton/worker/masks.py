"""Gets grammars' masks from the process of text/matchers.py, which starts when first needed.

That process holds only derived state. If it ends, another is started and told everything again.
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

from baton.engine.engine import Engine
from baton.engine.slot import Slot
from baton.protocol.masks import Answer, Ask

log = logging.getLogger(__name__)

# How often the process may end while one mask is awaited, before that sequence is failed.
_MAX_LOSSES = 3


@dataclass
class _Followed:
    key: int
    sent: int | None = None  # how many of the slot's tokens the process has
    quick: bool = False
    losses: int = 0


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
        self._followed: dict[Slot, _Followed] = {}
        self._awaited: dict[int, Slot] = {}
        self._keys = itertools.count()
        # Bounded by the slots, since each has at most one mask asked for.
        self._outbox: SimpleQueue[Ask | None] | None = None

    def ask(self, slot: Slot) -> None:
        followed = self._followed.setdefault(slot, _Followed(next(self._keys)))
        if followed.key in self._awaited:
            return  # it is asked for when that answer comes
        grammar = slot.sampling.grammar if followed.sent is None else None
        tokens = slot.tokens[followed.sent or slot.prompt_length :]
        followed.sent = len(slot.tokens)
        self._awaited[followed.key] = slot
        if self._outbox is None:
            self._outbox = SimpleQueue()
            self._start_thread("baton-masks", self._run_process, self._outbox)
        self._outbox.put(Ask(followed.key, tokens, grammar))

    def forget(self, slot: Slot) -> None:
        if followed := self._followed.pop(slot, None):
            self._awaited.pop(followed.key, None)
            if self._outbox:
                self._outbox.put(Ask(followed.key, None))

    def is_due(self, slot: Slot) -> bool:
        """Whether its mask is still to come, and likely to come at once."""
        return slot.mask is None and slot in self._followed and self._followed[slot].quick

    def close(self) -> None:
        self._followed.clear()
        self._awaited.clear()
        if self._outbox:
            self._outbox.put(None)

    def _run_process(self, outbox: "SimpleQueue[Ask | None]") -> None:
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-m", "baton.text.matchers", self._folder]
        with theirs:
            process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True
            )
        with process, Connection(ours.detach()) as connection:
            writer = threading.Thread(
                target=_write, args=(outbox, connection, process), daemon=True
            )
            writer.start()
            with contextlib.suppress(EOFError, OSError):
                while True:
                    answer = msgspec.msgpack.decode(connection.recv_bytes(), type=Answer)
                    with self._changing() as engine:
                        self._receive(engine, answer)
            outbox.put(None)
            writer.join()
        with self._changing() as engine:
            self._start_again(engine)

    def _receive(self, engine: Engine, answer: Answer) -> None:
        if (slot := self._awaited.pop(answer.key, None)) is None:
            return
        if answer.error is not None:
            cause = answer.error.partition("\n")[0][:500]
            reason = f"its grammar could not be followed: {cause}"
            engine.mask_failed(slot, reason, time.monotonic())
            return
        followed = self._followed[slot]
        followed.quick, followed.losses = answer.quick, 0
        if followed.sent == len(slot.tokens):
            engine.masked(slot, answer.mask.ljust(-(-slot.sampling.vocab // 8), b"\0"))
        else:
            self.ask(slot)

    def _start_again(self, engine: Engine) -> None:
        self._outbox = None
        awaited, self._awaited = self._awaited, {}
        if self._followed:
            log.warning("the process that runs grammars has ended; starting another")
        for followed in self._followed.values():
            followed.sent, followed.quick = None, False
        for slot in awaited.values():
            self._followed[slot].losses += 1
            if self._followed[slot].losses < _MAX_LOSSES:
                self.ask(slot)
            else:
                reason = f"its grammar ended {_MAX_LOSSES} processes in a row"
                engine.mask_failed(slot, reason, time.monotonic())


def _write(
    outbox: "SimpleQueue[Ask | None]", connection: Connection, process: "subprocess.Popen[bytes]"
) -> None:
    """A thread of its own, so that a step never waits for the process to read."""
    with contextlib.suppress(OSError):
        for ask in iter(outbox.get, None):
            connection.send_bytes(msgspec.msgpack.encode(ask))
    process.kill()
