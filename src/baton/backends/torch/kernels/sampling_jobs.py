"""The host's side of the sampling kernels: it turns requests into jobs, and scores into results."""

import copy
import math
import struct
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.backends.outputs import Sampled, SamplerInput
from baton.backends.torch.kernels import sampling as kernels
from baton.backends.torch.kernels.sampling import Job

_LOG2_E = math.log2(math.e)
_GREEDY = _LOG2_E / 3.4e38  # at a lower temperature the scale is not finite in fp32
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


class _Seen:
    """The ids in a history, each with how often it is in the output."""

    def __init__(self, history: Sequence[int], prompt_length: int) -> None:
        self._tokens, self._prompt_length = list(history[:prompt_length]), prompt_length
        self._places = {token: 2 * n for n, token in enumerate(dict.fromkeys(self._tokens))}
        self.pairs = array("i", bytes(8 * len(self._places)))
        self.pairs[::2] = array("i", self._places)
        self._count(history)

    def follow(self, history: Sequence[int], prompt_length: int) -> bool:
        """Counts the new tokens. False if `history` does not go on from the one counted so far."""
        self._count(history)
        return prompt_length == self._prompt_length <= len(history) and self._tokens == history

    def with_draft(self, history: Sequence[int], prompt_length: int) -> "_Seen | None":
        """A copy for `history`, if that is this one and one more token."""
        if len(history) != len(self._tokens) + 1 or history[:-1] != self._tokens:
            return None
        other = copy.copy(self)
        other._tokens, other._places = self._tokens.copy(), self._places.copy()
        other.pairs = self.pairs[:]
        return other if other.follow(history, prompt_length) else None

    def _count(self, history: Sequence[int]) -> None:
        for token in history[len(self._tokens) :]:
            if token not in self._places:
                self._places[token] = len(self.pairs)
                self.pairs.extend((token, 0))
            self.pairs[self._places[token] + 1] += len(self._tokens) >= self._prompt_length
            self._tokens.append(token)


# The histories of the last step, by their `id`. A sequence appends to one list, and comparing that
# with a copy is far quicker than counting it again.
_last_seen: dict[int, _Seen] = {}


class _Plan:
    """The jobs of one step, and the 32-bit words of their edits."""

    def __init__(self, logits: Tensor) -> None:
        self._stride, self._width = logits.stride(0), logits.shape[1]
        self._lists = self._copies = 0
        self.draws: list[Job] = []
        self.scored: list[Job] = []
        self.words = bytearray(4)  # an empty tensor has no address
        self.seen: dict[int, _Seen] = {}
        self._latest: _Seen | None = None

    def add(self, row: int, draw: _Draw, edits: _Edits | None) -> None:
        if not (0 < draw.vocab <= self._width and draw.forced < self._width):
            raise ValueError(f"a token or the vocabulary is beyond the {self._width} logits")
        place = row, row * self._stride, draw.vocab
        if draw.forced < 0:
            fields = self._randomness(draw) if draw.temperature > _GREEDY else {"scale": 0.0}
            if edits:
                fields |= self._edits(edits, draw.vocab)
            self.draws.append(Job(*place, **fields))
        if _is_scored(draw):
            top = min(max(draw.logprobs, 0), kernels.PEAKS.value)  # the API allows far fewer
            listed = self._new_list() if top else -1
            self.scored.append(Job(*place, _LOG2_E, top, forced=draw.forced, candidates_at=listed))

    def _randomness(self, draw: _Draw) -> dict[str, Any]:
        top_k = draw.top_k if 0 < draw.top_k < draw.vocab else 0
        last_bucket = kernels.BUCKETS.value - 1 if top_k > kernels.PEAKS.value else 0
        if draw.top_p < 1 and not top_k:
            # Even a whole vocabulary of tokens this far down weighs less than top-p drops.
            halvings = math.log2(draw.vocab / (1 - draw.top_p))
            last_bucket = int(halvings * kernels.BUCKETS_PER_HALVING.value) + 1
        return {
            "scale": _LOG2_E / draw.temperature,
            "top_k": top_k,
            "top_p": draw.top_p,
            "min_p": draw.min_p,
            "uniform": _uniform(draw),
            "last_bucket": min(last_bucket, kernels.BUCKETS.value - 1),
            "candidates_at": self._new_list() if top_k or draw.top_p < 1 else -1,
        }

    def _edits(self, edits: _Edits, vocab: int) -> dict[str, Any]:
        fields: dict[str, Any] = {"edited_at": self._copies * self._width}
        self._copies += 1
        if edits.mask:
            if 8 * len(edits.mask) < vocab:
                raise ValueError("the mask is too short")
            fields["mask_at"] = self._write(edits.mask)
        if biases := _biases(edits, vocab):
            packed = b"".join(struct.pack("if", *pair) for pair in biases.items())
            fields.update(biases_at=self._write(packed), biases=len(biases))
        if history := edits.history:
            seen = self._latest = self._count(history, edits.prompt_length)
            fields.update(
                seen_at=self._write(seen.pairs.tobytes()),
                seen=len(seen.pairs) // 2,
                repetition=max(edits.repetition, 1e-30),
                frequency=edits.frequency,
                presence=edits.presence,
            )
        return fields

    def _count(self, history: Sequence[int], prompt_length: int) -> _Seen:
        """A drafted row goes on from the row before. Its list is new, and so is not remembered."""
        if self._latest and (seen := self._latest.with_draft(history, prompt_length)):
            return seen
        seen = _last_seen.pop(id(history), None)
        if not (seen and seen.follow(history, prompt_length)):
            seen = _Seen(history, prompt_length)
        self.seen[id(history)] = seen
        return seen

    def _new_list(self) -> int:
        self._lists += 1
        return (self._lists - 1) * self._width

    def _write(self, data: bytes) -> int:
        start = len(self.words) // 4
        self.words += data
        self.words += bytes(-len(data) % 4)
        return start


def start(
    logits: Tensor, requests: list[SamplerInput]
) -> tuple[Tensor, Callable[[], list[Sampled]]]:
    """Queues the work. Gives each row's token, and a function that waits for the results."""
    plan, device = _Plan(logits), logits.device
    draws = [(row, _Draw(*fields)) for row, fields, _ in requests]
    for (row, draw), (_, _, edits) in zip(draws, requests, strict=True):
        plan.add(row, draw, _Edits(*edits) if edits else None)
    _last_seen.clear()
    _last_seen.update(plan.seen)

    table = _upload(np.array(plan.draws + plan.scored, np.float64), device)
    words = _upload(np.frombuffer(plan.words, np.int32), device)
    with torch.cuda.device_of(logits):
        tokens, scores = kernels.run_jobs(logits, plan.draws, plan.scored, table, words)
        # A copy to the host that does not block is made into pinned memory.
        host_tokens = tokens.to("cpu", non_blocking=True, copy=True)
        host_scores = None if scores is None else scores.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if logits.is_cuda else None

    def wait() -> list[Sampled]:
        if copied is not None:
            copied.synchronize()
        ids = host_tokens.tolist()
        scored = iter([] if host_scores is None else _read_scores(host_scores.numpy()))
        return [next(scored) if _is_scored(draw) else (ids[row], 0.0, [], 0) for row, draw in draws]

    return tokens, wait


def _is_scored(draw: _Draw) -> bool:
    return draw.logprobs >= 0 or draw.forced >= 0


def _upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """torch does not reuse pinned memory until the copies from it are done."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _biases(edits: _Edits, vocab: int) -> dict[int, float]:
    """A ban is a bias of -inf. It is lifted if the mask allows nothing else."""
    biases: dict[int, float] = {}
    for token, bias in edits.bias:
        biases[token] = biases.get(token, 0.0) + bias
    banned, allowed = {token for token in edits.banned if token < vocab}, vocab
    if banned and (mask := edits.mask):
        banned = {token for token in banned if mask[token // 8] >> token % 8 & 1}
        allowed = (int.from_bytes(mask, "little") & ((1 << vocab) - 1)).bit_count()
    return biases | dict.fromkeys(banned, -math.inf) if len(banned) < allowed else biases


def _uniform(draw: _Draw) -> float:
    return (_mix(_mix(draw.seed) ^ (draw.choice << 32 | draw.position)) >> 11) / 2**53


def _mix(x: int) -> int:
    """SplitMix64's finaliser."""
    x = (x + 0x9E3779B97F4A7C15) & _WORD
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _WORD
    return x ^ x >> 31


def _read_scores(scores: NDArray[np.int64]) -> list[Sampled]:
    keys = scores[:, kernels.BEST.value :]  # the best, the chosen, and the likeliest or else 0
    ids = kernels.LAST_ID.value - (keys & kernels.LAST_ID.value)
    ordered = np.where(keys, (keys >> kernels.ID_BITS.value) - kernels.KEY_BIAS.value, 0)
    values = np.copysign(np.abs(ordered).astype(np.int32).view(np.float32), ordered, dtype=float)
    # One at a time, since a vectorised logarithm need not round as the scalar one does.
    shares = (scores[:, kernels.TOTAL.value] / kernels.BEST_WEIGHT.value).tolist()
    log_totals = np.array([[math.log(share) if share else math.nan] for share in shares])
    with np.errstate(invalid="ignore", over="ignore"):  # logits need not be finite
        logprobs = (values - values[:, :1] - log_totals).astype(np.float32)
    ends, ranks = np.count_nonzero(keys, axis=1), scores[:, kernels.ABOVE.value] + 1
    rows = zip(ids.tolist(), logprobs.tolist(), ends.tolist(), ranks.tolist(), strict=True)
    return [
        (tokens[1], found[1], list(zip(tokens[2:end], found[2:end], strict=True)), rank)
        for tokens, found, end, rank in rows
    ]
