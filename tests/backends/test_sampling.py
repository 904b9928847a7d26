import numpy as np
import pytest

from baton.protocol.sequence import Sampling
from tests.support.models import load, write_model


@pytest.fixture
def draw(isa, tmp_path):
    backend = load(write_model(tmp_path), tmp_path)

    def draw(logits, count=1, **fields):
        sampling = Sampling(1, **{"vocab": len(logits)} | fields)
        rows = np.tile(np.array(logits, np.float32), (count, 1))
        return backend.sample(rows, [(sampling, position) for position in range(count)])

    return draw


def tokens(samples):
    return [sample.token for sample in samples]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (0.5, 0, 1), (2, 7, 1), (1, 0, 0.6), (1.5, 40, 0.8)],
)
def test_draws_follow_the_distribution(draw, temperature, top_k, top_p):
    logits = np.random.default_rng(1).normal(0, 2, 601).round(1)  # with ties
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp(logits[order] / temperature)
    kept = np.cumsum(weights) - weights < top_p * weights.sum()
    expected = np.zeros(601)
    expected[order[kept]] = weights[kept] / weights[kept].sum() * 20000

    drawn = draw(logits, 20000, temperature=temperature, top_k=top_k, top_p=top_p, seed=3)
    counts = np.bincount(tokens(drawn), minlength=601)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) < 5 * np.sqrt(expected) + 2).all()


@pytest.mark.parametrize(
    "fields",
    [{}, {"temperature": 1e-40}, {"temperature": 2, "top_k": 1}, {"temperature": 1, "top_p": 0}],
)
def test_every_way_to_be_greedy_takes_the_lower_of_equal_ids(draw, fields):
    assert set(tokens(draw([0, 1, 5, 5, 2] * 9, 50, **fields))) == {2}


def test_ids_beyond_the_vocabulary_are_never_chosen(draw):
    assert set(tokens(draw([0, 0, 0, 50], 100, vocab=3, temperature=1))) == {0, 1, 2}


def test_a_draw_depends_on_its_seed_and_choice(draw):
    def run(**fields):
        return tokens(draw([0] * 500, 20, temperature=1, **fields))

    assert run(seed=1) == run(seed=1)
    assert run(seed=2) != run(seed=1) != run(seed=1, choice=1)


def test_logprobs_are_those_of_the_raw_logits(draw):
    logits = np.random.default_rng(2).normal(0, 30, 1003).astype(np.float32)
    expected = logits - np.logaddexp.reduce(logits.astype(float))
    [sample] = draw(logits, temperature=2, top_k=5, logprobs=20)
    assert sample.logprobs.chosen == pytest.approx(expected[sample.token], abs=1e-5)
    assert sample.logprobs.top == [
        (token, pytest.approx(expected[token], abs=1e-5)) for token in np.argsort(-logits)[:20]
    ]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_still_give_a_valid_id(draw, bad):
    for logits in ([bad] * 40, [1, bad] * 20):
        for fields in ({}, {"temperature": 1, "top_k": 3, "top_p": 0.5, "logprobs": 2}):
            assert all(0 <= token < 40 for token in tokens(draw(logits, 10, **fields)))
