"""Tiers: what is saved, when it is read, and that no fault of a tier costs more than time.

The worker's arithmetic is the simulator's, so a page that is stale or misplaced changes the answer.
"""

import itertools
from collections import defaultdict

import pytest
from msgspec.structs import replace

from baton.engine.cache.pulls import Fetch
from baton.engine.cache.tier_actions import ClearTier, TierRead, TierWrite
from baton.engine.engine import Engine
from baton.protocol import messages as m
from baton.protocol.cache_shape import CacheShape
from baton.protocol.pages import part_key, short_key
from baton.protocol.sequence import LegId, Scope
from baton.protocol.workers import Endpoint
from tests.support.simulation import COSTS, MODELS, FakeWorker, right_answer, sequence

every_model = pytest.mark.parametrize("model", MODELS)
_NUMBERS = itertools.count()


class TieredWorker:
    """An engine whose tiers are dicts. A test may hold their work back, and do it by hand."""

    def __init__(self, model="plain", tokens=1024, **tiers):
        self.shape = CacheShape(MODELS[model])
        self.fake = FakeWorker("a", "both", self.shape.pool_pages(tokens), config=MODELS[model])
        self.tiers = tiers or {"disk": {}}
        self.engine = Engine(
            self.fake.info.fingerprint, self.fake.info.limits, COSTS, [*self.tiers]
        )
        self.holds = ()  # the kinds of work that are only listed in `held`
        self.held, self.reads, self.used, self.news = [], [], [], []
        self.tokens = defaultdict(list)
        for name, blocks in self.tiers.items():
            self.engine.tier_changed(name, map(short_key, blocks))

    def start(self, item, **fields):
        self.engine.handle(m.Run(leg := LegId("f", next(_NUMBERS), 1), item, **fields), 0)
        return leg

    def run(self):
        """Until nothing can move."""
        while self.act() | self.step():
            self.engine.audit()

    def step(self):
        self.fake.plan = plan = self.engine.plan()
        if plan:
            self.fake.start_sampling()
            self.engine.record(plan, self.fake.compute(), 0)
        return bool(plan) | self.act()

    def act(self):
        for action in (actions := self.engine.take_actions()):
            if isinstance(action, TierRead):
                self.reads.append(action)
            if isinstance(action, (Fetch, *self.holds)):
                self.held.append(action)
            elif isinstance(action, TierRead):
                self.read(action)
            elif isinstance(action, TierWrite):
                self.write(action)
            elif isinstance(action, ClearTier):
                self.tiers[action.tier].clear()
                self.engine.tier_cleared(action.tier)
            elif isinstance(action, m.Token):
                self.tokens[action.leg].append(action)
            elif isinstance(action, m.CacheEvents):
                self.news += action.tiers
        return bool(actions)

    def read(self, read, seconds=0.0):
        pages = 0
        for key, block in zip(read.keys, read.blocks, strict=True):
            if key not in self.tiers[read.tier] or not self.engine.may_fill(read):
                break
            for page, values in zip(block.pages, self.tiers[read.tier][key], strict=True):
                self.fake.memory[page] = values.copy()
            self.engine.fetched(read, pages := pages + len(block.pages), seconds)
        self.engine.fetch_ended(read)

    def write(self, write):
        copies = [[self.fake.memory[page].copy() for page in b.pages] for b in write.blocks]
        pairs = zip(write.keys, copies, strict=True)
        stored = dict(itertools.compress(pairs, self.engine.confirm_write(write)))
        self.tiers[write.tier] |= stored
        self.used += write.used
        self.engine.tier_changed(write.tier, map(short_key, stored))
        self.engine.write_ended(write)

    def cached(self, leg, item):
        """The leg's cached tokens. It must have given the right answer."""
        assert [token.id for token in self.tokens[leg]] == right_answer(item)
        return self.tokens[leg][0].counts.cached

    def serve(self, item):
        leg = self.start(item)
        self.run()
        assert self.pinned == 0
        return self.cached(leg, item)

    @property
    def pinned(self):
        return self.engine.load().pages.pinned


def disk_with(model, *items):
    worker = TieredWorker(model)
    for item in items:
        worker.serve(item)
    return worker.tiers["disk"]


def restarted(model, item, **options):
    return TieredWorker(model, disk=disk_with(model, item), **options)


def next_turn(item):
    return replace(item, prompt=(*item.prompt, *right_answer(item), *range(20)))


@every_model
def test_a_new_worker_resumes_at_the_end_of_a_prompt_or_an_answer(model):
    item = sequence(300, 100)
    disk = disk_with(model, item)
    assert TieredWorker(model, disk=disk.copy()).serve(item) == 288
    worker = TieredWorker(model, disk=disk.copy())
    assert worker.serve(next_turn(item)) == 384
    assert worker.engine.load().tiers[0].read_tokens == 384
    assert TieredWorker(model, disk=disk).serve(replace(item, scope=Scope(salt=b"s"))) == 0


@pytest.mark.parametrize(("model", "more"), [("hybrid", 1), ("windowed", 1), ("plain", 0)])
def test_a_long_answer_adds_only_its_full_attention_and_one_place_to_resume(model, more):
    short, long = (len(disk_with(model, sequence(100, length))) for length in (2, 2 + 20 * 32))
    assert long - short == 20 + more


def test_a_prompt_is_written_in_a_few_batches_and_by_its_first_token():
    worker = TieredWorker(tokens=2048)
    leg, sizes = worker.start(sequence(1500, 50)), set()
    while not worker.tokens[leg]:
        worker.step()
        sizes.add(len(worker.tiers["disk"]))
    assert sorted(sizes) == [0, 21, 42, 1500 // 32]


@every_model
def test_only_what_memory_lacks_is_read(model):
    item = sequence(500)
    worker = restarted(model, item)
    worker.serve(sequence(200))
    assert worker.serve(item) == 480
    pages = [page for page, block in worker.reads[-1].targets if block.part == 0]
    assert pages == [*range(6 if worker.shape.has_full_attention else 13, 15)]


@pytest.mark.parametrize("model", ["windowed", "hybrid"])
def test_a_prompt_leaves_a_place_to_resume_where_it_parts_from_the_tier(model):
    a, b, c = (replace(sequence(1), prompt=(*range(97), *[n] * 200)) for n in (1, 2, 3))
    disk = disk_with(model, a)
    assert TieredWorker(model, disk=disk).serve(b) < 96
    assert TieredWorker(model, disk=disk).serve(c) == 96


@every_model
def test_the_faster_tier_is_read_first_and_gets_what_the_slower_had(model):
    item = sequence(500)
    host, disk = disk_with(model, sequence(200)), disk_with(model, item)
    worker = TieredWorker(model, host=host, disk=disk)
    assert worker.serve(item) == 480
    assert [(r.tier, r.selection.tokens) for r in worker.reads] == [("host", 192), ("disk", 480)]
    assert TieredWorker(model, host=host).serve(item) == 480


@every_model
def test_a_prompts_choices_read_it_once(model):
    items = [sequence(300, choice=choice) for choice in range(4)]
    worker = restarted(model, items[0], tokens=2048)
    worker.holds = (TierRead,)
    legs, other = list(map(worker.start, items)), worker.start(sequence(900, start=1))
    worker.run()
    assert worker.cached(other, sequence(900, start=1)) == 0
    worker.read(worker.held.pop())
    worker.run()
    assert (list(map(worker.cached, legs, items)), len(worker.reads)) == ([288] * 4, 1)


def test_a_prompt_whose_logprobs_are_wanted_is_computed():
    worker = restarted("plain", sequence(100))
    assert (worker.serve(sequence(100, prompt_logprobs=1)), worker.reads) == (0, [])


@pytest.mark.parametrize("model", ["plain", "hybrid", "hybrid with windows"])
def test_a_preempted_sequence_reads_its_own_work_back(model):
    items = [sequence(100, 300, start=start) for start in range(3)]
    worker = TieredWorker(model, tokens=512)
    legs = list(map(worker.start, items))
    worker.run()
    assert list(map(worker.cached, legs, items)) == [0, 0, 0]
    assert {t.counts.cached for leg in legs for t in worker.tokens[leg] if t.counts} == {0}
    assert worker.engine.load().preemptions
    assert worker.engine.load().tiers[0].read_tokens


@every_model
def test_a_missing_block_is_computed_and_written_again(model):
    worker = restarted(model, item := sequence(300))
    worker.holds = (TierRead,)
    leg = worker.start(item)
    worker.run()
    [read] = worker.held
    del worker.tiers["disk"][read.keys[1]]
    worker.read(read)
    worker.run()
    assert worker.cached(leg, item) == (32 if model == "plain" else 0)
    assert TieredWorker(model, **worker.tiers).serve(item) == 288


@every_model
def test_a_hung_read_is_computed_in_time_and_keeps_no_pages(model):
    worker = restarted(model, item := sequence(300))
    worker.holds = (TierRead,)
    leg = worker.start(item)
    worker.run()
    for now, is_served in [(0, False), (0.4, False), (0.7, True)]:
        worker.engine.expire(now)
        worker.run()
        assert bool(worker.tokens[leg]) == is_served
    assert (worker.cached(leg, item), worker.pinned) == (0, 0)
    assert not worker.engine.may_fill(worker.held[0])


def test_a_long_read_is_given_up_soon_if_nothing_arrives():
    worker = TieredWorker(tokens=4096)
    worker.serve(item := sequence(4000))
    worker = TieredWorker(tokens=4096, **worker.tiers)
    worker.holds = (TierRead,)
    worker.start(item)
    worker.run()
    [read] = worker.held
    worker.engine.expire(0)
    worker.engine.expire(5)
    assert read.deadline > 10
    assert not worker.engine.may_fill(read)


def test_a_cancelled_read_keeps_its_pages_only_while_it_writes_to_them():
    for is_filling in (False, True):
        worker = restarted("plain", item := sequence(300))
        worker.holds = (TierRead,)
        leg = worker.start(item)
        worker.run()
        [read] = worker.held
        assert not is_filling or worker.engine.may_fill(read)
        worker.engine.handle(m.Cancel(leg), 0)
        assert worker.pinned == 9 * is_filling
        if is_filling:
            worker.engine.fetched(read, 1)
        assert (worker.pinned, worker.engine.may_fill(read)) == (0, False)
        worker.engine.fetch_ended(read)
        worker.engine.audit()


def test_reads_stop_while_several_hang_even_if_their_requests_were_cancelled():
    worker = restarted("plain", item := sequence(300))
    worker.holds = (TierRead,)
    for now in range(0, 10_000, 1000):
        leg = worker.start(replace(item, sampling=replace(item.sampling, max_tokens=1)))
        worker.run()
        worker.engine.handle(m.Cancel(leg), now)
        for later in (0, 1, 999):
            worker.engine.expire(now + later)
    assert len(worker.held) == 4


def test_a_slow_tier_is_left_alone_and_later_tried_again():
    items = [sequence(300, start=start) for start in range(3)]
    worker = TieredWorker(disk=disk_with("plain", *items))
    worker.engine.expire(0)
    worker.holds = (TierRead,)
    worker.start(items[0])
    worker.run()
    worker.read(worker.held.pop(), seconds=200)
    worker.holds = ()
    assert worker.serve(items[1]) == 0
    worker.engine.expire(120)
    assert worker.serve(items[2]) == 288


@every_model
def test_a_hung_write_keeps_no_pages_and_stores_none_that_were_reused(model):
    worker = TieredWorker(model, tokens=512)
    worker.holds = (TierWrite,)
    for start in reversed(range(3, 19)):
        worker.serve(sequence(300, start=start))
    [write] = worker.held
    assert write.keys
    assert not any(worker.engine.confirm_write(write))
    worker.holds = ()
    worker.write(write)
    worker.run()
    assert TieredWorker(model, **worker.tiers).serve(sequence(300, start=3)) == 288


@every_model
@pytest.mark.parametrize("lag", [1, 2])
def test_conversations_in_a_crowded_pool_all_resume(model, lag):
    """Each write waits for `lag` steps, which take their pages from the prefix cache."""
    worker = TieredWorker(model)
    worker.holds = (TierWrite,)
    items = [sequence(200 + 7 * number, 40, start=3 * number + 1) for number in range(12)]
    for item in items:
        worker.start(item)
    while any([worker.step() for _ in range(lag)]) or worker.held:  # noqa: C419
        if worker.held:
            worker.write(worker.held.pop())
    worker.holds = ()
    legs = {worker.start(turn := next_turn(item)): (item, turn) for item in items}
    worker.run()
    for leg, (item, turn) in legs.items():
        assert worker.cached(leg, turn) >= (len(item.prompt) - 8) // 32 * 32


@every_model
def test_a_worker_that_stops_saves_its_unfinished_answers(model):
    worker = TieredWorker(model)
    leg = worker.start(item := sequence(40, 100))
    while len(worker.tokens[leg]) < 70:
        worker.step()
    worker.engine.save_sequences()
    worker.act()
    assert TieredWorker(model, **worker.tiers).serve(next_turn(item)) == 96


@every_model
def test_a_hit_in_memory_counts_as_a_use_of_the_tier(model):
    worker = restarted(model, item := sequence(300))
    worker.serve(item)
    worker.used.clear()
    assert worker.serve(item) == 288
    [read] = worker.reads
    assert set(read.keys) <= set(worker.used)
    assert worker.used[-1] == read.keys[0]  # the rest is of no use without it


@every_model
def test_nothing_from_before_a_reset_is_read_or_written_after_it(model):
    worker = restarted(model, item := sequence(300))
    worker.holds = (TierRead, TierWrite, ClearTier)
    worker.start(sequence(200, 100, start=1))
    leg = worker.start(item)
    while len(worker.held) < 2:
        worker.step()
    worker.engine.direct(m.ClearCache())
    worker.engine.tier_changed("disk", map(short_key, worker.tiers["disk"]))  # a scan that is late
    worker.run()
    assert worker.cached(leg, item) == 0
    read, write, _ = sorted(worker.held, key=lambda work: worker.holds.index(type(work)))
    assert not worker.engine.may_fill(read)
    assert not any(worker.engine.confirm_write(write))
    assert (worker.news[-1].is_whole, worker.news[-1].stored) == (True, [])
    worker.holds = ()
    worker.tiers["disk"].clear()
    worker.write(write)
    worker.engine.tier_cleared("disk")
    worker.serve(sequence(100, start=2))
    assert TieredWorker(model, **worker.tiers).serve(sequence(100, start=2)) == 96
    assert TieredWorker(model, **worker.tiers).serve(sequence(200, start=1)) == 0


def start_taker(worker, item, *, is_mixed=False):
    source = m.Source(Endpoint("tcp", "b", "b"), LegId("f", -1, 1), is_mixed=is_mixed)
    leg = worker.start(item, source=source)
    worker.run()
    return leg, worker.held.pop()


@every_model
def test_a_taker_whose_pull_fails_reads_the_tier(model):
    worker = restarted(model, item := sequence(300))
    leg, fetch = start_taker(worker, item)
    assert not worker.reads
    worker.engine.fetch_ended(fetch)
    worker.run()
    assert worker.cached(leg, item) == 288


@every_model
@pytest.mark.parametrize("is_mixed", [False, True])
def test_kv_of_another_arithmetic_class_is_not_saved_nor_what_is_built_on_it(model, is_mixed):
    item = sequence(289, 100)
    worker, holder = TieredWorker(model), disk_with(model, item)
    leg, fetch = start_taker(worker, item, is_mixed=is_mixed)
    for page, block in fetch.targets:
        values = holder[part_key(fetch.seq.key(page), block.part)]
        for number, each in zip(block.pages, values, strict=True):
            worker.fake.memory[number] = each.copy()
    worker.engine.fetched(fetch, len(fetch.pages))
    worker.engine.fetch_ended(fetch)
    worker.run()
    assert worker.cached(leg, item) == 0
    assert worker.serve(next_turn(item)) == 384
    assert bool(worker.tiers["disk"]) != is_mixed


def test_the_router_is_told_each_change_once_and_everything_if_it_asks():
    worker = TieredWorker()
    worker.engine.tier_changed("disk", [1, 2])
    worker.engine.tier_changed("disk", [2, 3], [1, 9])
    worker.act()
    worker.engine.direct(m.AskCache())
    worker.act()
    worker.engine.tier_changed("disk", [4], is_whole=True)
    worker.act()
    told = [(sorted(each.stored), each.removed, each.is_whole) for each in worker.news]
    assert told[:3] == [([1, 2], [], False), ([3], [1], False), ([2, 3], [], True)]
    assert told[3:] == [([], [], True), ([4], [], False)]
