"""Windows and recurrent state: what is pinned, what is cached, and what is moved or recomputed."""

import pytest
from msgspec.structs import replace

from baton.backends.batch import StepOutput
from baton.engine.engine import Engine
from baton.protocol.cache_shape import CacheShape
from baton.protocol.media import Span, Stretch
from baton.protocol.messages import Refused, Run
from baton.protocol.model import Fingerprint, attention_groups
from baton.protocol.page_layout import head_bytes, page_layout
from baton.protocol.pages import short_keys
from baton.protocol.sequence import Grammar, LegId, Scope
from baton.protocol.workers import Limits
from tests.support.rules import CheckedSimulation
from tests.support.simulation import (
    COSTS,
    MODELS,
    FakeWorker,
    right_answer,
    sequence,
    served,
    with_media,
)

LEG = LegId("f", 0, 1)
OTHERS = [name for name in MODELS if name != "plain"]
HYBRIDS = [name for name in MODELS if "hybrid" in name]


def cluster(model, *roles, tokens=2048, **options):
    config = MODELS[model]
    pages = CacheShape(config).pool_pages(tokens)
    workers = [
        FakeWorker(name, role, pages, config=config, **options)
        for name, role in zip("ab", roles or ["both"], strict=False)
    ]
    return CheckedSimulation(*workers, config=config), *workers


def with_prompt(*tokens, max_tokens=2):
    return replace(sequence(1, max_tokens), prompt=tokens)


def cached(simulation, item):
    return served(simulation, item).legs[0].counts.cached


@pytest.mark.parametrize(
    ("layers", "period", "window", "kv_heads", "head_dim"),
    [
        pytest.param(26, 6, 512, 1, 256, id="Gemma 3 1B"),
        pytest.param(34, 6, 1024, 4, 256, id="Gemma 3 4B"),
        pytest.param(48, 6, 1024, 8, 256, id="Gemma 3 12B"),
        pytest.param(62, 6, 1024, 16, 128, id="Gemma 3 27B"),
        pytest.param(24, 2, 128, 8, 64, id="gpt-oss-20b"),
        pytest.param(36, 2, 128, 8, 64, id="gpt-oss-120b"),
    ],
)
def test_a_long_context_pins_little_more_than_its_layers_need(
    layers, period, window, kv_heads, head_dim
):
    windows = [window if (layer + 1) % period else 0 for layer in range(layers)]
    sizes = {"kv_heads": kv_heads, "head_dim": head_dim, "cache": attention_groups(windows)}
    config = replace(MODELS["plain"], layers=layers, **sizes)
    limits = Limits(CacheShape(config).pool_pages(16_000), 256, 8)
    engine = Engine(Fingerprint("w", config), limits, COSTS)
    engine.handle(Run(LEG, sequence(8000, 40)), 0)
    pinned = {False: [], True: []}  # by whether the step decodes
    while plan := engine.plan():
        [chunk] = plan.values()
        pinned[chunk.position >= 8000].append(engine.load().pages.pinned)
        engine.record(plan, [StepOutput((0,) if chunk.sample else ())], 0)
    token_bytes = 2 * kv_heads * head_dim * 2
    needed = sum(each or 8000 for each in windows) * token_bytes / page_layout(config).page_bytes
    assert needed <= min(pinned[True]) <= max(pinned[True]) < 1.1 * needed
    assert max(pinned[False]) < 1.25 * needed  # a prompt has a step's pages too
    engine.audit()


def test_if_one_group_must_waste_part_of_its_pages_the_other_still_fills_its_own():
    """Gemma 4 26B-A4B's shapes. A page that fits its full layers would waste more in windows."""
    full, sliding = attention_groups([1024 if (layer + 1) % 6 else 0 for layer in range(30)])
    cache = replace(full, kv_heads=2, head_dim=512), replace(sliding, kv_heads=8, head_dim=256)
    config = replace(MODELS["plain"], layers=30, cache=cache)
    assert page_layout(config).page_bytes == 2 * 8 * head_bytes(256, config.kv_type)
    assert [group.width for group in CacheShape(config).groups] == [3, 25]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("overlaps", [False, True])
def test_the_longest_sequence_runs_in_the_least_pool_and_a_longer_one_is_refused(model, overlaps):
    config = MODELS[model]
    pages = (shape := CacheShape(config)).most_pages(320)
    assert (pages < shape.pool_pages(320)) == shape.has_windows
    worker = FakeWorker("a", "both", pages, config=config, overlaps=overlaps)
    simulation = CheckedSimulation(worker, config=config)
    for grammar in (None, Grammar("", ())):
        served(simulation, sequence(280, 41, grammar=grammar))
    assert worker.engine.load().preemptions == 0
    if shape.has_full_attention:
        worker.engine.handle(Run(LEG, sequence(280, 42)), 0)
        assert worker.engine.take_actions() == [
            Refused(LEG, "it needs KV for 321 tokens, and this worker has 320")
        ]


@pytest.mark.parametrize("model", OTHERS)
@pytest.mark.parametrize("roles", [["both"], ["prefill", "decode"]], ids=["alone", "split"])
@pytest.mark.parametrize("length", [192, 217])
def test_a_second_turn_recomputes_at_most_a_page_of_the_first_prompt(model, roles, length):
    simulation, *_ = cluster(model, *roles)
    first = sequence(length, 70)
    served(simulation, first)
    without_answer = served(simulation, with_prompt(*first.prompt, 99, 99)).legs[0]
    assert without_answer.counts.computed_prompt <= 2 + 32
    with_answer = served(simulation, with_prompt(*first.prompt, *right_answer(first), 1)).legs[0]
    assert with_answer.cached_tokens == 256


@pytest.mark.parametrize("model", OTHERS)
def test_a_second_turn_may_drop_the_last_tokens_of_the_first_prompt(model):
    simulation, _ = cluster(model)
    served(simulation, first := sequence(194))
    assert cached(simulation, with_prompt(*first.prompt[:-4], *[99] * 9)) == 160


@pytest.mark.parametrize("model", ["windowed", "hybrid"])
def test_a_system_prompt_keeps_hitting_in_a_full_cache(model):
    simulation, worker = cluster(model, tokens=640)
    system = sequence(170).prompt
    hits = [cached(simulation, with_prompt(*system, *[user] * 150)) for user in range(6)]
    assert hits[2:] == [160] * 4
    assert worker.engine._cache.pool._untouched == worker.info.limits.pages


def test_pages_behind_a_window_are_evicted_before_another_conversation():
    simulation, _ = cluster("windowed", tokens=400)
    served(simulation, first := sequence(100, 2))
    served(simulation, sequence(500, 2, start=1))
    assert cached(simulation, first) == 96


def test_an_answer_leaves_only_its_last_snapshot_besides_the_regular_ones():
    simulation, worker = cluster("hybrid")
    served(simulation, sequence(10, 230))
    kv, snapshots = 7, [64, 128, 192, 224]
    assert worker.engine.load().pages.cached == kv + 2 * len(snapshots)


@pytest.mark.parametrize(("model", "pages"), [("windowed", 32 + 2 * 2), ("hybrid", 32 + 2)])
def test_a_hand_off_moves_only_what_is_needed_and_recomputes_nothing(model, pages):
    simulation, a, b = cluster(model, "prefill", "decode")
    seq = simulation.submit(sequence(1000, 8))
    assert simulation.run(lambda: simulation.pages_moved >= 10)
    assert not seq.output
    simulation.finish()
    assert (simulation.pages_moved, a.rows, b.rows) == (pages, 1000, 7)


@pytest.mark.parametrize("model", OTHERS)
@pytest.mark.parametrize("length", [1, 32, 125])
def test_a_drain_recomputes_nothing(model, length):
    simulation, a, b = cluster(model, "both", "both")
    seq = simulation.submit(sequence(length, 90))
    simulation.run(lambda: len(seq.output) >= 2)
    simulation.router.drain(seq.holder.worker.info.id, 0)
    simulation.finish()
    assert [bool(leg.tokens) for leg in seq.legs] == [True, True]
    assert a.rows + b.rows == length + 89


@pytest.mark.parametrize("model", OTHERS)
@pytest.mark.parametrize("roles", [["both"], ["prefill", "decode"]], ids=["alone", "split"])
def test_other_choices_compute_at_most_the_last_page(model, roles):
    simulation, *workers = cluster(model, *roles)
    items = [replace(sequence(220, 4, choice=choice), request="r") for choice in range(3)]
    simulation.submit_choices(items)
    simulation.finish()
    assert sum(worker.rows for worker in workers) <= 220 + 2 * 28 + 3 * 3


@pytest.mark.parametrize("model", HYBRIDS)
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_late_mask_discards_the_state_of_its_step(model, overlaps):
    simulation, worker = cluster(model, overlaps=overlaps)
    simulation.submit(sequence(60, 6, grammar=Grammar("", ()), prompt_logprobs=0))
    for _ in range(6):
        simulation.run(frozen=[(simulation.mask, worker)])
        simulation.mask(worker)
    simulation.finish()
    assert simulation.seen["late mask"] + simulation.seen["late mask, planned ahead"] == 6
    assert worker.rows == 60 + 28 + 2 * 5


@pytest.mark.parametrize("model", OTHERS)
def test_preempted_sequences_give_the_same_answers(model):
    simulation, worker = cluster(model, tokens=224)
    for start in range(4):
        simulation.submit(sequence(20, 120, start=start))
    simulation.finish()
    assert worker.engine.load().preemptions > 0


@pytest.mark.parametrize("model", OTHERS)
def test_the_router_predicts_the_hits_that_a_worker_then_has(model):
    simulation, _ = cluster(model, tokens=704)
    [state], index = simulation.router.workers.values(), simulation.router._policy.index
    found = []
    for shared, own in [(300, 9), (250, 60), (100, 200), (299, 5), (250, 40), (40, 260), (300, 9)]:
        item = with_prompt(*sequence(shared).prompt, *[len(found)] * own)
        keys = short_keys(state.fingerprint, Scope(), item.prompt[:-1])
        predicted = max(index.find(keys, state.shape), default=(0, 0))[0]
        found.append(cached(simulation, item))
        assert found[-1] == predicted
    assert any(found)


def test_a_second_question_needs_no_embeddings_though_the_window_has_moved():
    simulation, worker = cluster("windowed")
    item = with_media(sequence(200, 2), (0, 3, 70))
    served(simulation, item)
    assert cached(simulation, replace(item, prompt=(*item.prompt[:74], 99, 99))) == 74
    assert worker.rows_encoded == 70


def test_a_span_whose_rows_see_each_other_is_never_cut():
    simulation, worker = cluster("windowed", step_tokens=16)
    spans = (Span(10, Stretch(100), bytes(32), 0, 100),)
    chunks = []

    def note_chunks():
        new = [(chunk.position, len(chunk.tokens)) for chunk in worker.plan.values()]
        chunks.extend(each for each in new if each not in chunks)

    for length in (115, 110):  # the second is cached as far as a page's end inside the span
        simulation.submit(replace(sequence(length, 1), media=spans))
        simulation.run(note_chunks)
    simulation.finish()
    assert chunks == [(0, 10), (10, 100), (110, 5), (96, 14)]
