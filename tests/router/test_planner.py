"""The planner: on given demand, and with the real router and engines on a simulated clock."""

import itertools
import random
from collections import Counter
from functools import partial

import pytest
from msgspec.structs import replace

from baton.protocol.workers import Limits
from baton.router.handoff import Phase
from baton.router.policy.choice import RoutingOptions
from baton.router.scaling.demand import Demand, measure
from baton.router.scaling.planner import Assign, Pace, Planner, Start, Stop, Worker
from benchmarks.simulated import CPU_COSTS, Cluster, Traffic

PACE = Pace()
IDLE = Demand()
LIMITS = Limits(pages=2048, step_tokens=256, max_num_seqs=256)


def workers_of(**sizes):
    return [Worker(f"{role}{n}", role) for role, size in sizes.items() for n in range(size)]


class Pool:
    """Does what its planners ask. Each keeps the workers whose ids end with its mark."""

    def __init__(self, workers, least, most, *, split="auto", start_seconds=1, marks=("",)):
        self.workers = {worker.id: worker for worker in workers}
        self.planners = {mark: Planner(least, most, split, PACE) for mark in marks}
        self.start_seconds = start_seconds
        self.now = 0.0
        self.changes = []
        self.refuses = False
        self._due = {}

    @property
    def roles(self):
        return Counter(worker.role for worker in self.workers.values())

    def put(self, name, **fields):
        self.workers[name] = self.workers.get(name, Worker(name, "both"))._replace(**fields)

    def run(self, demand, seconds, noise=0.0):
        rng, first = random.Random(0), len(self.changes)
        for _ in range(int(seconds / PACE.sample)):
            self.now += PACE.sample
            for name in [name for name, due in self._due.items() if due <= self.now]:
                del self._due[name]
                self.put(name, ready=True)
            seen = Demand(*(part * rng.uniform(1 - noise, 1 + noise) for part in demand))
            for mark, planner in self.planners.items():
                mine = [
                    w._replace(owned=w.owned and w.id.endswith(mark)) for w in self.workers.values()
                ]
                if change := planner.plan([w for w in mine if w.ready or w.owned], seen, self.now):
                    self.changes.append(change)
                    self._make(change, mark)
        return self.changes[first:]

    def _make(self, change, mark):
        match change:
            case Assign(workers, role):
                for name in workers:
                    self.put(name, role=role)
            case _ if self.refuses:
                self.planners[mark].refused(self.now)
            case Start(roles):
                for number, role in enumerate(roles):
                    self.put(name := f"new{self.now}-{number}{mark}", role=role, ready=False)
                    self._due[name] = self.now + self.start_seconds
            case Stop(workers):
                for name in workers:
                    del self.workers[name]


def test_roles_change_first_and_the_count_only_when_no_split_will_do():
    pool = Pool(workers_of(prefill=1, decode=5), 6, 12)
    changes = pool.run(Demand(3.5, 0.7, queued=9), 120)
    assert all(isinstance(change, Assign) for change in changes)
    assert pool.roles["prefill"] >= 4
    assert "s of prompts are queued" in changes[0].why
    assert all(isinstance(change, Assign) for change in pool.run(Demand(0.5, 4.2), 120))
    assert pool.roles == {"prefill": 1, "decode": 5}
    pool.run(Demand(3.5, 4.2), 120)
    assert min(pool.roles["prefill"] - 3.5, pool.roles["decode"] - 4.2) > 0


@pytest.mark.parametrize("prefill", [0, 0.3, 0.95, 2.05, 4])
@pytest.mark.parametrize("decode", [0, 0.6, 1, 2.9, 9])
def test_noise_around_a_steady_load_changes_nothing(prefill, decode):
    pool = Pool(workers_of(prefill=2, decode=2), 1, 8)
    pool.run(Demand(prefill, decode), 300, noise=0.5)
    assert pool.run(Demand(prefill, decode), 600, noise=0.5) == []


def test_a_load_that_flickers_is_followed_less_and_less():
    pool = Pool(workers_of(prefill=2, decode=2), 4, 4)
    halves = itertools.cycle([Demand(2.9, 0.2), Demand(0.2, 2.9)])
    changes = [pool.run(demand, 10) for demand in itertools.islice(halves, 30)]
    assert any(changes[:4])
    assert not any(changes[10:])


def test_a_short_burst_or_a_worker_that_is_slow_to_start_adds_no_more():
    pool = Pool(workers_of(both=2), 2, 16, start_seconds=200)
    assert pool.run(Demand(6, 0), 3) + pool.run(IDLE, 60) == []
    assert [type(change) for change in pool.run(Demand(3.1, 0), 200)] == [Start]
    pool.run(Demand(3.1, 0), 600)
    assert not any(isinstance(change, Stop) for change in pool.changes)
    assert pool.roles == {"both": 4}


def test_it_goes_from_the_most_to_the_least_and_gets_its_split_back():
    pool = Pool(workers_of(encode=2, prefill=1, decode=1), 1, 6)
    pool.run(Demand(50, 50), 120)
    assert pool.roles.total() == 2 + 6
    pool.run(IDLE, 600)
    assert pool.roles == {"encode": 2, "decode": 1}
    pool.run(Demand(1.5, 1.5), 120)
    assert pool.roles == {"encode": 2, "prefill": 2, "decode": 2}
    assert pool.workers.keys() >= {"encode0", "encode1"}


def test_workers_that_do_both_keep_doing_so_and_get_that_role_back():
    pool = Pool(workers_of(both=3), 3, 3)
    assert pool.run(Demand(9, 0.1), 60) == []
    pool = Pool(workers_of(prefill=1, both=3), 4, 4)
    pool.run(Demand(9, 0.1), 60)
    assert pool.roles == {"prefill": 3, "both": 1}
    pool.run(Demand(0.1, 9), 60)
    assert pool.roles == {"prefill": 1, "both": 3}


def test_prefill_workers_that_can_get_no_work_are_made_to_decode():
    pool = Pool(workers_of(prefill=2, decode=1), 3, 6, split="never")
    pool.run(Demand(1.5, 0.5), 120)
    assert pool.roles == {"decode": 3}


@pytest.mark.parametrize(
    ("sizes", "wanted"),
    [
        ({}, {"both": 2}),
        ({"prefill": 1}, {"prefill": 1, "decode": 1}),
        ({"prefill": 1, "decode": 8}, {"prefill": 1, "decode": 1}),
        ({"prefill": 8, "decode": 1}, {"prefill": 1, "decode": 1}),
    ],
)
def test_a_count_outside_the_range_is_put_right_at_once(sizes, wanted):
    pool = Pool(workers_of(**sizes), 2, 2)
    pool.run(IDLE, PACE.sample)
    assert pool.roles == wanted


@pytest.mark.parametrize("least", [1, 3])
def test_what_is_refused_is_tried_ever_more_rarely(least):
    pool = Pool(workers_of(both=1), least, 3)
    pool.refuses = True
    assert 3 <= len(pool.run(Demand(9, 0), 1000)) <= 6
    pool.refuses = False
    pool.run(Demand(9, 0), 600)
    assert pool.roles == {"both": 3}


def test_an_operators_changes_stand_for_a_while():
    pool = Pool(workers_of(prefill=2, decode=1), 3, 3)
    pool.run(Demand(1.7, 0.1), 60)
    pool.put("prefill0", role="decode")
    pool.run(Demand(1.7, 0.1), 60)
    assert [w.id for w in pool.workers.values() if w.role == "decode"] == ["prefill0"]

    pool = Pool(workers_of(both=1), 1, 4)
    pool.run(IDLE, 60)
    pool.put("added")
    assert pool.run(IDLE, PACE.respect) == []
    pool.run(IDLE, 2 * PACE.shrink)
    assert pool.roles == {"both": 1}

    pool = Pool(workers_of(both=4), 1, 4)
    pool.run(Demand(9, 0), 60)
    del pool.workers["both0"]
    assert pool.run(Demand(9, 0), PACE.respect) == []
    pool.run(Demand(9, 0), 60)
    assert pool.roles == {"both": 4}


@pytest.mark.parametrize(("shared", "prefill"), [(False, 3), (True, 1)])
def test_joined_workers_are_never_stopped_and_get_roles_only_from_a_sole_frontend(shared, prefill):
    joined = [worker._replace(owned=False, shared=shared) for worker in workers_of(decode=3)]
    pool = Pool(workers_of(prefill=1) + joined, 1, 1)
    pool.run(Demand(9, 0.1), 60)
    pool.run(IDLE, 600)
    assert pool.roles == {"prefill": prefill, "decode": 4 - prefill}


def test_two_planners_on_one_pool_settle():
    workers = [
        worker._replace(id=worker.id + mark, shared=True)
        for mark in "ab"
        for worker in workers_of(prefill=1, decode=2)
    ]
    pool = Pool(workers, 1, 8, start_seconds=30, marks="ab")
    assert {change.role for change in pool.run(Demand(3.4, 1.4), 300, noise=0.3)} == {"prefill"}
    assert pool.roles == {"prefill": 4, "decode": 2}
    changes = pool.run(Demand(5.5, 2.3), 900, noise=0.3)
    assert not any(isinstance(change, Stop) for change in changes)
    assert 9 <= pool.roles.total() <= 11


def demand_of(traffic, *, limits=LIMITS, ttft_target=None):
    """A moment after twelve such requests came at once."""
    cluster = Cluster(["prefill", "decode"], CPU_COSTS, limits, RoutingOptions(split="always"))
    arrivals = [(0, each) for _, each in traffic.draw(random.Random(0), 0, 99)[:12]]
    seen = []
    cluster.at(3, lambda: seen.append(measure(cluster.router, ttft_target)))
    cluster.serve(arrivals)
    assert measure(cluster.router, ttft_target) == IDLE
    return seen[0]


def test_demand_follows_the_targets():
    prompts, answers = Traffic(1, 512, 4), Traffic(1, 8, 128)
    assert demand_of(prompts).decode == demand_of(answers).prefill == 0
    tight, usual, loose = (demand_of(prompts, ttft_target=t).prefill for t in (6, None, 600))
    assert tight > usual > 2 > loose > 1
    tight, usual, loose = (
        demand_of(answers, limits=replace(LIMITS, gap_target=t)).decode for t in (0.06, None, 1)
    )
    assert tight > usual > 1 > loose


def test_prompts_that_wait_for_kv_ask_for_decoders():
    demand = demand_of(Traffic(1, 64, 64), limits=replace(LIMITS, pages=12))
    assert demand.decode > 2 * max(1, demand.prefill)


def test_tickets_on_the_prefill_queue_ask_for_prefill_workers():
    cluster = Cluster(["prefill", "decode"], CPU_COSTS, LIMITS, RoutingOptions(split="always"))
    cluster.router.set_pullers(frozenset(["0"]), 0)
    for _, sequence in Traffic(1, 512, 4).draw(random.Random(0), 0, 12):
        cluster.at(0, partial(cluster.router.submit, [[sequence]], 0))
    cluster.run()
    assert {seq.phase for seq in cluster.router.seqs.values()} == {Phase.TICKETED}
    demand = measure(cluster.router, None)
    assert demand.prefill > 2
    assert demand.decode == 0


@pytest.mark.parametrize(("roles", "start_seconds"), [(["both"], 90), (["prefill", "decode"], 2)])
def test_with_no_targets_it_grows_settles_and_goes_back(roles, start_seconds):
    cluster = Cluster(roles, CPU_COSTS, LIMITS, RoutingOptions())
    cluster.autoscale(1, 12, 1800, start_seconds)
    seqs = cluster.serve(Traffic(0.8, 400, 24).draw(random.Random(1), 0, 1200))
    assert len([moment for moment, _ in cluster.changes if 700 < moment < 1200]) <= 2
    waits = sorted(r.legs[0].first_token - r.arrived for r in seqs if r.arrived > 700)
    assert waits[len(waits) * 9 // 10] < 4 * CPU_COSTS.prefill(0, 400)
    assert len(cluster.router.workers) == 1


@pytest.mark.parametrize("split", ["auto", "always"])
def test_roles_follow_a_load_that_swings(split):
    rng, seen = random.Random(0), []
    cluster = Cluster(["prefill", "decode"] * 2, CPU_COSTS, LIMITS, RoutingOptions(split=split))
    cluster.autoscale(4, 4, 180)
    arrivals = []
    for half, traffic in enumerate([Traffic(0.9, 512, 8), Traffic(1.9, 16, 128)]):
        arrivals += traffic.draw(rng, 90 * half, 90 * half + 90)
        states = cluster.router.workers.values()
        cluster.at(
            90 * half + 89, lambda m=states: seen.append(sum(e.role == "prefill" for e in m))
        )
    cluster.serve(arrivals)
    assert seen == [3, 1]


def test_the_last_prefill_worker_s_place_is_filled_again():
    pool = Pool(workers_of(prefill=1, decode=1), 2, 3)
    pool.run(IDLE, 5)
    del pool.workers["prefill0"]
    pool.run(IDLE, 5)
    assert pool.roles == {"prefill": 1, "decode": 1}
