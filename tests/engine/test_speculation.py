"""Where drafts come from, and how many of them a step gets. All timings here are made up."""

import random

import pytest
from msgspec.structs import replace

from baton.engine.costs import Timing
from baton.engine.speculation.drafts import MAX_DRAFT, Draft, Drafts
from baton.engine.speculation.matching import TextMatch
from baton.engine.speculation.row_costs import RowCosts
from baton.protocol.messages import Run, Token
from baton.protocol.sequence import LegId
from tests.support.simulation import COSTS, VOCAB, FakeWorker, Simulation, right_answer, sequence

FILE = list(range(1000, 1060))
QUESTION = [1, 2, 3]


def bound_by_memory(rows):
    return 0.01 + 0.0002 * rows


def bound_by_arithmetic(rows):
    return 0.01 * rows


def steps_to_write(drafter, prompt, answer):
    """How many steps the answer takes, if every draft is checked whole."""
    tokens, whole, steps = prompt + answer[:1], prompt + answer, 1
    while len(tokens) < len(whole):
        draft = drafter.draft(tokens)
        for token in draft.tokens if draft else ():
            if [token] != whole[len(tokens) : len(tokens) + 1]:
                break
            tokens.append(token)
        tokens += whole[len(tokens) : len(tokens) + 1]
        steps += 1
    return steps


class Loop:
    """One engine and no router. `source` gives drafts from the rest of a sequence's answer."""

    def __init__(self, *items, source=None, seconds=bound_by_memory, **limits):
        self.worker = FakeWorker("w", "both", speculates=True, **limits)
        self.engine, self._source, self._seconds = self.worker.engine, source, seconds
        self.drafts = []  # for each step, those of each sequence by its number
        self._answers = []
        self.run(*items)

    def run(self, *items):
        worker, simulation = self.worker, Simulation()
        for item in items:
            self.engine.handle(Run(LegId("f", len(self._answers), 1), item), 0)
            self._answers.append(right_answer(item))
        while self._offer() or simulation.step(worker):
            if plan := worker.plan:
                self.drafts.append({seq.leg.sequence: list(c.drafts) for seq, c in plan.items()})
                rows = sum(len(chunk.tokens) for chunk in plan.values())
                self.engine.timed(Timing(list(plan.values()), 1, self._seconds(rows)), 1)
                simulation.step(worker)
        tokens = [each for each in worker.outbox if isinstance(each, Token)]
        for number, answer in enumerate(self._answers):
            assert [token.id for token in tokens if token.leg.sequence == number] == answer

    def counts(self, number=0):
        return [len(step[number]) for step in self.drafts if number in step]

    def _offer(self):
        for seq in self.engine._scheduler.running if self._source else ():
            rest = self._answers[seq.leg.sequence][len(seq.tokens) - seq.prompt_length :]
            tokens = self._source(rest[:MAX_DRAFT], seq.leg.sequence)
            self.engine.drafted(seq, Draft("model", len(seq.tokens), tokens, [0.9] * len(tokens)))


def right(rest, _):
    return rest


def wrong(rest, _):
    return [(token + 1) % VOCAB for token in rest]


@pytest.mark.parametrize(
    "edited",
    [
        [*FILE[:30], 7, *FILE[31:]],
        [*FILE[:30], 7, 8, 9, *FILE[30:]],
        [*FILE[:30], *FILE[40:]],
        [7, *FILE],
    ],
    ids=["changed", "inserted", "deleted", "prefaced"],
)
@pytest.mark.parametrize("source", ["text", "prediction"])
def test_a_copy_is_followed_again_after_an_edit(source, edited):
    prompt = FILE + QUESTION if source == "text" else QUESTION
    drafter = TextMatch() if source == "text" else TextMatch(FILE, len(prompt))
    assert steps_to_write(drafter, prompt, edited) <= 9


def test_after_an_edit_a_copy_goes_on_from_the_nearest_of_like_lines():
    lines = [token for line in range(100, 160) for token in (5, line, line + 100)]
    drafter, tokens = TextMatch(lines, 1), [1, *lines[:62]]
    drafter.draft(tokens)
    assert drafter.draft([*tokens, 7, 5]).tokens[:2] == [121, 221]


@pytest.mark.parametrize("written", [0, 1, 20])
def test_a_prediction_is_trusted_from_the_start_whenever_it_is_first_asked(written):
    """With overlap that is before the first token, and after a hand-off it is much later."""
    draft = TextMatch(FILE, len(QUESTION)).draft(QUESTION + FILE[:written])
    assert draft.tokens == FILE[written : written + MAX_DRAFT]
    assert min(draft.priors) > 0.9


def test_a_text_that_repeats_nothing_has_no_draft():
    assert TextMatch().draft(FILE) is None


def test_the_source_that_has_been_right_is_preferred_to_one_that_claims_to_be():
    drafts, tokens = Drafts(), [0]
    for token in range(1, 10):
        drafts.offer(Draft("text", token, [token], [0.5]))
        drafts.offer(Draft("model", token, [0], [0.9]))
        best, _ = drafts.best(tokens)
        drafts.learn(token, token)
        tokens.append(token)
    assert best.source == "text"


def test_a_draft_that_is_out_of_date_is_not_used():
    drafts = Drafts()
    drafts.offer(Draft("model", 2, [7, 8], [0.9, 0.9]))
    assert drafts.best([1, 2, 3]) is None


def test_right_drafts_save_most_steps():
    assert len(Loop(sequence(10, 200), source=right).drafts) < 25


def test_a_prediction_is_counted_apart():
    item = sequence(10, 40)
    loop = Loop(replace(item, prediction=tuple(right_answer(item))))
    counts = [each.counts for each in loop.worker.outbox if isinstance(each, Token) and each.counts]
    assert counts[-1].predicted == counts[-1].accepted_predicted == 40 - len(loop.drafts) > 30


@pytest.mark.parametrize("streams", [1, 6])
def test_none_are_drafted_when_a_step_is_bound_by_arithmetic(streams):
    items = [sequence(5, 300, start=start) for start in range(streams)]
    loop = Loop(*items, source=right, seconds=bound_by_arithmetic, pages=80)
    assert not any(loop.counts()[-100:])


def test_a_step_with_drafts_keeps_to_the_gap_target():
    free, bound = (
        Loop(sequence(5, 400), source=right, seconds=lambda rows: 0.01 + 0.002 * rows, gap=gap)
        for gap in (None, 0.021)
    )
    assert max(free.counts()) == MAX_DRAFT
    assert max(bound.counts()[-50:]) == 4


def test_a_source_that_is_wrong_stops_getting_rows_and_others_keep_theirs():
    def source(rest, number):
        return (wrong, right)[number](rest, number)

    items = sequence(5, 200), sequence(5, 1500, start=1)
    loop = Loop(*items, source=source, seconds=lambda rows: 0.01 + 0.002 * rows)
    assert loop.counts(0)[1] > 0
    assert not any(loop.counts(0)[40:80])
    assert min(loop.counts(1)[40:80]) > 4


def test_a_source_that_becomes_right_gets_rows_again():
    calls = iter(range(10_000))

    def source(rest, number):
        return (wrong if next(calls) < 100 else right)(rest, number)

    loop = Loop(sequence(5, 400), source=source, seconds=lambda rows: 0.01 + 0.002 * rows)
    assert min(loop.counts()[-6:-1]) > 4


@pytest.mark.parametrize("slow_step", [1, 2, 3, 10])
def test_one_slow_step_does_not_switch_drafts_off(slow_step):
    steps = iter(range(10_000))

    def seconds(rows):
        return bound_by_memory(rows) * (100 if next(steps) == slow_step else 1)

    assert len(Loop(sequence(5, 400), source=right, seconds=seconds).drafts) < 40


@pytest.mark.parametrize("sizes", [[1], [1, 2, 3]], ids=str)
def test_a_noisy_host_does_not_make_an_unused_size_look_slow(sizes):
    rng, costs = random.Random(0), RowCosts(COSTS)
    for rows in [*sizes, 8] * 5:
        costs.measured(rows, bound_by_memory(rows))
    for rows in rng.choices(sizes, k=400):
        delay = 3 if rng.random() < 0.05 else 1
        costs.measured(rows, bound_by_memory(rows) * delay * rng.uniform(0.98, 1.02))
    ratio = bound_by_memory(8) / bound_by_memory(1)
    assert costs.seconds(8) / costs.seconds(1) == pytest.approx(ratio, rel=0.15)


@pytest.mark.parametrize("slowdown", [2, 10])
def test_unused_sizes_follow_a_host_that_slows_down(slowdown):
    costs = RowCosts(COSTS)
    for rows in [8, 1] * 5 + [1] * 5:
        costs.measured(rows, bound_by_memory(rows))
    for _ in range(20):
        costs.measured(1, slowdown * bound_by_memory(1))
    assert costs.seconds(8) == pytest.approx(slowdown * bound_by_memory(8))


def test_one_users_text_never_appears_in_anothers_drafts():
    """The first user's prompt and prediction hold the very answer that the second will get."""
    second = replace(sequence(5, 40), user="b")
    secret = (*second.prompt, *right_answer(second))
    first = replace(sequence(1, 60), prompt=secret, prediction=secret, user="a")
    together, after = Loop(first, second), Loop(first)
    after.run(second)
    text = bytes(secret)
    for loop in (together, after):
        assert any(loop.counts(0))
        written = len(second.prompt)
        for drafts in (step[1] for step in loop.drafts if 1 in step):
            assert bytes(drafts) in text[:written]
            rest = text[written:]
            written += 1 + next((i for i, d in enumerate(drafts) if d != rest[i]), len(drafts))
