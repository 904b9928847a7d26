"""Connects a controller to a NATS broker.

A frontend announces its control port there, and may put prefills on the queue. A process that owns
workers announces them, tells them which frontends it sees, publishes their cache events and pulls
prefill jobs for them. Requests and tokens never pass through the broker, so they survive its loss.
"""

import asyncio
import contextlib
import logging
import time

from nats.aio.client import Client

from baton.cluster.nats.connection import NatsConnection, read_options, together
from baton.cluster.nats.directory import Directory, Record
from baton.cluster.nats.queue import PrefillQueue
from baton.cluster.nats.records import Seal, WorkerRecord
from baton.controller.controller import Controller
from baton.controller.nats.events import BrokerEvents
from baton.controller.nats.pulls import Puller, pull_for
from baton.errors import SetupError
from baton.protocol.messages import CacheEvents, Status
from baton.protocol.sequence import LegId
from baton.protocol.workers import Role
from baton.router.dispatcher import Observer

log = logging.getLogger(__name__)

# A worker that has been announced for this long without joining cannot reach this frontend.
_JOINING_SECONDS = 20.0


class Broker(Observer):
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._settings = settings = controller.plan.settings
        assert settings.broker
        options = read_options(settings.nats_options)
        self._connection = NatsConnection(settings.broker, options)
        self._seal = Seal(controller.plan.network.token, settings.namespace)
        self._frontend = None if settings.join else controller.offer()
        self._directory = Directory(self._seal, self._records, self._seen)
        self._events = BrokerEvents(settings.namespace, token_ids=options.publish_token_ids)
        # A ticket that does not fit is dropped. Like any lost ticket, it is published again later.
        self._tickets: asyncio.Queue[LegId] = asyncio.Queue(settings.max_num_queued_reqs)
        self._owned: dict[str, Puller] = {}  # our own workers that are ready
        self._owned_changed = asyncio.Event()
        self._absent: dict[str, float] = {}  # announced workers, and when to warn of each
        self._is_new = True
        controller.dispatcher.observers.append(self)

    async def run(self) -> None:
        await self._connection.run(self._session)

    def joined(self, worker: str) -> None:
        if self._controller.supervisor.find(worker):
            self._owned[worker] = Puller(self._controller.dispatcher.router.workers[worker])
            self._owned_changed.set()
            self._directory.renew()

    def left(self, worker: str) -> None:
        if self._owned.pop(worker, None):
            self._events.left(worker)
            self._owned_changed.set()
            self._directory.renew()

    def role_changed(self, worker: str, role: Role) -> None:
        self._directory.renew()

    def status(self, worker: str, status: Status) -> None:
        if puller := self._owned.get(worker):
            puller.update(status)

    def cached(self, worker: str, batch: CacheEvents) -> None:
        if worker in self._owned:
            self._events.cached(worker, batch)

    def ticketed(self, ticket: LegId) -> None:
        with contextlib.suppress(asyncio.QueueFull):
            self._tickets.put_nowait(ticket)

    async def _session(self, client: Client) -> None:
        directory, dispatcher = self._directory, self._controller.dispatcher
        queue = PrefillQueue(client, self._seal)
        await directory.open(client, workers=self._frontend is not None)
        self._check_frontends()
        await queue.open()
        if self._settings.prefill_queue:
            await queue.answer(dispatcher.membership.incarnation, dispatcher.claim)
        try:
            await together(
                [
                    directory.follow(),
                    directory.announce(self._connection.working),
                    self._events.publish(client),
                    queue.publish(self._tickets),
                    pull_for(self._owned, self._owned_changed, queue),
                ]
            )
        finally:
            dispatcher.set_pullers(frozenset())
            if self._controller.pools.closing:
                await directory.withdraw()

    def _check_frontends(self) -> None:
        """Raises if every frontend is incompatible, but only on the first connection.

        Later, one frontend with a wrong token would otherwise end every worker.
        """
        directory, is_new, self._is_new = self._directory, self._is_new, False
        if is_new and self._settings.join and not directory.frontends:
            where = f"namespace {self._settings.namespace} at {self._connection.address}"
            for has in directory.rejected.values():
                raise SetupError(f"the frontend in {where} has {has}")
            log.info("waiting for a frontend in %s", where)

    def _records(self) -> list[Record]:
        workers = [self._controller.dispatcher.router.workers[worker] for worker in self._owned]
        listed = [WorkerRecord(m.info.id, m.role, m.info.host, m.info.endpoint) for m in workers]
        return [self._frontend, *listed] if self._frontend else [*listed]

    def _seen(self) -> None:
        self._controller.introduce("broker", list(self._directory.frontends.values()))
        workers = frozenset(record.id for record in self._directory.workers.values())
        if self._settings.prefill_queue:
            self._controller.dispatcher.set_pullers(workers)
        now, absent = time.monotonic(), workers - self._controller.membership.ready.keys()
        self._absent = {name: self._absent.get(name, now + _JOINING_SECONDS) for name in absent}
        for name, due in self._absent.items():
            if now > due and self._frontend:
                self._absent[name] = float("inf")
                log.warning(
                    "%r is on the broker, but has not joined: can it reach %s (--advertise-host)?",
                    *(name, self._frontend.address),
                )
