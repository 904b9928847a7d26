"""Experts, and the other operations that a Llama lacks, in plain torch and in Triton."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from baton.backends.batch import Chunk, flatten
from baton.backends.torch import kernels, packed, reference
from baton.backends.torch.ops import TorchOps
from baton.backends.torch.rank import Rank
from baton.backends.torch.runner import ModelRunner
from baton.errors import SetupError
from baton.models.rotary import frequencies_by_rope
from tests.gpu.cases import EVERY_OPERATION as CONFIG
from tests.gpu.cases import META, every_operation, normal, random_packed
from tests.models.slices import run_ranks
from tests.support.plain_ops import PlainOps
from tests.support.quantized import FORMATS, RandomCheckpoint

TOKENS = [3, 49, 41, 0, 28, 7]
# The formats of the experts' gate, up and down, and the options of `every_operation`.
MODELS = {
    "plain": ([None] * 3, {"renormalise": False}),
    "MXFP4": (["MXFP4"] * 3, {"activation": "clamped", "biased": True}),
    "unlike": (["GPTQ", "Q5_0", "GPTQ"], {"activation": "gelu", "biased": True}),
}


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.cuda)


@pytest.mark.triton
@pytest.mark.parametrize(
    ("rows", "experts", "chosen", "renormalise"),
    [(5, 11, 3, True), (3, 4, 4, False), on_gpu(2048, 128, 8, True), on_gpu(700, 60, 4, False)],
)
def test_rows_are_routed_and_ties_go_to_the_lower_number(
    device, rows, experts, chosen, renormalise
):
    scores, own = normal(device, rows, experts, dtype=torch.float32).round(), range(1, experts)
    scores[0] = 2
    found, expected = (k.route(scores, chosen, renormalise, own) for k in (kernels, reference))
    assert found.choices[0].tolist() == list(range(chosen))
    assert_close(found[:2], expected[:2])
    assert torch.equal(found.counts, expected.counts)
    for expert, count in enumerate(found.counts.tolist()):
        assert torch.equal(found.pairs[expert, :count], expected.pairs[expert, :count])


@pytest.mark.triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_scores_that_are_not_finite_still_choose_experts_that_exist(device):
    scores = torch.tensor([[torch.nan] * 3, [-torch.inf, torch.nan, torch.inf]], device=device)
    assert kernels.route(scores, 2, True, range(3)).choices.tolist() == [[0, 1], [0, 2]]


@pytest.mark.triton
@pytest.mark.parametrize(
    ("name", "rows", "experts", "width"),
    [
        (None, 140, 3, 24),
        ("Q4_K", 20, 5, 256),
        *(on_gpu(name, 2048, 32, 1024) for name in (None, "MXFP4", "Q6_K")),
    ],
)
def test_products_drop_no_row_and_read_only_chosen_experts(device, name, rows, experts, width):
    """Every row chooses the last expert, and none the second, whose weights are NaN."""
    inner = width if width > 256 else 10
    if name:
        stack, values = random_packed(device, name, experts * 2 * inner, width)
        poisoned = stack.arrays.scales if name == "MXFP4" else stack.arrays.super_scales
    else:
        stack = values = poisoned = normal(device, experts * 2 * inner, width) * width**-0.5
    poisoned[2 * inner : 4 * inner] = torch.nan
    x, bias = 4 * normal(device, rows, width, seed=1), normal(device, len(stack), seed=2)
    scores = normal(device, rows, experts, seed=3, dtype=torch.float32)
    scores[:, 1], scores[:, -1] = -9, 9

    def gated(chosen, x, *weights):
        routing = reference.route(scores[: len(x)], 2, True, range(experts))
        return chosen.glu(x, weights[0], "clamped", weights[1], routing)

    found = gated(kernels, x, stack, bias)
    expected = gated(reference, x.float(), values.bfloat16().float(), bias.float())
    assert_close(found.float(), expected, atol=1e-3, rtol=2**-7)
    for count in (1, 9):
        assert torch.equal(gated(kernels, x[:count], stack, bias), found[: 2 * count])


def model(name, choose=None):
    """A function that builds a rank's network, its forward pass, and its checkpoint."""
    formats, options = MODELS[name]
    by_kind = dict(zip(("gate", "up", "down"), map(FORMATS.get, formats), strict=True))
    checkpoint = RandomCheckpoint(choose or (lambda n: by_kind.get(n.partition("expert.")[2][2:])))
    forward = partial(every_operation, **options)
    build = partial(TorchOps, CONFIG, forward, frequencies_by_rope(CONFIG), checkpoint)
    build(Rank(META))  # so that the ranks' threads find the tensors drawn
    return build, forward, checkpoint


class UnroundedOps(PlainOps):
    round = staticmethod(np.asarray)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *((name, ranks) for name in MODELS for ranks in (2, 3)),
        pytest.param("unlike", 2, marks=pytest.mark.triton, id="in Triton"),
    ],
)
def test_a_model_computes_what_numpy_does_alone_and_on_a_slice(device, monkeypatch, name, ranks):
    monkeypatch.setattr(packed, "_SLAB_VALUES", 500)
    build, forward, checkpoint = model(name)
    tensors = {each: checkpoint.read(each, 0, None) for each in checkpoint.tensors}
    expected = forward(UnroundedOps(CONFIG, TOKENS, tensors))
    alone, _ = run_ranks(CONFIG, build, 1, TOKENS, device)
    sliced, network = run_ranks(CONFIG, build, ranks, TOKENS, device)
    uses_triton = Rank(device).uses_triton
    for found in (alone, sliced):
        errors = np.linalg.norm(found.cpu().numpy() - expected, axis=1)
        assert (errors < (0.04 if uses_triton else 1e-4) * np.linalg.norm(expected, axis=1)).all()
    if uses_triton:
        assert network.sums_like_one_rank() == (ranks == 2)
        assert torch.equal(sliced, alone) or ranks == 3


@pytest.mark.cuda
def test_a_long_prompt_on_a_slice_has_the_bits_of_one_rank(device):
    build, tokens = model("MXFP4")[0], TOKENS * 50
    found, expected = (run_ranks(CONFIG, build, ranks, tokens, device)[0] for ranks in (2, 1))
    assert torch.equal(found, expected)


@pytest.mark.parametrize("name", ["MXFP4", pytest.param("plain", marks=pytest.mark.triton)])
def test_replayed_decodes_give_the_logits_of_one_pass(device, caplog, name):
    rank = Rank(device)
    runner = ModelRunner(CONFIG, rank, model(name)[0](rank))
    runner.allocate(4)
    _, expected = runner.compute(flatten([Chunk(TOKENS, 0, [0, 1])], CONFIG, [len(TOKENS)]))
    _, none = runner.compute(flatten([Chunk(TOKENS[:4], 0, [2, 3])], CONFIG, [0]))
    assert none.shape == (0, CONFIG.vocab)
    for position in (4, 5):
        step = flatten([Chunk([TOKENS[position]], position, [2, 3])], CONFIG, [1])
        found = runner.compute(step)[1][0]
        assert_close(found, expected[position], rtol=0, atol=0 if rank.uses_triton else 1e-2)
    assert not caplog.records


@pytest.mark.triton
def test_a_router_keeps_its_scores_in_fp32(device, monkeypatch):
    types, route = [], kernels.route
    monkeypatch.setattr(kernels, "route", lambda s, *a: types.append(s.dtype) or route(s, *a))
    run_ranks(CONFIG, model("plain")[0], 1, TOKENS[:1], device)
    assert types == [torch.float32]


def test_experts_that_cannot_be_stacked_or_divided_are_refused(device):
    build, _, _ = model("plain", lambda name: FORMATS["Q4_0"] if name == "expert.3.down" else None)
    with pytest.raises(SetupError, match=r"expert\.3\.down is not stored like expert\.0\.down"):
        run_ranks(CONFIG, build, 1, TOKENS, device)
    with pytest.raises(SetupError, match="a slice of 6 does not fit the model's 5 experts"):
        build(Rank(device, 0, 6))
