"""The entry point of a replica: one of several frontends. The primary starts it from process.py.

A replica starts no workers, and forwards to the primary whatever concerns the whole server. It
listens when the primary says so, and exits when the primary does.
"""

import asyncio
import contextlib
import gc
import socket
import sys
from functools import partial
from typing import Any

import uvloop

from baton import log as logs
from baton.config.settings import Settings
from baton.controller.host import Host
from baton.controller.plan.plan import LaunchPlan
from baton.errors import RequestError, SetupError
from baton.ipc import DisconnectedError, Rpc, RpcMessage, connect_to_parent
from baton.protocol.joining import FrontendAddress
from baton.server.deployments import Deployments
from baton.server.frontend import Frontend
from baton.server.http import HttpServer, open_server
from baton.server.listeners import inherit, share_of
from baton.server.replicas.calls import HEARTBEAT_SECONDS, PrimaryCalls, ReplicaCalls
from baton.server.signals import Signals
from baton.server.tasks import in_thread, race, until
from baton.telemetry.metrics import Totals
from baton.telemetry.status import Cluster

_ANSWER_SECONDS = 30.0
# These may take minutes. Their deadlines are in the primary.
_SLOW_METHODS = ("run_admin_action", "update_weights", "load_adapter", "unload_adapter")
# How long a replica that could already serve waits for the rest of the primary's workers.
_STRAGGLER_SECONDS = 10.0


class _ClusterProxy:
    """A `Cluster` whose methods run in the primary."""

    def __init__(self, primary: Rpc, own: Frontend) -> None:
        self._primary, self._own = primary, own

    def __getattr__(self, name: str) -> Any:
        return partial(self._forward, name)

    async def _forward(self, name: str, *arguments: object) -> object:
        # This frontend's own state settles these two if it is unready, or has the request.
        if name in ("unready", "describe") and (own := await getattr(self._own, name)(*arguments)):
            return own
        try:
            async with asyncio.timeout(None if name in _SLOW_METHODS else _ANSWER_SECONDS):
                return await self._primary.call(getattr(Cluster, name), *arguments)
        except TimeoutError:
            raise RequestError("the server's first process does not answer", status=503) from None


class _Replica(ReplicaCalls):
    _host: Host
    _frontend: Frontend
    _server: HttpServer
    _listeners: list[socket.socket]
    _own_listeners: list[socket.socket]
    _has_workers = False

    async def run(self, primary: Rpc) -> None:
        config = await primary.call(PrimaryCalls.get_config)
        signals, settings = Signals(), config.settings
        logs.configure(config.name, settings.log_format)
        self._listeners = inherit(config.listeners)
        self._own_listeners = share_of(self._listeners, config.index, settings.api_server_count)
        self._host = Host(settings, config.network)
        self._frontend = frontend = Frontend(Deployments(settings))
        frontend.created = config.created
        primary.handlers += [self, frontend, frontend.deployments]
        cluster: Any = _ClusterProxy(primary, frontend)
        enroll = partial(self._enroll, primary)
        async with open_server(frontend, enroll, cluster, settings) as self._server:
            await race(
                self._serve(primary),
                self._send_heartbeats(primary),
                frontend.watch(),
                signals.wind_down(self._leave, settings.shutdown_timeout),
                primary.closed.wait(),
            )
        await primary.call(PrimaryCalls.heartbeat, await self.totals())

    async def open_deployment(self, number: int, settings: Settings) -> FrontendAddress:
        plan = await in_thread(
            lambda: LaunchPlan(settings, self._host), lambda plan: plan.engine.close()
        )
        deployment = self._frontend.deployments.add(plan, number)
        await deployment.start()
        await deployment.open_service()
        deployment.controller.came_up = True  # the primary waits for the workers
        deployment.dispatcher.starting = lambda: [] if self._has_workers else ["both"]
        self._frontend.deployments.monitor(deployment)
        return deployment.controller.offer()

    async def open_media(self, number: int) -> None:
        await self._frontend.deployments[number].open_media()

    async def connected_workers(self) -> set[str]:
        return set().union(*(each.worker_ids for each in self._frontend.deployments))

    async def remove_worker(self, worker: str) -> None:
        for deployment in self._frontend.deployments:
            deployment.controller.membership.remove(worker, "its owner has lost it")

    async def totals(self) -> Totals:
        return self._frontend.services.tracker.metrics.totals()

    async def listen(self) -> None:
        others = [each for each in self._listeners if each not in self._own_listeners]
        self._server.start(self._own_listeners, others)

    async def retire(self) -> None:
        if hasattr(self, "_server"):  # or it is still enrolling
            await self._server.retire()

    async def finish(self) -> None:
        if hasattr(self, "_server"):
            await self._server.finish()

    async def _enroll(self, primary: Rpc) -> None:
        await race(primary.call(PrimaryCalls.enroll), self._send_heartbeats(primary))

    async def _leave(self) -> None:
        """For a SIGTERM to this process alone, so the other frontends take its connections."""
        await self.retire()
        await self.finish()

    async def _serve(self, primary: Rpc) -> None:
        await primary.call(PrimaryCalls.can_listen, False)
        await until(lambda: not self._frontend.deployments.not_ready())
        expected = await primary.call(PrimaryCalls.expected_workers)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STRAGGLER_SECONDS):
                while not expected <= await self.connected_workers():
                    await asyncio.sleep(0.02)
                    expected = await primary.call(PrimaryCalls.expected_workers)
        gc.freeze()  # a full collection over all the objects of start-up would stall every stream
        self._has_workers = True
        self._server.responses.start()
        await primary.call(PrimaryCalls.can_listen, True)
        await self._frontend.watch()

    async def _send_heartbeats(self, primary: Rpc) -> None:
        while True:
            await primary.call(PrimaryCalls.heartbeat, await self.totals())
            await asyncio.sleep(HEARTBEAT_SECONDS)


async def main() -> int:
    channel = connect_to_parent(RpcMessage)
    try:
        with contextlib.suppress(DisconnectedError):
            await _Replica().run(Rpc(channel))
    except SetupError as error:
        channel.send(str(error))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(uvloop.run(main()))
