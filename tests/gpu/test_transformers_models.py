"""Other architectures on the device, against transformers in fp32 on the CPU."""

import pytest

from tests.gpu.cases import load_backend
from tests.models.test_transformers_models import (
    FAMILIES,
    TOKENS,
    configure,
    reference,
    scoring,
    write,
)
from tests.support.steps import run_step


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[] if k == "qwen2_moe" else pytest.mark.cuda) for k in FAMILIES]
)
def test_a_prompt_and_its_decode_match_transformers(device, tmp_path, kind):
    """tests/models covers every family on a CPU, so only one is run there."""
    expected = reference(write(tmp_path, configure(kind)))[range(79), TOKENS[1:]]
    backend = load_backend(tmp_path, device.type)
    found = run_step(backend, [scoring(backend, 0, 70)])[0].prompt_logprobs
    for at in range(70, 79):
        found += run_step(backend, [scoring(backend, at, at + 1)])[0].prompt_logprobs
    errors = (expected.new_tensor([each.chosen for each in found]) - expected).abs()
    # Rounding to bf16 sends a few tokens to other experts, which a median passes over.
    assert errors.median() < 0.05
    assert errors.mean() < 0.1
