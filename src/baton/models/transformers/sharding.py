"""Divides a model among a slice's ranks: linear layers by its config's plan, and experts by number.

The rest, with the embeddings and the output layer, is whole on every rank.
"""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from baton.backends.torch.rank import Rank
from baton.protocol.model import ModelConfig

# Layers that are known to hold one matrix, not several fused ones, and so can be split by output.
_BY_OUTPUT = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "fc1", "c_fc"}


class Shard(NamedTuple):
    """A rank's `part` of a tensor that has `size` along that `axis`."""

    part: range
    size: int
    axis: int = 0


def experts_of(model: Any) -> dict[str, Any]:
    """The modules that keep all their experts' matrices in one tensor."""
    return {
        name: module
        for name, module in model.named_modules()
        if name.endswith(".experts") and getattr(getattr(module, "down_proj", None), "ndim", 0) == 3
    }


def count_of(experts: Any) -> int:
    return len(experts.down_proj)


def has_plain_plan(model: Any) -> bool:
    """Whether the model's tensor-parallel plan splits only unfused linear layers."""
    for each in get_model_conversion_mapping(model):
        if isinstance(each, WeightConverter) and "experts." not in each.target_patterns[0]:
            return False
    planned = _planned(model)
    return bool(planned) and all(
        isinstance(module, nn.Linear)
        and (rule == "rowwise" or (rule == "colwise" and name.rpartition(".")[2] in _BY_OUTPUT))
        for name, (module, rule) in planned.items()
    )


def divide_layers(model: Any, config: ModelConfig, rank: Rank) -> dict[str, Shard]:
    """Shrinks the layers before loading. Returns each shard by its tensor's base model name."""
    heads, kv_heads = rank.share(config.heads), rank.kv_heads(config.kv_heads)
    kv_rows = rank.head_rows(config.kv_heads * config.head_dim, config.head_dim)
    shards = {}
    for name, (module, rule) in _planned(model).items():
        axis = int(rule == "rowwise")
        size = module.weight.shape[axis]
        part = kv_rows if name.endswith(("k_proj", "v_proj")) else rank.share(size)
        for field in ("weight", "bias")[: 1 + (module.bias is not None and not axis)]:
            shards[f"{name}.{field}"] = shard = Shard(part, size, axis)
            _shrink(module, field, shard)
        if axis:
            module.forward = partial(_summed, module, rank)
    for module in model.modules():
        if hasattr(module, "num_key_value_groups"):
            module.num_key_value_groups = len(heads) // len(kv_heads)
    return shards


def divide_experts(model: Any, rank: Rank) -> Shard | None:
    """Shrinks each layer to this rank's experts. Every layer has the same number of experts."""
    shard = None
    for experts in experts_of(model).values():
        shard = Shard(rank.share(count_of(experts)), count_of(experts))
        for field, _ in list(experts.named_parameters(recurse=False)):
            _shrink(experts, field, shard)
        experts.num_experts = len(shard.part)
        experts.forward = partial(_local_experts, experts.forward, shard.part, rank)
    return shard


def _planned(model: Any) -> dict[str, tuple[Any, str]]:
    plan = model.config.base_model_tp_plan or {}
    return {
        name: (module, rule)
        for name, module in model.base_model.named_modules()
        for pattern, rule in plan.items()
        if fnmatchcase(name, pattern)
        and name.count(".") == pattern.count(".")
        and not rule.startswith(("replicate", "embedding"))
    }


def _shrink(module: Any, field: str, shard: Shard) -> None:
    narrowed = getattr(module, field).narrow(shard.axis, 0, len(shard.part))
    setattr(module, field, nn.Parameter(narrowed))


def _summed(layer: Any, rank: Rank, x: Tensor) -> Tensor:
    bias = layer.bias if rank.number == 0 else None
    return rank.add_up(nn.functional.linear(x, layer.weight, bias))


def _local_experts(
    forward: Callable[..., Tensor],
    own: range,
    rank: Rank,
    hidden: Tensor,
    chosen: Tensor,
    weights: Tensor,
) -> Tensor:
    """Runs this rank's experts, with one row for each time that a token chose one of them."""
    rows, places = torch.where((chosen >= own.start) & (chosen < own.stop))
    total = torch.zeros_like(hidden)
    if len(rows):
        picked = chosen[rows, places, None] - own.start, weights[rows, places, None]
        total.index_add_(0, rows, forward(hidden[rows], *picked).to(total.dtype))
    return rank.add_up(total)
