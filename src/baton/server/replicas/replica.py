"""The entry point of each frontend after the first. first.py has the other side.

It has no workers of its own, and asks the first frontend whatever concerns the whole server. It
listens only once it can serve, and ends when its link closes, however the first has ended.
"""

import asyncio
import contextlib
import gc
import os
import socket
import sys
from collections.abc import Callable, Mapping
from typing import Any

import uvloop

from baton import log as logs
from baton.config.network import listen
from baton.controller.plan.plan import LaunchPlan
from baton.errors import RequestError, SetupError
from baton.protocol.joining import Invitation, JoinRequest
from baton.protocol.messages import AdminAction
from baton.protocol.workers import Role, WorkerStatus
from baton.server.frontend import Frontend
from baton.server.main import HttpServer
from baton.server.replicas import link as asks
from baton.server.replicas.link import GoneError, Link, ReplicaConfig
from baton.server.signals import Signals
from baton.telemetry.metrics import Totals
from baton.telemetry.status import RequestStatus, RequestSummary, Stats

_ANSWER_SECONDS = 30.0
# How long it waits for the rest of the first's workers, when it could serve without them.
_STRAGGLER_SECONDS = 10.0


class _WholeServer:
    def __init__(self, link: Link, own: Frontend) -> None:
        self._link = link
        self._own = own

    async def unready(self) -> str | None:
        return await self._own.unready() or await self._ask(asks.Unready(), str | None)

    async def workers(self) -> list[WorkerStatus]:
        return list(await self._ask(asks.ListWorkers(), list[WorkerStatus]))

    async def invite(self, request: JoinRequest) -> Invitation:
        invitation: Invitation = await self._ask(asks.Invite(request), Invitation)
        return invitation

    async def drain(self, worker: str) -> None:
        await self._ask(asks.Drain(worker))

    async def set_role(self, worker: str, role: Role) -> None:
        await self._ask(asks.SetRole(worker, role))

    async def scale(self, sizes: Mapping[Role, int]) -> None:
        await self._ask(asks.Scale(dict(sizes)))

    async def describe(self, response_id: str, user: str) -> RequestStatus | None:
        own = await self._own.describe(response_id, user)
        return own or await self._ask(asks.Describe(response_id, user), RequestStatus | None)

    async def search(self, text: str) -> list[RequestSummary]:
        return list(await self._ask(asks.Search(text), list[RequestSummary]))

    async def stats(self) -> Stats:
        stats: Stats = await self._ask(asks.GetStats(), Stats)
        return stats

    async def abort(self, name: str, user: str) -> list[str]:
        return list(await self._ask(asks.Abort(name, user), list[str]))

    async def clear_caches(self) -> None:
        await self._ask(asks.ClearCaches())

    async def clear_media(self) -> None:
        await self._ask(asks.ClearMedia())

    async def run_admin_action(self, name: AdminAction, body: bytes) -> None:
        await self._link.ask(
            asks.RunAdminAction(name, body)
        )  # it may take long, and has its deadline

    async def scrape(self) -> bytes:
        text: str = await self._ask(asks.Scrape(), str)
        return text.encode()

    async def _ask(self, question: asks.ToFirst, kind: Any = None) -> Any:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return await self._link.ask(question, kind)
        except TimeoutError:
            raise RequestError("the first frontend does not answer", status=503) from None


class _Replica:
    _frontend: Frontend
    _server: HttpServer

    def __init__(self) -> None:
        self._link = Link(asks.ToSibling, self._answer)
        self._totals: Callable[[], Totals] = Totals  # until it has a service
        self._serving: asyncio.Task[None] | None = None

    async def run(self, connection: socket.socket) -> int:
        await self._link.open(connection)
        error = None
        with contextlib.suppress(GoneError):
            try:
                await self._live(await self._link.ask(asks.Brief(), ReplicaConfig))
            except SetupError as failure:
                error = str(failure)
            finally:
                if self._serving:
                    await self._serving  # every stream has had its error by now
            await self._link.ask(asks.Ending(self._totals(), error))
        return int(error is not None)

    async def _live(self, config: ReplicaConfig) -> None:
        signals, settings = Signals(), config.settings
        logs.configure(config.name, settings.log_format)
        plan = LaunchPlan(settings)
        plan.network = config.network
        self._frontend = frontend = Frontend(plan)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(frontend.close)
            await frontend.start()
            address, service = frontend.controller.offer(), frontend.open_service()
            self._totals = service.metrics.totals
            whole = _WholeServer(self._link, frontend)
            self._server = HttpServer(service, whole, settings, config.created)
            await self._link.ask(asks.Started(address))
            tasks = [
                asyncio.create_task(self._serve(settings.host, settings.port)),
                asyncio.create_task(signals.wind_down(self._finish, settings.shutdown_timeout)),
            ]
            done, _ = await asyncio.wait(
                [*tasks, self._link.reading], return_when=asyncio.FIRST_COMPLETED
            )
            for task in tasks:
                task.cancel()
            self._server.should_exit = True
        for task in done:
            task.result()

    async def _serve(self, host: str, port: int) -> None:
        frontend = self._frontend
        await frontend.come_up()
        expected = set(await self._link.ask(asks.Expected(), list[str]))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STRAGGLER_SECONDS):
                while not expected <= frontend.controller.membership.ready.keys():
                    await asyncio.sleep(0.02)
                    expected = set(await self._link.ask(asks.Expected(), list[str]))
        gc.freeze()  # a full collection over all that start-up made would stall every stream
        self._serving = asyncio.create_task(self._server.serve([listen(host, port, shared=True)]))
        await self._link.ask(asks.Listening())
        await frontend.watch()

    async def _finish(self) -> None:
        if self._server.started:
            for listener in self._server.servers:  # new connections go to the others
                listener.close()
        await self._frontend.finish()

    async def _answer(self, question: asks.ToSibling) -> object:
        match question:
            case asks.Count():
                return self._totals()
            case asks.Describe():
                return await self._frontend.describe(question.response_id, question.user)
            case asks.Search():
                return await self._frontend.search(question.text)
            case asks.GetStats():
                return await self._frontend.stats()
            case asks.Abort():
                return await self._frontend.abort(question.name, question.user)
            case asks.ClearMedia():
                await self._frontend.clear_media()
            case asks.Finish():
                await self._finish()
        return None


def main() -> int:
    # The link comes as standard input, where this process's own children would keep it open.
    connection = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return uvloop.run(_Replica().run(connection))


if __name__ == "__main__":
    sys.exit(main())
