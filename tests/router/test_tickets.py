"""The prefill queue, with the real router and engines in the simulation."""

import pytest

from baton.router.tickets import REPUBLISH_SECONDS, UNCLAIMED_SECONDS
from tests.support.rules import CheckedSimulation
from tests.support.simulation import FakeWorker, sequence


@pytest.fixture
def cluster():
    workers = FakeWorker("p", "prefill"), FakeWorker("q", "prefill"), FakeWorker("d", "decode")
    simulation = CheckedSimulation(*workers)
    simulation.router.set_pullers(frozenset("pq"), 0)
    yield simulation
    simulation.finish()


def next_ticket(cluster):
    assert cluster.run(lambda: cluster.tickets)
    return cluster.tickets.popleft()


def claim(cluster, ticket, worker):
    return cluster.router.claim(ticket, worker, cluster.now)


def stays(seq):
    return [(leg.worker.info.id, leg.stage) for leg in seq.legs]


@pytest.mark.parametrize("puller", "pq")
def test_the_first_claim_gets_the_job_and_the_taker_fetches_from_it(cluster, puller):
    seq = cluster.submit(sequence(100))
    ticket = next_ticket(cluster)
    assert cluster.workers["d"].engine.load().pages.pinned
    assert not seq.legs
    assert [claim(cluster, ticket, name) for name in (puller, "p", "q")] == [True, False, False]
    cluster.run()
    assert stays(seq) == [(puller, "prefill"), ("d", "decode")]
    assert seq.legs[1].counts.fetched == 100


def test_a_cancelled_ticket_is_refused(cluster):
    seq = cluster.submit(sequence(100))
    ticket = next_ticket(cluster)
    cluster.abort(seq.number)
    assert not claim(cluster, ticket, "p")


def test_a_job_is_published_again_when_its_puller_dies(cluster):
    seq = cluster.submit(sequence(100))
    assert claim(cluster, first := next_ticket(cluster), "q")
    cluster.run(lambda: seq.holder.computing is not None)
    cluster.kill(cluster.workers["q"])
    second = next_ticket(cluster)
    assert [claim(cluster, ticket, "p") for ticket in (first, second)] == [False, True]
    cluster.run()
    assert stays(seq) == [("q", "prefill"), ("p", "prefill"), ("d", "decode")]


def test_a_lost_ticket_is_published_again_and_in_the_end_routed_directly(cluster):
    seq = cluster.submit(sequence(100))
    ticket = next_ticket(cluster)
    cluster.tick(REPUBLISH_SECONDS / 2)
    assert not cluster.run(lambda: cluster.tickets)
    cluster.tick(REPUBLISH_SECONDS / 2)
    assert next_ticket(cluster) == ticket
    cluster.tick(UNCLAIMED_SECONDS)
    assert not cluster.run(lambda: cluster.tickets)
    assert "no worker claimed" in seq.legs[0].reason.text


def test_with_no_broker_prefills_are_routed_directly(cluster):
    waiting = cluster.submit(sequence(100))
    next_ticket(cluster)
    cluster.router.set_pullers(frozenset(), cluster.now)
    later = cluster.submit(sequence(100, start=1))
    assert not cluster.run(lambda: cluster.tickets)
    assert [len(seq.legs) for seq in (waiting, later)] == [2, 2]


def test_a_worker_that_stops_pulling_is_given_nothing_while_another_pulls(cluster):
    cluster.router.set_pullers(frozenset("q"), cluster.now)
    seqs = [cluster.submit(sequence(100, start=start)) for start in range(4)]
    cluster.run(frozen={(cluster.take_ticket, cluster.workers["p"])})
    assert {seq.legs[0].worker.info.id for seq in seqs} == {"q"}


@pytest.mark.parametrize("puller", ["small", "d", "stranger"])
def test_a_job_that_its_puller_cannot_serve_goes_to_one_that_can(cluster, puller):
    cluster.join(FakeWorker("small", "prefill", pages=2))
    seq = cluster.submit(sequence(100))
    assert not claim(cluster, next_ticket(cluster), puller)
    cluster.run()
    assert stays(seq) == [("p", "prefill"), ("d", "decode")]


def test_a_puller_borrows_a_prefix_that_a_peer_has(cluster):
    for puller in "pq":
        seq = cluster.submit(sequence(400))
        assert claim(cluster, next_ticket(cluster), puller)
        cluster.run()
    assert seq.legs[0].fetches_prefix
    assert seq.legs[0].cached_tokens == 384


def test_a_busy_worker_leaves_the_queue_to_an_idle_one(cluster):
    slow = cluster.workers["p"]
    seqs = [cluster.submit(sequence(100, start=start)) for start in range(6)]
    cluster.run(frozen={(cluster.step, slow)})
    assert [seq.legs[0].worker.info.id for seq in seqs].count("q") >= 5
