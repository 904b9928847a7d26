"""Real workers on threads of this process, where a test can reach in and break things."""

import asyncio
import contextlib
import threading

import pytest
from msgspec.structs import replace

from baton.cluster import members
from baton.protocol.errors import SetupError
from baton.protocol.sequence import Sampling, Sequence
from baton.protocol.workers import Limits, Placement, WorkerSpec
from baton.router.dispatcher import Dispatcher
from baton.worker import worker as worker_module
from baton.worker.worker import Worker
from tests.support.models import write_model
from tests.support.proxy import Proxy


def sequence(length, max_tokens):
    sampling = Sampling(max_tokens, 1000, temperature=0.9, top_p=0.95, seed=5, logprobs=2)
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
    return [(token.id, token.logprobs) for token in tokens]


class Rig:
    def __init__(self, folder):
        self.folder = write_model(folder)
        self.workers, self.runs = [], []
        self.frontends = [Dispatcher("token", "always", 100) for _ in range(2)]
        self.frontend = self.frontends[0]

    def build(self, name, role, transfer="tcp", **changes):
        addresses = tuple(frontend.members.address for frontend in self.frontends)
        limits, folder = Limits(256, 64, 8), str(self.folder)
        spec = WorkerSpec(
            name, role, folder, folder, addresses, "token", transfer, limits, Placement(1)
        )
        return Worker(replace(spec, **changes))

    async def start(self, worker):
        self.workers.append(worker)
        self.runs.append(asyncio.create_task(asyncio.to_thread(worker.run)))
        await until(lambda: all(len(f.members.ready) == len(self.workers) for f in self.frontends))
        return worker

    async def generate(self, item):
        stream = self.frontend.submit([[item]])
        return await answer(self.frontend, stream), stream.relays[0].legs


@contextlib.asynccontextmanager
async def running(folder):
    rig = Rig(folder)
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
    gate, run = threading.Semaphore(0), worker.backend.run
    worker.backend.run = lambda *step: gate.acquire(timeout=30) and run(*step)
    return gate


@pytest.mark.parametrize("transfer", ["shm", "tcp"])
async def test_a_sequence_changes_hands_while_it_decodes(transfer, tmp_path):
    async with running(tmp_path) as rig:
        first = await rig.start(rig.build("a", "both", transfer))
        expected, _ = await rig.generate(item := sequence(70, 1500))
        gate, stream = pace(first), rig.frontend.submit([[item]])
        await rig.start(rig.build("b", "both", transfer))
        gate.release(20)
        await until(lambda: len(stream.relays[0].output) == 20)
        assert rig.frontend.move(stream.relays[0], "b", "test")
        while len(stream.relays[0].legs) < 2:
            gate.release()
            await asyncio.sleep(0.005)
        assert await answer(rig.frontend, stream) == expected
        holder, taker = stream.relays[0].legs
        assert (taker.tally.fetched, taker.tally.computed_prompt) == (70 + holder.tokens - 1, 0)


async def test_pages_stream_during_the_prefill(tmp_path):
    async with running(tmp_path) as rig:
        gate = pace(await rig.start(rig.build("a", "prefill")))
        taker = await rig.start(rig.build("b", "decode"))
        stream = rig.frontend.submit([[sequence(200, 2)]])
        gate.release(2)
        await until(lambda: [slot.fetched for slot in taker.engine._slots.values()] == [128])
        assert not stream.relays[0].output
        gate.release(2)
        await answer(rig.frontend, stream)


@pytest.mark.parametrize("fault", ["flip", "cut"])
async def test_a_damaged_transfer_is_recomputed(fault, tmp_path):
    async with running(tmp_path) as rig:
        holder = rig.build("a", "prefill")
        with Proxy(holder._holder.endpoint.address, fault, 5000) as proxy:
            holder._holder.endpoint = replace(holder._holder.endpoint, address=proxy.address)
            await rig.start(holder)
            expected, _ = await rig.generate(sequence(150, 10))
            await rig.start(rig.build("b", "decode"))
            damaged, (_, taker) = await rig.generate(sequence(150, 10))
            assert (damaged, taker.tally.fetched, taker.tally.computed_prompt) == (expected, 0, 150)
            again, (_, taker) = await rig.generate(sequence(150, 10))
            assert (again, taker.tally.cached) == (expected, 128)


async def test_one_worker_serves_two_frontends_and_outlives_one(tmp_path, monkeypatch):
    monkeypatch.setattr(worker_module, "FRONTEND_SILENCE_SECONDS", 1.0)
    monkeypatch.setattr(members, "HEARTBEAT_SECONDS", 0.05)
    async with running(tmp_path) as rig:
        worker = await rig.start(rig.build("a", "both"))
        expected, _ = await rig.generate(sequence(40, 20))
        silent, living = rig.frontends
        gate = pace(worker)
        silent.submit([[sequence(5, 8000)]])
        silent.submit([[sequence(6, 8000)]])
        kept = living.submit([[sequence(40, 20)]])
        silent.members._beating.cancel()
        silent.members._port.send = lambda *_: None
        await until(lambda: len(worker.engine._slots) == 3)
        await until(lambda: worker.engine._deferred)
        gate.release(100)
        assert await answer(living, kept) == expected
        assert not worker.engine._slots


@pytest.mark.parametrize("field", ["weights", "kv_type", "page_size", "token", "arithmetic"])
async def test_a_worker_that_differs_is_refused_by_name(field, tmp_path):
    async with running(tmp_path) as rig:
        await rig.start(rig.build("a", "both"))
        changes = {
            "weights": {"folder": str(write_model(tmp_path / "other", seed=1))},
            "token": {"token": "wrong"},
        }
        stranger = rig.build("b", "both", **changes.get(field, {}))
        backend = stranger.backend
        if value := {"kv_type": "fp8", "page_size": 64}.get(field):
            backend.fingerprint = replace(backend.fingerprint, **{field: value})
        if field == "arithmetic":
            backend.arithmetic = "other"
        with pytest.raises(SetupError, match=f"{field} is"):
            await asyncio.to_thread(stranger.run)
        assert list(rig.frontend.members.ready) == ["a"]
