"""A step is planned while the one before it is in flight."""

import pytest
from msgspec.structs import astuple

from baton.backends.batch import Chunk
from baton.engine.costs import StepTimer, after_step
from baton.protocol.messages import Cancel, Released, Run, Token
from baton.protocol.sequence import Grammar, LegId
from tests.support.simulation import COSTS, FakeWorker, Simulation, right_answer, sequence

LEG = LegId("f", 0, 1)


class Loop:
    """One engine that overlaps, and no router. It keeps each plan, and what that was behind."""

    def __init__(self, *items, hand_off=False, **limits):
        self.worker = FakeWorker("w", "both", overlaps=True, **limits)
        self.engine, self.plans, self.behind = self.worker.engine, [], []
        self._simulation = Simulation()
        for number, item in enumerate(items):
            self.engine.handle(Run(LegId("f", number, 1), item, hand_off=hand_off), 0)

    def run(self, until=lambda: False):
        worker, simulation = self.worker, self._simulation
        while not until() and simulation.step(worker):
            simulation._changed(worker)
            while worker.masks:
                simulation.mask(worker)
            if (plan := worker.ahead or worker.plan) and not any(plan is p for p in self.plans):
                self.plans.append(plan)
                self.behind.append(plan is worker.ahead)

    def rows(self):
        return [sum(len(chunk.tokens) for chunk in plan.values()) for plan in self.plans]

    def output(self, number=0):
        tokens = [each for each in self.worker.outbox if isinstance(each, Token)]
        return [token.id for token in tokens if token.leg.sequence == number]


@pytest.mark.parametrize("grammar", [None, Grammar("", ())], ids=["free", "grammar"])
def test_chunks_and_tokens_follow_one_another_and_stop_at_max_tokens(grammar):
    item = sequence(100, 40, grammar=grammar, prompt_logprobs=0)
    loop = Loop(item)
    loop.run()
    assert loop.output() == right_answer(item)
    assert loop.rows() == [48, 48, 4] + [1] * 39
    assert loop.behind == [False] + [True] * 41


def test_a_first_token_is_reported_while_the_next_step_is_in_flight():
    loop = Loop(sequence(10))
    loop.run(loop.output)
    assert loop.rows() == [10, 1]
    assert loop.worker.plan is loop.plans[1]


def test_a_stop_token_is_reported_at_once_and_its_pages_are_kept_for_one_more_step():
    answer = right_answer(sequence(30))[:3]
    loop = Loop(sequence(30, stop_ids=(answer[-1],)))
    loop.run(lambda: loop.output() == answer)
    assert (loop.worker.outbox[-1].finish, loop.engine.load().pages.pinned) == ("stop", 2)
    loop.run()
    assert (loop.output(), loop.rows()) == (answer, [30, 1, 1, 1])
    assert loop.worker.is_empty()


def test_nothing_is_planned_after_a_hand_off():
    loop = Loop(sequence(60), hand_off=True)
    loop.run()
    assert (loop.rows(), loop.worker.outbox[-1]) == ([48, 12], Released(LEG, 61, lent=60))


def test_a_cancel_waits_only_for_the_steps_in_flight_and_others_go_on_overlapping():
    loop = Loop(sequence(10, 500), sequence(10, 20, start=1))
    loop.run(lambda: len(loop.plans) == 5)
    loop.engine.handle(Cancel(LEG), 0)
    loop.run()
    assert loop.rows() == [20] + [2] * 4 + [1] * 15
    assert all(loop.behind[1:])
    assert loop.worker.is_empty()


def test_a_queue_does_not_stop_the_overlap():
    loop = Loop(*(sequence(10, 20 + 7 * n, start=n) for n in range(3)), max_num_seqs=2)
    loop.run()
    assert all(loop.behind[1:])


def test_preemption_waits_for_the_step_in_flight():
    items = [sequence(20, 150, start=start) for start in range(4)]
    loop = Loop(*items, pages=8)
    loop.run()
    assert [loop.output(number) for number in range(4)] == list(map(right_answer, items))
    assert 0 < loop.engine.load().preemptions < sum(loop.behind) / 10


def test_a_prompt_in_flight_still_skips_what_another_has_cached_meanwhile():
    item = sequence(500, 1)
    loop = Loop(item, item)
    loop.run()
    assert loop.output(0) == loop.output(1) == right_answer(item)
    assert sum(loop.rows()) < 500 + 2 * 48


def test_an_isolated_sequence_has_no_step_before_or_behind_it():
    loop = Loop(sequence(10, 20))
    loop.run(loop.output)
    loop.engine.handle(Run(LegId("f", 1, 1), sequence(60, 2, start=1), isolated=True), 0)
    loop.run()
    first = loop.rows().index(48)
    assert loop.rows()[first : first + 3] == [48, 12, 2]
    assert loop.behind[first : first + 4] == [False, False, False, True]


def test_a_step_is_timed_from_the_end_of_the_one_before():
    timer = StepTimer()
    timer.submitted(10)
    timer.submitted(11)
    assert timer.collected("a", waited=4, now=15) == (["a"], 1, 5)
    assert timer.collected("b", waited=7, now=22) == (["b"], 1, 7)
    timer.submitted(100)
    assert timer.collected("c", waited=0, now=103) == (["c"], 1, 3)


def test_a_step_that_ended_unseen_is_timed_with_the_next():
    timer, chunk = StepTimer(), Chunk([0], 0, [])
    timer.submitted(0)
    timings = []
    for step in range(1, 11):
        timer.submitted(step - 0.5)
        timings.append(timer.collected([chunk], waited=0.4 * (step == 2), now=step))
    assert [timing[1:] for timing in timings if timing] == [(2, 2), (8, 8)]
    learnt = after_step(COSTS, [chunk] * 2, 2 * COSTS.decode(1, 0), 1, steps=2)
    assert astuple(learnt) == pytest.approx(astuple(COSTS))
