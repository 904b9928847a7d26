"""Runs each scenario for several rounds, with the servers taking turns."""

import contextlib
from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from baton.bench.client import Client, ClientError
from baton.bench.figures import Series, Server, Targets
from baton.bench.jobs import Job, Sender
from baton.bench.loads import Images, Mixed, Scenario, Users

_WARM_UP = Users(Job(32, 4), users=2, requests=2)


async def compare(
    servers: Sequence[Server],
    scenarios: Sequence[Scenario],
    *,
    rounds: int,
    targets: Targets,
    model: str | None,
    api_key: str | None,
    ca_file: str | None = None,
) -> list[list[Series]]:
    """Returns, for each scenario, a series for each server."""
    async with contextlib.AsyncExitStack() as stack:
        clients = [
            await stack.enter_async_context(Client(s.url, api_key=api_key, ca_file=ca_file))
            for s in servers
        ]
        names = [model or await client.model() for client in clients]
        for client, name in zip(clients, names, strict=True):
            if error := await _warm_up(client, name):
                raise ClientError(f"{client.url} failed its warm-up: {error}")
        speculating = [await _speculates(*pair) for pair in zip(clients, names, strict=True)]

        progress = stack.enter_context(_progress())
        total = rounds * len(servers) * sum(scenario.load.requests for scenario in scenarios)
        bar = progress.add_task("", total=total)
        results = [
            [Series(scenario, s, speculates=on) for s, on in zip(servers, speculating, strict=True)]
            for scenario in scenarios
        ]
        for scenario, row in zip(scenarios, results, strict=True):
            # Users that keep streaming send as many requests as they have time for.
            uncounted = scenario.load.short if isinstance(scenario.load, Mixed | Images) else None

            def advance(job: Job, uncounted: Job | None = uncounted) -> None:
                progress.advance(bar, job is not uncounted)

            for number in range(rounds):
                # Each round starts with another server, so that none always follows the same one.
                for turn in range(number, number + len(servers)):
                    index = turn % len(servers)
                    progress.update(bar, description=f"{scenario.name}: {servers[index].label}")
                    await _warm_up(clients[index], names[index])
                    sender = Sender(clients[index], names[index], advance, number)
                    row[index].add(await scenario.load.run(sender), targets)
        return results


async def _warm_up(client: Client, model: str) -> str | None:
    """Returns any error. It precedes every run, since an idle server may have been paged out."""
    run = await _WARM_UP.run(Sender(client, model))
    return run.outcomes[0].error


async def _speculates(client: Client, model: str) -> bool:
    """Only Baton has this route, and it shows it only to the operator's key."""
    try:
        workers = (await client.get("/cluster"))["workers"]
        # No worker has an adapter's name or a model's second name, so then any of them counts.
        own = [worker for worker in workers if worker.get("model") == model]
        return any(worker["speculates"] for worker in own or workers)
    except (ClientError, LookupError, TypeError, AttributeError):
        return False


def _progress() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        refresh_per_second=1,  # it may share its cores with the servers
        transient=True,
    )
