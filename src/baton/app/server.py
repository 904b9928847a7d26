"""`baton serve`: a deployment behind an HTTP server, until a signal ends it."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import socket
from collections.abc import Iterator

import uvicorn
import uvloop

from baton.api.guards import guard
from baton.api.routes import build_app
from baton.app.blueprint import Blueprint
from baton.app.deployment import Deployment
from baton.app.settings import Settings
from baton.app.signals import Signals
from baton.protocol.errors import SetupError

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would wait for every stream to finish, so the signals are handled here."""
        yield


def serve(settings: Settings) -> None:
    with _listen(settings) as listener:  # a port that is taken should not wait for a download
        warn_if_open(listener.getsockname()[0], settings)
    blueprint = Blueprint(settings)
    with _listen(settings) as listener:
        uvloop.run(_serve(blueprint, listener))


def warn_if_open(address: str, settings: Settings) -> None:
    if not settings.api_key and not ipaddress.ip_address(address).is_loopback:
        log.warning("anyone who can reach %s can use this server; set --api-key", address)


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise SetupError(
            f"cannot listen on {settings.host} port {settings.port}: {error.strerror}"
        ) from error


async def _serve(blueprint: Blueprint, listener: socket.socket) -> None:
    signals = Signals()
    async with contextlib.AsyncExitStack() as stack:
        deployment = Deployment(blueprint)
        stack.push_async_callback(deployment.close)
        await deployment.start()
        settings, app = blueprint.settings, build_app(deployment.open_service(), deployment)
        server = _Server(
            uvicorn.Config(
                guard(app, settings.api_key, settings.allowed_origins),
                http="httptools",
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                timeout_keep_alive=75,  # longer than clients and load balancers keep one idle
                timeout_graceful_shutdown=2,
            )
        )
        serving = asyncio.create_task(server.serve([listener]))
        watching = asyncio.create_task(_watch(deployment, blueprint, listener))
        waiting = asyncio.create_task(
            signals.wind_down(deployment.finish, settings.shutdown_timeout)
        )
        done, _ = await asyncio.wait(
            [serving, watching, waiting], return_when=asyncio.FIRST_COMPLETED
        )
        watching.cancel()
        waiting.cancel()
        server.should_exit = True
    await serving  # every stream has had its error by now
    for task in done:
        task.result()


async def _watch(deployment: Deployment, blueprint: Blueprint, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    await deployment.come_up(lambda who: log.info("waiting for workers to join %s: %s", url, who))
    gc.freeze()  # a full collection over all that start-up made would stall every stream
    await deployment.crew.log_workers()
    log.info("serving %s at %s", blueprint.settings.model, url)
    await deployment.watch()
