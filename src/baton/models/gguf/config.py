"""Writes a GGUF's metadata as config.json, generation_config.json and the pooling files."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from baton.errors import SetupError
from baton.model_files import Count, Positive
from baton.models.gguf import qwen3_5
from baton.models.gguf.architectures import ARCHITECTURES, EXPERT_KEYS, NEUTRAL, Architecture, Keys
from baton.models.unsupported import UNSUPPORTED
from baton.models.weights.tensor_files import Tensor

Fields = dict[str, Any]

ROPE_FREQS = "rope_freqs.weight"  # Llama 3's scaling: a divisor for each rotary frequency
ARCHITECTURE_FIELD = "gguf_architecture"  # in config.json, marks a model as a GGUF's

_REQUIRED = (
    "context_length embedding_length feed_forward_length block_count attention.head_count "
    "attention.layer_norm_rms_epsilon"
)
_YARN: Keys = {
    "rope.scaling.attn_factor": ("attn_factor", Positive),
    "rope.scaling.yarn_attn_factor": ("attention_factor", Positive),
    "rope.scaling.yarn_beta_fast": ("beta_fast", Positive),
    "rope.scaling.yarn_beta_slow": ("beta_slow", Positive),
    "rope.scaling.yarn_truncate": ("truncate", bool),
}
_SAMPLING: Keys = {
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repetition_penalty", float),
    # models/generation.py refuses these three unless they are off.
    "penalty_last_n": ("penalty_last_n", int),
    "mirostat": ("mirostat", int),
    "xtc_probability": ("xtc_probability", float),
}
_POOLING = {1: "mean", 2: "cls", 3: "lasttoken"}
_NOT_MODELS = {
    "adapter": "a LoRA adapter. Merge it into its base model with llama-export-lora",
    "mmproj": "a media projector (mmproj). Give the language model's file, which serves text",
    "imatrix": "an importance matrix. Give the model's file",
}


class _Section:
    """The keys that have one prefix. Reading a key removes it, so the unused ones are left."""

    def __init__(self, metadata: Mapping[str, Any], prefix: str, source: str) -> None:
        self.prefix, self.source = prefix, source
        self.left = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}

    def take(self, key: str, kind: Any, default: Any = None) -> Any:
        if key not in self.left:
            return default
        try:
            value = msgspec.convert(self.left.pop(key), kind)
        except msgspec.ValidationError as error:
            raise SetupError(f"{self.source}: {self.prefix}{key}: {error}") from error
        if isinstance(value, float) and not math.isfinite(value):
            raise self.refusal(key, value)
        return value

    def take_all(self, keys: Keys) -> Fields:
        return {field: self.take(k, kind) for k, (field, kind) in keys.items() if k in self.left}

    def refusal(self, key: str, value: Any, why: str = "is not supported") -> SetupError:
        return SetupError(f"{self.source}: {self.prefix}{key} = {value!r:.60} {why}")


def architecture_of(metadata: Mapping[str, Any], source: str) -> Architecture:
    general = _Section(metadata, "general.", source)
    name = general.take("architecture", str)
    kind = "mmproj" if name == "clip" else general.take("type", str)
    if kind in _NOT_MODELS:
        raise SetupError(f"{source} is not a model, but {_NOT_MODELS[kind]}.")
    if name is None:
        raise SetupError(f"{source} lacks the key general.architecture")
    if name in UNSUPPORTED:
        advice = UNSUPPORTED[name].explain("llama.cpp, or from safetensors with --engine vllm")
        raise SetupError(f"{source} (architecture {name!r}) {advice}")
    if name not in ARCHITECTURES:
        raise SetupError(
            f"{source} has the architecture {name!r:.60}; from GGUF, Baton serves "
            f"{', '.join(ARCHITECTURES)}. The original model's safetensors may work."
        )
    return ARCHITECTURES[name]


def config_files(
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    rope_freqs: Sequence[float],
    source: str,
) -> dict[str, str]:
    """config.json and any pooling files, as text by name. `tensors` have the file's names."""
    architecture, name = architecture_of(metadata, source), metadata["general.architecture"]
    keys = _Section(metadata, f"{name}.", source)
    is_qwen3_5 = architecture.model_type == "qwen3_5_text"
    if is_qwen3_5 and (width := keys.left.get("expert_feed_forward_length")):
        keys.left.setdefault("feed_forward_length", width)  # no layer has a dense MLP
    required = [*_REQUIRED.split(), *(qwen3_5.REQUIRED if is_qwen3_5 else ())]
    if missing := [key for key in required if key not in keys.left]:
        raise SetupError(f"{source} lacks the key {name}.{missing[0]}")
    _simplify(keys, architecture)
    fields = keys.take_all(architecture.keys)
    fields.setdefault("num_key_value_heads", fields["num_attention_heads"])
    fields.setdefault("head_dim", fields["hidden_size"] // fields["num_attention_heads"])
    if architecture.model_type == "granite":
        _complete_granite(keys, fields)
    fields |= {
        ARCHITECTURE_FIELD: name,
        "model_type": architecture.model_type,
        "vocab_size": _vocab_size(metadata, tensors, source),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "rope_scaling": _rope_scaling(keys, rope_freqs),
    }
    if architecture.model_type == "gemma3_text":
        _complete_gemma3(fields)
    if architecture.model_type == "gpt_oss":
        # The original model's setting, which the converter did not always record.
        fields["rope_scaling"].setdefault("truncate", False)
    if architecture.with_experts and keys.left.get("expert_count"):
        fields = _expert_fields(keys) | fields | {"model_type": architecture.with_experts}
    if is_qwen3_5:
        _complete_qwen3_5(keys, fields)
    files = {"config.json": fields} | _pooling_files(keys)
    _check_sizes(keys, fields, tensors)
    if architecture.model_type == "gemma4_text":
        _complete_gemma4(keys, fields, tensors)
    for key, value in keys.left.items():
        if key not in NEUTRAL or value != NEUTRAL[key]:
            raise keys.refusal(key, value)
    if rotation := next((key for key in metadata if ".hadamard." in key), None):
        raise SetupError(f"{source} has rotated weights ({rotation}), which are not supported")
    return {file: json.dumps(content, indent=2) for file, content in files.items()}


def generation_config(metadata: Mapping[str, Any], stop_ids: list[int], source: str) -> str:
    fields = _Section(metadata, "general.sampling.", source).take_all(_SAMPLING)
    if fields.get("repetition_penalty", 1) == 1:
        fields.pop("penalty_last_n", None)
    if banned := _Section(metadata, "tokenizer.ggml.", source).take("suppress_tokens", list[int]):
        tokens = range(len(metadata["tokenizer.ggml.tokens"]))  # llama.cpp ignores other ids too
        fields["suppress_tokens"] = [token for token in banned if token in tokens]
    return json.dumps(fields | {"eos_token_id": stop_ids}, indent=2)


def _simplify(keys: _Section, architecture: Architecture) -> None:
    """Drops the ignored keys. A count of KV heads may be given once for each layer."""
    for key in architecture.ignored:
        keys.left.pop(key, None)
    counts = keys.left.get("attention.head_count_kv")
    if isinstance(counts, list) and counts and counts.count(counts[0]) == len(counts):
        keys.left["attention.head_count_kv"] = counts[0]


def _complete_granite(keys: _Section, fields: Fields) -> None:
    """Follows llama.cpp, where it reads Granite's keys differently from other models'."""
    if not keys.take("rope.scaling.finetuned", bool, True):
        raise keys.refusal("rope.scaling.finetuned", False, "is not supported: it means no rope")
    fields.setdefault("attention_multiplier", max(fields["head_dim"], 1) ** -0.5)


def _complete_gemma3(fields: Fields) -> None:
    """The file has no scale for attention. As in llama.cpp, 62 layers mean the 27B model's."""
    is_27b = fields["num_hidden_layers"] == 62
    width = fields["hidden_size"] // fields["num_attention_heads"]
    fields["query_pre_attn_scalar"] = width if is_27b else fields["head_dim"]
    if not fields.get("sliding_window"):
        fields["sliding_window_pattern"] = 1  # every layer has full attention


def _complete_gemma4(keys: _Section, fields: Fields, tensors: Mapping[str, Tensor]) -> None:
    """The usual keys are for full attention, and those that end in _swa are for windows."""
    layers, full_width = fields["num_hidden_layers"], fields["head_dim"]

    def by_layer(key: str, value: Any) -> list[Any]:
        if value is None:
            raise SetupError(f"{keys.source} lacks the key {keys.prefix}{key}")
        if isinstance(value, list) and len(value) != layers:
            raise keys.refusal(key, value, f"must have a value for each of {layers} layers")
        return value if isinstance(value, list) else [value] * layers

    pattern = "attention.sliding_window_pattern"
    slides = by_layer(pattern, keys.take(pattern, list[bool]))
    if slides[-1]:
        raise keys.refusal(pattern, slides, "is not supported: the last layer has a window")
    kv_heads = by_layer("attention.head_count_kv", fields["num_key_value_heads"])
    inner = by_layer("feed_forward_length", fields["intermediate_size"])
    width = keys.take("attention.key_length_swa", Count, full_width)
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        if (value := keys.take(key, int, width)) != width:
            raise keys.refusal(key, value, f"is not supported: it must be {width}, a head's size")
    share = _turning_share(fields["rope_scaling"].pop("rope_freqs", ()), full_width, keys.source)
    full_rope = {"rope_type": "proportional", "partial_rotary_factor": share}
    for name in ("num_experts", "top_k_experts", "moe_intermediate_size"):
        fields[name] = fields.get(name) or None
    fields.setdefault("hidden_size_per_layer_input", 0)
    fields |= {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "head_dim": width,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            i: {"head_dim": width if slides[i] else full_width, "num_key_value_heads": kv_heads[i]}
            for i in range(layers)
        },
        "rope_parameters": {
            "full_attention": full_rope | {"rope_theta": fields.pop("rope_theta", 1e4)},
            "sliding_attention": {"rope_theta": keys.take("rope.freq_base_swa", Positive, 1e4)},
        },
        "attention_k_eq_v": f"blk.{slides.index(False)}.attn_v.weight" not in tensors,
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in tensors,
        "vocab_size_per_layer_input": fields["vocab_size"],
    }


def _turning_share(divisors: Sequence[float], head_dim: int, source: str) -> float:
    """The converter stops a proportional rope's slower pairs by dividing them by 1e30."""
    turning = divisors.count(1)
    if 2 * len(divisors) != head_dim or any(each < 1e20 for each in divisors[turning:]):
        raise SetupError(
            f"{source}: {ROPE_FREQS} must have {head_dim // 2} values: ones, and then 1e30"
        )
    return min((turning + 0.5) / len(divisors), 1)  # the count of pairs is rounded down


def _complete_qwen3_5(keys: _Section, fields: Fields) -> None:
    heads, head_dim = fields["linear_num_value_heads"], fields["head_dim"]
    if (width := keys.take("ssm.inner_size", Count)) % heads:
        raise keys.refusal("ssm.inner_size", width, f"is not a multiple of {heads} heads")
    fields["linear_value_head_dim"] = width // heads
    # The count of dimensions is rounded down from this share.
    turning = keys.take("rope.dimension_count", Count, head_dim)
    if turning > head_dim:
        raise keys.refusal("rope.dimension_count", turning, "is more than the size of a head")
    fields["partial_rotary_factor"] = min((turning + 0.5) / head_dim, 1)
    if sections := keys.take("rope.dimension_sections", list[int]):
        fields["rope_scaling"]["mrope_section"] = sections[:3]
    if recurrent := keys.take("attention.recurrent_layers", list[bool]):
        kinds = ["linear_attention" if each else "full_attention" for each in recurrent]
        fields["layer_types"] = kinds[: fields["num_hidden_layers"]]  # without a draft head's
    if "num_local_experts" in fields:
        fields["num_experts"] = fields.pop("num_local_experts")


def _expert_fields(keys: _Section) -> Fields:
    if "expert_used_count" not in keys.left:
        raise SetupError(f"{keys.source} lacks the key {keys.prefix}expert_used_count")
    # llama.cpp always renormalises the chosen experts' weights, and has one default for the base.
    return keys.take_all(EXPERT_KEYS) | {"norm_topk_prob": True, "rope_theta": 10000.0}


def _vocab_size(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], source: str) -> int:
    if "token_embd.weight" not in tensors:
        raise SetupError(f"{source} lacks the tensor token_embd.weight")
    rows, tokens = tensors["token_embd.weight"].shape[0], metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list) and len(tokens) > rows:
        raise SetupError(f"{source} has {len(tokens)} tokens, but embeddings for only {rows}")
    return rows


def _check_sizes(keys: _Section, fields: Fields, tensors: Mapping[str, Tensor]) -> None:
    """Checks the sizes that the file gives twice. The rest are checked against tensors' shapes."""
    layers = len({name.split(".")[1] for name in tensors if name.startswith("blk.")})
    if fields["num_hidden_layers"] != layers:
        why = f"does not match the tensors, which are of {layers} layers"
        raise keys.refusal("block_count", fields["num_hidden_layers"], why)
    if (head_dim := fields["head_dim"]) % 2 or not head_dim:
        raise keys.refusal("attention.key_length", head_dim, "is not a positive, even number")
    for key, size, what in [
        ("vocab_size", fields["vocab_size"], "the rows of token_embd.weight"),
        ("attention.value_length", head_dim, "the size of a key's head"),
        ("rope.dimension_count", head_dim, "the size of a head"),
    ]:
        if (value := keys.take(key, int, size)) != size:
            raise keys.refusal(key, value, f"is not supported: it must be {size}, {what}")


def _rope_scaling(keys: _Section, rope_freqs: Sequence[float]) -> Fields:
    """As in llama.cpp, a factor with no type is linear, and a factor of 0 means none."""
    kind = keys.take("rope.scaling.type", str, "linear")
    factor = keys.take("rope.scaling.factor", float, keys.take("rope.scale_linear", float)) or 1
    original = keys.take("rope.scaling.original_context_length", Count)
    keys.take("rope.scaling.finetuned", bool)  # has no effect
    if kind not in ("none", "linear", "yarn"):
        raise keys.refusal("rope.scaling.type", kind)
    scaling: Fields = {"rope_freqs": rope_freqs} if rope_freqs else {}
    if kind == "yarn":
        scaling |= keys.take_all(_YARN) | {"original_max_position_embeddings": original}
        # The converter saves either of config.json's fields as yarn_attn_factor. YaRN's amplitude
        # is at least 1, so a smaller value is the multiplier, as in DeepSeek-R1-0528-Qwen3-8B.
        if scaling.get("attention_factor", 1) < 1:
            scaling.setdefault("attn_factor", scaling.pop("attention_factor"))
    if kind == "yarn" or (kind == "linear" and factor != 1):
        scaling |= {"rope_type": kind, "factor": factor}
    return scaling


def _pooling_files(keys: _Section) -> dict[str, Any]:
    """llama.cpp's server normalizes embeddings, whatever the model."""
    if not (kind := keys.take("pooling_type", int)):
        return {}
    if kind not in _POOLING:
        raise keys.refusal("pooling_type", kind, "is not supported (mean, cls and last are)")
    paths = {"Transformer": "", "Pooling": "pooling", "Normalize": ""}
    modules = [{"type": f"sentence_transformers.models.{k}", "path": p} for k, p in paths.items()]
    return {"modules.json": modules, "pooling/config.json": {"pooling_mode": _POOLING[kind]}}
