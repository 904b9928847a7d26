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
from baton.controller.plan.plan import LaunchPlan
from baton.errors import RequestError
from baton.server.frontend import Frontend
from baton.server.replicas import link as asks
from baton.server.replicas.link import GoneError, ReplicaConfig
from baton.server.replicas.process import ReplicaProcess
from baton.telemetry.history import latest
from baton.telemetry.status import RequestStatus, RequestSummary, Stats

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 5.0
_GLANCE_SECONDS = 1.0
_REMINDER_SECONDS = 10.0


class PrimaryFrontend(Frontend):
    def __init__(self, plan: LaunchPlan, host: str, port: int) -> None:
        super().__init__(plan)
        self._replicas = [
            ReplicaProcess(
                ReplicaConfig(
                    f"frontend-{number}",
                    _settings_for(number, plan, host, port),
                    plan.network,
                    self.created,
                ),
                self._answer,
                self._introduce,
            )
            for number in range(1, plan.settings.api_server_count)
        ]
        self._has_workers = asyncio.Event()
        self._all_listened = asyncio.Event()

    async def start(self) -> None:
        await super().start()
        for replica in self._replicas:
            self.controller.keep_running(replica.keep(self._all_listened.is_set))

    async def come_up(self, waiting: Callable[[str], None] = lambda _: None) -> None:
        await super().come_up(waiting)
        self._has_workers.set()
        watching = asyncio.create_task(self.watch())  # a sibling's failure is raised there
        listening = asyncio.create_task(self._await_replicas())
        try:
            done, _ = await asyncio.wait([watching, listening], return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            watching.cancel()
            listening.cancel()

    async def finish(self) -> None:
        """The siblings end first, or the workers would be drained from under their streams."""
        self.controller.pools.closing = True
        self.dispatcher.refuse_more()
        for replica in self._replicas:
            replica.retired = True
        await asyncio.gather(*map(_finish, self._replicas))
        await super().finish()

    async def close(self) -> None:
        """Ends the workers first, or each would report the loss of every sibling."""
        self.controller.pools.closing = True
        self.dispatcher.refuse_more()
        for replica in self._replicas:
            replica.retired = True
        await self.controller.supervisor.close()
        await asyncio.gather(*(replica.close() for replica in self._replicas))
        await super().close()

    async def unready(self) -> str | None:
        """A sibling that is being replaced takes no connections, so it holds nothing back."""
        starting = None if self._all_listened.is_set() else "frontends are still starting"
        return await super().unready() or starting

    async def describe(self, response_id: str, user: str) -> RequestStatus | None:
        if own := await super().describe(response_id, user):
            return own
        question = asks.Describe(response_id, user)
        asking = [
            asyncio.create_task(_ask(s, question, RequestStatus | None)) for s in self._replicas
        ]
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

    async def stats(self) -> Stats:
        others = await self._glance(asks.GetStats(), Stats)
        await asyncio.gather(*(replica.count() for replica in self._replicas))
        own = await super().stats()
        totals = sum(
            (replica.totals for replica in self._replicas), own.totals
        )  # ended siblings' too
        return Stats(totals, [flow for each in [own, *others] for flow in each.flows], own.pools)

    async def abort(self, name: str, user: str) -> list[str]:
        own = await super().abort(name, user)
        others = await asyncio.gather(
            *(_ask(s, asks.Abort(name, user), list[str]) for s in self._replicas)
        )
        return own + [each for found in others for each in found or ()]

    async def clear_media(self) -> None:
        await super().clear_media()
        await asyncio.gather(*(_ask(replica, asks.ClearMedia()) for replica in self._replicas))

    async def scrape(self) -> bytes:
        await asyncio.gather(*(replica.count() for replica in self._replicas))
        return self.service.metrics.scrape([replica.totals for replica in self._replicas])

    async def _glance(self, question: asks.ToSibling, kind: Any) -> list[Any]:
        """The answers that come quickly. A sibling that is stuck must not blank the dashboard."""

        async def ask(replica: ReplicaProcess) -> Any:
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(_ask(replica, question, kind), _GLANCE_SECONDS)

        return list(filter(None, await asyncio.gather(*map(ask, self._replicas))))

    async def _await_replicas(self) -> None:
        while not self._all_listened.is_set():
            try:
                await asyncio.wait_for(self._all_listened.wait(), _REMINDER_SECONDS)
            except TimeoutError:
                for replica in self._replicas:
                    if replica.frontend and not replica.listens:
                        name, address = replica.config.name, replica.frontend.address
                        log.info("waiting for %s, which workers must reach at %s", name, address)

    def _introduce(self) -> None:
        self.replicas = [replica.frontend for replica in self._replicas if replica.frontend]
        self.controller.introduce("siblings", self.replicas)

    async def _answer(self, replica: ReplicaProcess, question: asks.ToFirst) -> object:
        match question:
            case asks.Brief():
                return replica.config
            case asks.Started():
                replica.frontend = question.frontend
                self._introduce()
            case asks.Expected():
                await self._has_workers.wait()
                workers = self.dispatcher.router.workers
                return [name for name, worker in workers.items() if not worker.draining]
            case asks.Listening():
                replica.listens = True
                log.info("%s shares the port, with pid %d", replica.config.name, replica.pid)
                if all(each.listens for each in self._replicas):
                    self._all_listened.set()
            case asks.Ending():
                replica.counted(question.totals)
                replica.error = question.error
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
            case asks.GetStats():
                return await self.stats()
            case asks.Abort():
                return await self.abort(question.name, question.user)
            case asks.ClearCaches():
                await self.clear_caches()
            case asks.ClearMedia():
                await self.clear_media()
            case asks.RunAdminAction():
                await self.run_admin_action(question.name, question.body)
            case asks.Scrape():
                return (await self.scrape()).decode()
        return None


async def _ask(replica: ReplicaProcess, question: asks.ToSibling, kind: Any = None) -> Any:
    """None if the seat has no sibling that could hold a request."""
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            return await replica.link.ask(question, kind) if replica.frontend else None
    except GoneError:
        return None
    except TimeoutError:
        raise RequestError(f"{replica.config.name} does not answer", status=503) from None


async def _finish(replica: ReplicaProcess) -> None:
    if replica.frontend:
        with contextlib.suppress(GoneError):
            await replica.link.ask(asks.Finish())
        await replica.count()
    await replica.close()


def _settings_for(number: int, plan: LaunchPlan, host: str, port: int) -> Settings:
    settings = plan.settings
    return dataclasses.replace(
        settings,
        # What the first has found out, which must not come out otherwise a second time.
        model=str(plan.folder),
        revision=None,
        served_model_name=settings.model_names,
        max_model_len=settings.max_model_len if plan.vllm else plan.max_length,
        cluster_token=plan.network.token,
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
