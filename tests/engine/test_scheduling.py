import random

import pytest
from msgspec.structs import astuple, replace

from baton.backends.batch import Chunk
from baton.engine.costs import after_step
from baton.engine.memory.pool import PagePool
from baton.protocol.costs import Costs
from baton.protocol.messages import Refused, Run
from baton.protocol.sequence import LegId, Scope
from baton.protocol.workers import OVERTAKING
from tests.support.simulation import COSTS, FakeWorker, Simulation, right_answer, sequence


def isolated(**limits):
    worker = FakeWorker("w", "both", **limits)
    return Simulation(worker), worker


def hits(simulation, item):
    seq = simulation.submit(item)
    simulation.finish()
    assert seq.output == right_answer(item)
    return seq.legs[0].counts.cached


def test_freed_pages_are_used_before_untouched_ones():
    pool = PagePool(1000)
    for _ in range(10):
        block = pool.allocate(0, 3)
        assert sorted(block.pages) == [0, 1, 2]
        pool.release([block])
    pool.audit([])


def test_the_audit_notices_a_page_that_nobody_owns():
    pool = PagePool(4)
    pool.allocate(0, 1)
    with pytest.raises(AssertionError, match="holders"):
        pool.audit([])


@pytest.mark.parametrize(("length", "expected"), [(31, 0), (32, 0), (33, 32), (96, 64), (97, 96)])
def test_hits_stop_before_the_last_token(length, expected):
    simulation, _ = isolated()
    assert [hits(simulation, sequence(length)) for _ in range(2)] == [0, expected]


def test_an_answer_is_cached_for_the_next_turn():
    simulation, _ = isolated()
    first = sequence(20, 50)
    hits(simulation, first)
    assert hits(simulation, replace(first, prompt=(*first.prompt, *right_answer(first), 1))) == 64


def test_equal_pages_after_different_beginnings_are_not_shared():
    simulation, _ = isolated()
    first = sequence(70)
    hits(simulation, first)
    assert hits(simulation, replace(first, prompt=(99, *first.prompt[1:]))) == 0


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    simulation, _ = isolated(pages=6)
    a, b, c = (sequence(65, 1, start=start) for start in range(3))
    assert [hits(simulation, item) for item in (a, b, a, c, a, b)] == [0, 0, 64, 0, 64, 32]


def test_a_long_prompt_never_takes_a_decoding_sequence_s_turn():
    simulation, _ = isolated(step_tokens=16)
    short = simulation.submit(sequence(4, 200))
    simulation.run(lambda: short.output)
    long = simulation.submit(sequence(1500, start=1))
    simulation.run(lambda: long.output)
    assert len(short.output) >= 1500 // 15
    simulation.finish()


def test_preempted_sequences_give_the_same_answers():
    simulation, worker = isolated(pages=8)
    items = [sequence(20, 150, start=start) for start in range(4)]
    seqs = [simulation.submit(item) for item in items]
    simulation.finish()
    assert worker.engine.load().preemptions > 0
    assert [seq.output for seq in seqs] == [right_answer(item) for item in items]


def test_no_more_than_max_num_seqs_run_and_hundreds_wait_on_a_tiny_pool():
    simulation, worker = isolated(pages=4, max_num_seqs=2)
    seqs = [simulation.submit(sequence(5, 3, start=start)) for start in range(300)]
    assert not simulation.run(lambda: worker.engine.load().running > 2)
    simulation.finish()
    assert all(len(seq.output) == 3 for seq in seqs)


@pytest.mark.parametrize(
    ("item", "reason"),
    [
        (sequence(0), "nothing to compute"),
        (sequence(3, 0), "nothing to compute"),
        (replace(sequence(3), prompt=(100,)), "outside the vocabulary"),
        (sequence(3, temperature=float("nan")), "out of range"),
        (sequence(3, top_k=2**40), "out of range"),
        (sequence(60, 6), "needs KV for 65 tokens"),
    ],
)
def test_what_could_never_run_is_refused_at_once(item, reason):
    engine = FakeWorker("w", "both", pages=2).engine
    engine.handle(Run(LegId("f", 0, 1), item), 0)
    [refusal] = engine.take_actions()
    assert isinstance(refusal, Refused)
    assert reason in refusal.reason
    assert not engine.plan()


def test_a_silent_frontend_loses_its_own_legs_only():
    engine = FakeWorker("w", "both").engine
    for frontend in "ab":
        engine.handle(Run(LegId(frontend, 0, 1), sequence(5)), 0)
    engine.drop_frontend("a", 0)
    assert [seq.leg.frontend for seq in engine.plan()] == ["b"]
    engine.audit()


def test_pages_are_shared_only_under_one_salt():
    simulation, _ = isolated()
    items = [replace(sequence(70), scope=Scope(salt=salt)) for salt in (b"", b"a", b"b", b"a")]
    assert [hits(simulation, item) for item in items] == [0, 0, 0, 64]


@pytest.mark.parametrize("length", [1, 2, 33, 700])
def test_prompt_logprobs_are_complete_when_cached_or_preempted(length):
    simulation, _ = isolated(pages=24, step_tokens=400)
    scored = sequence(length, prompt_logprobs=0)
    first = simulation.submit(scored)
    simulation.finish()
    simulation.submit(sequence(20, 700, start=1))
    again = simulation.submit(scored)
    simulation.finish()
    assert len(simulation.scores[first.number]) == length - 1
    assert simulation.scores[again.number] == simulation.scores[first.number]
    assert again.output == right_answer(scored)


def test_a_short_prompt_overtakes_a_long_one():
    simulation, worker = isolated(pages=128)
    long = simulation.submit(sequence(3000))
    simulation.run(lambda: worker.plan)
    short = simulation.submit(sequence(20, start=1))
    simulation.run(lambda: short.output)
    assert worker.engine._seqs[long.legs[0].id].computed < 500
    simulation.finish()


def test_short_prompts_without_end_do_not_starve_a_long_one():
    simulation, _ = isolated(pages=128)
    long, count = simulation.submit(sequence(500, 1)), 0
    while not long.output:
        while len(simulation.router.seqs) < 20:
            simulation.submit(
                replace(sequence(30, 1), scope=Scope(salt=b"%d" % (count := count + 1)))
            )
        simulation.run(lambda: len(simulation.router.seqs) < 20)
        assert count * 30 < (OVERTAKING + 2) * 500
    assert count * 30 > 2 * 500
    simulation.finish()


@pytest.mark.parametrize(("gap", "tokens"), [(None, 34), (0.05, 19), (0.2, 94), (0.001, 2)])
def test_prompts_get_only_the_time_that_the_gap_target_leaves(gap, tokens):
    simulation, worker = isolated(step_tokens=256, gap=gap)
    stream = simulation.submit(sequence(4, 200))
    simulation.run(lambda: stream.output)
    simulation.submit(sequence(1000, start=1))
    simulation.run(lambda: len(worker.plan) == 2)
    assert [len(chunk.tokens) for chunk in worker.plan.values()] == [1, tokens]
    simulation.finish()


def test_costs_are_learnt_from_steps():
    rng, costs = random.Random(0), Costs(*(4 * cost for cost in astuple(COSTS)))
    errors = []
    for _ in range(300):
        streams, context = rng.choice([0, 1, 2, 16]), rng.randrange(2000)
        count = rng.choice([0, 0, 20, 256]) if streams else 256
        chunks = [Chunk([0], context, [])] * streams + [Chunk([0] * count, context, [])] * (
            count > 0
        )
        seconds, predicted = (
            c.decode(streams, streams * context) + c.prefill(context, context + count)
            for c in (COSTS, costs)
        )
        errors.append(abs(predicted / seconds - 1))
        costs = after_step(costs, chunks, seconds * rng.uniform(0.9, 1.1), 1)
    assert errors[0] == pytest.approx(3)
    assert max(errors[-50:]) < 0.25
