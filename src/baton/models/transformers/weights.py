"""Fills a model with one rank's part of a checkpoint.

transformers knows each family's older tensor names, and joins experts. Its loader is called
directly, since `from_pretrained` needs accelerate for a GPU, and may fetch kernels from the hub.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.modeling_utils import LoadStateDictConfig

from baton.backends.torch.rank import Rank
from baton.backends.torch.weights import read_shard
from baton.errors import SetupError
from baton.models.multimodal import decoder_name
from baton.models.transformers import sharding
from baton.models.weights.safetensors import HEAD, Safetensors, is_leftover
from baton.protocol.model import ModelConfig

_EXPERT = re.compile(r"\.experts\.(\d+)?")


@dataclass
class _LazyTensor:
    """A tensor that is read when transformers' loader indexes it, like a safetensors slice."""

    checkpoint: Safetensors
    name: str
    rank: Rank
    shard: sharding.Shard | None

    def __getitem__(self, _: Any) -> Tensor:
        if not self.shard:
            return read_shard(self.checkpoint, self.name, self.rank)
        part, size, axis = self.shard
        if (shape := self.checkpoint.shapes[self.name])[axis : axis + 1] != (size,):
            raise SetupError(f"{self.name} has shape {shape}; config.json implies a side of {size}")
        return read_shard(self.checkpoint, self.name, self.rank, part, axis)


def load(
    model: Any, config: ModelConfig, checkpoint: Safetensors, rank: Rank, wrapped: bool
) -> None:
    """`wrapped` means a multimodal checkpoint, of which only the language model is loaded."""
    conversions: list[Any] = get_model_conversion_mapping(model)
    plan = LoadStateDictConfig(
        device_map={"": rank.device},
        dtype=rank.dtype,
        dtype_plan=model._get_dtype_plan(rank.dtype),
        weight_mapping=conversions,
    )
    shards = sharding.divide_layers(model, config, rank) if rank.count > 1 else {}
    experts = sharding.divide_experts(model, rank) if rank.count > 1 else None
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    tensors = {}
    for saved in checkpoint.shapes:
        name = decoder_name(saved) if wrapped else saved
        if wrapped and name == saved != HEAD:
            continue
        renamed, _ = rename_source_key(name, renamings, [])
        shard = shards.get(renamed.removeprefix(f"{model.base_model_prefix}."))
        if experts and (expert := _EXPERT.search(renamed)):
            if not expert[1]:  # one tensor holds every expert
                shard = experts
            elif int(expert[1]) not in experts.part and int(expert[1]) < experts.size:
                continue  # another rank's expert
        tensors[name] = _LazyTensor(checkpoint, saved, rank, shard)

    found, _ = model._load_pretrained_model(model, tensors, None, plan)
    for name, shape, wanted in sorted(found.mismatched_keys):
        raise SetupError(f"{name} has shape {tuple(shape)}; config.json implies {tuple(wanted)}")
    _refuse(checkpoint, "lacks or has misshapen parts of", found.conversion_errors)
    model._finalize_model_loading(model, plan, found)
    _refuse(checkpoint, "lacks the tensor", found.missing_keys)
    unused = [name for name in found.unexpected_keys if not is_leftover(name)]
    _refuse(checkpoint, "has a tensor that the model does not use:", unused)


def _refuse(checkpoint: Safetensors, problem: str, names: Collection[str]) -> None:
    if names:
        more = f" (and {len(names) - 1} more)" * (len(names) > 1)
        raise SetupError(f"{checkpoint.name} {problem} {min(names)}{more}")
