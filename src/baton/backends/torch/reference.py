"""Reference kernels in plain torch. They run on CPUs, and Triton's are tested against them.

Activations are fp32 or bf16, and arithmetic within a kernel is fp32. Heads are [rows, heads, dim],
and may be views whose rows are further apart. A layer's keys or values are bf16
[pages, kv heads, PAGE_TOKENS, dim].
"""

import torch
from torch import Tensor

from baton.backends.torch.step import SequenceRows, Step
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import pages_for


def rms_norm(x: Tensor, scale: Tensor, epsilon: float) -> Tensor:
    """Of [rows, width]."""
    return _normed(x, scale, epsilon).to(x.dtype)


def silu_mul(both: Tensor) -> Tensor:
    """Of [rows, 2 * width], with the gate first."""
    gate, up = both.float().chunk(2, dim=1)
    return (torch.nn.functional.silu(gate) * up).to(both.dtype)


def rotate(
    queries: Tensor,
    keys: Tensor,
    turns: Tensor,
    norms: tuple[Tensor, Tensor, float] | None = None,
) -> None:
    """In place. `turns` are fp32 [rows, dim]: cosines, and then sines.

    With `norms`, each head is first normalised with the scale for queries or that for keys.
    """
    cos, sin = turns[:, None].chunk(2, dim=2)
    for heads, scale in zip((queries, keys), norms[:2] if norms else (None, None), strict=True):
        x = _normed(heads, scale, norms[2]) if norms and scale is not None else heads.float()
        low, high = x.chunk(2, dim=2)
        heads.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2))


def write_kv(
    keys: Tensor, values: Tensor, key_pages: Tensor, value_pages: Tensor, step: Step
) -> None:
    page, place = step.slots // PAGE_TOKENS, step.slots % PAGE_TOKENS
    key_pages[page, :, place] = keys.to(key_pages.dtype)
    value_pages[page, :, place] = values.to(value_pages.dtype)


def attend(
    queries: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    step: Step,
    scale: float,
    window: int = 0,
    softcap: float = 0.0,
) -> Tensor:
    """Causal, over KV that has been written. The result is contiguous.

    A query sees the last `window` keys, or with 0 all of them. With a `softcap`, a scaled score s
    becomes softcap * tanh(s / softcap). What lies past a sequence's end may be anything, even NaN.
    """
    out = queries.new_empty(queries.shape)
    for number, seq in enumerate(step.sequences):
        first = max(0, seq.length - seq.rows + 1 - window) if window else 0
        pages = step.table[number, first // PAGE_TOKENS : pages_for(seq.length)]
        seen = slice(first % PAGE_TOKENS, first % PAGE_TOKENS + seq.length - first)
        keys, values = (
            each[pages].transpose(0, 1).flatten(1, 2)[:, seen].float()
            for each in (key_pages, value_pages)
        )
        rows = slice(seq.first, seq.first + seq.rows)
        own = queries[rows].float().transpose(0, 1)
        visible = _visible(seq, first, window, queries.device)
        out[rows] = _attend(own, keys, values, visible, scale, softcap).transpose(0, 1)
    return out


def _visible(seq: SequenceRows, first: int, window: int, device: torch.device) -> Tensor:
    positions = torch.arange(first, seq.length, device=device)
    behind = positions[-seq.rows :, None] - positions
    return (behind >= 0) & (behind < (window or seq.length))


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float, softcap: float
) -> Tensor:
    """[heads, rows, dim]. The heads that share keys are taken as more rows."""
    grouped = queries.reshape(len(keys), -1, queries.shape[2])
    visible = visible.repeat(len(queries) // len(keys), 1)
    if softcap:
        scores = softcap * torch.tanh(grouped @ keys.mT * (scale / softcap))
        attended = scores.masked_fill_(~visible, -torch.inf).softmax(2) @ values
    else:
        attention = torch.nn.functional.scaled_dot_product_attention
        attended = attention(grouped[None], keys[None], values[None], visible, scale=scale)
    return attended.reshape(queries.shape)


def _normed(x: Tensor, scale: Tensor, epsilon: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * scale
