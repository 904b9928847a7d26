import pytest
from msgspec.structs import replace

from baton.protocol.sequence import Scope
from tests.support.rules import CheckedSimulation
from tests.support.simulation import POOLING, FakeWorker, sequence


class Pooling(CheckedSimulation):
    """A step starts only when no message is on its way, as if steps were slow."""

    def __init__(self, *names, **limits):
        config, self.steps = POOLING, []
        workers = (FakeWorker(name, "both", config=config, **limits) for name in names)
        super().__init__(*workers, config=config)

    def move(self, frozen=()):
        steps = {(self.step, worker) for worker in self.workers.values() if not worker.plan}
        return super().move(steps.union(frozen)) or super().move(frozen)

    def plan(self, worker, rows=()):
        if plan := super().plan(worker, rows):
            self.steps.append([(seq.user, len(seq.tokens)) for seq in plan])
        return plan

    def embed(self, lengths, user="a", **fields):
        fields |= {"user": user, "request": f"r{len(self.items)}"}
        return self.submit_prompts(
            [[replace(sequence(n, 1, reduction="sum"), **fields)] for n in lengths]
        )


def test_texts_are_packed_whole_and_a_long_one_gets_a_step_of_its_own():
    simulation = Pooling("w", step_tokens=48)
    simulation.embed([20, 28, 1, 100, 40, 9])
    simulation.finish()
    assert [[n for _, n in step] for step in simulation.steps] == [[20, 28], [1], [100], [40], [9]]


def test_a_request_of_many_short_texts_fills_every_step():
    simulation = Pooling("w", max_num_seqs=8)
    simulation.embed([2] * 120)
    simulation.finish()
    assert list(map(len, simulation.steps)) == [8] * 15


@pytest.mark.parametrize("user", ["a", "b"])
def test_a_query_does_not_wait_for_a_large_request(user):
    simulation = Pooling("w", step_tokens=48)
    simulation.embed([12] * 100)
    simulation.run(lambda: len(simulation.steps) == 3)
    simulation.embed([5], user)
    simulation.finish()
    assert any((user, 5) in step for step in simulation.steps[3:5])


def test_the_texts_of_a_dead_worker_are_routed_again():
    simulation = Pooling("x", "y")
    seqs = simulation.embed([12] * 40)
    simulation.run(lambda: simulation.workers["x"].plan)
    simulation.kill(simulation.workers["x"])
    simulation.finish()
    assert [seq.output for seq in seqs] == [[0]] * 40
    assert any(len(seq.legs) == 2 for seq in seqs)


@pytest.mark.parametrize(
    "fields", [{"second_segment": 4}, {"unpooled": 4}, {"scope": Scope(adapter="a")}], ids=str
)
def test_a_worker_refuses_what_it_cannot_pool(fields):
    simulation = Pooling("w")
    simulation.embed([4], **fields)
    worker = simulation.workers["w"]
    simulation.run(lambda: worker.outbox and type(worker.outbox[-1]).__name__ == "Refused")
    assert worker.outbox[-1].status == 400
    assert worker.is_empty()
