"""A tiny model's steps are all overhead, so drafting with one pays only at made-up costs."""

from baton.protocol.costs import Costs
from baton.worker.drafting import drafter


def make_drafting_pay(worker, monkeypatch, row_seconds=0.001):
    """A step of the target then counts as a second, and one of the drafter as a millisecond."""
    worker.engine.speculator.row_costs.seconds = lambda rows: 1 + row_seconds * (rows - 1)
    worker.engine.timed = lambda *_: None
    worker._drafter.costs = Costs(0.001, 0, 0, 1e-6, 0, 0)
    monkeypatch.setattr(drafter, "after_step", lambda costs, *_, **__: costs)


class Recorder:
    """Keeps the chunks that a worker's drafter computes, and the drafts that it makes."""

    def __init__(self, worker):
        self.chunks, self.drafts = [], []
        network, drafted = worker._drafter._network, worker.engine.drafted

        def submit(batch):
            self.chunks += batch.chunks
            return network.submit(batch)

        def take(seq, draft):
            self.drafts.append((seq, draft))
            drafted(seq, draft)

        worker._drafter._network, worker.engine.drafted = network._replace(submit=submit), take
