"""The first of several frontends on one port. It keeps the workers and the other frontends.

- Each frontend owns its sequences and talks to the workers itself. No token passes through here.
- Whatever concerns the whole server is answered here, whichever frontend was asked.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable
from typing import Any

from baton.config.settings import Settings
from baton.controller.plan.plan import Blueprint
from baton.errors import RequestError
from baton.server.frontend import Deployment
from baton.server.replicas import link as asks
from baton.server.replicas.link import Briefing, GoneError
from baton.server.replicas.process import Seat
from baton.telemetry.history import latest
from baton.telemetry.status import RequestStatus, RequestSummary, Vitals

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 5.0
_GLANCE_SECONDS = 1.0
_REMINDER_SECONDS = 10.0


class FirstFrontend(Deployment):
    def __init__(self, blueprint: Blueprint, host: str, port: int) -> None:
        super().__init__(blueprint)
        self._seats = [
            Seat(
                Briefing(
                    f"frontend-{number}",
                    _settings_for(number, blueprint, host, port),
                    blueprint.network,
                    self.created,
                ),
                self._answer,
                self._introduce,
            )
            for number in range(1, blueprint.settings.api_server_count)
        ]
        self._has_workers = asyncio.Event()
        self._all_listened = asyncio.Event()

    async def start(self) -> None:
        await super().start()
        for seat in self._seats:
            self.crew.keep_running(seat.keep(self._all_listened.is_set))

    async def come_up(self, waiting: Callable[[str], None] = lambda _: None) -> None:
        await super().come_up(waiting)
        self._has_workers.set()
        watching = asyncio.create_task(self.watch())  # a sibling's failure is raised there
        listening = asyncio.create_task(self._await_siblings())
        try:
            done, _ = await asyncio.wait([watching, listening], return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            watching.cancel()
            listening.cancel()

    async def finish(self) -> None:
        """The siblings end first, or the workers would be drained from under their streams."""
        self.crew.pools.closing = True
        self.dispatcher.refuse_more()
        for seat in self._seats:
            seat.retired = True
        await asyncio.gather(*map(_finish, self._seats))
        await super().finish()

    async def close(self) -> None:
        """Ends the workers first, or each would report the loss of every sibling."""
        self.crew.pools.closing = True
        self.dispatcher.refuse_more()
        for seat in self._seats:
            seat.retired = True
        await self.crew.supervisor.close()
        await asyncio.gather(*(seat.close() for seat in self._seats))
        await super().close()

    async def unready(self) -> str | None:
        """A sibling that is being replaced takes no connections, so it holds nothing back."""
        starting = None if self._all_listened.is_set() else "frontends are still starting"
        return await super().unready() or starting

    async def describe(self, response_id: str, user: str) -> RequestStatus | None:
        if own := await super().describe(response_id, user):
            return own
        question = asks.Describe(response_id, user)
        asking = [asyncio.create_task(_ask(s, question, RequestStatus | None)) for s in self._seats]
        silence = None
        try:
            for answer in asyncio.as_completed(asking):
                try:
                    if found := await answer:
                        assert isinstance(found, RequestStatus)
                        return found
                except RequestError as error:
                    silence = error
        finally:
            for task in asking:
                task.cancel()
            await asyncio.gather(*asking, return_exceptions=True)
        if silence:
            raise silence
        return None

    async def search(self, text: str) -> list[RequestSummary]:
        others = await self._glance(asks.Search(text), list[RequestSummary])
        return latest(itertools.chain(await super().search(text), *others))

    async def vitals(self) -> Vitals:
        others = await self._glance(asks.TakeVitals(), Vitals)
        await asyncio.gather(*(seat.count() for seat in self._seats))
        own = await super().vitals()
        totals = sum((seat.totals for seat in self._seats), own.totals)  # ended siblings' too
        return Vitals(totals, [flow for each in [own, *others] for flow in each.flows], own.pools)

    async def abort(self, name: str, user: str) -> list[str]:
        own = await super().abort(name, user)
        others = await asyncio.gather(
            *(_ask(s, asks.Abort(name, user), list[str]) for s in self._seats)
        )
        return own + [each for found in others for each in found or ()]

    async def clear_media(self) -> None:
        await super().clear_media()
        await asyncio.gather(*(_ask(seat, asks.ClearMedia()) for seat in self._seats))

    async def scrape(self) -> bytes:
        await asyncio.gather(*(seat.count() for seat in self._seats))
        return self.service.metrics.scrape([seat.totals for seat in self._seats])

    async def _glance(self, question: asks.ToSibling, kind: Any) -> list[Any]:
        """The answers that come quickly. A sibling that is stuck must not blank the dashboard."""

        async def ask(seat: Seat) -> Any:
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(_ask(seat, question, kind), _GLANCE_SECONDS)

        return list(filter(None, await asyncio.gather(*map(ask, self._seats))))

    async def _await_siblings(self) -> None:
        while not self._all_listened.is_set():
            try:
                await asyncio.wait_for(self._all_listened.wait(), _REMINDER_SECONDS)
            except TimeoutError:
                for seat in self._seats:
                    if seat.frontend and not seat.listens:
                        name, address = seat.briefing.name, seat.frontend.address
                        log.info("waiting for %s, which workers must reach at %s", name, address)

    def _introduce(self) -> None:
        self.siblings = [seat.frontend for seat in self._seats if seat.frontend]
        self.crew.introduce("siblings", self.siblings)

    async def _answer(self, seat: Seat, question: asks.ToFirst) -> object:
        match question:
            case asks.Brief():
                return seat.briefing
            case asks.Started():
                seat.frontend = question.frontend
                self._introduce()
            case asks.Expected():
                await self._has_workers.wait()
                members = self.dispatcher.router.members
                return [name for name, member in members.items() if not member.draining]
            case asks.Listening():
                seat.listens = True
                log.info("%s shares the port, with pid %d", seat.briefing.name, seat.pid)
                if all(each.listens for each in self._seats):
                    self._all_listened.set()
            case asks.Ending():
                seat.counted(question.totals)
                seat.error = question.error
            case asks.Unready():
                return await self.unready()
            case asks.ListWorkers():
                return await self.workers()
            case asks.Invite():
                return await self.invite(question.request)
            case asks.Drain():
                await self.drain(question.worker)
            case asks.SetRole():
                await self.set_role(question.worker, question.role)
            case asks.Scale():
                await self.scale(question.sizes)
            case asks.Describe():
                return await self.describe(question.response_id, question.user)
            case asks.Search():
                return await self.search(question.text)
            case asks.TakeVitals():
                return await self.vitals()
            case asks.Abort():
                return await self.abort(question.name, question.user)
            case asks.ClearCaches():
                await self.clear_caches()
            case asks.ClearMedia():
                await self.clear_media()
            case asks.RunErrand():
                await self.run_errand(question.name, question.body)
            case asks.Scrape():
                return (await self.scrape()).decode()
        return None


async def _ask(seat: Seat, question: asks.ToSibling, kind: Any = None) -> Any:
    """None if the seat has no sibling that could hold a request."""
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            return await seat.link.ask(question, kind) if seat.frontend else None
    except GoneError:
        return None
    except TimeoutError:
        raise RequestError(f"{seat.briefing.name} does not answer", status=503) from None


async def _finish(seat: Seat) -> None:
    if seat.frontend:
        with contextlib.suppress(GoneError):
            await seat.link.ask(asks.Finish())
        await seat.count()
    await seat.close()


def _settings_for(number: int, blueprint: Blueprint, host: str, port: int) -> Settings:
    settings = blueprint.settings
    return dataclasses.replace(
        settings,
        # What the first has found out, which must not come out otherwise a second time.
        model=str(blueprint.folder),
        revision=None,
        served_model_name=settings.model_names,
        max_model_len=settings.max_model_len if blueprint.vllm else blueprint.max_length,
        cluster_token=blueprint.network.token,
        host=host,
        port=port,
        cluster_port=settings.cluster_port and settings.cluster_port + number,
        workers=0,
        encode=0,
        prefill=0,
        decode=0,
        prefill_slices=None,
        decode_slices=None,
        min_workers=0,
        launcher="process",
        autoscale=None,
        kv_events=None,
        kv_events_replay=None,
        kv_events_topic="",
    )
