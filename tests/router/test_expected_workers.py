"""A request waits for a worker that is on its way, and for no other."""

import pytest

from baton.errors import RequestError
from baton.protocol.messages import Leaving
from baton.router.router import UNPLACED_SECONDS
from tests.support.simulation import FakeWorker, Simulation, right_answer, sequence, with_media

LONG = sequence(300)


def without_the_large_worker(how):
    large = FakeWorker("large", "both", pages=64)
    simulation = Simulation(FakeWorker("small", "both", pages=4), large)
    if how == "crash":
        simulation.kill(large)
    else:
        simulation.router.receive("large", Leaving(for_good=how == "drain"), simulation.now)
    simulation.run()
    assert list(simulation.router.workers) == ["small"]
    return simulation


@pytest.mark.parametrize("how", ["crash", "restart"])
def test_a_request_that_fits_only_a_restarting_worker_waits_for_it(how):
    simulation = without_the_large_worker(how)
    seq = simulation.submit(LONG)
    simulation.tick(10)
    simulation.join(FakeWorker("successor", "both", pages=64))
    simulation.finish()
    assert seq.output == right_answer(LONG)


@pytest.mark.parametrize(("how", "seconds"), [("drain", 0), ("crash", UNPLACED_SECONDS + 1)])
def test_it_is_refused_if_that_worker_is_not_coming_back(how, seconds):
    simulation = without_the_large_worker(how)
    simulation.tick(seconds)
    with pytest.raises(RequestError, match="no worker has more than 128"):
        simulation.submit(LONG)


@pytest.mark.parametrize("starting", [[], ["decode"], ["encode"]], ids=str)
def test_a_picture_waits_only_for_an_encoder_that_is_starting(starting):
    simulation, item = Simulation(FakeWorker("d", "decode")), with_media(sequence(80), (1, 3, 40))
    simulation.starting = starting
    seq = simulation.submit(item)
    simulation.run()
    simulation.tick()
    if starting == ["encode"]:
        simulation.join(FakeWorker("e", "encode"))
    simulation.finish()
    if starting == ["encode"]:
        assert seq.output == right_answer(item)
    else:
        assert (seq.error.status, "no worker can encode" in str(seq.error)) == (503, True)
