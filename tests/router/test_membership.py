"""Drains, role changes, joins, deaths and lost messages, in a simulation."""

from collections import Counter

import pytest

from baton.protocol import messages as m
from baton.router.balance import SETTLE_SECONDS
from baton.router.handoff import Phase
from baton.router.router import UNPLACED_SECONDS
from tests.support.rules import CheckedSimulation
from tests.support.simulation import TEST, FakeWorker, sequence


def streams(simulation, count, length=70, max_tokens=60):
    seqs = [simulation.submit(sequence(length, max_tokens, start=i)) for i in range(count)]
    assert simulation.run(lambda: all(len(seq.output) > 1 for seq in seqs))
    return seqs


def workers(seq):
    return "".join(leg.worker.info.id for leg in seq.legs)


def recomputed(seq):
    return sum(leg.counts.computed_prompt for leg in seq.legs[1:])


def all_answered(simulation):
    simulation.finish()
    return simulation.output == simulation.answers


def run_with_ticks(simulation):
    """Time passes so quickly that every sequence is soon free to move again."""
    while simulation.router.seqs:
        simulation.tick(SETTLE_SECONDS + 1)
        countdown = iter(range(100))
        simulation.run(lambda countdown=countdown: next(countdown, None) is None)


@pytest.mark.parametrize("seed", range(3))
def test_a_drain_moves_streams_with_their_pages(seed):
    simulation = CheckedSimulation(a := FakeWorker("a", "both"), FakeWorker("b", "both"), seed=seed)
    seqs = [seq for seq in streams(simulation, 4) if workers(seq) == "a"]
    a.outbox.append(m.Leaving())
    assert simulation.run(lambda: simulation.drained)
    assert [seq.phase for seq in seqs] == [Phase.HELD] * 2
    assert all_answered(simulation)
    for seq in seqs:
        before, after = seq.legs
        assert (after.reason.cause, after.counts.fetched) == ("drain", 69 + before.tokens)


def test_a_drain_places_queued_work_again():
    a, b = FakeWorker("a", "both", max_num_seqs=1), FakeWorker("b", "both")
    simulation = CheckedSimulation(a, b)
    seqs = [simulation.submit(sequence(70, start=start)) for start in range(6)]
    simulation.run(lambda: seqs[0].output)
    simulation.router.drain("a", 0)
    assert [workers(seq) for seq in seqs[1:]] == ["b"] * 5
    assert all_answered(simulation)
    assert simulation.drained == [a]


def test_a_drain_waits_for_its_leases():
    a, b = FakeWorker("a", "prefill"), FakeWorker("b", "decode")
    simulation = CheckedSimulation(a, b)
    seq, frozen = simulation.submit(sequence(100)), [(simulation.pull, b)]
    simulation.run(frozen=frozen)
    simulation.router.drain("a", 0)
    simulation.run(frozen=frozen)
    assert (a.engine.load().leases, simulation.drained) == (1, [])
    assert all_answered(simulation)
    assert (simulation.drained, seq.legs[1].counts.fetched) == ([a], 100)


def test_a_drain_with_nowhere_to_go_finishes_its_streams_and_takes_no_more():
    simulation = CheckedSimulation(a := FakeWorker("a", "both"))
    seqs = streams(simulation, 2)
    simulation.router.drain("a", 0)
    late = simulation.submit(sequence(5))
    simulation.run()
    assert [(workers(seq), len(seq.output)) for seq in seqs] == [("a", 60)] * 2
    assert (simulation.drained, late.phase) == ([a], Phase.UNPLACED)
    simulation.join(FakeWorker("b", "both"))
    assert all_answered(simulation)


def test_a_stream_on_its_way_to_a_draining_worker_stays_where_it_is():
    simulation = CheckedSimulation(FakeWorker("a", "both"), b := FakeWorker("b", "both"))
    (seq,) = streams(simulation, 1)
    assert simulation.router.move(seq.number, "b", TEST, 0)
    simulation.router.drain("b", 0)
    assert all_answered(simulation)
    assert (workers(seq), simulation.drained) == ("a", [b])


def test_swapped_roles_move_the_streams_and_route_what_follows():
    simulation = CheckedSimulation(FakeWorker("a", "prefill"), FakeWorker("b", "decode"))
    seqs = streams(simulation, 3)
    simulation.router.set_role("b", "prefill", 0)
    simulation.router.set_role("a", "decode", 0)
    late = simulation.submit(sequence(70, start=9))
    assert all_answered(simulation)
    assert [(workers(seq), recomputed(seq)) for seq in seqs] == [("aba", 0)] * 3
    assert workers(late) == "ba"


def test_streams_stay_on_a_prefill_worker_until_there_is_one_to_decode():
    simulation = CheckedSimulation(FakeWorker("a", "both"))
    (seq,) = streams(simulation, 1)
    simulation.router.set_role("a", "prefill", 0)
    assert simulation.run(lambda: len(seq.output) > 10)
    simulation.join(FakeWorker("b", "decode"))
    assert all_answered(simulation)
    assert (workers(seq), seq.legs[1].reason.cause) == ("ab", "role")


def test_a_joiner_takes_its_share_at_once_and_nothing_bounces():
    simulation = CheckedSimulation(FakeWorker("a", "both", 128), FakeWorker("b", "both", 128))
    seqs = streams(simulation, 9, 10, 200)
    simulation.join(FakeWorker("c", "both", 128))
    assert simulation.run(lambda: all(seq.phase is Phase.HELD for seq in seqs))
    assert Counter(workers(seq)[-1] for seq in seqs) == dict.fromkeys("abc", 3)
    run_with_ticks(simulation)
    assert all_answered(simulation)
    assert sorted(len(seq.legs) for seq in seqs) == [1] * 6 + [2] * 3


def test_a_sequence_moves_rather_than_being_preempted():
    simulation = CheckedSimulation(a := FakeWorker("a", "both", 10))
    (first,) = streams(simulation, 1, 20, 200)
    simulation.join(FakeWorker("b", "both"))
    second = simulation.submit(sequence(20, 200, start=5))
    simulation.run(lambda: second.output)
    assert simulation.router.move(second.number, "a", TEST, 0)
    assert all_answered(simulation)
    assert (workers(first), workers(second)) == ("a", "bab")
    assert (second.legs[-1].reason.cause, recomputed(second)) == ("memory", 0)
    assert a.engine.load().preemptions == 0


def test_two_nearly_full_workers_do_not_pass_a_sequence_back_and_forth():
    simulation = CheckedSimulation(a := FakeWorker("a", "both", 8), FakeWorker("b", "both", 8))
    seqs = streams(simulation, 4, 40, 120)
    run_with_ticks(simulation)
    assert all_answered(simulation)
    assert a.engine.load().preemptions
    assert max(len(seq.legs) for seq in seqs) <= 2


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("roles", [["both"], ["both", "both"], ["prefill", "decode"]], ids=str)
@pytest.mark.parametrize("positions", [[20], [45], [20, 20], [20, 45], [44, 45]], ids=str)
def test_a_request_that_kills_workers_is_failed_alone(positions, roles, seed):
    """Each poison has a prompt of 40 tokens, and kills the worker that computes its position."""
    simulation = CheckedSimulation(
        *(FakeWorker(f"w{i}", r) for i, r in enumerate(roles)), seed=seed
    )
    seqs = [simulation.submit(sequence(40, 12, start=start)) for start in range(5)]
    poisons = dict(zip(simulation.random.sample(range(5), 2), positions, strict=False))

    def dying():
        for worker in simulation.workers.values():
            for slot, chunk in worker.plan.items():
                if 0 <= poisons.get(slot.leg.sequence, -1) - chunk.position < len(chunk.tokens):
                    return worker
        return None

    deaths = 0
    while simulation.run(dying):
        worker, deaths = dying(), deaths + 1
        while worker.outbox:
            simulation.report(worker, worker.links["frontend"])
        simulation.kill(worker)
        simulation.join(FakeWorker(f"new{deaths}", worker.info.role))
        simulation.run(frozen=[(simulation.step, each) for each in simulation.workers.values()])
    simulation.finish()
    assert deaths <= 3 * len(poisons)
    assert {seq.number for seq in seqs if seq.error} == poisons.keys()


def test_streams_wait_when_every_worker_dies():
    simulation = CheckedSimulation(a := FakeWorker("a", "prefill"), b := FakeWorker("b", "decode"))
    seqs = streams(simulation, 3)
    simulation.kill(b)
    simulation.kill(a)
    simulation.tick(UNPLACED_SECONDS - 1)
    simulation.run()
    assert [seq.phase for seq in seqs] == [Phase.UNPLACED] * 3
    simulation.join(FakeWorker("c", "decode"))
    assert all_answered(simulation)


def test_a_crash_continues_from_a_peer_s_cached_pages():
    a, b = FakeWorker("a", "prefill"), FakeWorker("b", "decode")
    simulation = CheckedSimulation(a, b, split="always")
    (seq,) = streams(simulation, 1, 320)
    simulation.join(FakeWorker("c", "decode"))
    simulation.kill(b)
    assert all_answered(simulation)
    assert (workers(seq), seq.legs[2].counts.cached, recomputed(seq)) == ("abac", 320, 0)


def lose_first(simulation, kind):
    def boxes():
        every = [box for w in simulation.workers.values() for box in (w.inbox, w.outbox)]
        return [(box, message) for box in every for message in box if isinstance(message, kind)]

    def holds_back():
        """A taker says CaughtUp only if its pull ends before it is told to run."""
        return [(simulation.command, w) for w in simulation.workers.values() if w.pulls]

    simulation.run(lambda: True)
    while not boxes():
        assert simulation.move(holds_back() * (kind is m.CaughtUp)) or simulation.move()
    box, message = boxes()[0]
    box.remove(message)


HAND_OFF = [m.Reserve, m.Reserved, m.Offered, m.Pull, m.CaughtUp, m.Released, m.Run]


@pytest.mark.parametrize("kind", [*HAND_OFF, m.Cancel, m.Computing, m.Token])
def test_a_prefill_s_hand_off_survives_any_lost_message(kind):
    simulation = CheckedSimulation(FakeWorker("a", "prefill"), FakeWorker("b", "decode"))
    simulation.submit(sequence(500))
    lose_first(simulation, kind)
    simulation.run()
    simulation.tick()
    assert all_answered(simulation)


@pytest.mark.parametrize("kind", [*HAND_OFF, m.Offer, m.Release, m.Token])
def test_a_drain_survives_any_lost_message(kind):
    simulation = CheckedSimulation(a := FakeWorker("a", "both"), FakeWorker("b", "both"))
    streams(simulation, 1)
    simulation.router.drain("a", 0)
    lose_first(simulation, kind)
    simulation.run()
    simulation.tick()
    assert all_answered(simulation)
    assert simulation.drained == [a]


def test_a_lost_command_is_noticed_when_the_first_word_of_it_is_lost_too():
    simulation = CheckedSimulation(FakeWorker("a", "both"))
    simulation.submit(sequence(10))
    lose_first(simulation, m.Run)
    simulation.tick()
    lose_first(simulation, m.Counted)
    simulation.tick()
    assert all_answered(simulation)
