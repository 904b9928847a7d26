from msgspec.structs import replace

from baton.protocol.sequence import Scope
from tests.support.rules import CheckedSimulation
from tests.support.simulation import FakeWorker, sequence, served


def adapted(name, length=5, max_tokens=8):
    return replace(sequence(length, max_tokens), scope=Scope(adapter=name))


def test_pages_are_shared_only_within_one_adapter():
    simulation = CheckedSimulation(FakeWorker("w", "both"))
    seqs = [served(simulation, adapted(name, 70)) for name in ("a", "", "c", "a")]
    assert [seq.legs[0].counts.cached for seq in seqs] == [0, 0, 0, 64]


def test_the_least_recently_used_adapter_gives_up_its_slot():
    simulation = CheckedSimulation(worker := FakeWorker("w", "both"))
    for name in "abacaa":
        served(simulation, adapted(name))
    assert (worker.engine.status().adapters, worker.adapters_loaded) == (("a", "c"), 3)


def test_overlapping_streams_do_not_starve_another_adapter():
    simulation = CheckedSimulation(FakeWorker("w", "both", max_loras=1))
    latest = simulation.submit(adapted("a"))
    simulation.run(lambda: latest.output)
    other = simulation.submit(adapted("b"))
    for _ in range(20):
        latest = simulation.submit(adapted("a"))
        assert simulation.run(lambda seq=latest: seq.output)
    assert other.output
    simulation.finish()


def test_streams_go_on_while_an_adapter_loads():
    simulation = CheckedSimulation(worker := FakeWorker("w", "both"))
    loading, plain = simulation.submit(adapted("c")), simulation.submit(sequence(5))
    simulation.run(frozen={(simulation.load_adapter, worker)})
    assert (len(loading.output), len(plain.output), worker.engine.load().waiting) == (0, 8, 1)
    simulation.finish()


def test_a_fetch_outlives_the_sequence_that_began_it():
    simulation = CheckedSimulation(worker := FakeWorker("w", "both"))
    first, second = simulation.submit(adapted("c")), simulation.submit(adapted("c"))
    simulation.run(lambda: any(getattr(report, "offset", 0) for report in worker.outbox))
    simulation.abort(first.number)
    simulation.finish()
    assert (len(second.output), worker.adapters_loaded) == (8, 1)


def test_a_failed_load_fails_only_its_own_sequences_and_frees_its_slot():
    simulation = CheckedSimulation(FakeWorker("w", "both", max_loras=1))
    broken, sound = simulation.submit(adapted("broken")), simulation.submit(adapted("a"))
    simulation.finish()
    assert "its adapter did not load: it is broken" in str(broken.error)
    assert (sound.error, len(sound.output)) == (None, 8)


def test_a_prefill_starts_only_once_its_taker_has_the_adapter():
    holder, taker = FakeWorker("p", "prefill"), FakeWorker("d", "decode")
    simulation = CheckedSimulation(holder, taker)
    seq = simulation.submit(adapted("d", 70))
    simulation.run(frozen={(simulation.load_adapter, taker)})
    assert holder.rows == 0
    simulation.finish()
    assert [leg.counts.fetched for leg in seq.legs] == [0, 70]


def test_routing_prefers_a_worker_that_has_the_adapter():
    simulation = CheckedSimulation(*(FakeWorker(name, "both") for name in "xy"))
    workers = [served(simulation, adapted(name)).legs[0].worker.info.id for name in "abbaab"]
    assert "".join(workers) == "xyyxxy"
