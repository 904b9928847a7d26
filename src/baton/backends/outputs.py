"""From a step's logits and hidden states to what each chunk asked for."""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.backends.batch import Chunk, LogprobsRequest, PoolRequest, SampleRequest, StepOutput
from baton.protocol.sequence import Logprobs

# A row of logits, and then the fields of `SampleRequest` and of `Edits` in csrc/sample.h.
Request = tuple[int, tuple[Any, ...], tuple[Any, ...] | None]
# A token, its logprob, the likeliest tokens with theirs, and its rank.
Sampled = tuple[int, float, list[tuple[int, float]], int]
_NOTHING = StepOutput()


def conclude(
    sample: Callable[[list[Request]], list[Sampled]],
    chunks: Sequence[Chunk],
    hidden: NDArray[np.float32],
    masks: Mapping[int, bytes],
) -> list[StepOutput]:
    requests: list[Request] = []
    draws: list[SampleRequest | None] = []
    row = 0
    for number, chunk in enumerate(chunks):
        if chunk.score:
            requests += _scoring(chunk.score, row)
            row += len(chunk.score.targets)
        draw = chunk.draw
        if draw and draw.sampling.grammar and number not in masks:
            draw = None
        if draw:
            requests.append(_drawing(draw, row, masks.get(number, b"")))
        draws.append(draw)
        row += chunk.draw is not None

    results = iter(sample(requests) if requests else ())
    outcomes = []
    for chunk, draw in zip(chunks, draws, strict=True):
        outcome, scores = _NOTHING, None
        if chunk.score:
            scores = [Logprobs(*found[1:]) for found in islice(results, len(chunk.score.targets))]
            outcome = StepOutput(scores=scores)
        if draw:
            found = next(results)
            logprobs = None if draw.sampling.logprobs is None else Logprobs(*found[1:])
            outcome = StepOutput(found[0], logprobs, scores)
        if chunk.reduce:
            rows, hidden = np.split(hidden, [chunk.reduce.rows])
            outcome = StepOutput(
                reduced=_fold(chunk.reduce, rows, chunk.position + len(chunk.tokens))
            )
        outcomes.append(outcome)
    return outcomes


def _scoring(score: LogprobsRequest, first_row: int) -> list[Request]:
    return [
        (row, (score.vocab, 0.0, 0, 1.0, 0, 0, 0, score.top, 0.0, target), None)
        for row, target in enumerate(score.targets, first_row)
    ]


def _drawing(draw: SampleRequest, row: int, mask: bytes) -> Request:
    s, position = draw.sampling, len(draw.tokens)
    top = -1 if s.logprobs is None else s.logprobs
    fields = s.vocab, s.temperature, s.top_k, s.top_p, s.seed, s.choice, position, top, s.min_p, -1
    banned = s.stop_ids if position - draw.prompt_length < s.min_tokens else ()
    history = draw.tokens if s.penalises else ()
    if not (s.bias or history or mask or banned):
        return row, fields, None
    penalties = s.repetition_penalty, s.frequency_penalty, s.presence_penalty
    return row, fields, (s.bias, history, draw.prompt_length, *penalties, mask, banned)


def _fold(reduce: PoolRequest, states: NDArray[np.float32], end: int) -> bytes:
    """Row by row, so that the bits do not depend on where the chunks were cut."""
    rows = states.astype(np.float64)
    if reduce.reduction == "weighted_sum":
        rows *= np.arange(end - len(rows) + 1, end + 1)[:, None]
    if reduce.so_far:
        rows = np.vstack([np.frombuffer(reduce.so_far), rows])
    operation = np.maximum if reduce.reduction == "max" else np.add
    return bytes(operation.accumulate(rows)[-1])
