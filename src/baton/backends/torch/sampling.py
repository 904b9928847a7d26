"""Samples where the logits are: with Triton on a GPU, and with csrc/sample.cpp on a CPU.

The two have the same rules and random numbers, so they differ only where rounding decides a draw.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton import _native
from baton.backends.outputs import Sampled, SamplerInput
from baton.protocol.sequence import Sampling


class Samples(NamedTuple):
    tokens: Tensor  # int32, on the device and valid in stream order: each row's token, or else 0
    wait: Callable[[], list[Sampled]]  # gives a result for each request


def sample(logits: Tensor, requests: list[SamplerInput], triton: bool) -> Samples:
    """Leaves `logits` as they are. With `triton`, only `wait` waits for the device."""
    if not requests:
        return Samples(logits.new_zeros(len(logits), dtype=torch.int32), list)
    if triton:
        from baton.backends.torch.kernels import sampling_jobs

        return Samples(*sampling_jobs.start(logits.float(), requests))
    results = _machine().sample(logits.float().contiguous().numpy(force=True), requests)
    tokens = np.zeros(len(logits), np.int32)
    tokens[[row for row, _, _ in requests]] = [token for token, *_ in results]
    return Samples(torch.from_numpy(tokens).to(logits.device), results.copy)


def trial_samplings(vocab: int) -> list[Sampling]:
    """Sampling with these, after a history, compiles every kernel and takes the most memory."""
    return [Sampling(1, vocab, 1.0, top_p=0.9, logprobs=1, repetition_penalty=1.1)]


@cache
def _machine() -> _native.Machine:
    return _native.Machine(_native.supported_isas()[0], 1)
