"""Small GGUF files with random weights, written by the gguf package."""

import json
import re
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from tokenizers import pre_tokenizers

from baton.models.config import read_config
from tests.support.models import TINY, family, random_tensors

# The K types need rows that are a multiple of 256.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}assistant:"
_CLASSES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3moe": "Qwen3Moe"}
_CLASSES |= {"granite": "Granite", "granitemoe": "GraniteMoe"}
_CLASSES |= {"gemma3": "Gemma3", "gemma4": "Gemma4", "gpt-oss": "GptOss"}
_CLASSES |= {"qwen35": "Qwen3_5", "qwen35moe": "Qwen3_5Moe", "qwen3next": "Qwen3Next"}
_OPTION_KEYS = {
    "experts": "expert_count",
    "chosen": "expert_used_count",
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


def random_blocks(kind, rows, inputs, rng):
    """Random bytes whose values are small. The gguf package cannot quantize to most types."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    wanted, kept = rows * inputs // values, []
    while sum(map(len, kept)) < wanted:
        blocks = rng.integers(0, 256, (4096, size), np.uint8)
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
        kept.append(blocks[largest < 0.5])
    return np.concatenate(kept)[:wanted].reshape(rows, -1)


def interleave(tensor, heads):
    """What llama.cpp's converter does to the rows of Llama's Q and K."""
    order = np.arange(len(tensor)).reshape(heads, 2, -1).transpose(0, 2, 1)
    return tensor[order.ravel()]


def stack_experts(tensors):
    """As the converter does. Each stack has its experts' name, without their numbers."""
    groups = {}
    for name, tensor in tensors.items():
        groups.setdefault(re.sub(r"experts\.\d+", "experts", name), []).append(tensor)
    return {name: np.stack(each) if "experts" in name else each[0] for name, each in groups.items()}


def write_gguf(path, architecture="llama", *, types=None, keys=None, edit=None, split=0, **fields):
    """Writes the model that `write_model` does with these fields, and returns its first file.

    `types` maps a piece of a matrix's name to its type, and the first match counts. `keys` adds to
    the metadata, or with None removes. `edit` may change the tensors, which have GGUF's names.
    `split` is the most tensors in a file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    (scratch := path.parent / f".{path.name}").mkdir(exist_ok=True)
    fields = TINY | family(_CLASSES[architecture]) | fields
    (scratch / "config.json").write_text(json.dumps(fields))
    config = read_config(scratch)
    known = {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], config.layers)
    tensors = {}
    for name, tensor in stack_experts(random_tensors(config)).items():
        heads = {"q_proj": config.heads, "k_proj": config.kv_heads}.get(name.split(".")[-2])
        own = names.get_name(name, (".weight", ".bias"))
        is_interleaved = heads and not architecture.startswith("qwen")
        tensors[own] = interleave(tensor, heads) if is_interleaved else tensor
    if edit:
        edit(tensors)

    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    for key, value in (_metadata(architecture, config) | (keys or {})).items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    rng = np.random.default_rng(0)
    for name, tensor in tensors.items():
        matches = (kind for piece, kind in (types or {}).items() if piece in name)
        kind = Type[next(matches, "F32") if tensor.ndim > 1 else "F32"]
        try:
            stored = gguf.quantize(tensor, kind)
        except NotImplementedError:
            *rows, inputs = tensor.shape
            stored = random_blocks(kind, np.prod(rows), inputs, rng).reshape(*rows, -1)
        writer.add_tensor(name, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(writer.format_shard_names(path)[0])


def _metadata(architecture, config):
    sizes = {
        "context_length": config.max_positions,
        "embedding_length": config.hidden,
        "feed_forward_length": config.intermediate,
        "block_count": config.layers,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.norm_epsilon,
        "rope.freq_base": config.rope.theta,
    }
    sizes |= {key: config.options[n] for n, key in _OPTION_KEYS.items() if n in config.options}
    if architecture == "qwen3moe":
        sizes["expert_feed_forward_length"] = config.intermediate
    tokens = ["<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "th", "the"]
    unused = [f"[PAD{i}]" for i in range(len(tokens), config.vocab)]
    return {f"{architecture}.{key}": value for key, value in sizes.items()} | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens + unused,
        "tokenizer.ggml.token_type": [3] + [1] * (len(tokens) - 1) + [5] * len(unused),
        "tokenizer.ggml.merges": ["t h", "th e"],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.chat_template": TEMPLATE,
    }
