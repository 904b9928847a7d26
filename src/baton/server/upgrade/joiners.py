"""How the workers that joined a server over HTTP come to serve its successor too.

`baton worker --join` keeps asking the HTTP port for the frontends to serve, and the old server
still answers there. So the successor tells it its control addresses, which it adds to its answer.
The successor is not ready until the workers have come, so a worker that cannot come costs nothing.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Mapping

from baton.addresses import open_listener
from baton.config.network import choose_network
from baton.config.settings import Settings
from baton.errors import SetupError
from baton.protocol.joining import join_request
from baton.server.deployment import Deployment
from baton.server.frontend import Frontend
from baton.server.tasks import race, until
from baton.server.upgrade.link import Link, Offer

_JOIN_SECONDS = 20.0
_OFFER_SECONDS = 0.1
_LAST_PORT = 65535


def with_free_control_ports(settings: Settings) -> Settings:
    """Moves --cluster-port up to the first ports that no earlier server holds."""
    if not settings.cluster_port:
        return settings
    host, replicas = choose_network(settings).bind, settings.api_server_count
    count = 1 if replicas == 1 else 1 + replicas
    for first in range(settings.cluster_port, _LAST_PORT - count + 2):
        with contextlib.suppress(OSError):
            for port in range(first, first + count):
                open_listener(host, port).close()
            return dataclasses.replace(settings, cluster_port=first)
    raise SetupError(f"no port from --cluster-port up is free on {host}")


def of(deployment: Deployment) -> list[str]:
    """The ids of the workers that a successor must wait for. On NATS, workers come and go."""
    if deployment.plan.settings.broker:
        return []
    own = {child.spec.id for child in deployment.controller.supervisor.children}
    return sorted(deployment.staying_workers - own)


async def come_up_with(
    joined: Mapping[str, list[str]], frontend: Frontend, link: Link, waiting: Callable[[str], None]
) -> None:
    """As `Frontend.come_up`, but also waits for the `joined` workers, by their model's name."""
    deployments = frontend.deployments
    expected = {deployments.current[name]: set(ids) for name, ids in joined.items() if ids}

    async def come_up() -> None:
        for deployment, workers in expected.items():
            await race(_wait_for(workers, deployment), frontend.watch())
        await frontend.come_up(waiting)
        for deployment in expected:
            await deployments.connect_replicas(deployment)

    if expected or any(deployment.controller.awaited() for deployment in deployments):
        await race(come_up(), _keep_offering(frontend, link))
    else:  # no control port need be opened
        await come_up()


async def _keep_offering(frontend: Frontend, link: Link) -> None:
    """The addresses change as the replicas start."""
    request, last = join_request(frontend.deployments.named(None).plan.network.token), None
    while True:
        invitation = await frontend.invite(request)
        if (offer := Offer({each.name: each.address for each in invitation.frontends})) != last:
            link.send(last := offer)
        await asyncio.sleep(_OFFER_SECONDS)


async def _wait_for(workers: set[str], deployment: Deployment) -> None:
    await deployment.wait_for_own_workers()  # until then, others may get no answer
    await race(until(lambda: workers <= deployment.worker_ids), asyncio.sleep(_JOIN_SECONDS))
    if missing := workers - deployment.worker_ids:
        raise SetupError(
            f"{min(missing)!r} has not joined the successor at "
            f"{deployment.controller.offer().address} within {_JOIN_SECONDS:.0f} s; it must reach "
            "that port, and have the same cluster token, weights and version of the protocol"
        )
