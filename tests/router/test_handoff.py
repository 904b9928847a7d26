"""Hand-offs in a simulation, where a test can stop any thread at the worst moment."""

import pytest
from msgspec.structs import replace

from baton.engine.cache.leases import LEASE_SECONDS
from baton.errors import RequestError
from baton.protocol.sequence import Scope
from baton.router.handoff import Phase
from baton.router.router import UNPLACED_SECONDS
from tests.support.simulation import (
    TEST,
    FakeWorker,
    Simulation,
    right_answer,
    sequence,
    served,
)


def pair(prefill_pages=64, decode_pages=64, **options):
    a, b = FakeWorker("a", "prefill", prefill_pages), FakeWorker("b", "decode", decode_pages)
    return Simulation(a, b, **options), a, b


def route(seq):
    return [(leg.stage, leg.worker.info.id) for leg in seq.legs]


@pytest.mark.parametrize("length", [1, 31, 32, 33, 47, 48, 49, 95, 96, 97])
def test_every_prompt_token_is_computed_once_and_fetched_once(length):
    seq = served(pair(seed=length)[0], sequence(length))
    assert route(seq) == [("prefill", "a"), ("decode", "b")]
    tallies = [(leg.counts.computed_prompt, leg.counts.fetched) for leg in seq.legs]
    assert tallies == [(length, 0), (0, length)]


def test_pages_move_while_the_prefill_is_still_running():
    simulation, _, _ = pair()
    seq = simulation.submit(sequence(1000))
    assert simulation.run(lambda: simulation.pages_moved >= 10)
    assert not seq.output
    simulation.finish()


def test_the_first_token_does_not_wait_for_the_transfer():
    simulation, _, b = pair()
    seq = simulation.submit(sequence(100))
    simulation.run(frozen=[(simulation.pull, b)])
    assert (len(seq.output), simulation.pages_moved) == (1, 0)
    simulation.finish()


@pytest.mark.parametrize(("held", "moved"), [(0, 4), (64, 2), (128, 0)])
def test_only_what_the_taker_lacks_moves(held, moved):
    simulation, _, _ = pair()
    served(simulation, sequence(held + 1, 2))
    simulation.pages_moved = 0
    counts = served(simulation, sequence(128)).legs[1].counts
    assert (simulation.pages_moved, counts.fetched, counts.computed_prompt) == (
        moved,
        128 - held,
        0,
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_first_token_that_ends_the_sequence_ends_it_once(seed):
    stopping = sequence(70, stop_ids=(right_answer(sequence(70))[0],))
    for item, ending in [(stopping, "stop"), (sequence(70, 1), "length")]:
        simulation, _, _ = pair(seed=seed)
        assert route(served(simulation, item)) == [("prefill", "a")]
        assert simulation.endings == {0: [ending]}


@pytest.mark.parametrize("moves", range(0, 60))
def test_leaving_at_any_moment_stops_both_workers_within_a_step(moves):
    simulation, a, b = pair(seed=moves)
    seq, countdown = simulation.submit(sequence(200, 500)), iter(range(moves))
    simulation.run(lambda: next(countdown, None) is None)
    simulation.router.abort(seq.number, 0)
    simulation.run(frozen=[(simulation.step, a), (simulation.step, b)])
    for worker in (a, b):
        simulation.step(worker)  # the one that was under way
        assert not worker.engine.plan()
    simulation.finish()


@pytest.mark.parametrize("turns", [0, 1, 2], ids=["before", "before the copy", "after the copy"])
def test_pages_pulled_from_an_expired_lease_are_discarded(turns):
    simulation, a, b = pair(prefill_pages=4)
    seq, frozen = simulation.submit(item := sequence(100)), [(simulation.pull, b)]
    simulation.run(frozen=frozen)
    for _ in range(turns):
        simulation.pull(b)
    a.engine.expire(LEASE_SECONDS + 1)
    other = simulation.submit(sequence(120, 1, start=50))
    simulation.run(frozen=frozen)
    assert other.output, "the lease's pages have been used again"
    simulation.finish()
    assert seq.output == right_answer(item)
    assert (seq.legs[1].counts.fetched, seq.legs[1].counts.computed_prompt) == (0, 100)


def test_an_aborted_pull_keeps_its_pages_until_it_stops_writing():
    simulation, _, b = pair(decode_pages=4)
    first, frozen = simulation.submit(sequence(100)), [(simulation.pull, b)]
    simulation.run(frozen=frozen)
    simulation.pull(b)  # now about to write
    simulation.router.abort(first.number, 0)
    second = simulation.submit(item := sequence(100, start=7))
    simulation.run(frozen=frozen)
    assert (b.engine.load().pages.pinned, second.phase) == (4, Phase.RESERVING)
    simulation.finish()
    assert second.output == right_answer(item)


def test_a_failed_copy_is_recomputed_and_never_cached():
    simulation, _, b = pair()
    simulation.fail_copies = 1
    seq = simulation.submit(item := sequence(100))
    simulation.run(frozen=[(simulation.step, b)])
    assert simulation.pages_moved
    assert b.engine._cache.pool.find([b.engine._seqs[seq.legs[1].id].key(0)]) == []
    simulation.finish()
    assert (seq.output, seq.legs[1].counts.computed_prompt) == (right_answer(item), 100)


def test_prefill_waits_while_decode_is_full_and_the_queue_has_a_bound():
    simulation, a, b = pair(decode_pages=4, max_queued=20)
    items = [sequence(100, start=start) for start in range(21)]
    seqs = [simulation.submit(items[0])]
    simulation.run(lambda: seqs[0].output)
    seqs += [simulation.submit(item) for item in items[1:]]
    with pytest.raises(RequestError) as refusal:
        simulation.submit(sequence(5))
    assert refusal.value.status == 429
    simulation.run(frozen=[(simulation.step, b)])
    assert [seq.phase for seq in seqs[1:]] == [Phase.RESERVING] * 20
    assert a.engine.load().waiting == 0
    simulation.finish()
    assert [seq.output for seq in seqs] == [right_answer(item) for item in items]
    assert all(seq.legs[1].counts.fetched == 100 for seq in seqs)


def test_a_reservation_is_revoked_before_a_running_sequence_is_preempted():
    simulation, _, b = pair(decode_pages=7)
    running = simulation.submit(first := sequence(10, 190))
    simulation.run(lambda: len(running.output) > 1)
    pulling = simulation.submit(second := sequence(120, start=3))
    assert simulation.run(lambda: b.engine.load().preemptions, frozen=[(simulation.pull, b)])
    simulation.finish()
    assert (running.output, pulling.output) == (right_answer(first), right_answer(second))
    assert running.legs[1].counts.computed_prompt == 0
    assert pulling.legs[1].counts.fetched == 120


def test_a_holder_that_is_preempted_mid_pull_breaks_its_lease():
    a, b = FakeWorker("a", "both", pages=6), FakeWorker("b", "decode")
    simulation, items = Simulation(a), [sequence(40, 140, start=start) for start in range(2)]
    seqs = [simulation.submit(item) for item in items]
    simulation.run(lambda: seqs[1].output)
    simulation.join(b)
    assert seqs[1].phase is Phase.MOVING
    assert simulation.run(lambda: b.pulls)
    simulation.pull(b)  # now about to copy
    assert simulation.run(lambda: a.engine.load().preemptions, frozen=[(simulation.pull, b)])
    simulation.finish()
    assert [seq.output for seq in seqs] == [right_answer(item) for item in items]
    assert seqs[1].legs[1].counts.fetched == 0


@pytest.mark.parametrize(
    ("prefill_pages", "decode_pages", "worker"), [(2, 64, "b"), (64, 2, "a")], ids=str
)
def test_a_prompt_is_served_where_it_fits(prefill_pages, decode_pages, worker):
    seq = served(pair(prefill_pages, decode_pages)[0], sequence(200))
    assert route(seq) == [("both", worker)]


@pytest.mark.parametrize("seed", range(20))
def test_a_decoding_sequence_moves_there_and_back_with_its_pages(seed):
    simulation = Simulation(FakeWorker("a", "both"), FakeWorker("b", "both"), seed=seed)
    seq = simulation.submit(item := sequence(50 + seed, 200))
    for target in "ba":
        assert simulation.run(lambda: seq.legs[-1].tokens > 20)
        assert simulation.router.move(seq.number, target, TEST, 0)
        assert simulation.run(lambda: seq.phase is Phase.HELD)
    simulation.finish()
    assert seq.output == right_answer(item)
    assert route(seq) == [("both", "a"), ("decode", "b"), ("decode", "a")]
    known = len(item.prompt) - 1
    for before, leg in zip(seq.legs, seq.legs[1:], strict=False):
        known += before.tokens
        assert leg.counts.cached + leg.counts.fetched == known


def test_a_gap_in_the_output_resumes_under_a_new_epoch():
    worker = FakeWorker("w", "both")
    simulation = Simulation(worker)
    seq = simulation.submit(item := sequence(10, 30))
    simulation.run(lambda: len(worker.outbox) > 5, frozen=[(simulation.report, worker)])
    worker.outbox.append(replace(worker.outbox[3], id=0))  # late, and from the old epoch by then
    del worker.outbox[3]
    simulation.finish()
    assert (seq.output, len(seq.legs)) == (right_answer(item), 2)


def test_deaths_count_against_what_was_being_computed_and_not_against_the_queue():
    simulation = Simulation()
    poison, waiting = simulation.submit(sequence(500)), simulation.submit(sequence(600))
    for name in "abc":
        simulation.join(worker := FakeWorker(name, "both", max_num_seqs=1))
        simulation.run(lambda worker=worker: worker.plan)
        simulation.run(frozen=[(simulation.step, worker)])
        simulation.kill(worker)
    simulation.join(FakeWorker("d", "both"))
    simulation.finish()
    assert simulation.endings[poison.number][0].status == 500
    assert waiting.output == right_answer(sequence(600))


def test_a_burst_spreads():
    simulation = Simulation(*(FakeWorker(name, "both") for name in "abc"))
    for _ in range(9):
        simulation.submit(sequence(10))
    assert [len(state.legs) for state in simulation.router.workers.values()] == [3, 3, 3]
    simulation.finish()


@pytest.mark.parametrize(
    ("split", "length", "legs"), [("never", 500, 1), ("auto", 20, 1), ("auto", 500, 2)]
)
def test_split_decides_whether_to_hand_off(split, length, legs):
    seq = served(pair(split=split)[0], sequence(length))
    assert (len(seq.legs), seq.legs[-1].worker.info.id) == (legs, "b")


def test_a_request_waits_for_a_worker_but_not_for_ever():
    simulation = Simulation()
    early = simulation.submit(sequence(5))
    simulation.now = UNPLACED_SECONDS + 1
    late = simulation.submit(sequence(5))
    simulation.router.tick(simulation.now)
    simulation.join(FakeWorker("a", "prefill"))
    simulation.finish()
    assert simulation.endings[early.number][0].status == 503
    assert late.output == right_answer(sequence(5))


@pytest.mark.parametrize("split", ["always", "never"])
@pytest.mark.parametrize("length", [1, 20, 32, 33, 100])
def test_choices_share_one_prefill(split, length):
    simulation, item = pair(split=split)[0], sequence(length, 40)
    seqs = simulation.router.submit([[item] * 4], 0)
    simulation.finish()
    assert [seq.output for seq in seqs] == [right_answer(item)] * 4
    computed = [sum(leg.counts.computed_prompt for leg in seq.legs) for seq in seqs]
    assert computed == [length, 1, 1, 1]


def test_the_other_choices_go_on_when_the_first_is_aborted():
    simulation, item = pair()[0], sequence(100)
    first, second, third = simulation.router.submit([[item] * 3], 0)
    for seq in (second, first):
        simulation.router.abort(seq.number, 0)
    simulation.finish()
    assert (second.legs, third.output) == ([], right_answer(item))


def test_a_taker_s_refusal_is_the_error_if_the_holder_has_room_only_for_the_prompt():
    simulation = Simulation(FakeWorker("a", "prefill", 4), FakeWorker("b", "decode"))
    seq = simulation.submit(replace(sequence(100, 100), scope=Scope(adapter="broken")))
    simulation.finish()
    assert (seq.error.status, "it is broken" in str(seq.error)) == (500, True)


def test_a_resumed_sequence_counts_as_queued_until_it_has_a_new_token():
    simulation, item = Simulation(FakeWorker("a", "both"), max_queued=1), sequence(200)
    seq = simulation.submit(replace(item, output=tuple(right_answer(item)[:3])))
    simulation.run(lambda: seq.holder.computing is not None)
    with pytest.raises(RequestError, match="already waiting"):
        simulation.submit(item)
    simulation.finish()
    assert seq.output == right_answer(item)
