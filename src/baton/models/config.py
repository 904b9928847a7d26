"""Reads config.json. Defaults are those of transformers."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from baton.errors import SetupError
from baton.extras import require_extra
from baton.models import multimodal
from baton.models.rope_fields import gather_rope, yarn_amplitude
from baton.models.weights.formats import refuse_quantized
from baton.models.weights.safetensors import HEAD, is_bare, tensor_names
from baton.protocol.model import ModelConfig, Rope

T = TypeVar("T")
Count = Annotated[int, Meta(gt=0)]
Positive = Annotated[float, Meta(gt=0)]
Base = Annotated[float, Meta(gt=1)]


class _Kind(Struct):
    model_type: str | None = None
    architectures: list[str] | None = None


class _Rope(Struct, forbid_unknown_fields=True):
    rope_type: str | None = None
    type: str | None = None
    rope_theta: Base | None = None
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    partial_rotary_factor: float = 1.0
    attention_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    finetuned: bool | None = None  # has no effect


class _GridRope(_Rope):
    mrope_section: tuple[Count, Count, Count] | None = None
    mrope_interleaved: bool | None = None  # has no effect: the family decides


class _Llama(Struct):
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    original_max_position_embeddings: Count | None = None
    rms_norm_eps: Positive = 1e-6
    rope_theta: Base | None = None
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool | None = None
    sliding_window: int | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None


class _Mistral(_Llama):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: int | None = 4096


class _Qwen2(_Llama):
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    sliding_window: int | None = 4096
    use_sliding_window: bool | None = None
    max_window_layers: int = 28  # in spite of its name, how many layers come before the windows


class _Qwen3(_Qwen2):
    head_dim: Count | None = 128


class _Qwen2VL(_Qwen2):
    num_key_value_heads: Count | None = 8
    rms_norm_eps: Positive = 1e-5
    max_window_layers: int = 80
    rope_theta: Base | None = 1e6
    rope_scaling: _GridRope | None = None
    rope_parameters: _GridRope | None = None


class _Qwen3VL(_Qwen3):
    max_position_embeddings: Count = 128000
    rope_theta: Base | None = 5e5
    rope_scaling: _GridRope | None = None
    rope_parameters: _GridRope | None = None


class _Vision(Struct):
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


class _Multimodal(Struct):
    text_config: dict[str, Any] | None = None
    vision_config: _Vision | None = None
    tie_word_embeddings: bool | None = None


_FAMILIES: dict[str | None, tuple[str, type[_Llama]]] = {
    "llama": ("Llama", _Llama),
    "mistral": ("Mistral", _Mistral),
    "qwen2": ("Qwen2", _Qwen2),
    "qwen3": ("Qwen3", _Qwen3),
}

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
# The language models of multimodal folders, whose configs leave out the sizes that are the default.
_NESTED: dict[str, tuple[type[_Llama], tuple[int, ...]]] = {
    "llama": (_Llama, (32000, 4096, 11008, 32, 32)),
    "mistral": (_Mistral, (32000, 4096, 14336, 32, 32)),
    "qwen2": (_Qwen2, (151936, 4096, 22016, 32, 32)),
    "qwen3": (_Qwen3, (151936, 4096, 22016, 32, 32)),
    "qwen2_vl_text": (_Qwen2VL, (152064, 8192, 29568, 80, 64)),
    "qwen2_5_vl_text": (_Qwen2VL, (152064, 8192, 29568, 80, 64)),
    "qwen3_vl_text": (_Qwen3VL, (151936, 4096, 22016, 32, 32)),
}

# Fields that change the arithmetic, with the one value that is supported.
_FIXED: dict[str, object] = {
    "hidden_act": "silu",
    "mlp_bias": False,
    "rope_interleaved": False,
    "rope_traditional": False,
    "logit_scale": 1.0,
    "partial_rotary_factor": 1.0,
    "use_mrope": False,
    "qk_layer_norms": False,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "dual_chunk_attention_config": None,
    "attention_chunk_size": None,
    "per_layer_config": {},
}


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    fields = gather_rope(multimodal.read_fields(folder), path)
    kind, nesting = convert(fields, _Kind, path), multimodal.family_of(fields)
    if nesting and kind.architectures in (None, [nesting.architecture]):
        return _read_multimodal(folder, fields, nesting)
    family, shape = _FAMILIES.get(kind.model_type, ("", None))
    found = f"{', '.join(kind.architectures or ['a model'])} (model_type {kind.model_type!r})"
    if not shape:
        return _read_for_transformers(folder, fields, found)
    if kind.architectures not in (None, [f"{family}ForCausalLM"], [f"{family}Model"]):
        raise SetupError(
            f"{path} describes {found}; Baton serves {family}ForCausalLM and {family}Model"
        )
    if variant := _variant(fields, shape):
        _refuse_changed(fields, _FIXED.keys() - {"hidden_act", "mlp_bias"}, path)
        return _read_for_transformers(folder, fields, f"{found} with {variant}")
    config = _read_decoder(fields, shape, path)
    names = tensor_names(folder)
    bare = kind.architectures == [f"{family}Model"] or is_bare(names)
    return replace(config, generates=not bare or config.tied or HEAD in names)


def _variant(fields: dict[str, Any], shape: type[_Llama]) -> str | None:
    """What transformers honours in one of Baton's families, and Baton's own decoder does not."""
    for name in ("hidden_act", "mlp_bias")[: 1 + (shape is _Llama)]:
        if fields.get(name) not in (None, _FIXED[name]):
            return f"{name} = {fields[name]!r}"
    match fields.get("rope_scaling") or fields.get("rope_parameters"):
        case {"rope_type": "dynamic" | "longrope" as kind} | {
            "type": "dynamic" | "longrope" as kind
        }:
            return f"rope_type {kind!r}"
        case _:
            return None


def _read_for_transformers(folder: Path, fields: dict[str, Any], found: str) -> ModelConfig:
    refuse_quantized(folder / "config.json", fields)
    require_extra("torch", f"{found} is not one of Baton's own architectures, so it")
    from baton.models.transformers.config import describe

    return describe(folder, fields)


def _refuse_changed(fields: dict[str, Any], names: Iterable[str], path: Path) -> None:
    for name in sorted(names):
        if fields.get(name) not in (None, _FIXED[name]):
            raise SetupError(f"{path}: {name} = {fields[name]!r} is not supported")


def _read_multimodal(
    folder: Path, fields: dict[str, Any], family: multimodal.Family
) -> ModelConfig:
    path = folder / "config.json"
    refuse_quantized(path, fields)
    outer = convert(fields, _Multimodal, path)
    # Qwen2-VL and Qwen2.5-VL were published with the language model's fields at the top.
    text = outer.text_config or fields
    kind = text.get("model_type") or family.text
    kind = family.text if kind == fields["model_type"] else str(kind)
    if kind not in _NESTED:
        raise SetupError(
            f"{path}: the language model has model_type {kind!r}; Baton serves {', '.join(_NESTED)}"
        )
    shape, sizes = _NESTED[kind]
    config = _read_decoder(dict(zip(_SIZES, sizes, strict=True)) | text, shape, path)
    depth = 1
    if shape is _Qwen3VL:
        depth += len((outer.vision_config or _Vision()).deepstack_visual_indexes)
    if depth > config.layers:
        raise SetupError(f"{path}: deepstack_visual_indexes must be fewer than the layers")
    tied = outer.tie_word_embeddings or config.tied
    return replace(config, tied=tied, media_depth=depth)


def convert(fields: dict[str, Any], shape: type[T], path: Path) -> T:
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path}: {error}") from error


def _read_decoder(fields: dict[str, Any], shape: type[_Llama], path: Path) -> ModelConfig:
    refuse_quantized(path, fields)
    _refuse_changed(fields, _FIXED, path)
    raw = convert(fields, shape, path)
    kv_heads = raw.num_key_value_heads or raw.num_attention_heads
    if raw.num_attention_heads % kv_heads:
        raise SetupError(f"{path}: num_key_value_heads must divide num_attention_heads")
    head_dim = raw.head_dim or raw.hidden_size // raw.num_attention_heads
    rope = replace(_read_rope(raw, path), axes=_read_axes(raw, head_dim // 2, path))
    # Qwen's recipe adds yarn to a config and leaves max_position_embeddings as it was.
    stretched = int(rope.factor * rope.original_positions) if rope.kind == "yarn" else 0
    biased = bool(raw.attention_bias) and shape in (_Llama, _Qwen3, _Qwen3VL)
    return ModelConfig(
        vocab=raw.vocab_size,
        hidden=raw.hidden_size,
        intermediate=raw.intermediate_size,
        layers=raw.num_hidden_layers,
        heads=raw.num_attention_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=max(raw.max_position_embeddings, stretched),
        norm_epsilon=raw.rms_norm_eps,
        rope=rope,
        tied=raw.tie_word_embeddings,
        qkv_bias=biased or shape in (_Qwen2, _Qwen2VL),
        output_bias=biased,
        qk_norm=isinstance(raw, _Qwen3),
        windows=_read_windows(raw, path),
    )


def parameter_count(config: ModelConfig) -> int:
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    layer = config.hidden * (2 * queries + 2 * keys + 3 * config.intermediate + 2)
    layer += config.qkv_bias * (queries + 2 * keys) + config.output_bias * config.hidden
    layer += config.qk_norm * 2 * config.head_dim
    tables = 2 if config.generates and not config.tied else 1
    return config.layers * layer + (tables * config.vocab + 1) * config.hidden


def _read_windows(raw: _Llama, path: Path) -> tuple[int, ...]:
    window, first = raw.sliding_window, 0
    if isinstance(raw, _Qwen2):
        window, first = window if raw.use_sliding_window else None, raw.max_window_layers
    elif window is not None and not isinstance(raw, _Mistral):
        raise SetupError(f"{path}: sliding_window = {window} is not supported for Llama")
    sliding = [window is not None and i >= first for i in range(raw.num_hidden_layers)]
    if raw.layer_types is not None:
        sliding = [kind == "sliding_attention" for kind in raw.layer_types]
    if len(sliding) != raw.num_hidden_layers:
        raise SetupError(f"{path}: layer_types must have num_hidden_layers entries")
    if not any(sliding):
        return ()
    if window is None or window < 1:
        raise SetupError(f"{path} has sliding layers, but no positive sliding_window is in use")
    return tuple(window * slides for slides in sliding)


def _read_rope(raw: _Llama, path: Path) -> Rope:
    rope = raw.rope_scaling or raw.rope_parameters or _Rope()
    kind = rope.rope_type or rope.type or "default"
    theta = rope.rope_theta or raw.rope_theta or 10000.0
    original = raw.original_max_position_embeddings or rope.original_max_position_embeddings
    original = original or raw.max_position_embeddings
    if rope.partial_rotary_factor != 1:
        raise SetupError(f"{path}: partial_rotary_factor is not supported")

    def needed(field: str) -> Any:
        if (value := getattr(rope, field)) is None:
            raise SetupError(f"{path}: rope_type {kind!r} needs {field}")
        return value

    if not (rope.rope_type or rope.type) and rope.factor not in (None, 1):
        raise SetupError(f"{path}: the rotary factor {rope.factor} needs a rope_type")
    if kind == "default" or (kind == "mrope" and isinstance(rope, _GridRope)):
        return Rope(theta)
    if kind == "linear":
        return Rope(theta, kind, needed("factor"))
    if kind == "llama3":
        factors = needed("factor"), needed("low_freq_factor"), needed("high_freq_factor")
        return Rope(theta, kind, *factors, original)
    if kind == "yarn":
        factors = needed("factor"), rope.beta_slow or 1.0, rope.beta_fast or 32.0
        usual = yarn_amplitude(needed("factor"), rope.mscale, rope.mscale_all_dim)
        amplitude = rope.attention_factor or usual
        return Rope(theta, kind, *factors, original, amplitude, rope.truncate)
    raise SetupError(
        f"{path}: rope_type {kind!r} is not supported (default, linear, llama3 and yarn are)"
    )


def _read_axes(raw: _Llama, pairs: int, path: Path) -> tuple[int, ...]:
    if not isinstance(raw, _Qwen2VL | _Qwen3VL):
        return ()
    given = (raw.rope_scaling or raw.rope_parameters or _GridRope()).mrope_section
    section = given or ((24, 20, 20) if isinstance(raw, _Qwen3VL) else (16, 24, 24))
    if sum(section) != pairs:
        raise SetupError(f"{path}: mrope_section {list(section)} must add up to {pairs}")
    if isinstance(raw, _Qwen3VL):
        # The axes take turns, and time has the pairs that height and width do not need.
        return tuple(i % 3 if i // 3 < section[i % 3] else 0 for i in range(pairs))
    return tuple(axis for axis, count in enumerate(section) for _ in range(count))
