"""Keeps the model's processor running in a process of its own. child.py is the other side.

- An item that passes its deadline fails, and the process is replaced.
- Items that a crash interrupts are tried again alone. One that crashes it then has failed.
- Items that are interrupted for another's deadline are just tried again.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from msgspec.structs import replace

from baton.errors import RequestError, SetupError
from baton.media.processor.messages import (
    THREADS,
    Link,
    Prepared,
    ProcessRequest,
    Ready,
    Refused,
    Setup,
    Unable,
)
from baton.protocol.media import Item

log = logging.getLogger(__name__)

# -P keeps the working directory, where any file might shadow a module, off the child's path.
_COMMAND = (sys.executable, "-P", "-m", "baton.media.processor.main")
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_START_SECONDS = 600.0

_Said = Ready | Unable | Prepared | Refused
_Outcome = Item | Refused | Literal["crashed", "late", "interrupted"]


class _Process:
    def __init__(self, command: Sequence[str], setup: Setup, lost: Callable[[], object]) -> None:
        """`lost` is called if it ends after it has been ready."""
        self.ended = False
        self._loop = loop = asyncio.get_running_loop()
        self.started: asyncio.Future[Ready | Unable] = loop.create_future()
        self._lost = lost
        self._numbers = itertools.count()
        self._orders: dict[int, tuple[asyncio.Future[_Outcome], asyncio.TimerHandle]] = {}
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # whatever default timeout a caller has set
        theirs.setblocking(True)
        with theirs:
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | _ONE_THREAD,
                start_new_session=True,  # Ctrl-C is for the frontend
            )
        self._link: Link[_Said] = Link(ours, _Said)
        self._sender = ThreadPoolExecutor(1, "baton-media-send")
        self._sender.submit(self._link.send, setup)
        self._starting = loop.call_later(_START_SECONDS, self.end, "it took too long")
        self._listener = threading.Thread(target=self._listen, name="baton-media", daemon=True)
        self._listener.start()

    def give(self, order: ProcessRequest, data: bytes, seconds: float) -> asyncio.Future[_Outcome]:
        outcome: asyncio.Future[_Outcome] = self._loop.create_future()
        number = next(self._numbers)
        self._orders[number] = outcome, self._loop.call_later(seconds, self._expire, number)
        self._sender.submit(self._link.send, replace(order, number=number), data)
        return outcome

    def end(self, why: str, outcome: _Outcome = "interrupted") -> None:
        if self.ended:
            return
        self.ended = True
        self._process.kill()
        self._starting.cancel()
        self._sender.shutdown(wait=False, cancel_futures=True)
        for number in list(self._orders):
            self._settle(number, outcome)
        if not self.started.done():
            self.started.set_result(Unable(f"the media processor did not start: {why}"))
        elif isinstance(self.started.result(), Ready) and self._lost():
            log.warning("the media processor is restarted: %s", why)

    def join(self) -> None:
        self._listener.join()

    def _expire(self, number: int) -> None:
        self._settle(number, "late")
        self.end("an item took too long")

    def _settle(self, number: int, outcome: _Outcome) -> None:
        future, deadline = self._orders.pop(number)
        deadline.cancel()
        future.set_result(outcome)

    def _hear(self, said: _Said, data: bytes) -> None:
        if self.ended:
            return
        match said:
            case Ready() | Unable():
                self._starting.cancel()
                self.started.set_result(said)
            case Prepared():
                self._settle(said.number, replace(said.item, payload=data))
            case Refused():
                self._settle(said.number, said)

    def _listen(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            while frame := self._link.receive():
                self._loop.call_soon_threadsafe(self._hear, *frame)
                del frame
            code = self._process.wait()
            why = f"exit code {code}" if code >= 0 else f"signal {-code}"
            self._loop.call_soon_threadsafe(self.end, why, "crashed")
        self._link.close()


class ProcessorClient:
    def __init__(self, setup: Setup, seconds: float, command: Sequence[str] = _COMMAND) -> None:
        """Starts the process. `seconds` is the deadline of an item, from when it is begun."""
        self._setup, self._seconds, self._command = setup, seconds, command
        self._closed = False
        self._free = asyncio.Semaphore(THREADS)
        self._door = asyncio.Lock()  # so that an item that wants every thread gets them in turn
        self._process = _Process(command, setup, self._restart)

    async def ready(self) -> Ready:
        started = await asyncio.shield(self._process.started)
        if isinstance(started, Unable):
            raise SetupError(started.message)
        return started

    async def prepare(self, order: ProcessRequest, data: bytes) -> Item:
        alone = False
        while True:
            match await self._try(order, data, THREADS if alone else 1):
                case Item() as item:
                    return item
                case Refused(_, message, status, param, code):
                    raise RequestError(message, status=status, param=param, code=code)
                case "late":
                    raise RequestError(
                        f"it was not processed within {self._seconds:g} seconds; send a smaller one"
                    )
                case "crashed" if alone:
                    raise RequestError("it crashes the decoder, or needs too much memory")
                case "crashed":
                    alone = True
                case "interrupted":
                    pass

    async def close(self) -> None:
        self._closed = True
        self._process.end("the server is shutting down")
        self._process.join()  # it is killed, and no thread can be started while Python exits

    def _restart(self) -> bool:
        if not self._closed:
            self._process = _Process(self._command, self._setup, self._restart)
        return not self._closed

    async def _try(self, order: ProcessRequest, data: bytes, threads: int) -> _Outcome:
        with contextlib.ExitStack() as held:
            async with self._door:
                for _ in range(threads):
                    await self._free.acquire()
                    held.callback(self._free.release)
            outcome = (await self._running()).give(order, data, self._seconds)
            # Its thread is busy until it has an outcome, even if nobody waits for that.
            release = held.pop_all().close
            outcome.add_done_callback(lambda _: release())
        return await asyncio.shield(outcome)

    async def _running(self) -> _Process:
        while True:
            if self._process.ended and not self._restart():
                raise RequestError("the server is shutting down", status=503)
            process = self._process
            if isinstance(started := await asyncio.shield(process.started), Unable):
                raise RequestError(started.message, status=503)
            if not process.ended:
                return process
