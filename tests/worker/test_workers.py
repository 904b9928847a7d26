import asyncio
import threading

import pytest
from msgspec.structs import replace

from baton.errors import SetupError
from baton.protocol import messages as m
from baton.worker import frontends
from tests.support.models import write_model
from tests.support.proxy import Proxy
from tests.support.rig import answer, pace, running, sequence, until
from tests.support.simulation import TEST


@pytest.mark.parametrize("transfer", ["shm", "tcp"])
async def test_a_sequence_changes_hands_while_it_decodes(transfer, tmp_path):
    async with running(tmp_path) as rig:
        first = await rig.start(rig.build("a", "both", transfer))
        expected, _ = await rig.generate(item := sequence(70, 1500))
        gate, stream = pace(first), rig.frontend.submit([[item]])
        await rig.start(rig.build("b", "both", transfer))
        gate.release(20)
        await until(lambda: len(stream.seqs[0].output) == 20)
        assert rig.frontend.move(stream.seqs[0], "b", TEST)
        while len(stream.seqs[0].legs) < 2:
            gate.release()
            await asyncio.sleep(0.005)
        assert await answer(rig.frontend, stream) == expected
        holder, taker = stream.seqs[0].legs
        assert (taker.counts.fetched, taker.counts.computed_prompt) == (70 + holder.tokens - 1, 0)


async def test_a_fenced_worker_that_wakes_changes_nothing(tmp_path):
    async with running(tmp_path) as rig:
        first = await rig.start(rig.build("a", "both"))
        expected, _ = await rig.generate(item := sequence(70, 60))
        sleeper, stream = pace(first), rig.frontend.submit([[item]])
        [seq] = stream.seqs
        await until(lambda: not seq.is_queued)  # or it would be placed again when "b" joins
        gate = pace(await rig.start(rig.build("b", "both")))
        sleeper.release(20)
        await until(lambda: len(seq.output) == 20)
        server = rig.frontend.membership._server
        send, deaf = server.send, first._holder.endpoint.incarnation  # to its dismissal too
        server.send = lambda worker, messages: worker == deaf or send(worker, messages)
        rig.frontend.membership.remove("a", "it was silent")
        sleeper.release(100)
        await until(lambda: not first.engine._seqs)
        await rig.frontend.membership.loads()
        assert len(seq.output) == 20
        gate.release(100)
        assert await answer(rig.frontend, stream) == expected
        assert [leg.tokens for leg in seq.legs if leg.tokens] == [20, 40]


async def test_pages_stream_during_the_prefill(tmp_path):
    async with running(tmp_path) as rig:
        gate = pace(await rig.start(rig.build("a", "prefill")))
        taker = await rig.start(rig.build("b", "decode"))
        stream = rig.frontend.submit([[sequence(200, 2)]])
        gate.release(2)
        await until(lambda: [slot.fetched for slot in taker.engine._seqs.values()] == [128])
        assert not stream.seqs[0].output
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
            assert (damaged, taker.counts.fetched, taker.counts.computed_prompt) == (
                expected,
                0,
                150,
            )
            again, (_, taker) = await rig.generate(sequence(150, 10))
            assert (again, taker.counts.cached) == (expected, 128)


async def test_one_worker_serves_two_frontends_and_outlives_one(tmp_path, monkeypatch):
    monkeypatch.setattr(frontends, "SILENCE_SECONDS", 1.0)
    monkeypatch.setattr(m, "HEARTBEAT_SECONDS", 0.05)
    async with running(tmp_path) as rig:
        worker = await rig.start(rig.build("a", "both"))
        expected, _ = await rig.generate(sequence(40, 20))
        silent, living = rig.frontends
        gate = pace(worker)
        silent.submit([[sequence(5, 8000)]])
        silent.submit([[sequence(6, 8000)]])
        kept = living.submit([[sequence(40, 20)]])
        silent.membership.heartbeats.cancel()
        silent.membership._server.send = lambda *_: None
        await until(lambda: len(worker.engine._seqs) == 3)
        await until(lambda: any(seq.deferred for seq in worker.engine._seqs.values()))
        gate.release(100)
        assert await answer(living, kept) == expected
        assert not worker.engine._seqs


@pytest.mark.parametrize("field", ["weights", "kv-cache-dtype", "page_size", "token", "arithmetic"])
async def test_a_worker_that_differs_is_refused_by_name(field, tmp_path):
    async with running(tmp_path) as rig:
        await rig.start(rig.build("a", "both"))
        changes = {
            "weights": {"folder": str(write_model(tmp_path / "other", seed=1))},
            "token": {"token": "wrong"},
            "kv-cache-dtype": {"kv_type": "int8"},
        }
        stranger = rig.build("b", "both", **changes.get(field, {}))
        backend = stranger.backend
        if field == "page_size":
            backend.fingerprint = replace(backend.fingerprint, page_size=64)
        if field == "arithmetic":
            backend.arithmetic = "other"
        with pytest.raises(SetupError, match=f"{field} is"):
            await asyncio.to_thread(stranger.run)
        assert list(rig.frontend.membership.ready) == ["a"]


async def test_no_thread_outlives_a_worker_that_has_been_joined(tmp_path):
    before = set(threading.enumerate())
    async with running(tmp_path) as rig:
        worker = rig.build("a", "both")
    worker.stop()
    worker.run()
    worker.join()
    assert not [t.name for t in set(threading.enumerate()) - before if t.name.startswith("baton")]
