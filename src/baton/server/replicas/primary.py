"""With several frontends, the primary starts the workers and the frontends (its replicas).

- The primary serves no HTTP, so no request can crash it.
- Each frontend owns its sequences and talks to the workers itself. No token passes through here.
- The primary answers whatever concerns the whole server, whichever frontend was asked.
"""

import asyncio
import contextlib
import itertools
import logging
import socket
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

from baton.controller.plan.plan import LaunchPlan
from baton.errors import RequestError
from baton.server.frontend import Frontend
from baton.server.replicas.calls import ReplicaCalls, ReplicaConfig
from baton.server.replicas.process import ReplicaProcess
from baton.server.replicas.replicated import ReplicatedDeployments, settings_for
from baton.server.tasks import race, together
from baton.telemetry.history import latest
from baton.telemetry.metrics import Totals
from baton.telemetry.status import Cluster, FrontendStatus, RequestStatus, RequestSummary, Stats

log = logging.getLogger(__name__)

T = TypeVar("T")
_DASHBOARD_SECONDS = 1.0
_REMINDER_SECONDS = 10.0


class Primary(Frontend):
    deployments: ReplicatedDeployments

    def __init__(self, first: LaunchPlan, listeners: Sequence[socket.socket]) -> None:
        super().__init__(ReplicatedDeployments(first.settings))
        self._processes = self.deployments.replicas
        descriptors = [listener.fileno() for listener in listeners]
        for index in range(first.settings.api_server_count):
            number = index + 1
            name, settings = f"frontend-{number}", settings_for(number, first)
            config = ReplicaConfig(name, settings, first.network, self.created, descriptors, index)
            self._processes.append(
                ReplicaProcess(number, config, self, self.deployments.enroll, self._replica_changed)
            )
        self._has_workers = asyncio.Event()
        self._all_connected = asyncio.Event()
        self._may_listen = False

    async def start(self, plans: Sequence[LaunchPlan]) -> None:
        async with self.deployments.changing():  # the replicas enroll when this block ends
            for replica in self._processes:
                self.deployments.keep_running(replica.run())
            await super().start(plans)

    async def come_up(self, waiting: Callable[[str], None] = lambda _: None) -> None:
        await super().come_up(waiting)
        self._has_workers.set()
        # `watch` raises if a replica fails to start.
        await race(self._all_connected.wait(), self.watch(), self._log_waiting())

    def listen(self) -> None:
        """Lets the replicas accept connections."""
        self._may_listen = True
        self._replica_changed()

    async def retire(self) -> None:
        """Has each replica leave new connections to a successor, and finish its own."""
        self._may_listen = False
        for replica in self._processes:
            replica.retired = True
        await together(*(replica.call(ReplicaCalls.retire) for replica in self._processes))

    async def stop_accepting(self) -> None:
        for replica in self._processes:
            replica.retired = True
        await super().stop_accepting()

    async def finish(self) -> None:
        """The replicas end first, or the workers would be drained from under their streams."""
        enrolled = [replica for replica in self._processes if replica.is_enrolled]
        await together(self.stop_accepting(), *(r.call(ReplicaCalls.finish) for r in enrolled))
        await together(*(replica.close() for replica in self._processes))
        await super().finish()

    async def close(self) -> None:
        """Ends the workers first, or each would log the loss of every replica."""
        await self.stop_accepting()
        await asyncio.gather(*(each.controller.supervisor.close() for each in self.deployments))
        await asyncio.gather(*(replica.close() for replica in self._processes))
        await super().close()

    async def expected_workers(self) -> set[str]:
        """The workers that a replica should reach before it listens."""
        await self._has_workers.wait()
        return set().union(*(each.staying_workers for each in self.deployments.current.values()))

    async def unready(self) -> str | None:
        """A replica that is being replaced takes no connections, so the server stays ready."""
        starting = None if self._all_connected.is_set() else "frontends are still starting"
        return await super().unready() or starting

    async def frontends(self) -> list[FrontendStatus]:
        return [status for replica in self._processes if (status := replica.status)]

    async def describe(self, response_id: str, user: str) -> RequestStatus | None:
        asking = [
            asyncio.create_task(replica.ask(Cluster.describe, response_id, user))
            for replica in self._processes
        ]
        try:
            for answer in asyncio.as_completed(asking):
                with contextlib.suppress(RequestError):
                    if found := await answer:
                        return found
            await asyncio.gather(*asking)  # raises if a replica was silent, and so may have it
            return None
        finally:
            for task in asking:
                task.cancel()

    async def search(self, text: str) -> list[RequestSummary]:
        others = await _quick_answers(each.ask(Cluster.search, text) for each in self._processes)
        return latest(itertools.chain(*others))

    async def stats(self) -> Stats:
        others = await _quick_answers(each.ask(Cluster.stats) for each in self._processes)
        totals, own = await self._replica_totals(), await super().stats()
        flows = [flow for each in others for flow in each.flows]
        return Stats(sum(totals, own.totals), flows, own.models, own.departures)

    async def abort(self, name: str, user: str) -> list[str]:
        others = await asyncio.gather(*(r.ask(Cluster.abort, name, user) for r in self._processes))
        return [each for found in others for each in found or ()]

    async def clear_media(self) -> None:
        await super().clear_media()  # the workers' embeddings
        await asyncio.gather(*(replica.ask(Cluster.clear_media) for replica in self._processes))

    async def scrape(self) -> bytes:
        return self.services.tracker.metrics.scrape(await self._replica_totals())

    async def _replica_totals(self) -> list[Totals]:
        await asyncio.gather(*(replica.refresh_totals() for replica in self._processes))
        return [replica.totals for replica in self._processes]

    async def _log_waiting(self) -> None:
        while True:
            await asyncio.sleep(_REMINDER_SECONDS)
            for replica in self._processes:
                if replica.addresses and not replica.has_workers:
                    name, address = replica.name, next(iter(replica.addresses.values())).address
                    log.info("waiting for %s, which workers must reach at %s", name, address)

    def _replica_changed(self) -> None:
        self.deployments.introduce_replicas()
        for replica in self._processes:
            # One must listen even with no workers: they join over HTTP, and probes need an answer.
            is_needed = not any(each.listens for each in self._processes)
            is_due = replica.has_workers or (replica.has_server and is_needed)
            if self._may_listen and is_due and not replica.listens:
                replica.listen()
        if all(replica.has_workers for replica in self._processes):
            self._all_connected.set()
            for replica in self._processes:
                replica.may_restart = True


async def _quick_answers(calls: Iterable[Awaitable[T | None]]) -> list[T]:
    """Leaves out slow answers, so that a frozen replica does not blank the dashboard."""

    async def in_time(call: Awaitable[T | None]) -> T | None:
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(call, _DASHBOARD_SECONDS)
        return None

    return list(filter(None, await asyncio.gather(*map(in_time, calls))))
