"""Samples on the device that has the logits, by the same rules as csrc/sample.cpp.

Only tokens and logprobs come back to the host. A draw is the same function of its seed, choice and
position as in C++, so the back ends differ only where their logits do.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.backends.outputs import Sampled, SamplerInput

# Rows that are worked on at once. Each needs some 40 bytes for every id.
_BLOCK = 128
_GREEDY = 1e-37  # the reciprocal of a lower temperature may not be finite in fp32
_LARGEST = 1e30
_WORD = 2**64 - 1


class _Draw(NamedTuple):
    vocab: int
    temperature: float
    top_k: int
    top_p: float
    seed: int
    choice: int
    position: int
    logprobs: int
    min_p: float
    forced: int


class _Edits(NamedTuple):
    bias: Sequence[tuple[int, float]]
    history: Sequence[int]
    prompt_length: int
    repetition: float
    frequency: float
    presence: float
    mask: bytes
    banned: Sequence[int]


class Samples(NamedTuple):
    tokens: Tensor  # int32, on the device and valid in stream order: a token for each row of logits
    wait: Callable[[], list[Sampled]]  # gives a result for each request


@torch.inference_mode()
def sample(logits: Tensor, requests: list[SamplerInput], triton: bool) -> Samples:
    blocks = (requests[start : start + _BLOCK] for start in range(0, len(requests), _BLOCK))
    results = [sampled for block in blocks for sampled in _sample(logits, block)]
    tokens = np.zeros(len(logits), np.int32)
    tokens[[row for row, _, _ in requests]] = [token for token, *_ in results]
    return Samples(torch.from_numpy(tokens).to(logits.device), results.copy)


def _sample(logits: Tensor, requests: list[SamplerInput]) -> list[Sampled]:
    draws = [_Draw(*fields) for _, fields, _ in requests]
    edits = {n: _Edits(*fields) for n, (_, _, fields) in enumerate(requests) if fields}
    whole = _take(logits, [row for row, _, _ in requests])
    own = whole[:, : max(draw.vocab for draw in draws)].float()
    if any(draw.vocab < own.shape[1] for draw in draws):
        ids = torch.arange(own.shape[1], device=own.device)
        own = own.masked_fill(ids >= _column([d.vocab for d in draws], own), -torch.inf)

    edited = _edit(own.clone(), edits) if edits else own
    tokens = edited.argmax(1)
    if random := [n for n, draw in enumerate(draws) if draw.temperature > _GREEDY]:
        tokens[random] = _choose(_take(edited, random), [draws[n] for n in random])
    if any(draw.forced >= 0 for draw in draws):
        forced = _column([draw.forced for draw in draws], own)[:, 0]
        tokens = forced.where(forced >= 0, tokens)

    results: list[Sampled] = [(token, 0.0, [], 0) for token in tokens.tolist()]
    if scored := [n for n, draw in enumerate(draws) if draw.logprobs >= 0]:
        counts = [min(draws[n].logprobs, draws[n].vocab) for n in scored]
        # A prompt may hold an id that the tokeniser lacks, which `own` leaves out.
        chosen = whole.gather(1, tokens[:, None])[scored].float()
        scores = _score(_take(own, scored), tokens[scored, None], chosen, counts)
        for n, found in zip(scored, scores, strict=True):
            results[n] = found
    return results


def _take(logits: Tensor, rows: list[int]) -> Tensor:
    """The rows ascend. If they are consecutive, the result is a view."""
    is_run = rows[-1] - rows[0] == len(rows) - 1
    return logits[rows[0] : rows[-1] + 1] if is_run else logits[rows]


def _column(values: Sequence[float], near: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=near.device)[:, None]


def _edit(logits: Tensor, edits: dict[int, _Edits]) -> Tensor:
    """In place. Each kind of edit is made to all rows at once."""
    width, flat, device = logits.shape[1], logits.view(-1), logits.device
    biases = [(n * width + t, b) for n, each in edits.items() for t, b in each.bias if t < width]
    if biases:
        places, amounts = (torch.tensor(each, device=device) for each in zip(*biases, strict=True))
        flat.index_add_(0, places, amounts.float())
    if seen := [_penalties(n, each, width) for n, each in edits.items() if each.history]:
        places, factors, charges = (
            torch.from_numpy(np.concatenate(each)).to(device) for each in zip(*seen, strict=True)
        )
        before = flat[places]
        after = (before * factors).where(before < 0, before / factors).clamp(-_LARGEST, _LARGEST)
        flat[places] = before.where(before.isinf(), after - charges)
    if masks := {n: each.mask for n, each in edits.items() if each.mask}:
        size = -(-width // 8)
        packed = bytearray().join(mask[:size].ljust(size, b"\0") for mask in masks.values())
        octets = torch.frombuffer(packed, dtype=torch.uint8).to(device).view(len(masks), size, 1)
        bits = octets >> torch.arange(8, dtype=torch.uint8, device=device) & 1
        rows = list(masks)
        logits[rows] = logits[rows].masked_fill(bits.flatten(1)[:, :width] == 0, -torch.inf)
    if banned := [n * width + t for n, each in edits.items() for t in each.banned if t < width]:
        without = flat.index_fill(0, torch.tensor(banned, device=device), -torch.inf).view_as(
            logits
        )
        return without.where(without.amax(1, keepdim=True) > -torch.inf, logits)
    return logits


def _penalties(row: int, edits: _Edits, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each id in the history: its place, what divides it, and what is then taken off."""
    history = np.array(edits.history)
    ids, which = np.unique(history, return_inverse=True)
    counts = np.bincount(which[edits.prompt_length :], minlength=len(ids))[ids < width]
    charges = edits.frequency * counts + edits.presence * (counts > 0)
    factors = np.full(len(counts), edits.repetition, np.float32)
    return row * width + ids[ids < width], factors, charges.astype(np.float32)


def _choose(logits: Tensor, draws: list[_Draw]) -> Tensor:
    """The best token weighs 1, so every cut keeps it."""
    best, likeliest = logits.max(1, keepdim=True)
    settings = [
        (1 / d.temperature, d.min_p, d.top_k or d.vocab, d.top_p, _uniform(d)) for d in draws
    ]
    columns = torch.tensor(settings, dtype=torch.float64, device=logits.device)
    scale, min_p, top_k, top_p, uniform = columns.T[:, :, None]
    weights = ((logits - best) * scale.float()).exp_()
    weights.masked_fill_(weights < min_p.float(), 0)
    if any(0 < draw.top_k < draw.vocab or draw.top_p < 1 for draw in draws):
        order = logits.argsort(dim=1, descending=True, stable=True)
        ranked = weights.gather(1, order)
        ranked.masked_fill_(torch.arange(ranked.shape[1], device=ranked.device) >= top_k, 0)
        sums = ranked.cumsum(1, dtype=torch.float64)
        limit = (top_p * sums[:, -1:]).clamp(min=0.5).where(top_p < 1, torch.inf)
        weights.scatter_(1, order, ranked.masked_fill_(sums.sub_(ranked) >= limit, 0))
    sums = weights.cumsum(1, dtype=torch.float64)
    # A parallel sum may rise by a rounding error at a token that has no weight.
    found, first = ((sums > uniform * sums[:, -1:]) & (weights > 0)).max(1)
    return torch.where(found, first, likeliest[:, 0])


def _uniform(draw: _Draw) -> float:
    return (_mix(_mix(draw.seed) ^ (draw.choice << 32 | draw.position)) >> 11) / 2**53


def _mix(x: int) -> int:
    """SplitMix64's finaliser."""
    x = (x + 0x9E3779B97F4A7C15) & _WORD
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _WORD
    return x ^ x >> 31


def _score(logits: Tensor, tokens: Tensor, chosen: Tensor, counts: list[int]) -> list[Sampled]:
    """Each token's logprob and rank, given its logit, and so many of the likeliest."""
    order = _order(logits, torch.arange(logits.shape[1], device=logits.device))
    ranks = (order > _order(chosen, tokens)).sum(1) + 1
    likeliest, best = order.topk(max(counts)).indices, logits.amax(1, keepdim=True)
    listed = torch.cat([tokens, likeliest], dim=1)
    log_total = (logits - best).exp_().sum(1, keepdim=True).log_()
    logprobs = torch.cat([chosen, logits.gather(1, likeliest)], dim=1) - best - log_total
    rows = zip(listed.tolist(), logprobs.tolist(), ranks.tolist(), counts, strict=True)
    return [
        (ids[0], values[0], list(zip(ids[1 : count + 1], values[1:], strict=False)), rank)
        for ids, values, rank, count in rows
    ]


def _order(logits: Tensor, ids: Tensor) -> Tensor:
    """One integer orders tokens by logit and then by the lower id. Adding 0 turns -0 into +0."""
    bits = (logits + 0).view(torch.int32).long()
    return (bits.where(bits >= 0, -(bits & 0x7FFFFFFF)) << 32) - ids
