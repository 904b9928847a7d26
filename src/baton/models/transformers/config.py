"""Describes a model that transformers computes, from its config.json alone."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from baton.backends.sharding import fitting_sizes
from baton.backends.torch.rank import Rank
from baton.models.transformers import meta_model, sharding
from baton.models.transformers.meta_model import Unsupported
from baton.models.transformers.probe import Layer, build_for_probe, probe_attention
from baton.protocol.model import ModelConfig, Rope, attention_groups

_UNRELATED = ("transformers_version", "_name_or_path", "torch_dtype", "dtype", "use_cache")
_described: dict[str, ModelConfig] = {}  # probing a model takes about a second


def describe(folder: Path, fields: dict[str, Any]) -> ModelConfig:
    """`rope` and `norm_epsilon` in the result are placeholders. transformers applies both."""
    shaping = {name: value for name, value in fields.items() if name not in _UNRELATED}
    digest = hashlib.sha256(json.dumps(shaping, sort_keys=True).encode()).hexdigest()[:16]
    if digest not in _described:
        with meta_model.refusing_errors(folder, fields), meta_model.building():
            _described[digest] = _describe(meta_model.text_config(fields), digest)
    return _described[digest]


def _describe(config: Any, digest: str) -> ModelConfig:
    model = build_for_probe(config)
    layers, hidden = probe_attention(model)
    heads, kv_heads, head_dim, _ = layers[0]
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    # The width of the gated MLP that has as many parameters, for guesses at memory and cost.
    rest = sum(each.numel() for each in model.parameters()) - table.numel() - head.numel()
    intermediate = (rest // (len(layers) * hidden) - 2 * (heads + kv_heads) * head_dim) // 3
    described = ModelConfig(
        vocab=min(len(table), len(head)),
        hidden=hidden,
        intermediate=max(1, intermediate),
        layers=len(layers),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=_context(config),
        norm_epsilon=0.0,
        rope=Rope(0.0),
        tied=bool(getattr(config, "tie_word_embeddings", False)),
        cache=attention_groups([layer.window for layer in layers]),
        transformers_model=f"{type(model).__name__}:{digest}",
    )
    return replace(described, max_ranks=_max_ranks(model, described))


def _context(config: Any) -> int:
    """The context length, which ends before the rotary frequencies would change.

    transformers picks them by a step's furthest position, which may be another sequence's, and
    written pages would keep the old ones. `dynamic` changes only past the usual limit.
    """
    if not (most := getattr(config, "max_position_embeddings", None)) or most < 0:
        raise Unsupported("its config has no max_position_embeddings")
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in (ropes, *ropes.values()):
        if isinstance(rope, dict) and rope.get("rope_type") == "yarn":
            # As in models/arch, Qwen's recipe leaves max_position_embeddings as it was.
            original = rope.get("original_max_position_embeddings") or most
            most = max(most, (rope.get("factor") or 1) * original)
        elif isinstance(rope, dict) and (
            rope.get("rope_type") == "longrope" or "long_mscale" in rope
        ):
            most = min(most, rope["original_max_position_embeddings"])
    return int(most)


def _max_ranks(model: Any, config: ModelConfig) -> int:
    """Finds the largest slice. It tries a split, since some models hard-code their head count."""
    sizes = fitting_sizes(config)
    if len(sizes) == 1 or not sharding.has_plain_plan(model):
        return 1
    rank = Rank(torch.device("meta"), 0, sizes[1])
    own = len(rank.share(config.heads)), len(rank.kv_heads(config.kv_heads)), config.head_dim
    sharding.divide_layers(model, config, rank)
    try:
        layers, _ = probe_attention(model)
    except (RuntimeError, ValueError, Unsupported):
        return 1
    if layers[0] != Layer(*own, layers[0].window):
        return 1
    return min([config.heads, *map(sharding.count_of, sharding.experts_of(model).values())])
