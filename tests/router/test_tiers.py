"""The router prices a prefix that is in a worker's tier, with an index of bounded size."""

import random

import pytest
from msgspec.structs import replace

from baton.protocol.cache_shape import CacheShape
from baton.protocol.messages import CacheEvents, ClearCache, Run
from baton.protocol.tiers import TierChange
from baton.router.policy.index import PrefixIndex
from baton.router.policy.tier_index import TierIndex
from baton.router.worker_state import WorkerState
from tests.support.rules import CheckedSimulation
from tests.support.simulation import MODELS, FakeWorker, sequence, served
from tests.support.simulation.tiers import FakeTier

PROMPT = sequence(600, 4)


def restarted(model="plain", **policy):
    """The prompt is only on the disk of the last two workers, and its writer has gone."""
    config, disk = MODELS[model], FakeTier("disk")

    def worker(name, *tiers):
        return FakeWorker(name, "both", 256, config=config, tiers=tiers)

    simulation = CheckedSimulation(writer := worker("writer", disk), config=config, **policy)
    served(simulation, PROMPT)
    simulation.kill(writer)
    for each in worker("far"), worker("near", disk), worker("also near", disk):
        simulation.join(each)
        each.outbox.append(each.engine.status())
    simulation.run()
    return simulation


def set_speed(simulation, share_of_computing):
    for state in simulation.router.workers.values():
        seconds = share_of_computing * state.costs.token
        tiers = tuple(replace(tier, token_seconds=seconds) for tier in state.load.tiers)
        state.load = replace(state.load, tiers=tiers)


@pytest.mark.parametrize("model", MODELS)
def test_a_prompt_goes_to_a_worker_whose_disk_has_it(model):
    [leg] = served(restarted(model), PROMPT).legs
    assert (leg.worker.info.id, leg.counts.cached) == ("near", 576)
    assert leg.reason.ttft < leg.worker.costs.prefill(0, 600) / 10


def test_the_forecast_counts_the_read_and_the_backlog_does_not():
    set_speed(simulation := restarted(), 0.5)
    leg = simulation.submit(PROMPT).holder
    costs = leg.worker.costs
    assert leg.worker.backlog == pytest.approx(costs.prefill(576, 600))
    assert leg.reason.ttft == pytest.approx(288 * costs.token + leg.worker.backlog, abs=0.02)


def test_a_disk_that_is_slower_than_computing_attracts_nothing():
    set_speed(simulation := restarted(), 2)
    assert simulation.submit(PROMPT).holder.worker.info.id == "far"


@pytest.mark.parametrize(("speed", "pulls"), [(0.001, False), (0.5, True)])
def test_a_worker_pulls_from_a_peer_only_if_that_beats_its_disk(speed, pulls):
    served(simulation := restarted(), PROMPT)
    set_speed(simulation, speed)
    for name in "far", "near":
        simulation.router.workers[name].load_score = 100
    [leg] = served(simulation, PROMPT).legs
    assert (leg.worker.info.id, leg.fetches_prefix, leg.cached_tokens) == ("also near", pulls, 576)


def test_a_shared_disk_is_indexed_once_and_forgotten_after_a_reset():
    simulation = restarted()
    disk = simulation.router.index._tiers["disk"]
    assert list(disk.holders.values()) == [0b110] * 18
    simulation.workers["near"].inbox.append(ClearCache())
    simulation.run()
    assert not disk.holders


def test_a_tier_with_too_many_blocks_is_sampled_and_prefixes_are_still_found():
    rng, index = random.Random(0), PrefixIndex()
    index._tiers["disk"] = disk = TierIndex(most_blocks=1000)
    index.add(worker := WorkerState(FakeWorker("a", "both").info, bit=1))
    prompts = [[rng.getrandbits(64) for _ in range(200)] for _ in range(30)]
    for number, keys in enumerate(prompts):
        index.apply(worker, CacheEvents(number, [], None, [TierChange("disk", keys[:150])]))
        assert len(disk.holders) <= 1000
    for keys in prompts:
        [(tokens, _)] = index.find_in_tiers(keys, CacheShape(MODELS["plain"]))["disk"]
        assert 100 * 32 < tokens <= 150 * 32
    index.remove(worker)
    assert not disk.holders
    assert all(map(disk.tracks, prompts[0]))


def test_a_source_says_if_arithmetic_may_be_mixed():
    simulation = CheckedSimulation(FakeWorker("a", "prefill"), taker := FakeWorker("b", "decode"))
    simulation.router.workers["a"].is_mixed = True
    simulation.submit(sequence(100))
    assert simulation.run(lambda: taker.inbox and isinstance(taker.inbox[-1], Run))
    assert taker.inbox[-1].source.is_mixed
