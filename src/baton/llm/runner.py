"""Runs a Python caller's requests on the service, a bounded number at a time.

A request runs to its end whether or not its outputs are read, so a paused stream holds up no other.
"""

import asyncio
import contextlib
import weakref
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, TypeVar

from baton.errors import RequestError
from baton.frontend.admission import AdmittedRequest
from baton.frontend.context import RequestContext
from baton.frontend.output import OutputProcessor
from baton.frontend.service import new_id
from baton.frontend.services import Services
from baton.llm.adapters import AdapterCache, ReadAdapter
from baton.llm.calls import BaseCall, TextCall
from baton.llm.inputs import naming_index
from baton.llm.outputs import RequestOutput
from baton.llm.params import RequestOutputKind
from baton.media.processor.messages import THREADS

T = TypeVar("T")

# A batch keeps this much processed media from its check. The rest is processed again when its
# request starts.
_KEPT_MEDIA_BYTES = 256 << 20


class Runner:
    def __init__(self, services: Services, slots: int, read_adapter: ReadAdapter) -> None:
        """At most `slots` sequences run at once."""
        self.services = services
        self.slots = slots
        self._adapters = AdapterCache(services, read_adapter)
        self._free = asyncio.Semaphore(slots)
        # So that two requests never deadlock, each with some slots.
        self._slot_lock = asyncio.Lock()
        self._intake = asyncio.Semaphore(THREADS)  # requests whose media are being read
        self._calls: dict[BaseCall[Any], None] = {}  # an ordered set
        self._streams: weakref.WeakSet[TextCall] = weakref.WeakSet()

    def register(self, call: TextCall) -> None:
        """Lets `abort` find a stream that has not been read yet."""
        self._streams.add(call)

    async def run_batch(self, calls: Sequence[BaseCall[T]], advance: Callable[[], None]) -> list[T]:
        """Checks every call, and then runs them. If one fails, or this is cancelled, aborts all."""

        async def finish(call: BaseCall[T]) -> T:
            await asyncio.wait([self._start(call)])
            result = self._read(call)
            call.output = None
            advance()
            return result

        checked = asyncio.Event()
        for call in calls:
            self._start(call, checked)
        try:
            await self._read_adapters(calls)
            await self._check(calls)
            checked.set()
            return await asyncio.gather(*map(finish, calls))
        finally:
            for call in calls:
                call.abort()

    async def finish(self, call: BaseCall[Any]) -> None:
        """Admits a call once there are slots for it, and runs it to its end or its error."""
        await self._start(call)

    async def next(self, call: TextCall) -> RequestOutput:
        """Waits for new tokens, and returns the stream's next output."""
        task = self._start(call)
        while not task.done() and (not call.unread or call.kind is RequestOutputKind.FINAL_ONLY):
            call.changed.clear()
            await call.changed.wait()
        return self._read(call)

    async def abort(self, ids: Collection[str] | None) -> None:
        for call in [*self._calls, *(c for c in self._streams if not c.task)]:
            if ids is None or call.id in ids:
                call.abort()

    async def _read_adapters(self, calls: Sequence[BaseCall[Any]]) -> None:
        """The calls are of one task, and so go to one model."""
        if not (asking := [(call, call.lora) for call in calls if call.lora]):
            return
        model = self.services.choose(None, calls[0].request.task).name
        adapters = await self._adapters.get(model, (lora for _, lora in asking))
        for call, lora in asking:
            call.adapter = adapters[lora]

    async def _check(self, calls: Sequence[BaseCall[Any]]) -> None:
        """Admits each call, and keeps the result so it is tokenised once.

        Raises the first error.
        """
        media_bytes = 0
        for first in range(0, len(calls), THREADS):
            indices = range(first, min(first + THREADS, len(calls)))
            group = [index for index in indices if not calls[index].aborted]
            preparing = [self._retry_if_busy(self._prepare, calls[index]) for index in group]
            results = await asyncio.gather(*preparing, return_exceptions=True)
            for index, admitted in zip(group, results, strict=True):
                if isinstance(admitted, BaseException):
                    with naming_index(index, len(calls)):
                        raise admitted
                media_bytes += sum(map(len, admitted.payloads.values()))
                if not admitted.payloads or media_bytes <= _KEPT_MEDIA_BYTES:
                    calls[index].admitted = admitted

    async def _prepare(self, call: BaseCall[Any]) -> AdmittedRequest:
        call.service = await self.services.find(call.request.model, call.request.task)
        return await call.service.admit(call.request, RequestContext(), call.adapter)

    def _start(self, call: BaseCall[Any], after: asyncio.Event | None = None) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            del self._calls[call]
            call.changed.set()
            if not task.cancelled():
                task.exception()  # mark it as seen, or asyncio logs it if the stream was dropped

        if not call.task:
            self._calls[call] = None
            call.task = asyncio.create_task(self._run(call, after))
            call.task.add_done_callback(ended)
            if call.aborted:
                call.task.cancel()
        return call.task

    def _read(self, call: BaseCall[T]) -> T:
        if call.task and call.task.done() and not (call.aborted and call.task.cancelled()):
            call.task.result()
        return call.read()

    async def _submit(self, call: BaseCall[Any]) -> OutputProcessor:
        async def admit() -> AdmittedRequest:
            return call.admitted or await service.admit(
                call.request, RequestContext(), call.adapter
            )

        request, checked_by = call.request, call.service
        service = call.service = await self.services.find(request.model, request.task)
        if service is not checked_by:  # the model has new weights, and maybe a new tokeniser
            call.admitted = None
        return await service.run(OutputProcessor, admit(), new_id(request.prefix), RequestContext())

    async def _retry_if_busy(
        self, step: Callable[[BaseCall[Any]], Awaitable[T]], call: BaseCall[Any]
    ) -> T:
        """Runs a step of admission. A call with media retries until the intake has room."""
        if not call.has_media:
            return await step(call)
        async with self._intake:
            while True:
                try:
                    return await step(call)
                except RequestError as error:
                    if error.status != 429:  # slots do not limit the bytes that media hold
                        raise
                    await asyncio.sleep(error.retry_after)

    async def _run(self, call: BaseCall[Any], after: asyncio.Event | None) -> None:
        if after:
            await after.wait()
        else:
            await self._read_adapters([call])
        with contextlib.ExitStack() as held:
            async with self._slot_lock:
                for _ in range(min(call.sequences, self.slots)):
                    await self._free.acquire()
                    held.callback(self._free.release)
            output = call.output = await self._retry_if_busy(self._submit, call)
            call.admitted = None
            assert call.service
            held.callback(call.service.release, output)
            while not output.finished:
                deltas = await output.next()
                call.unread += deltas
                call.changed.set()
