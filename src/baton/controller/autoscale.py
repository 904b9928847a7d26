"""`--autoscale`: reports workers and demand to the planner, and applies its changes."""

import asyncio
import logging
import time
from collections import Counter

from baton.controller.controller import Controller
from baton.errors import RequestError, SetupError
from baton.protocol.workers import Role
from baton.router.scaling.demand import measure
from baton.router.scaling.planner import Assign, Change, Pace, Planner, Start, Stop, Worker

log = logging.getLogger(__name__)

PACE = Pace()


class Autoscaler:
    def __init__(self, controller: Controller) -> None:
        settings = controller.plan.settings
        assert settings.worker_range
        self._controller = controller
        self._planner = Planner(*settings.worker_range, settings.split, PACE)
        self._ttft_target = settings.ttft_seconds
        self._refused = False  # the last resize was refused, and that has been logged

    async def run(self) -> None:
        controller = self._controller
        first_pools = len(controller.plan.settings.roles)
        while len(controller.supervisor.children) < first_pools and not controller.came_up:  # noqa: ASYNC110
            await asyncio.sleep(PACE.sample)
        while not controller.pools.closing:
            demand = measure(controller.dispatcher.router, self._ttft_target)
            if change := self._planner.plan(self._workers(), demand, time.monotonic()):
                await self._attempt(change)
            await asyncio.sleep(PACE.sample)

    def _workers(self) -> list[Worker]:
        workers = self._controller.dispatcher.router.workers
        children = {child.spec.id: child for child in self._controller.supervisor.children}
        ready = [
            Worker.of(m, owned=name in children) for name, m in workers.items() if not m.draining
        ]
        starting = [s.spec for name, s in children.items() if name not in workers and not s.retired]
        return ready + [Worker(spec.id, spec.role, ready=False) for spec in starting]

    async def _attempt(self, change: Change) -> None:
        try:
            done = await self._apply(change)
        except (RequestError, SetupError, OSError) as error:
            self._planner.refused(time.monotonic())
            if not self._refused:
                log.warning(
                    "autoscale: refused, and will try now and then: %s (%s)", error, change.why
                )
            self._refused = True
        else:
            self._refused &= isinstance(change, Assign)
            log.info("autoscale: %s, because %s", done, change.why)

    async def _apply(self, change: Change) -> str:
        """Applies the change, and describes it for the log."""
        match change:
            case Assign(workers, role):
                for worker in workers:
                    self._controller.set_role(worker, role)
                return f"gave {', '.join(workers)} the role {role}"
            case Stop(workers):
                for worker in workers:
                    self._controller.drain(worker)
                return f"stopping {', '.join(workers)}"
            case Start(roles):
                try:
                    return await self._add(roles)
                except RequestError:
                    if len(roles) == 1:
                        raise
                self._planner.refused(time.monotonic())
                return await self._add(roles[:1])  # there may be room for fewer

    async def _add(self, roles: list[Role]) -> str:
        present, added = self._controller.pools.sizes, Counter(roles)
        await self._controller.scale({role: present[role] + count for role, count in added.items()})
        return "starting " + " and ".join(f"{count} {role}" for role, count in added.items())
