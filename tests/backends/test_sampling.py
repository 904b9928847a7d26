from functools import partial

import numpy as np
import pytest
import torch

from baton._native import Machine, supported_isas
from baton.backends.batch import Chunk
from baton.backends.outputs import at_once
from baton.backends.torch import sampling as on_device
from baton.protocol.sequence import Grammar, Sampling
from tests.gpu.sampling_cases import requests_for
from tests.support.steps import collect, sample_after


@pytest.fixture(params=supported_isas())
def draw(request):
    sample = Machine(request.param, 2).sample

    def draw(logits, count=1, prompt=(), output=(), allowed=None, **fields):
        """Draws at `count` positions, or at the one after `prompt` and `output`."""
        masks = {}
        if allowed is not None:
            bits = np.packbits(np.isin(range(len(logits)), allowed), bitorder="little").tobytes()
            masks, fields["grammar"] = dict.fromkeys(range(count), bits), Grammar("", ())
        sampling = Sampling(1, **{"vocab": len(logits)} | fields)
        rows = np.tile(np.array(logits, np.float32), (count, 1))
        histories = [[*prompt, *output]] if prompt else map(range, range(count))
        chunks = [
            Chunk([], 0, [], sample_after(sampling, tokens, len(prompt))) for tokens in histories
        ]
        return collect(at_once(partial(sample, rows)), chunks, rows, masks)

    return draw


def tokens(samples):
    return [sample.tokens[0] for sample in samples]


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
    assert sample.logprobs[0].chosen == pytest.approx(expected[sample.tokens[0]], abs=1e-5)
    assert sample.logprobs[0].top == [
        (token, pytest.approx(expected[token], abs=1e-5)) for token in np.argsort(-logits)[:20]
    ]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_still_give_a_valid_id(draw, bad):
    for logits in ([bad] * 40, [1, bad] * 20):
        for fields in ({}, {"temperature": 1, "top_k": 3, "top_p": 0.5, "logprobs": 2}):
            assert all(0 <= token < 40 for token in tokens(draw(logits, 10, **fields)))


def test_min_p_drops_what_is_unlikely_beside_the_best_after_temperature(draw):
    logits = np.log([8, 4, 2, 1])
    assert set(tokens(draw(logits, 300, temperature=1, min_p=0.3))) == {0, 1}
    assert set(tokens(draw(logits, 300, temperature=2, min_p=0.4))) == {0, 1, 2}
    assert set(tokens(draw(logits, 300, temperature=1, min_p=1))) == {0}


@pytest.mark.parametrize("seed", range(30))
def test_bias_and_penalties_follow_their_formulas(draw, seed):
    rng = np.random.default_rng(seed)
    logits, (prompt, output) = rng.normal(0, 2, 12), rng.integers(12, size=(2, 9)).tolist()
    repetition, (frequency, presence, bias) = rng.uniform(0.5, 2), rng.uniform(-2, 2, 3)
    expected = logits + bias * (np.arange(12) == 3)
    seen, counts = np.isin(range(12), prompt + output), np.bincount(output, minlength=12)
    expected[seen] *= repetition ** -np.sign(expected[seen])
    expected -= frequency * counts + presence * (counts > 0)
    [outcome] = draw(
        logits,
        prompt=prompt,
        output=output,
        bias=((3, bias),),
        repetition_penalty=repetition,
        frequency_penalty=frequency,
        presence_penalty=presence,
        logprobs=0,
    )
    assert outcome.tokens[0] == expected.argmax()
    raw = logits - np.logaddexp.reduce(logits)
    assert outcome.logprobs[0].chosen == pytest.approx(raw[outcome.tokens[0]], abs=1e-5)
    assert outcome.logprobs[0].rank == 1 + (logits > logits[outcome.tokens[0]]).sum()


@pytest.mark.parametrize("fields", [{}, {"top_k": 3}, {"top_p": 0.99}], ids=str)
def test_a_mask_allows_only_its_tokens_however_unlikely(draw, fields):
    logits = [90] * 5 + [0] * 40
    assert set(tokens(draw(logits, 100, allowed=[9, 44], temperature=1, **fields))) == {9, 44}


def test_stop_ids_wait_for_min_tokens_unless_the_grammar_allows_nothing_else(draw):
    fields = {"stop_ids": (0, 1), "min_tokens": 2}
    assert tokens(draw([3, 2, 1], 4, **fields)) == [2, 2, 0, 0]
    assert tokens(draw([3, 2, 1], allowed=[1], **fields)) == [1]


def test_torch_on_a_cpu_gives_each_token_at_its_row():
    logits = torch.eye(4, 6).bfloat16()[:, :5]
    chunks = [Chunk([], 0, [], sample_after(Sampling(1, 5), [], 0))] * 4
    samples = on_device.sample(logits, requests_for(chunks)[1::2], False)
    assert samples.tokens.tolist() == [0, 1, 0, 3]
    assert samples.wait() == [(1, 0.0, [], 0), (3, 0.0, [], 0)]
