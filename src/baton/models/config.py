"""Reads a model's config.json into a `ModelConfig`, and decides what computes the model.

A model type that is listed in models/arch runs on Baton's own code. Any other goes to transformers.
"""

import math
from collections.abc import Container
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
from msgspec import Struct
from msgspec.structs import replace

from baton.backends.ops import Expert, Forward, trace_weights
from baton.errors import SetupError
from baton.extras import require_extra
from baton.model_files import convert
from baton.models import multimodal
from baton.models.arch import ARCHITECTURES, find_architecture
from baton.models.arch.base import Architecture
from baton.models.arch.bidirectional import Bidirectional
from baton.models.checkpoint import open_checkpoint
from baton.models.pooling_head import read_head
from baton.models.rope_fields import gather_rope, rope_type
from baton.models.unsupported import find_unsupported
from baton.models.weights.quantized.methods import read_quantization
from baton.models.weights.safetensors import HEAD, has_weights, is_bare, tensor_names
from baton.protocol.model import Fingerprint, ModelConfig, Quantization


class _Kind(Struct):
    model_type: str | None = None
    architectures: list[str] | None = None


class _Multimodal(Struct):
    text_config: dict[str, Any] | None = None
    vision_config: dict[str, Any] | None = None
    tie_word_embeddings: bool | None = None


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    fields = gather_rope(multimodal.read_fields(folder), path)
    kind, family = convert(fields, _Kind, path), multimodal.family_of(fields)
    found = f"{', '.join(kind.architectures or ['a model'])} (model_type {kind.model_type!r})"
    if unsupported := find_unsupported(fields):
        raise SetupError(f"{found} in {folder} {unsupported.explain('--engine vllm')}")
    read_quantization(folder, fields)  # it refuses the formats that Baton does not read
    if family and kind.architectures in (None, [f"{family.stem}ForConditionalGeneration"]):
        return _read_multimodal(fields, family, path)
    architecture = find_architecture(kind.model_type) if kind.model_type in ARCHITECTURES else None
    if not (architecture and architecture.standalone):
        return _read_for_transformers(folder, fields, found)
    if issubclass(architecture, Bidirectional):
        return _read_bidirectional(architecture, fields, found, path)
    with_head = f"{architecture.__name__}ForCausalLM"
    headless = architecture.headless or f"{architecture.__name__}Model"
    text = fields
    if architecture.unused and "text_config" in fields:
        with_head = f"{architecture.__name__}ForConditionalGeneration"
        text = _text_fields(architecture, fields, path)
    if kind.architectures not in (None, [with_head], [headless]):
        raise SetupError(f"{path} describes {found}; Baton serves {with_head} and {headless}")
    if variant := _transformers_variant(architecture, text, path):
        return _read_for_transformers(folder, fields, f"{found} with {variant}")
    config = _read_architecture(str(kind.model_type), text, path)
    if tower := multimodal.optional_tower_of(fields):
        config = replace(config, media_depth=1, bidirectional_media=tower.bidirectional)
    names = tensor_names(folder)
    bare = kind.architectures == [headless] or is_bare(names)
    return replace(config, generates=not bare or config.tied or HEAD in names)


def read_fingerprint(folder: Path, config: ModelConfig, quantization: Quantization) -> Fingerprint:
    """The fingerprint without the packed weights' digest, which only loading gives.

    For a folder that has no weights, the other digests of weights are empty too.
    """
    file = folder / "tokenizer.json"
    tokenizer = xxhash.xxh3_128_hexdigest(file.read_bytes()) if file.exists() else ""
    if not has_weights(folder):
        return Fingerprint("", config, quantization, tokenizer=tokenizer)
    checkpoint, head = open_checkpoint(folder), read_head(folder)
    digests = checkpoint.tower, checkpoint.digest, tokenizer, head.digest if head else ""
    return Fingerprint("", config, quantization, *digests)


def forward_of(config: ModelConfig) -> Forward:
    """The forward pass of a model whose architecture is in models/arch."""
    return partial(find_architecture(config.architecture).forward, config)


def check_weights(folder: Path) -> None:
    """Raises unless the tensors are those that the config needs. It reads no weights."""
    checkpoint = open_checkpoint(folder)
    weights = trace_weights(forward_of(checkpoint.resolve_tie(read_config(folder))))
    checkpoint.require({weight.name: weight.shape for weight in weights})


def parameter_count(config: ModelConfig) -> int:
    """Exact for Baton's own architectures. For others it is an estimate from the sizes."""
    if config.architecture:
        return sum(math.prod(weight.shape) for weight in set(trace_weights(forward_of(config))))
    tables, norms = 1 if config.tied else 2, 2 * config.layers + 1
    return config.layer_parameters + (tables * config.vocab + norms) * config.hidden


def _read_architecture(model_type: str, fields: dict[str, Any], path: Path) -> ModelConfig:
    architecture = find_architecture(model_type)
    _refuse_unsupported(architecture, fields, path)
    parsed = convert(fields, architecture, path)
    try:
        config = replace(parsed.model_config(), architecture=model_type)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from error
    return _with_traced_sizes(config)


def _read_bidirectional(
    architecture: type[Bidirectional], fields: dict[str, Any], found: str, path: Path
) -> ModelConfig:
    served = [architecture.__name__ + ending for ending in architecture.kinds]
    if (fields.get("architectures") or served)[0] not in served:
        raise SetupError(f"{path} describes {found}; Baton serves {', '.join(served)}")
    if quantization := read_quantization(path.parent, fields):
        raise SetupError(
            f"{path} describes {found} with {quantization.method} weights, which Baton reads only "
            "for causal models. Use the original, with --quantization int8 if memory is short."
        )
    return _read_architecture(fields["model_type"], fields, path)


def _with_traced_sizes(config: ModelConfig) -> ModelConfig:
    """A token is multiplied only by the experts that it chooses.

    Each rank of a slice needs an expert, and a key head of the recurrent layers.
    """
    limits = [config.heads, config.recurrent.key_heads if config.recurrent else config.heads]

    def for_one_token(ops: Any) -> None:
        def choose(x: None, scores: None, experts: list[Expert], chosen: int, **_: Any) -> None:
            limits.append(len(experts))
            record(experts[:chosen])

        record, ops.experts = ops.experts, choose
        ops.embed_positions = ops.embed_segments = lambda *_: None  # they multiply nothing
        forward_of(config)(ops)

    matrices = [w for w in trace_weights(for_one_token) if len(w.shape) > 1 and w.split != "vocab"]
    return replace(
        config,
        layer_parameters=sum(math.prod(matrix.shape) for matrix in matrices),
        max_ranks=min(limits) if 1 < min(limits) < config.heads else 0,
    )


def _text_fields(
    architecture: type[Architecture], fields: dict[str, Any], path: Path
) -> dict[str, Any]:
    """The language model's fields, for a multimodal model whose tower is optional or unused."""
    outer = convert(fields, _Multimodal, path)
    text = architecture.nested_defaults | (outer.text_config or {})
    tied = outer.tie_word_embeddings
    return text if tied is None else text | {"tie_word_embeddings": tied}


def _read_multimodal(fields: dict[str, Any], family: multimodal.Family, path: Path) -> ModelConfig:
    outer = convert(fields, _Multimodal, path)
    # Qwen2-VL and Qwen2.5-VL were published with the language model's fields at the top.
    text = outer.text_config or fields
    kind = text.get("model_type") or family.text
    kind = family.text if kind == fields["model_type"] else str(kind)
    if kind not in multimodal.LANGUAGE_MODELS:
        served = ", ".join(multimodal.LANGUAGE_MODELS)
        raise SetupError(
            f"{path}: the language model has model_type {kind!r}; Baton serves {served}"
        )
    text = find_architecture(kind).nested_defaults | text | {"vision_config": outer.vision_config}
    config = _read_architecture(kind, text, path)
    tied = outer.tie_word_embeddings or config.tied
    return replace(config, tied=tied, media_depth=config.media_depth or 1)


def _transformers_variant(
    architecture: type[Architecture], fields: dict[str, Any], path: Path
) -> str | None:
    """Names a setting that Baton's forward pass lacks and transformers' has, if there is one."""
    _refuse_unsupported(architecture, fields, path, architecture.left_to_transformers)
    for name in architecture.left_to_transformers:
        if fields.get(name) not in (None, architecture.fixed[name]):
            return f"{name} = {fields[name]!r}"
    if variant := architecture.transformers_variant(fields):
        return variant
    kind = rope_type(fields.get("rope_scaling") or fields.get("rope_parameters"))
    return f"rope_type {kind!r}" if kind in ("dynamic", "longrope") else None


def _read_for_transformers(folder: Path, fields: dict[str, Any], found: str) -> ModelConfig:
    if quantization := read_quantization(folder, fields):
        raise SetupError(
            f"{found} is computed by transformers, and Baton reads {quantization.method} weights "
            "only for its own architectures. Use the original model, or --engine vllm."
        )
    require_extra("torch", f"{found} is not one of Baton's own architectures, so it")
    from baton.models.transformers.config import describe

    return describe(folder, fields)


def _refuse_unsupported(
    architecture: type[Architecture], fields: dict[str, Any], path: Path, skip: Container[str] = ()
) -> None:
    for name, supported in sorted(architecture.fixed.items()):
        if name not in skip and fields.get(name) not in (None, supported):
            raise SetupError(
                f"{path}: {name} = {fields[name]!r} is not supported. Try --engine vllm."
            )
