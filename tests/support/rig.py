"""Real workers on threads of this process, where a test can reach in and break things."""

import asyncio
import contextlib
import threading
from functools import partial

from msgspec.structs import replace

from baton.protocol.sequence import Sampling, Sequence
from baton.protocol.workers import Limits, Placement, WorkerSpec
from baton.router.dispatcher import Dispatcher
from baton.router.policy.choice import RoutingOptions
from baton.worker.worker import Worker
from tests.support.models import write_llama2_tokenizer, write_model


def sequence(length, max_tokens, **fields):
    usual = {"temperature": 0.9, "top_p": 0.95, "seed": 5, "logprobs": 2}
    sampling = Sampling(max_tokens, 1000, **usual | fields)
    return Sequence(tuple(range(length)), sampling)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


async def answer(frontend, stream):
    tokens = []
    while not tokens or not tokens[-1].finish:
        tokens += [token for _, token in await stream.next()]
    frontend.abort(stream)
    return [(token.id, token.logprobs, token.prompt_logprobs, token.reduced) for token in tokens]


class Rig:
    def __init__(self, folder, write=None):
        write = write or partial(write_model, tokenizer=write_llama2_tokenizer(folder / "text"))
        self.folder = write(folder)
        self.workers, self.runs = [], []
        self.frontends = [Dispatcher("token", RoutingOptions("always")) for _ in range(2)]
        self.frontend = self.frontends[0]

    def build(self, name, role, transfer="tcp", **changes):
        addresses = tuple(frontend.membership.address for frontend in self.frontends)
        limits, folder = Limits(256, 64, 8), str(self.folder)
        spec = WorkerSpec(
            name, role, folder, folder, addresses, "token", transfer, limits, Placement(1)
        )
        return Worker(replace(spec, **changes))

    async def start(self, worker):
        self.workers.append(worker)
        self.runs.append(asyncio.create_task(asyncio.to_thread(worker.run)))
        await until(
            lambda: all(len(f.membership.ready) == len(self.workers) for f in self.frontends)
        )
        return worker

    async def generate(self, item):
        stream = self.frontend.submit([[item]])
        return await answer(self.frontend, stream), stream.seqs[0].legs


@contextlib.asynccontextmanager
async def running(folder, write=None):
    rig = Rig(folder, write)
    try:
        yield rig
        await until(lambda: not any(worker.engine.load().pages.pinned for worker in rig.workers))
    finally:
        for worker in rig.workers:
            worker.stop()
        await asyncio.gather(*rig.runs)
        for frontend in rig.frontends:
            frontend.close()
    for worker in rig.workers:
        worker.engine.audit()
        assert worker.engine.load().leases == 0


def pace(worker):
    """Returns a gate that each of the worker's steps must pass."""
    gate, run = threading.Semaphore(0), worker.backend.submit
    worker.backend.submit = lambda *step: gate.acquire(timeout=30) and run(*step)
    return gate
