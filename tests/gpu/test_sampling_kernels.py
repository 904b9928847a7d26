"""The sampling kernels, against the C++ sampler and against themselves in another batch."""

import numpy as np
import pytest
import torch

from baton.backends.batch import Chunk, LogprobsRequest, SampleRequest
from baton.backends.outputs import PendingStep
from baton.backends.torch.sampling import sample
from baton.protocol.sequence import Grammar, Sampling
from tests.gpu.sampling_cases import requests_for
from tests.support.steps import sample_after

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

WIDTH = 4500  # more than one tile
LAST_SEED = 7924  # its first uniform number is above 0.9999, so it draws the last token kept
SETTINGS = [
    {},
    {"temperature": 1e-40, "logprobs": 0},
    {"temperature": 0.8},
    {"temperature": 1.5, "min_p": 0.05, "vocab": 4100},
    {"temperature": 0.6, "top_p": 0.9},
    {"temperature": 2, "top_p": 0.99, "min_p": 0.001, "logprobs": 3},
    {"temperature": 1, "top_p": 0},
    {"temperature": 2, "top_k": 40, "choice": 3},
    {"temperature": 1, "top_k": 128, "top_p": 0.8, "seed": 2**64 - 1},
    {"temperature": 2, "top_k": 1500, "top_p": 0.95},
    {"bias": ((4, 9.0), (4200, 12.0), (4499, 50.0)), "vocab": 4499, "logprobs": 2},
    {"temperature": 1, "repetition_penalty": 1.8, "frequency_penalty": 0.9, "presence_penalty": -2},
    {"temperature": 1, "top_k": 9, "grammar": Grammar("", ()), "presence_penalty": -2},
    {"temperature": 1, "min_tokens": 9999, "stop_ids": tuple(range(0, WIDTH, 2))},
]


def request(row=0, width=WIDTH, prompt=(), output=(), allowed=None, **fields):
    masks = {}
    if allowed is not None:
        masks[0] = np.packbits(np.isin(range(width), allowed), bitorder="little").tobytes()
        fields["grammar"] = Grammar("", ())
    sampling = Sampling(1, **{"vocab": width} | fields)
    chunk = Chunk([], 0, [], sample_after(sampling, [*prompt, *output], len(prompt)))
    [(_, draw, edits)] = requests_for([chunk], masks)
    return row, draw, edits


def mixed_batch(seed, width=WIDTH, settings=SETTINGS):
    """Every other row has many ties, as logits that were bf16 do."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 3, (len(settings), width))
    logits[seed % 2 :: 2] = logits[seed % 2 :: 2].round(1)
    requests = []
    for row, fields in enumerate(settings):
        prompt, output = rng.integers(width, size=(2, 900)).tolist()
        allowed = rng.integers(width, size=500) if "grammar" in fields else None
        fields = {"seed": seed * 100 + row} | fields
        requests.append(request(row, width, prompt, output, allowed, **fields))
    return logits, requests


def on_device(device, logits, requests):
    """The logits' rows are neither contiguous nor aligned, and must come back unchanged."""
    padded = np.pad(np.array(logits, np.float32), [(0, 0), (1, 2)], constant_values=99)
    tensor = torch.tensor(padded, device=device)
    samples = sample(tensor[:, 1:-2], requests, True)
    results = samples.wait()
    assert samples.tokens.dtype == torch.int32
    assert samples.tokens[[row for row, *_ in requests]].tolist() == [t for t, *_ in results]
    np.testing.assert_array_equal(tensor.cpu().numpy(), padded)
    return results


def check(device, logits, requests):
    """Gives the tokens, which are those of the C++ sampler, as are the scores."""

    def parts(results):
        exact = [(token, rank, [t for t, _ in top]) for token, _, top, rank in results]
        return exact, [p for _, chosen, top, _ in results for p in (chosen, *dict(top).values())]

    found = parts(on_device(device, logits, requests))
    expected = parts(sample(torch.tensor(np.array(logits, np.float32)), requests, False).wait())
    assert found[0] == expected[0]
    assert found[1] == pytest.approx(expected[1], abs=1e-5, rel=1e-6)
    return [token for token, *_ in found[0]]


def test_a_batch_of_all_sorts_gets_what_the_cpp_sampler_gives(device):
    check(device, *mixed_batch(0))


@pytest.mark.cuda
@pytest.mark.parametrize("width", [32000, 128256, 262144])
def test_a_large_batch_repeats_itself_and_agrees_with_the_cpp_sampler(device, width):
    logits, requests = mixed_batch(2, width, SETTINGS * 18)
    found = on_device(device, logits, requests)
    assert on_device(device, logits, requests[::-1]) == found[::-1]
    expected = sample(torch.tensor(logits), requests, False).wait()
    # In so large a vocabulary, a draw now and then is within rounding of a boundary.
    assert sum(a[0] != b[0] for a, b in zip(found, expected, strict=True)) <= 2


@pytest.mark.cuda
def test_only_wait_waits_for_the_device(device):
    logits, requests = mixed_batch(0)
    logits = torch.tensor(logits, dtype=torch.float32, device=device)
    expected = sample(logits, requests, True).wait()
    torch.cuda.set_sync_debug_mode("error")
    try:
        samples = sample(logits, requests, True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert samples.wait() == expected


def test_a_row_has_the_same_bits_alone_and_in_a_batch(device):
    logits, requests = mixed_batch(1, settings=[SETTINGS[n] for n in (0, 2, 5, 10, 12)])
    alone = [on_device(device, logits[[row]], [(0, *rest)])[0] for row, *rest in requests]
    assert on_device(device, logits, requests) == alone


@pytest.mark.parametrize(
    ("fields", "last"),
    [
        ({"top_k": 3}, 2000),
        ({"top_k": 131}, 4128),
        ({"top_p": 0.5}, 4100),
        ({"top_k": 10, "top_p": 0.45}, 4002),
    ],
    ids=str,
)
def test_a_cut_among_equal_logits_keeps_exactly_the_lower_ids(device, fields, last):
    logits = np.full((1, WIDTH), -60.0)
    logits[0, [0, 1000, 2000, *range(4001, 4203)]] = -1
    assert check(device, logits, [request(temperature=1, seed=LAST_SEED, **fields)]) == [last]


def test_greedy_takes_the_lower_of_equal_ids_and_zero_has_no_sign(device):
    logits = np.full((2, WIDTH), -1.0)
    logits[:, [7, 4400]] = [[-0.0, 0.0], [5, 5]]
    assert check(device, logits, [request(0, logprobs=2), request(1)]) == [7, 7]


def test_flat_logits_make_more_candidates_than_one_chunk(device):
    logits = np.random.default_rng(0).normal(0, 0.001, (1, WIDTH))
    check(device, logits, [request(temperature=1, top_p=0.6, seed=LAST_SEED)])


def test_bias_and_penalties_follow_the_cpp_sampler(device):
    rng, requests = np.random.default_rng(3), []
    for row in range(8):
        prompt, output = rng.integers(12, size=(2, 9)).tolist()
        frequency, presence, bias = rng.uniform(-2, 2, 3).tolist()
        fields = {"frequency_penalty": frequency, "presence_penalty": presence}
        fields |= {"bias": ((3, bias),), "repetition_penalty": rng.uniform(0.5, 2)}
        requests.append(request(row, 12, prompt, output, **fields))
    check(device, rng.normal(-1, 2, (8, 12)), requests)


def test_penalties_follow_a_history_that_grows_or_is_rewritten(device):
    sampling, history = Sampling(1, 4, frequency_penalty=1.0), [0]

    def step():
        requests = requests_for([Chunk([], 0, [], sample_after(sampling, history, 1))])
        return check(device, [[2.5, 1.2, 0.1, 0]], requests)

    for _ in range(4):
        history += step()
    assert history == [0, 0, 0, 1, 0]
    history[1:] = [1, 1, 1, 1]
    assert step() == [0]


def test_each_drafted_row_has_its_own_history_and_mask(device):
    sampling, history = Sampling(9, 4, frequency_penalty=1.0, grammar=Grammar("", (3,))), [0]
    logits = [[2.5, 1.2, 0.1, 0]] * 4
    for drafts, masks, expected in [
        ([0, 0, 1], [b"\x0f"] * 4, [0, 0, 1, 0]),
        ([1, 1, 2], [b"\x0f", b"\x0e", b"\x0e", b"\x0e"], [0, 1, 2, 3]),
    ]:
        sample = SampleRequest(sampling, len(history), 1, history, drafts)
        requests = []
        step = PendingStep([Chunk([], 0, [], sample)], None, requests.extend)
        step.sample({0: masks})
        assert check(device, logits, requests) == expected
        history.append(0)


def test_stop_ids_are_banned_unless_the_mask_allows_nothing_else(device):
    fields = {"width": 3, "prompt": [0], "stop_ids": (0, 1), "min_tokens": 2}
    requests = [
        request(0, repetition_penalty=1.1, **fields),
        request(1, allowed=[1, 2], **fields),
        request(2, allowed=[1], **fields),
        request(3, vocab=2, **fields),
    ]
    assert check(device, [[3, 2, 1]] * 4, requests) == [2, 2, 1, 0]


def test_a_mask_allows_only_its_tokens_however_unlikely(device):
    cuts = [{}, {"top_k": 3}, {"top_p": 0.99}]
    requests = [
        request(row, 45, allowed=[9, 44], temperature=1, seed=LAST_SEED, **fields)
        for row, fields in enumerate(cuts)
    ]
    assert check(device, [[90] * 5 + [0] * 40] * 3, requests) == [44] * 3


def test_prompt_logprobs_take_ids_that_the_tokeniser_lacks(device):
    """Qwen's embedding table has such rows."""
    logits = np.random.default_rng(0).normal(0, 30, (5, WIDTH)).round()
    logits[3, 2:] = -np.inf
    chunks = [
        Chunk([], 0, [], logprobs=LogprobsRequest(targets, top, 4200))
        for targets, top in [([3], 20), ([4200, 4499], 0), ([1], 5)]
    ]
    assert check(device, logits, requests_for(chunks)) == [3, 4200, 4499, 1]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_still_give_a_valid_id(device, bad):
    cuts = [{"temperature": 0}, {"top_p": 0.5}, {"top_k": 3, "top_p": 0.5, "logprobs": 2}]
    requests = [
        request(row, 40, vocab=30, **{"temperature": 1} | fields)
        for row, fields in enumerate(cuts * 2)
    ]
    for token, _, top, _ in on_device(device, [[bad] * 40] * 3 + [[1, bad] * 20] * 3, requests):
        assert all(0 <= each < 30 for each in [token, *dict(top)])
