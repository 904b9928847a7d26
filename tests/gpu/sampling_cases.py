"""Requests for the sampling kernels."""

import torch

from baton.backends.batch import Chunk, LogprobsRequest
from baton.backends.torch.sampling import sample, trial_samplings
from tests.support.steps import collect, sample_after

KERNELS = {"_find_peaks", "_fill_buckets", "_list_candidates", "_draw_token", "_score_token"}


def requests_for(chunks, masks=None):
    """What a step of these chunks asks of its sampler."""
    requests = []

    def record(inputs):
        requests.extend(inputs)
        return lambda: [(0, 0.0, [], 0)] * len(inputs)

    collect(record, chunks, None, masks or {})
    return requests


def launch_all(rows):
    """Launches every kernel at Llama 3's vocabulary. Strides and alignment vary with `rows`."""
    vocab = 128256
    logits = torch.empty(rows, vocab + rows % 5)[:, rows % 5 :]
    for sampling in trial_samplings(vocab):
        chunks = [Chunk([], 0, [], sample_after(sampling, [0], 1))] * rows
        sample(logits, requests_for(chunks), True)
    prompt = Chunk([], 0, [], logprobs=LogprobsRequest([0] * rows, 11, vocab))
    sample(logits, requests_for([prompt]), True)
