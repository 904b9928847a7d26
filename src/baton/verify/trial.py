"""One run: record answers on a quiet worker, replay them with drafts and faults, look for leaks."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from itertools import chain

import msgspec
import psutil

from baton.bench.client import Client, ClientError
from baton.errors import SetupError
from baton.protocol.workers import Role
from baton.verify.answers import record
from baton.verify.cases import COMPLETIONS, Case, ModelCard, cases, stopped
from baton.verify.faults import FRONTENDS, SIZES, UNSPLIT_SIZES, Faults
from baton.verify.findings import Findings
from baton.verify.leaks import LeakDetector
from baton.verify.server import PrivateServer
from baton.verify.users import OTHER_USERS, USERS, Recording, Users

# Shows progress: what is going on, and how much of it is done, from 0 to 1.
Show = Callable[[str, float | None], None]

_SPLIT = (f"--prefill={SIZES['prefill']}", f"--decode={SIZES['decode']}", "--split=always")


async def trial(
    models: Sequence[str], flags: Sequence[str], seconds: float, seed: int, show: Show
) -> Findings:
    """`flags` apply to the first model, and only that one is split."""
    findings = Findings()
    show("starting one worker", None)
    plain = [flag for flag in flags if not flag.startswith("--draft-")]
    with PrivateServer(models[0], [*plain, "--no-speculate"], models[1:]) as server:
        async with await server.connect() as client:
            try:
                cards = msgspec.convert((await client.get("/v1/models"))["data"], list[ModelCard])
                recordings: dict[str, Recording] = {}  # by model, with its adapters'
                for card in cards:
                    waiting = cases(seed, card, is_first=card is cards[0])
                    recording = await _record(client, waiting, findings, show)
                    recordings.setdefault(card.parent or card.id, []).extend(recording)
            except ClientError as error:
                raise SetupError(f"one quiet worker could not answer: {error}") from error
    survivors = server.survivors
    show("starting the cluster", None)
    sizes = dict.fromkeys(recordings, UNSPLIT_SIZES)
    if cards[0].task == "generate":
        sizes[cards[0].id], flags = SIZES, [*flags, *_SPLIT]
    flags = [*flags, f"--api-server-count={FRONTENDS}"]
    with PrivateServer(models[0], flags, models[1:]) as server:
        async with await server.connect() as client:
            try:
                await _replay(server, client, recordings, sizes, findings, seconds, seed, show)
            except* (ClientError, psutil.NoSuchProcess) as errors:
                findings.error = str(errors.exceptions[0])
        findings.log = list(server.log)
    if findings.leaks:
        findings.leaks["processes"] += survivors + server.survivors
    return findings


async def _record(client: Client, waiting: list[Case], findings: Findings, show: Show) -> Recording:
    recording: Recording = []
    while waiting:
        show(f"recording: {waiting[0].name}", len(recording) / (len(recording) + len(waiting)))
        case = waiting.pop(0)
        await client.post("/reset_prefix_cache")
        try:
            recording.append((case, answer := await record(client, case)))
        except ClientError as error:
            if case.route == COMPLETIONS or case.texts or not str(error).startswith("HTTP 400"):
                raise
            findings.skipped[case.name] = str(error)
            continue
        findings.cases.append(case.name)
        if case.name.startswith("sampled"):
            waiting.append(stopped(case, "".join(event["text"] for event in answer[0])))
    return recording


async def _replay(
    server: PrivateServer,
    client: Client,
    recordings: dict[str, Recording],
    sizes: dict[str, dict[Role, int]],
    findings: Findings,
    seconds: float,
    seed: int,
    show: Show,
) -> None:
    """Replays the recordings while faults are injected. Stops at the first difference or error."""
    users = Users(client, findings)
    faults = Faults(server, client, users, findings, sizes)
    for model, each in sizes.items():
        await faults.scale(model, each)
    # A frontend starts some processes on first use, and their descriptors are no leak. These
    # requests all go to the frontend that is watched.
    show("warming up", None)
    watched = (await faults.frontends())[0]
    async with faults.without_younger_frontend(), asyncio.TaskGroup() as group:
        for case, _ in chain(*recordings.values()):
            brief = case if case.texts else case._replace(body=case.body | {"max_tokens": 2})
            group.create_task(record(client, brief))
    await client.post("/reset_prefix_cache")
    await asyncio.sleep(0.2)  # for those connections to close

    detector, began = LeakDetector(server, watched, client, findings), time.monotonic()
    first, *others = recordings.values()
    async with asyncio.TaskGroup() as group:
        replaying = [
            group.create_task(users.run(random.Random(f"{seed} user {number}"), recording))
            for number, recording in enumerate([first] * USERS + others * OTHER_USERS)
        ]
        injecting = group.create_task(faults.run(random.Random(f"{seed} faults"), seconds))
        watching = group.create_task(detector.watch(seconds))
        while not findings.difference and not all(task.done() for task in replaying):
            users.stopping = injecting.done()
            text = f"{findings.identical} identical, {findings.faults.total()} faults"
            show(text, min(1.0, (time.monotonic() - began) / seconds))
            server.descendants()
            await asyncio.sleep(0.25)
        for task in (*replaying, injecting, watching):
            task.cancel()
    if not findings.difference:
        show("looking for leaks", None)
        findings.leaks = await detector.leaks()
        await detector.sample()
