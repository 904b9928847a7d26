"""Finds out what a model's attention needs, by running the model on meta tensors without weights.

A page holds keys and values of one shape for each layer, and nothing else. So tokens may
affect each other only through causal attention, with at most a window and a soft cap.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from baton.models.transformers import meta_model
from baton.models.transformers.meta_model import Unsupported
from baton.models.transformers.sharding import experts_of

_PROBE = "baton_probe"
_ROWS = 13
_MAX_HEAD_DIM = 256
_STATEFUL = re.compile(
    "Mamba|DeltaNet|Recurrent|Rglru|Rwkv|LSTM|LightningAttention|LinearAttention"
)
_LAYER_TYPES = {"full_attention", "sliding_attention", "attention"}
_FEATURES = {
    "add_cross_attention": "cross-attention",
    "alibi": "ALiBi",
    "attention_chunk_size": "chunked attention",
    "dual_chunk_attention_config": "chunked attention",
    "n_recurrent_loops": "recurrent layers",
    "num_kv_shared_layers": "layers that share their KV",
    "use_bidirectional_attention": "bidirectional attention",
}
_ARGUMENTS = {"s_aux": "attention sinks", "position_bias": "a position bias"}


class Layer(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    window: int


def build_for_probe(config: Any) -> Any:
    """Builds the model to probe, unless its config or its modules already rule it out."""
    if getattr(config, "is_heterogeneous", False):
        raise Unsupported("its layers differ in shape (per_layer_config)")
    for field, feature in _FEATURES.items():
        if getattr(config, field, None):
            raise Unsupported(f"it has {feature} ({field})")
    if not getattr(config, "is_causal", True):
        raise Unsupported("it has bidirectional attention (is_causal)")
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise Unsupported(f"it has layers of the type {', '.join(sorted(others))}")
    model = meta_model.build(config, torch.bfloat16, "eager", "eager")
    for module in model.modules():
        if isinstance(module, nn.Conv1d | nn.RNNBase) or _STATEFUL.search(type(module).__name__):
            raise Unsupported(
                f"it has a {type(module).__name__}, and pages cannot hold the state of "
                "state-space, linear-attention, convolution or recurrent layers"
            )
    if not model._can_set_attn_implementation():
        raise Unsupported(meta_model.NO_ATTENTION_INTERFACE)
    model.config._attn_implementation = _PROBE
    for experts in experts_of(model).values():
        experts.forward = lambda hidden, *_, **__: hidden  # routing needs real values
    return model


def probe_attention(model: Any) -> tuple[list[Layer], int]:
    """Returns each call of attention in order, and the width of the last hidden states."""
    layers: list[Layer] = []
    widths: list[int] = []
    meta_model.set_attention(
        model, lambda *given, **named: _record_attention(layers, *given, **named)
    )
    hook = meta_model.body(model).register_forward_hook(
        lambda _, __, output: widths.append(output[0].shape[-1])
    )
    ids = torch.zeros(1, _ROWS, dtype=torch.int64, device="meta")
    with torch.no_grad(), _MetaMode() as mode:
        model(input_ids=ids, position_ids=ids, use_cache=False)
    hook.remove()
    if not layers:
        raise Unsupported(meta_model.NO_ATTENTION_INTERFACE)
    if len({layer[:3] for layer in layers}) > 1:
        raise Unsupported("its layers differ in the number or size of their heads")
    if mode.counted_rows:
        raise Unsupported("it counts positions from the start of a step, and not of a sequence")
    return layers, widths[-1]


class _MetaMode(TorchFunctionMode):
    """Answers False when a meta tensor's value is read, and notes if the model numbers its rows."""

    counted_rows = False

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        given: tuple[Any, ...] = (),
        named: dict[str, Any] | None = None,
    ) -> Any:
        if function in (Tensor.__bool__, Tensor.item, Tensor.__contains__) and given[0].is_meta:
            return False
        result = function(*given, **named or {})
        self.counted_rows |= function is torch.arange and len(result) == _ROWS
        return result


def _mask(local_size: int | None = None, use_vmap: bool = False, **named: Any) -> Tensor:
    """Makes a mask that carries its window size, since some layers do not pass it on."""
    if use_vmap:
        raise Unsupported("it adds a pattern of its own to the causal mask")
    mask: Any = torch.empty(1, 1, _ROWS, _ROWS, dtype=named.get("dtype"), device="meta")
    mask.window = local_size or 0
    return mask  # type: ignore[no-any-return]


def _record_attention(
    layers: list[Layer],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **named: Any,
) -> Tensor:
    causal = named.get("is_causal")
    if attention_mask is None or not (getattr(module, "is_causal", True) or causal):
        raise Unsupported("it has bidirectional attention")
    if not hasattr(attention_mask, "window"):
        raise Unsupported("it adds a mask or a bias of its own to attention's scores")
    for name, given in named.items():
        if isinstance(given, Tensor) and name not in ("position_ids", "cache_position"):
            raise Unsupported(f"its attention takes {_ARGUMENTS.get(name, 'a tensor')} ({name})")
    (_, heads, _, dim), kv_heads = query.shape, key.shape[1]
    if key.shape != value.shape:
        raise Unsupported(
            f"its keys have {dim} dimensions and its values {value.shape[-1]}, as in latent "
            "attention (MLA), and a page needs them alike"
        )
    if (query.shape[0], query.shape[2], key.shape[2]) != (1, _ROWS, _ROWS):
        raise Unsupported("its attention does not have one query and one key for each token")
    if heads % kv_heads:
        raise Unsupported("num_key_value_heads must divide num_attention_heads")
    if dim % 2 or dim > _MAX_HEAD_DIM:
        raise Unsupported(f"head_dim is {dim}, and must be even and at most {_MAX_HEAD_DIM}")
    layers.append(Layer(heads, kv_heads, dim, attention_mask.window))
    return query.transpose(1, 2).contiguous()


transformers.AttentionInterface.register(_PROBE, meta_model.dispatch)
transformers.AttentionMaskInterface.register(_PROBE, _mask)
