"""Where sequences go, in a simulation."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from baton.engine.cache.leases import LEASE_SECONDS
from baton.errors import RequestError
from baton.protocol.messages import CacheEvents, ClearCache
from baton.protocol.pages import short_keys
from baton.protocol.sequence import Scope
from baton.router.handoff import Phase
from baton.router.policy.choice import RoutingOptions
from baton.router.router import PREFIX_WAIT_SECONDS
from tests.support.simulation import (
    FINGERPRINT,
    FakeWorker,
    Simulation,
    right_answer,
    sequence,
    served,
)
from tests.support.simulation.network import Channel, FakeFrontend, Link


def pool(count, **policy):
    return Simulation(*(FakeWorker(f"w{i}", "both", 256) for i in range(count)), **policy)


def pair(gap=None, **policy):
    a, b = (FakeWorker(role, role, 1024, 256, 64, gap) for role in ("prefill", "decode"))
    return Simulation(a, b, **{"split": "auto"} | policy), a, b


def next_turn(item, more=40):
    return replace(item, prompt=(*item.prompt, *right_answer(item), *[7] * more))


def workers(seq):
    return [leg.worker.info.id for leg in seq.legs]


def indexed(simulation, item):
    index = simulation.router.index
    found = index.find(short_keys(FINGERPRINT.digest(), Scope(), item.prompt))
    return {state.info.id: tokens for tokens, bits in found for state in index.workers(bits)}


def streaming(simulation, count):
    seqs = [simulation.submit(sequence(5, 2000, start=start)) for start in range(count)]
    simulation.run(lambda: all(len(seq.output) > 1 for seq in seqs))


@pytest.mark.parametrize("router", ["kv", "least-loaded", "round-robin"])
def test_a_burst_between_two_reports_spreads(router):
    simulation = pool(4, router=router)
    for start in range(12):
        simulation.submit(sequence(100, start=start))
    assert [len(state.legs) for state in simulation.router.workers.values()] == [3] * 4
    simulation.finish()


@pytest.mark.parametrize(("router", "finds_all"), [("kv", True), ("round-robin", False)])
def test_a_conversation_s_next_turn_finds_its_pages(router, finds_all):
    simulation = pool(3, router=router)
    turns = [sequence(320, 33, start=start) for start in range(4)]
    for item in turns:
        served(simulation, item)
    hits = [served(simulation, next_turn(item)).legs[0].cached_tokens for item in turns]
    assert hits == [352 * finds_all] * 4


@pytest.mark.parametrize("warm", [True, False])
def test_one_long_system_prompt_makes_no_hot_spot(warm):
    simulation, system = pool(4), sequence(1600).prompt
    items = [replace(sequence(0, 30), prompt=(*system, *[user] * 50)) for user in range(25)]
    if warm:
        served(simulation, items[-1])
    seqs = [simulation.submit(item) for item in items[:24]]
    simulation.finish()
    assert max(Counter(workers(seq)[0] for seq in seqs).values()) <= 8
    assert [seq.output for seq in seqs] == [right_answer(item) for item in items[:24]]
    computed = sum(seq.legs[0].counts.computed_prompt for seq in seqs)
    assert computed < 24 * 50 + 1600 * (1 if warm else 5)


def test_prompts_that_share_a_document_go_where_it_is_being_read():
    simulation = pool(2)
    for start in (0, 1, 0, 0, 1, 1):
        simulation.submit(sequence(3000 + len(simulation.router.seqs), 2, start=start))
    seqs = list(simulation.router.seqs.values())
    simulation.finish()
    assert sum(seq.legs[0].counts.computed_prompt for seq in seqs) < 2 * 3000 + 6 * 64


def test_the_prefill_worker_pulls_the_answer_that_the_decode_worker_wrote():
    simulation, _, _ = pair(split="always")
    served(simulation, first := sequence(64, 321))
    prefill, decode = served(simulation, next_turn(first)).legs
    assert (prefill.counts.cached, prefill.counts.fetched, prefill.cached_tokens) == (64, 320, 384)
    assert (prefill.counts.computed_prompt, decode.counts.computed_prompt) == (41, 0)


def test_pages_are_recomputed_where_that_beats_a_slow_link():
    simulation, _, _ = pair(split="always")
    served(simulation, first := sequence(64, 321))
    state = simulation.router.workers["prefill"]
    state.costs = replace(state.costs, moved=state.costs.token)
    assert served(simulation, next_turn(first)).legs[0].counts.fetched == 0


@pytest.mark.parametrize("fault", ["dies", "is silent", "has evicted them", "loses the lease"])
def test_a_lender_that_fails_costs_only_time(fault):
    a, b = FakeWorker("a", "prefill"), FakeWorker("b", "decode")
    simulation = Simulation(a, b)
    served(simulation, first := sequence(64, 321))
    seq = simulation.submit(item := replace(next_turn(first), sampling=sequence(1, 1).sampling))
    assert seq.phase is Phase.AWAITING_PREFIX
    if fault == "dies":
        simulation.kill(b)
    elif fault == "is silent":
        simulation.router.tick(2 * PREFIX_WAIT_SECONDS)
    elif fault == "has evicted them":
        b.engine.direct(ClearCache())
    else:
        simulation.run(lambda: a.pulls)
        b.engine.expire(LEASE_SECONDS + 1)
    simulation.finish()
    assert (seq.output, seq.legs[0].counts.fetched) == (right_answer(item), 0)


@pytest.mark.parametrize("noticed_by", ["the next event", "the next status"])
def test_the_index_is_rebuilt_after_a_lost_event(noticed_by):
    simulation = pool(1)
    [worker] = simulation.workers.values()
    served(simulation, sequence(5))
    seq = simulation.submit(item := sequence(100, start=1))
    simulation.run(frozen=[(simulation.report, worker)])
    for lost in [message for message in worker.outbox if isinstance(message, CacheEvents)]:
        worker.outbox.remove(lost)
    simulation.finish()
    assert (seq.output, indexed(simulation, item)) == (right_answer(item), {})
    if noticed_by == "the next event":
        simulation.submit(sequence(40, start=2))
    else:
        worker.outbox.append(worker.engine.status())
    simulation.finish()
    assert indexed(simulation, item) == {"w0": 96}


def test_a_frontend_that_restarts_learns_every_cache():
    simulation = pool(3)
    [holder] = workers(served(simulation, item := sequence(200)))
    simulation.frontend = simulation.frontends["new"] = FakeFrontend("new", RoutingOptions())
    for worker in simulation.workers.values():
        simulation.connect(Link(simulation.frontend, worker, Channel(), Channel()))
    simulation.finish()
    assert indexed(simulation, item) == {holder: 192}


@pytest.mark.parametrize("seed", range(5))
def test_the_index_follows_evictions_clearing_and_deaths(seed):
    simulation = Simulation(*(FakeWorker(name, "both", 12) for name in "abc"), seed=seed)
    rng, items = random.Random(seed), []
    for turn in range(30):
        items.append(sequence(rng.randint(1, 200), rng.randint(1, 60), start=rng.randrange(6)))
        simulation.submit(items[-1])
        worker = rng.choice(list(simulation.workers.values()))
        if turn % 7 == 0:
            worker.inbox.append(ClearCache())
        if turn == 20:
            simulation.kill(worker)
        simulation.run(lambda: rng.random() < 0.02)
    simulation.finish()
    known = {m.info.id: each.keys for m, each in simulation.router.index._known.items()}
    pools = {name: worker.engine._cache.pool for name, worker in simulation.workers.items()}
    assert known == {name: set(pages.short_keys()) for name, pages in pools.items()}


def test_auto_reads_a_short_prompt_in_place_and_hands_a_long_one_off():
    simulation, _, _ = pair()
    assert workers(served(simulation, sequence(20))) == ["decode"]
    streaming(simulation, 2)
    long = simulation.submit(sequence(1500, start=9))
    short = simulation.submit(sequence(20, start=8))
    simulation.run(lambda: len(long.output) > 1)
    assert (workers(long), workers(short)) == (["prefill", "decode"], ["decode"])
    assert long.legs[0].reason.cause == "no_stall"
    assert "lost by each stream" in long.legs[0].reason.text
    assert long.legs[0].reason.ttft == pytest.approx(3.7, rel=0.1)
    simulation.finish()


@pytest.mark.parametrize(
    ("targets", "in_place"),
    [({}, range(2, 5)), ({"ttft_target": 1000}, [0]), ({"gap": 0.005}, [0])],
    ids=str,
)
def test_a_backlog_spills_onto_decode_unless_a_target_says_otherwise(targets, in_place):
    simulation, _, _ = pair(**targets)
    streaming(simulation, 1)
    seqs = [simulation.submit(sequence(1000, start=start)) for start in range(10, 18)]
    assert sum(seq.phase is Phase.HELD for seq in seqs) in in_place
    simulation.finish()


def test_a_ttft_target_takes_the_way_that_meets_it():
    for policy, last in [({}, Phase.RESERVING), ({"ttft_target": 3.4}, Phase.HELD)]:
        simulation, _, _ = pair(**policy)
        streaming(simulation, 1)
        simulation.submit(sequence(600, start=10))
        assert simulation.submit(sequence(1000, start=11)).phase is last


@pytest.mark.parametrize(
    ("limit", "admitted", "retry_after"),
    [({"max_queued_tokens": 2500}, 3, 1), ({"max_queue_seconds": 5}, 3, 2)],
    ids=str,
)
def test_overload_gets_a_429_and_passes(limit, admitted, retry_after):
    simulation, _, _ = pair(split="always", **limit)
    for start in range(admitted):
        simulation.submit(sequence(1000, start=start))
    with pytest.raises(RequestError) as refusal:
        simulation.submit(sequence(1000, start=9))
    assert (refusal.value.status, refusal.value.retry_after) == (
        429,
        pytest.approx(retry_after, abs=1),
    )
    simulation.finish()
    served(simulation, sequence(1000, start=9))


@pytest.mark.parametrize("lengths", [(9000, 40), (40, 9000)])
def test_a_request_is_refused_whole_if_any_of_its_prompts_fits_no_worker(lengths):
    simulation = pool(2)
    with pytest.raises(RequestError, match="no worker has more than 8192"):
        simulation.router.submit([[sequence(length)] for length in lengths], simulation.now)
    assert not simulation.router.seqs
    simulation.finish()
