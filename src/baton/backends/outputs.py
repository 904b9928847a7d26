"""Turns a step's logits and hidden states into what each chunk requested."""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.backends.batch import Chunk, LogprobsRequest, PoolRequest, SampleRequest, StepOutput
from baton.protocol.sequence import Logprobs

# A row of logits, and then the fields of `Draw` and of `Edits` in csrc/sample.h.
SamplerInput = tuple[int, tuple[Any, ...], tuple[Any, ...] | None]
# A token, its logprob, the likeliest tokens with their logprobs, and its rank.
Sampled = tuple[int, float, list[tuple[int, float]], int]
# Starts sampling, and gives a function that waits for the results.
Sampler = Callable[[list[SamplerInput]], Callable[[], list[Sampled]]]
_NOTHING = StepOutput()


def _no_states() -> NDArray[np.float32]:
    return np.empty((0, 0), np.float32)


class PendingStep(NamedTuple):
    """A step that has been submitted. Call `sample` before submitting another."""

    chunks: Sequence[Chunk]
    wait: Callable[[], NDArray[np.float32]]  # for the forward pass; gives the rows to be pooled
    sampler: Sampler
    # The hidden state of each row of logits, if a draft head needs them. Call it after `wait`. On a
    # back end that does not overlap, they are valid until its next step.
    states: Callable[[], NDArray[np.float32]] = _no_states

    def sample(self, masks: Mapping[int, Sequence[bytes]]) -> "SamplingStep":
        """Starts sampling. `masks` are the grammars' masks that are ready, by chunk number.

        A chunk has a mask for its next token, and one after each draft. Rows that lack theirs are
        not sampled.
        """
        inputs: list[SamplerInput] = []
        rows: list[range] = []
        row = 0
        for number, chunk in enumerate(self.chunks):
            if chunk.logprobs:
                inputs += _scoring(chunk.logprobs, row)
                row += len(chunk.logprobs.targets)
            sampled = []
            if sample := chunk.sample:
                count = 1 + len(sample.drafts)
                own = masks.get(number, ())[:count] if sample.sampling.grammar else [b""] * count
                sampled = [_sampling(sample, i, row + i, mask) for i, mask in enumerate(own)]
            inputs += sampled
            rows.append(range(row, row + len(sampled)))
            row += count if sample else 0
        return SamplingStep(self.chunks, rows, self.wait, self.sampler(inputs) if inputs else list)

    def result(self) -> list[StepOutput]:
        """Finishes a step that has no grammars."""
        step = self.sample({})
        return step.outputs(step.wait())


class SamplingStep(NamedTuple):
    """A step whose sampling has started. The next may be submitted before this is waited for."""

    chunks: Sequence[Chunk]
    rows: list[range]  # for each chunk, the rows of logits that are sampled
    wait: Callable[[], NDArray[np.float32]]
    sampled: Callable[[], list[Sampled]]

    def outputs(self, hidden: NDArray[np.float32]) -> list[StepOutput]:
        """An output for each chunk. `hidden` is what `wait` gave, so the KV is in its pages."""
        results = iter(self.sampled())
        outputs = []
        for chunk, rows in zip(self.chunks, self.rows, strict=True):
            output, scores = _NOTHING, None
            if chunk.logprobs:
                count = len(chunk.logprobs.targets)
                scores = [Logprobs(*each[1:]) for each in islice(results, count)]
                output = StepOutput(prompt_logprobs=scores)
            if chunk.sample and rows:
                output = _accept(chunk.sample, list(islice(results, len(rows))), scores)
            if chunk.pool:
                states, hidden = hidden[: chunk.wanted_rows], hidden[chunk.wanted_rows :]
                end = chunk.position + len(chunk.tokens)
                output = StepOutput(pooled=_pool(chunk.pool, states, end))
            outputs.append(output)
        return outputs


def at_once(sample: Callable[[list[SamplerInput]], list[Sampled]]) -> Sampler:
    """A sampler that has its results as soon as it is started, as on a CPU."""
    return lambda inputs: sample(inputs).copy


def _accept(
    sample: SampleRequest, found: list[Sampled], scores: list[Logprobs] | None
) -> StepOutput:
    """A row counts only if every draft before it was the token that was sampled there."""
    kept = 1
    while kept < len(found) and found[kept - 1][0] == sample.drafts[kept - 1]:
        kept += 1
    del found[kept:]
    logprobs = [] if sample.sampling.logprobs is None else [Logprobs(*each[1:]) for each in found]
    return StepOutput(tuple(each[0] for each in found), tuple(logprobs), scores)


def _scoring(score: LogprobsRequest, first_row: int) -> list[SamplerInput]:
    return [
        (row, (score.vocab, 0.0, 0, 1.0, 0, 0, 0, score.top, 0.0, target), None)
        for row, target in enumerate(score.targets, first_row)
    ]


def _sampling(sample: SampleRequest, drafts: int, row: int, mask: bytes) -> SamplerInput:
    """For the token after the first so many drafts."""
    s, position = sample.sampling, sample.position + drafts
    top = -1 if s.logprobs is None else s.logprobs
    fields = s.vocab, s.temperature, s.top_k, s.top_p, s.seed, s.choice, position, top, s.min_p, -1
    banned = s.stop_ids if position - sample.prompt_length < s.min_tokens else ()
    history = sample.history if s.penalises else ()
    if history and drafts:
        history = [*history, *sample.drafts[:drafts]]
    if not (s.bias or history or mask or banned):
        return row, fields, None
    penalties = s.repetition_penalty, s.frequency_penalty, s.presence_penalty
    return row, fields, (s.bias, history, sample.prompt_length, *penalties, mask, banned)


def _pool(request: PoolRequest, states: NDArray[np.float32], end: int) -> bytes:
    """Row by row, so that the bits do not depend on where the chunks were cut."""
    rows = states[request.spare :].astype(np.float64)
    if request.reduction == "weighted_sum":
        rows *= np.arange(end - len(rows) + 1, end + 1)[:, None]
    if request.so_far:
        rows = np.vstack([np.frombuffer(request.so_far), rows])
    if request.reduction == "first":
        return bytes(rows[0])
    operation = np.maximum if request.reduction == "max" else np.add
    return bytes(operation.reduce(rows))  # along the first axis, NumPy takes the rows in order
