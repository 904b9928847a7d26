"""Keeps the model's media processor running in a child process, whose side is main.py.

- An item that misses its deadline fails, and the process is replaced. Other items are retried.
- If the process crashes, each interrupted item is retried alone, and fails if it crashes again.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from baton.errors import SHUTTING_DOWN, RequestError, SetupError
from baton.ipc import Child, DisconnectedError, Payload, Rpc, RpcMessage, python_module
from baton.media.processor.messages import THREADS, ProcessorCalls, ProcessRequest, Ready, Setup
from baton.protocol.media import Item

log = logging.getLogger(__name__)

_COMMAND = python_module("baton.media.processor.main")
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_START_SECONDS = 600.0

_Outcome = Item | RequestError | Literal["crashed", "interrupted"]


class _Process:
    def __init__(self, command: Sequence[str], setup: Setup) -> None:
        self.child: Child[RpcMessage] = Child(command, RpcMessage, os.environ | _ONE_THREAD)
        self.rpc = Rpc(self.child)
        self.started = asyncio.create_task(self._load(setup))
        self._kill_reason = ""

    async def prepare(self, request: ProcessRequest, data: bytes, seconds: float) -> _Outcome:
        try:
            async with asyncio.timeout(seconds):
                item, payload = await self.rpc.call(ProcessorCalls.prepare, request, Payload(data))
            return replace(item, payload=payload.data)
        except TimeoutError:
            self.kill("an item took too long")
            message = f"it was not processed within {seconds:g} seconds; send a smaller one"
            return RequestError(message)
        except DisconnectedError:
            return "interrupted" if self._kill_reason else "crashed"
        except RequestError as error:
            return error

    def kill(self, reason: str) -> None:
        self._kill_reason = reason
        self.child.kill()
        self.rpc.close()

    @property
    def how_it_ended(self) -> str:
        return self._kill_reason or self.child.ended.result()

    async def _load(self, setup: Setup) -> Ready | str:
        """A string says why the processor could not start."""
        try:
            async with asyncio.timeout(_START_SECONDS):
                return await self.rpc.call(ProcessorCalls.load, setup)
        except SetupError as error:
            self.kill(str(error))
            return str(error)
        except TimeoutError:
            self.kill("it took too long")
        except DisconnectedError:
            pass
        return f"the media processor did not start: {self.how_it_ended}"


class ProcessorClient:
    def __init__(
        self,
        setup: Setup,
        seconds: float,
        command: Sequence[str] = _COMMAND,
        known: Ready | None = None,
    ) -> None:
        """Starts the process. `seconds` is an item's deadline, from when work on it begins.

        If what the process would report is `known`, it is started only by the first item.
        """
        self._known = known
        self._process: _Process | None = None
        self._setup, self._seconds, self._command = setup, seconds, command
        self._closed = False
        self._free_threads = asyncio.Semaphore(THREADS)
        self._acquiring = asyncio.Lock()  # so that an item that needs every thread is not starved
        if not known:
            self._start()

    async def ready(self) -> Ready:
        if self._known:
            return self._known
        assert self._process
        if isinstance(started := await asyncio.shield(self._process.started), str):
            raise SetupError(started)
        return started

    async def prepare(self, order: ProcessRequest, data: bytes) -> Item:
        alone = False
        while True:
            match await self._attempt(order, data, THREADS if alone else 1):
                case Item() as item:
                    return item
                case RequestError() as error:
                    raise error
                case "crashed" if alone:
                    raise RequestError("it crashes the decoder, or needs too much memory")
                case outcome:
                    alone |= outcome == "crashed"

    async def close(self) -> None:
        self._closed = True
        if self._process:
            self._process.kill(SHUTTING_DOWN)
            await self._process.child.wait()

    def _start(self) -> _Process:
        self._process = _Process(self._command, self._setup)
        self._watcher = asyncio.create_task(self._restart_when_lost(self._process))
        return self._process

    async def _restart_when_lost(self, process: _Process) -> None:
        """A process that never became ready is restarted only when the next item comes."""
        if isinstance(await process.started, Ready):
            await process.rpc.closed.wait()
            if not self._closed:
                log.warning("the media processor is restarted: %s", process.how_it_ended)
                if process is self._process:
                    self._start()

    async def _attempt(self, request: ProcessRequest, data: bytes, threads: int) -> _Outcome:
        with contextlib.ExitStack() as held:
            async with self._acquiring:
                for _ in range(threads):
                    await self._free_threads.acquire()
                    held.callback(self._free_threads.release)
            process = await self._running()
            outcome = asyncio.create_task(process.prepare(request, data, self._seconds))
            # The item's thread is busy until there is an outcome, even if the caller has gone.
            release = held.pop_all().close
            outcome.add_done_callback(lambda _: release())
        return await asyncio.shield(outcome)

    async def _running(self) -> _Process:
        while not self._closed:
            process = self._process
            if process is None or process.rpc.closed.is_set():
                process = self._start()
            if isinstance(started := await asyncio.shield(process.started), str):
                raise RequestError(started, status=503)
            if not process.rpc.closed.is_set():
                return process
        raise RequestError(SHUTTING_DOWN, status=503)
