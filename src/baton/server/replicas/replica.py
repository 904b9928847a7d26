"""The entry point of a replica: any frontend but the primary, which starts it from process.py.

A replica starts no workers, and forwards to the primary whatever concerns the whole server. It
listens only once it can serve, and exits when the primary does.
"""

import asyncio
import contextlib
import gc
import sys
from functools import partial
from typing import Any

import uvloop

from baton import log as logs
from baton.config.network import listen
from baton.controller.host import Host
from baton.controller.plan.plan import LaunchPlan
from baton.errors import RequestError, SetupError
from baton.ipc import DisconnectedError, Rpc, RpcMessage, connect_to_parent
from baton.server.frontend import Frontend
from baton.server.http import HttpServer, open_server
from baton.server.replicas.calls import HEARTBEAT_SECONDS, PrimaryCalls, ReplicaCalls
from baton.server.signals import Signals, race
from baton.telemetry.metrics import Totals
from baton.telemetry.status import Cluster

_ANSWER_SECONDS = 30.0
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
            # An admin action may take minutes, and has a deadline in the primary.
            async with asyncio.timeout(None if name == "run_admin_action" else _ANSWER_SECONDS):
                return await self._primary.call(getattr(Cluster, name), *arguments)
        except TimeoutError:
            raise RequestError("the primary frontend does not answer", status=503) from None


class _Replica(ReplicaCalls):
    _frontend: Frontend
    _server: HttpServer

    async def run(self, primary: Rpc) -> None:
        config = await primary.call(PrimaryCalls.get_config)
        signals, settings = Signals(), config.settings
        logs.configure(config.name, settings.log_format)
        plan = LaunchPlan(settings, Host(settings, config.network))
        self._frontend = frontend = Frontend(plan)
        frontend.created = config.created
        primary.handlers += [self, frontend]
        cluster: Any = _ClusterProxy(primary, frontend)
        async with open_server(frontend, cluster, settings) as self._server:
            await primary.call(PrimaryCalls.started, frontend.controller.offer())
            await race(
                self._serve(primary, settings.host, settings.port),
                self._send_heartbeats(primary),
                signals.wind_down(self.finish, settings.shutdown_timeout),
                primary.closed.wait(),
            )
        await primary.call(PrimaryCalls.heartbeat, await self.totals())

    async def totals(self) -> Totals:
        return self._frontend.service.tracker.metrics.totals()

    async def finish(self) -> None:
        if self._server.started:
            for listener in self._server.servers:  # new connections go to the other frontends
                listener.close()
        await self._frontend.finish()

    async def _serve(self, primary: Rpc, host: str, port: int) -> None:
        await self._frontend.come_up()
        expected = await primary.call(PrimaryCalls.expected_workers)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STRAGGLER_SECONDS):
                while not expected <= self._frontend.controller.membership.ready.keys():
                    await asyncio.sleep(0.02)
                    expected = await primary.call(PrimaryCalls.expected_workers)
        gc.freeze()  # a full collection over all the objects of start-up would stall every stream
        self._server.start(listen(host, port, shared=True))
        await primary.call(PrimaryCalls.listening)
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
