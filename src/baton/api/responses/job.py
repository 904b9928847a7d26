"""`Job`: one frontend's turn at computing a streamed or background response, under a lease.

- Events go to local readers at once, and to the store with each renewal of the lease. Only the
  last events wait until they are durable.
- A job that finds its head taken over or deleted stops, and writes nothing more.
- A job that takes over gives its readers the saved events, and checks that it would have written
  the same ones.
- A job that may go unsaved outlives its record in the store; see unsaved.py.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from msgspec.structs import replace

from baton.api.responses.records import (
    Log,
    Progress,
    Records,
    as_unsaved,
    progress_name,
    result_parts,
    split_events,
    stopped,
)
from baton.api.responses.unsaved import Unsaved
from baton.errors import SHUTTING_DOWN, RequestError
from baton.frontend.openai.common import to_json
from baton.frontend.openai.responses_output import ResponsesWriter
from baton.frontend.resume.checks import repeats_answers, weights_check
from baton.frontend.service import Service
from baton.store.base import Head, StoreError

log = logging.getLogger(__name__)

LEASE_SECONDS = 5.0
# A background response's readers on other frontends get its events this often.
_BACKGROUND_SAVE_SECONDS = 0.25
_SAVE_SECONDS = 1.5
_RETRY_SECONDS = 2.0  # before another try at a response that the queue has refused
_OPENING_EVENTS = 2
_DELTAS_AT_ONCE = 256  # between two turns of the event loop

# A request that has been submitted, whose writer has given its `opening`.
Started = tuple[Service, ResponsesWriter]


class Job:
    def __init__(
        self,
        records: Records,
        head: Head,
        events: Log,
        lasts: Callable[[], bool],
        unsaved: Unsaved | None = None,
    ) -> None:
        """`head` is leased to this job. `lasts` says whether the store outlives this process.

        Give `unsaved` if the answer should go on when it cannot be stored.
        """
        self.log = events
        self.is_over = False
        self.is_whole = False  # the log has the response's last event
        self.error: RequestError | None = None  # why it stopped, if another job may yet go on
        self.needs_reader = not head.background
        self._records, self._head, self._lasts = records, head, lasts
        self._unsaved, self._is_saving = unsaved, True
        self._saved = len(events.events), len(events.tokens)
        self._written = _OPENING_EVENTS  # how many events this job's writer has given
        self._service: Service | None = None
        self._writer: ResponsesWriter | None = None
        self._readers = 0
        self._is_stopping = False
        self._news = asyncio.Event()  # for readers
        self._due = asyncio.Event()  # for the next save

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        self._readers += 1
        try:
            yield
        finally:
            self._readers -= 1
            self.wake()

    async def wait_for(self, number: int) -> None:
        """Returns when the log has this event, or the job is over."""
        while len(self.log.events) <= number and not self.is_over:
            self._news.clear()
            await self._news.wait()

    def wake(self) -> None:
        self._due.set()

    def stop(self) -> None:
        self._is_stopping = True
        self.wake()

    def stop_saving(self, error: StoreError | None) -> None:
        """Goes on without the store, or raises if this response must be stored."""
        if not self._unsaved:
            raise error or _LeaseLostError
        self._unsaved.add(self._head.id, error)
        self._is_saving = False
        self.log.events[:_OPENING_EVENTS] = map(as_unsaved, self.log.events[:_OPENING_EVENTS])

    async def run(self, start: Callable[[], Awaitable[Started]]) -> None:
        computing = asyncio.create_task(self._compute(start))
        computing.add_done_callback(lambda _: self.wake())
        try:
            try:
                await self._keep_lease(computing)
            finally:
                computing.cancel()
                await asyncio.wait([computing])
            await self._end(computing)
        except _LeaseLostError:
            pass
        except StoreError as error:
            log.warning("%s was not saved: %s", self._head.id, error)
            self.error = error
            if error.code == "store_full":
                with contextlib.suppress(StoreError, _LeaseLostError):
                    await self._stop_short(str(error))
                    self.error = None
        finally:
            self.is_over = True
            self._news.set()

    async def _keep_lease(self, computing: asyncio.Task[list[str]]) -> None:
        """Returns when the answer has ended, or is no longer wanted here."""
        seconds = _BACKGROUND_SAVE_SECONDS if self._head.background else _SAVE_SECONDS
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._due.wait()
            self._due.clear()
            if computing.done() or self._is_stopping or (self.needs_reader and not self._readers):
                return
            try:
                await self._save(partial(replace, lease=time.time() + LEASE_SECONDS))
            except StoreError as error:  # an outage may pass before the answer ends
                if error.code == "store_full":
                    self.stop_saving(error)
            if self._head.cancelling:
                if not self._writer:
                    return
                self._writer.output.cancelled = True
                self._writer.output.abort()

    async def _compute(self, start: Callable[[], Awaitable[Started]]) -> list[str]:
        """Adds events to the log, but returns the last ones, which must wait to be saved."""
        service, writer = await start()
        self._service, self._writer, output = service, writer, writer.output
        try:
            async with service.sending(output):
                while True:
                    for count, delta in enumerate(await output.next(), 1):
                        events = writer.events(delta)
                        if delta.finish:
                            return split_events(events + writer.closing())
                        assert delta.token
                        self._add(split_events(events), delta.token.id, writer.tokens)
                        if count % _DELTAS_AT_ONCE == 0:
                            await asyncio.sleep(0)
            raise output.refusal or AssertionError("only an eviction ends the block")
        except RequestError as error:
            if isinstance(error, ChangedError) or (str(error) == SHUTTING_DOWN and self._lasts()):
                raise
            return split_events(writer.failure(error))

    def _add(self, events: list[str], token: int, position: int) -> None:
        if position > len(self.log.tokens):
            self.log.tokens.append(token)
        elif token != self.log.tokens[position - 1]:
            raise ChangedError
        for event in events:
            if self._written == len(self.log.events):
                self.log.events.append(event)
            elif event != self.log.events[self._written]:
                raise ChangedError
            self._written += 1
        self._news.set()

    async def _end(self, computing: asyncio.Task[list[str]]) -> None:
        error = None if computing.cancelled() else computing.exception()
        if not isinstance(error, RequestError | None):
            log.error("%s failed", self._head.id, exc_info=error)
            await self._stop_short("internal error; the server's log has the details")
        elif not (error or computing.cancelled()):
            await self._finish(computing.result())
        elif self._head.cancelling:
            await self._stop_short(None)
        elif error and error.status not in (429, 503):
            await self._stop_short(str(error))
        else:
            await self._hand_on(RequestError(SHUTTING_DOWN) if self._is_stopping else error)

    async def _finish(self, last: list[str]) -> None:
        assert self._writer
        response, holder = self._writer.response, self._head.holders[-1][0]
        if self._written < len(self.log.events):  # it ended before it got back to where it was
            cause = response.error["message"] if response.error else str(ChangedError())
            await self._stop_short(None if response.status == "cancelled" else cause)
            return
        change = partial(replace, status=response.status, lease=None, result=holder)
        try:
            await self._save(change, last, result_parts(holder, to_json(response)))
        except StoreError as error:
            self.stop_saving(error)
        if not self._is_saving:
            last[-1] = as_unsaved(last[-1])
        self.log.events += last
        self.is_whole = True

    async def _stop_short(self, error: str | None) -> None:
        await self._write(lambda head: (stopped(head, error), {}), durable=True)
        if error and not self._is_saving:  # its reader cannot learn it from the store
            self.error = RequestError(error, status=500)

    async def _hand_on(self, error: RequestError | None) -> None:
        if error and (not self._head.background or str(error) == SHUTTING_DOWN):
            self.error = error
        wait = _RETRY_SECONDS if error and not self.error else 0
        lease = time.time() + wait if self._head.background else None
        await self._save(partial(replace, lease=lease, handed_on=True))

    async def _save(
        self,
        change: Callable[[Head], Head],
        last: list[str] | None = None,
        result: dict[str, object] | None = None,
    ) -> None:
        events, tokens = self._saved
        new = self.log.events[events:] + (last or [])
        progress = Progress(events, new, tokens, self.log.tokens[tokens:])
        saved = len(self.log.events), len(self.log.tokens)

        def with_progress(head: Head) -> tuple[Head, dict[str, object]]:
            head = with_weights(head, self._service) if self._service else head
            if not (progress.events or progress.tokens):
                return change(head), {}
            parts = {progress_name(head, head.saves): progress, **(result or {})}
            return replace(change(head), saves=head.saves + 1), parts

        await self._write(with_progress, durable=bool(result))
        self._saved = saved

    async def _write(
        self, make: Callable[[Head], tuple[Head, dict[str, object]]], *, durable: bool
    ) -> None:
        """Tries again if the head has changed but is still ours, as after a call to cancel."""
        while self._is_saving:
            if written := await self._records.write(*make(self._head), durable=durable):
                self._head = written
                return
            if not (head := await self._records.store.get(self._head.id)):
                self.stop_saving(None)  # it was deleted, or the broker has restarted empty
            elif head.holders != self._head.holders or head.status != "in_progress":
                raise _LeaseLostError
            else:
                self._head = head


def with_weights(head: Head, service: Service) -> Head:
    """Notes which weights compute a response, as soon as a worker has said."""
    if head.weights or not (workers := service.workers):
        return head
    exact = all(map(repeats_answers, workers)) and not service.allows_mixed
    return replace(head, weights=weights_check(workers).hex(), exact=exact)


class ChangedError(RequestError):
    def __init__(self, what: str = "its answer would now be another") -> None:
        message = f"this response was interrupted, and cannot go on: {what}; send the request anew"
        super().__init__(message, status=409, code="cannot_resume")


class _LeaseLostError(Exception):
    pass
