"""Why a worker refuses a sequence. The frontend checks too, but nothing may crash a worker."""

import math

from baton.protocol.model import ModelConfig
from baton.protocol.sequence import Sampling, Sequence


def refusal_reason(
    sequence: Sequence, config: ModelConfig, capacity: int, *, hand_off: bool
) -> str | None:
    """`capacity` is the longest sequence that the worker has pages for."""
    sampling = sequence.sampling
    tokens = [*sequence.prompt, *sequence.output, *(token for token, _ in sampling.bias)]
    if not sequence.prompt or len(sequence.output) >= sampling.max_tokens:
        return "there is nothing to compute"
    if min(tokens) < 0 or max(tokens) >= config.vocab or not 0 < sampling.vocab <= config.vocab:
        return "a token is outside the vocabulary"
    if sequence.scope.model:
        return "this worker does not have its model"
    if not _in_range(sampling):
        return "a sampling parameter is out of range"
    if sequence.media and not (config.media_depth and _media_fit(sequence)):
        return "its media do not fit the prompt or the model"
    if not (config.generates or sampling.reduction):
        return "this model only embeds"
    if not config.causal:
        return _pooling_refusal(sequence, capacity)
    if sampling.reduction == "first" or sequence.second_segment or sequence.unpooled:
        return "a causal model has no segments, and pools up to its last token"
    needed = sequence.length if hand_off else sequence.kv_tokens
    if needed > capacity:
        return f"it needs KV for {needed} tokens, and this worker has {capacity}"
    return None


def _pooling_refusal(sequence: Sequence, capacity: int) -> str | None:
    length = sequence.length
    if length > capacity:
        return f"it has {length} tokens, and this model reads {capacity} at most"
    if not (0 <= sequence.second_segment < length and 0 <= sequence.unpooled < length):
        return "its second text, or its first pooled token, is past its end"
    if sequence.scope.adapter or sequence.sampling.grammar:
        return "this model takes no adapter and no grammar"
    return None


def _media_fit(sequence: Sequence) -> bool:
    end, totals = 0, dict[bytes, int]()
    for span in sequence.media:
        rows, total = span.stretch.rows, totals.setdefault(span.key, span.total)
        is_inside = span.start >= end and 0 <= span.first < span.first + rows <= span.total == total
        if not is_inside or len(span.stretch.places) not in (0, 12 * rows):
            return False
        end = span.end
    return end <= len(sequence.prompt)


def _in_range(s: Sampling) -> bool:
    counts = s.top_k, s.choice, s.logprobs or 0, s.prompt_logprobs or 0, *s.stop_ids
    return (
        0 <= s.temperature < math.inf
        and 0 <= s.top_p <= 1
        and 0 <= s.min_p <= 1
        and 0 <= s.seed < 2**64
        and all(0 <= count < 2**31 for count in counts)
        and (s.reduction is None or s.max_tokens == 1)
    )
