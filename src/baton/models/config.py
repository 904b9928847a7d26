"""Reads config.json and generation_config.json."""

import logging
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from baton.protocol.errors import SetupError
from baton.protocol.files import read_json
from baton.protocol.model import GenerationDefaults, ModelConfig, Rope

log = logging.getLogger(__name__)

Count = Annotated[int, Meta(gt=0)]
Positive = Annotated[float, Meta(gt=0)]


class _Kind(Struct):
    model_type: str | None = None
    architectures: list[str] | None = None


class _Rope(Struct):
    rope_type: str | None = None
    type: str | None = None
    rope_theta: Positive | None = None
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    partial_rotary_factor: float = 1.0


class _Llama(Struct):
    """The defaults are those of transformers."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive | None = None
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    tie_word_embeddings: bool = False


# Fields that change the arithmetic, with the one value that is supported.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "sliding_window": None,
    "quantization_config": None,
}


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    kind = read_json(path, _Kind)
    if kind.model_type != "llama" or kind.architectures not in (None, ["LlamaForCausalLM"]):
        found = ", ".join(kind.architectures or ["no architecture"])
        raise SetupError(
            f"{path} describes {found} (model_type {kind.model_type!r}); "
            "Baton serves LlamaForCausalLM"
        )
    fields = read_json(path, dict[str, Any])
    for name, supported in _FIXED.items():
        if fields.get(name) not in (None, supported):
            raise SetupError(f"{path}: {name} = {fields[name]!r} is not supported")

    raw = read_json(path, _Llama)
    kv_heads = raw.num_key_value_heads or raw.num_attention_heads
    if raw.num_attention_heads % kv_heads:
        raise SetupError(f"{path}: num_key_value_heads must divide num_attention_heads")
    return ModelConfig(
        vocab=raw.vocab_size,
        hidden=raw.hidden_size,
        intermediate=raw.intermediate_size,
        layers=raw.num_hidden_layers,
        heads=raw.num_attention_heads,
        kv_heads=kv_heads,
        head_dim=raw.head_dim or raw.hidden_size // raw.num_attention_heads,
        max_positions=raw.max_position_embeddings,
        norm_epsilon=raw.rms_norm_eps,
        rope=_read_rope(raw, path),
        tied=raw.tie_word_embeddings,
    )


def _read_rope(raw: _Llama, path: Path) -> Rope:
    rope = raw.rope_scaling or raw.rope_parameters or _Rope()
    kind = rope.rope_type or rope.type or "default"
    theta = rope.rope_theta or raw.rope_theta or 10000.0
    if rope.partial_rotary_factor != 1:
        raise SetupError(f"{path}: partial_rotary_factor is not supported")

    def needed(field: str) -> Any:
        if (value := getattr(rope, field)) is None:
            raise SetupError(f"{path}: rope_type {kind!r} needs {field}")
        return value

    if kind == "default":
        return Rope(theta)
    if kind == "linear":
        return Rope(theta, kind, needed("factor"))
    if kind == "llama3":
        factors = needed("factor"), needed("low_freq_factor"), needed("high_freq_factor")
        return Rope(theta, kind, *factors, needed("original_max_position_embeddings"))
    raise SetupError(f"{path}: rope_type {kind!r} is not supported (default, linear, llama3 are)")


class _Generation(Struct):
    eos_token_id: int | list[int] | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_new_tokens: Count | None = None
    repetition_penalty: float | None = None
    min_p: float | None = None

    def stop_ids(self) -> set[int]:
        ids = self.eos_token_id
        return {ids} if isinstance(ids, int) else set(ids or ())


def read_defaults(folder: Path) -> GenerationDefaults:
    path = folder / "generation_config.json"
    raw = read_json(path, _Generation) if path.exists() else _Generation()
    for field, neutral in [("repetition_penalty", 1), ("min_p", 0)]:
        if getattr(raw, field) not in (None, neutral):
            log.warning("%s sets %s, which Baton does not apply", path.name, field)
    stop_ids = raw.stop_ids() | read_json(folder / "config.json", _Generation).stop_ids()
    return GenerationDefaults(
        temperature=1.0 if raw.temperature is None else raw.temperature,
        top_k=raw.top_k or 0,
        top_p=1.0 if raw.top_p is None else raw.top_p,
        max_tokens=raw.max_new_tokens,
        stop_ids=tuple(sorted(stop_ids)),
    )
