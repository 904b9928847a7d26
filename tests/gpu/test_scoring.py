"""Prompt logprobs on the device, against the native back end's."""

from functools import partial

import numpy as np
import pytest
import torch

from baton._native import Machine
from baton.backends.batch import Chunk, LogprobsRequest
from baton.backends.outputs import at_once, collect
from baton.backends.torch.sampling import sample


@pytest.mark.parametrize("vocabs", [[50], [50, 64]], ids=str)
def test_a_prompt_may_hold_ids_that_the_tokeniser_lacks(device, vocabs):
    """Qwen's embedding table has such rows."""
    chunks = [Chunk([], 0, [], logprobs=LogprobsRequest([3, 50, 63], 2, vocab)) for vocab in vocabs]
    logits = np.random.default_rng(0).normal(0, 2, (3 * len(vocabs), 64)).round().astype("f4")

    def scores(sampler):
        return [
            each
            for found in collect(at_once(sampler), chunks, logits, {})
            for each in found.prompt_logprobs
        ]

    found = scores(lambda rows: sample(torch.from_numpy(logits).to(device), rows, False).wait())
    expected = scores(partial(Machine("portable", 1, False).sample, logits))
    assert [each.rank for each in found] == [each.rank for each in expected]
    assert [each.chosen for each in found] == pytest.approx([e.chosen for e in expected], abs=1e-4)
