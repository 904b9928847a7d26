"""`StoredResponses`: one frontend's part in making, following and adopting stored responses.

| a response that is | is computed | and if its frontend is lost |
|---|---|---|
| whole | while its client waits, and stored at the end | was never stored |
| streamed | while a client reads it | goes on where a client next streams it |
| in the background | until it ends or is cancelled | is adopted by any frontend |
"""

import asyncio
import contextlib
import dataclasses
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from baton.api.responses import items
from baton.api.responses.job import LEASE_SECONDS, ChangedError, Job, Started, with_weights
from baton.api.responses.records import (
    HEAD_BYTES,
    Log,
    Progress,
    Records,
    Start,
    not_found,
    progress_name,
    result_parts,
    split_events,
    stopped,
)
from baton.api.responses.unsaved import Unsaved
from baton.errors import RequestError
from baton.frontend import parsing
from baton.frontend.context import RequestContext
from baton.frontend.openai.common import Json, to_json
from baton.frontend.openai.responses import ChainedRequest, StoredRequest
from baton.frontend.openai.responses_input import InputItem
from baton.frontend.resume.checks import prompt_check, weights_check
from baton.frontend.services import Services
from baton.store.base import Head, StoreError

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 0.5
_ADOPTIONS_AT_ONCE = 64
_POLL_SECONDS = 0.1  # for news of a response that another frontend computes
_CANCEL_SECONDS = 3 * LEASE_SECONDS
_ABANDONED_SECONDS = 3600.0  # then a response is failed if no frontend knows its key
_EVENTS_AT_ONCE = 1024
_SAVES_AT_ONCE = 16


class Prepared(NamedTuple):
    """A request with the stored items that it uses."""

    request: StoredRequest
    context: RequestContext
    fields: Json  # as the client sent them, without `input`
    input: list[Json]
    previous: Head | None
    chain_bytes: int


class StoredResponses:
    def __init__(
        self,
        services: Services,
        records: Records,
        owners: Mapping[str, str],
        lasts: Callable[[], bool],
    ) -> None:
        """`owners` has each user's name in the store. `lasts`: does the store outlive us?"""
        self.services, self.records = services, records
        self._owners, self._lasts = owners, lasts
        self._users = {owner: user for user, owner in owners.items()}
        self._unsaved = Unsaved()
        self._jobs: dict[str, Job] = {}
        self._running: set[asyncio.Task[None]] = set()
        self._followers = 0
        self._is_leaving = False

    async def find(self, id: str, context: RequestContext) -> Head:
        return await self.records.find(id, self._owners[context.user])

    async def prepare(self, fields: Json, context: RequestContext) -> Prepared:
        request, owner = parsing.convert(fields, StoredRequest), self._owners[context.user]
        if request.background and request.store is False:
            raise RequestError("a background response must be stored", param="store")
        own = await items.resolve(self.records, fields["input"], owner)
        previous, earlier = None, []
        if id := request.previous_response_id:
            previous = await self.records.find(id, owner, "previous_response_id")
            if previous.status == "in_progress":
                message = f"{id} has not finished; wait for it, or stream it to its end"
                raise RequestError(message, param="previous_response_id")
            items.check_size(previous.chain_bytes)
            if request.store is not False:  # or it might be evicted before the new one is written
                with contextlib.suppress(StoreError):  # a full disk can still be read
                    used = replace(previous, used=time.time())
                    await self.records.store.write(used, durable=False)
            earlier = await items.read_chain(self.records, previous)
        size = (previous.chain_bytes if previous else 0) + len(msgspec.json.encode(own))
        context = dataclasses.replace(context, body_bytes=max(context.body_bytes, size))
        if earlier or (isinstance(request.input, list) and own != fields["input"]):
            request = await self._chained(request, earlier, own, context)
        rest = {name: value for name, value in fields.items() if name != "input"}
        return Prepared(request, context, rest, own, previous, size)

    async def answer(self, prepared: Prepared) -> bytes:
        """Computes a whole response, and returns it once it is stored."""
        service, writer = await self._submit(prepared.request, prepared.context)
        async with service.sending(output := writer.output):
            choices = await output.whole()
            body = await _if_long(output.completion_tokens, lambda: b"".join(writer.parts(choices)))
            head = replace(self._new_head(prepared, output.id), status=writer.response.status)
            parts = {"input": items.with_ids(prepared.input, head.id), **result_parts("0", body)}
            try:
                await self._create(replace(head, result="0"), parts)
            except StoreError as error:
                if prepared.request.must_be_stored:
                    raise
                self._unsaved.add(head.id, error)
                return to_json(replace(writer.response, store=False))
            return body
        raise output.refusal or AssertionError("only an eviction ends the block")

    async def begin(self, prepared: Prepared) -> tuple[Head, Job]:
        """Starts a streamed or background response, and returns once its request is stored."""
        service, writer = await self._submit(prepared.request, prepared.context)
        output, events = writer.output, Log()
        unsaved = None if prepared.request.must_be_stored else self._unsaved
        new_job = partial(Job, self.records, events=events, lasts=self._lasts, unsaved=unsaved)
        try:
            events.events = split_events(writer.opening())
            head = with_weights(_leased(self._new_head(prepared, output.id)), service)
            parts = {
                "input": items.with_ids(prepared.input, head.id),
                "start": Start(prepared.fields, output.origin, prompt_check(output.admitted).hex()),
                progress_name(head, 0): Progress(0, events.events, 0, []),
            }
            try:
                job = new_job(head := await self._create(replace(head, saves=1), parts))
            except StoreError as error:
                (job := new_job(head)).stop_saving(error)
        except BaseException:
            service.release(output)
            raise

        async def started() -> Started:
            return service, writer

        self._run(head.id, job, started)
        return head, job

    async def follow(
        self, head: Head, after: int, job: Job | None, write: Callable[[bytes], Awaitable[None]]
    ) -> None:
        """Writes a response's events after the number `after`, as they come, wherever it runs.

        The `job` that began it is read even if it is over, since the store may not have its events.
        """
        saved, known, sent = Log(), Log(), after + 1

        async def send() -> None:
            nonlocal sent
            while batch := known.events[sent : sent + _EVENTS_AT_ONCE]:
                sent += len(batch)
                await write("".join(batch).encode())

        self._followers += 1
        try:
            while True:
                if job or ((job := self._jobs.get(head.id)) and not job.is_over):
                    known = job.log
                    with job.reading():
                        while not job.is_over:
                            await send()
                            await job.wait_for(sent)
                    await send()
                    if job.is_whole:
                        return
                    if job.error:
                        raise job.error
                job, head = None, await self.records.find(head.id, head.owner)
                while saved.saves < head.saves:  # a little at a time, since the reader may be slow
                    some = replace(head, saves=min(head.saves, saved.saves + _SAVES_AT_ONCE))
                    known = await self.records.catch_up(saved, some)
                    await send()
                    saved.forget(sent)
                if head.status != "in_progress":
                    if not head.result:  # it follows what this reader has, saved or not
                        await write(saved.ending(sent, head.error).encode())
                    return
                if head.background or _is_held(head) or not await self._adopt(head):
                    await asyncio.sleep(_POLL_SECONDS)
        except RequestError as error:
            # This event is not saved. It repeats the last number, so that a resume misses nothing.
            await write(known.ending(max(sent - 1, 0), str(error)).encode())
        finally:
            self._followers -= 1

    async def cancel(self, head: Head) -> Head:
        """Returns when the response has ended, which its holder sees to if it has one."""
        if not head.background:
            raise RequestError("only a background response can be cancelled; close its connection")
        deadline = time.monotonic() + _CANCEL_SECONDS
        while head.status == "in_progress":
            if time.monotonic() > deadline:
                raise RequestError(f"{head.id} has not stopped yet; try again", status=503)
            if head.handed_on or not _is_held(head):
                await self.records.store.write(stopped(head, None))
            elif not head.cancelling:
                await self.records.store.write(replace(head, cancelling=True))
                self._wake(head.id)
            else:
                await asyncio.sleep(_POLL_SECONDS / 4)
            head = await self.records.find(head.id, head.owner)
        return head

    async def delete(self, head: Head) -> None:
        await self.records.store.delete(head.id)
        self._wake(head.id)

    async def sweep(self) -> None:
        """Runs for ever. It adopts what has lost its frontend, and drops what has expired."""
        trouble = None
        while True:
            try:
                await self._sweep_once()
                await self._unsaved.delete_from(self.records.store)
                trouble = None
            except StoreError as error:
                if trouble is None:
                    log.warning("%s", trouble := error)
            await asyncio.sleep(_SWEEP_SECONDS)

    async def finish(self) -> None:
        """Hands on the background responses that nobody reads here, and waits for the rest."""
        self._is_leaving = True
        while self._jobs or self._followers:
            for job in self._jobs.values():
                if self._lasts() and not job.needs_reader:
                    job.needs_reader = True
                    job.wake()
            await asyncio.sleep(_POLL_SECONDS / 4)

    async def close(self) -> None:
        self._is_leaving = True
        for job in self._jobs.values():
            job.stop()
        if self._running:
            await asyncio.wait(self._running, timeout=LEASE_SECONDS)

    async def _sweep_once(self) -> None:
        now, adopted = time.time(), 0
        await self.records.store.expire(now)
        for head in await self.records.store.lapsed(now):
            if self._is_leaving or adopted == _ADOPTIONS_AT_ONCE or head.id in self._jobs:
                continue
            if not head.background:  # it waits for a client, and may be evicted meanwhile
                await self.records.store.write(replace(head, lease=None), durable=False)
            elif head.owner in self._users:
                with contextlib.suppress(RequestError):  # it was deleted, or is tried again later
                    adopted += await self._adopt(head)
            elif now - (head.lease or 0) > _ABANDONED_SECONDS:
                await self.records.store.write(stopped(head, "its API key is no longer in use"))

    async def _adopt(self, head: Head) -> bool:
        """False if another frontend was first, or the response cannot go on."""
        if head.cancelling or not (head.handed_on or head.exact):
            error = ChangedError("its workers may not give the same tokens again")
            await self.records.store.write(stopped(head, None if head.cancelling else str(error)))
            return False
        events = await self.records.catch_up(Log(), head)
        if leased := await self.records.store.write(_leased(head), durable=False):
            job = Job(self.records, leased, events, self._lasts)
            self._run(head.id, job, partial(self._restart, leased, list(events.tokens)))
        return leased is not None

    async def _restart(self, head: Head, tokens: list[int]) -> Started:
        [start] = await self.records.read([(head.id, "start")], Start)
        [own] = await self.records.read([(head.id, "input")], list[Json])
        earlier = []
        if head.previous:
            previous = await self.records.find(head.previous, head.owner)
            earlier = await items.read_chain(self.records, previous)
        user, size = self._users[head.owner], head.chain_bytes
        context = RequestContext(
            user, body_bytes=size, origin=start.origin, known_output=[tokens], resumed=True
        )
        request = parsing.convert(start.fields | {"input": ""}, StoredRequest)
        request = await self._chained(request, earlier, own, context)
        if not (workers := (await self.services.find(request.model, request.task)).workers):
            raise RequestError("no worker is ready; try again shortly", status=503)
        if head.weights not in (None, weights_check(workers).hex()):
            raise ChangedError("the model's weights or arithmetic have changed")
        service, writer = await self._submit(request, context)
        if prompt_check(writer.output.admitted).hex() != start.prompt:
            service.release(writer.output)
            raise ChangedError("the chat template, the adapter or a linked file has changed")
        writer.opening()
        return service, writer

    async def _chained(
        self, request: StoredRequest, earlier: list[Json], own: list[Json], context: RequestContext
    ) -> ChainedRequest:
        convert = partial(msgspec.convert, earlier + own, list[InputItem], strict=False)
        read = await self.services.tracker.executors.if_large(context, convert)
        return replace(ChainedRequest(**asdict(request)), input=read, earlier=len(earlier))

    async def _submit(self, request: StoredRequest, context: RequestContext) -> Started:
        service, output = await self.services.start(request, context)
        return service, request.writer(service.model, output)

    def _new_head(self, prepared: Prepared, id: str) -> Head:
        return Head(
            id=id,
            owner=self._owners[prepared.context.user],
            used=time.time(),
            previous=prepared.previous.id if prepared.previous else None,
            size=HEAD_BYTES,
            chain_bytes=prepared.chain_bytes,
            background=bool(prepared.request.background),
        )

    async def _create(self, head: Head, parts: Mapping[str, object]) -> Head:
        if not (written := await self.records.write(head, parts)):
            raise not_found(head.id)
        return written

    def _run(self, id: str, job: Job, start: Callable[[], Awaitable[Started]]) -> None:
        def forget(task: asyncio.Task[None]) -> None:
            self._running.remove(task)
            if self._jobs.get(id) is job:
                del self._jobs[id]

        self._jobs[id] = job
        self._running.add(task := asyncio.create_task(job.run(start)))
        task.add_done_callback(forget)

    def _wake(self, id: str) -> None:
        if job := self._jobs.get(id):
            job.wake()


def _leased(head: Head) -> Head:
    """Gives the response a new holder. Those that saved nothing are forgotten."""
    earlier = (holder for holder in head.holders if holder[1] < head.saves)
    holders = (*earlier, (secrets.token_hex(6), head.saves))
    return replace(head, holders=holders, lease=time.time() + LEASE_SECONDS, handed_on=False)


def _is_held(head: Head) -> bool:
    return head.lease is not None and head.lease > time.time()


async def _if_long(tokens: int, work: Callable[[], bytes]) -> bytes:
    return work() if tokens <= 256 else await asyncio.to_thread(work)
