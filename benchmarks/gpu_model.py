"""A Llama with random weights for the GPU benchmark: its files, and the work of one step."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton.backends.ops import Weight, trace_weights
from baton.backends.quantize import INT4, INT8
from baton.model_files import INDEX
from baton.models.config import forward_of, read_config
from baton.protocol.model import PAGE_TOKENS, ModelConfig
from baton.protocol.page_layout import page_layout


class Size(NamedTuple):
    """A model's shape, and the loads to measure it with."""

    fields: dict[str, int]  # of config.json
    streams: int
    context: int  # each stream's prompt
    answer: int
    prompt: int  # for prefill


def _fields(*values: int) -> dict[str, int]:
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
    return dict(zip([*names.split(), "num_key_value_heads"], values, strict=True))


SIZES = {
    "8b": Size(_fields(128256, 4096, 14336, 32, 32, 8), 64, 1024, 256, 2048),
    "tiny": Size(_fields(30000, 64, 128, 2, 4, 1), 4, 40, 48, 72),
}
SHORT_PROMPT = 32  # of the one stream
_SHARDS = 16
_BYTE_TOKENS = 256


def write_config(folder: Path, size: Size) -> ModelConfig:
    fields = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "rope_theta": 500000}
    fields |= {"max_position_embeddings": 131072, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(fields | size.fields))
    return read_config(folder)


def write_tokenizer(folder: Path, vocab: int) -> Path:
    """Byte-level, as Llama 3's is: the bytes, then made-up words, then an end token."""
    words = (f"Ġw{number}" for number in range(vocab - _BYTE_TOKENS - 1))
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>"}))
    return folder


def write_model(folder: Path, size: Size, device: str) -> ModelConfig:
    """Draws the weights on `device`, since a CPU would take minutes over eight billion."""
    config = write_config(folder, size)
    write_tokenizer(folder, config.vocab)
    weights = list(dict.fromkeys(trace_weights(forward_of(config))))
    files = {w.name: f"model-{n % _SHARDS}.safetensors" for n, w in enumerate(weights)}

    def draw(weight: Weight) -> torch.Tensor:
        values = torch.empty(weight.shape, dtype=torch.bfloat16, device=device)
        values.normal_(float(len(weight.shape) == 1), weight.shape[-1] ** -0.5)
        if weight.name == "lm_head.weight":
            # Greedy answers are then whole words, so that a stream has one event for each token.
            values[:_BYTE_TOKENS] = values[-1] = 0
        return values.cpu()

    def write(file: str) -> None:
        tensors = {weight.name: draw(weight) for weight in weights if files[weight.name] == file}
        safetensors.torch.save_file(tensors, folder / file)

    with ThreadPoolExecutor(_SHARDS // 2) as pool:
        list(pool.map(write, set(files.values())))
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    torch.cuda.empty_cache()
    return config


def decode_bytes(config: ModelConfig, keys: float, int4: bool = False) -> float:
    """What a decode step must read: the weights, and the KV of `keys` tokens in all."""
    qkv, rest, head = _matrix_sizes(config)
    in_layers, in_head = (INT4.bytes_per_value, INT8.bytes_per_value) if int4 else (2, 2)
    weights = in_layers * config.layers * (qkv + rest) + in_head * head
    return weights + keys * page_layout(config).page_bytes / PAGE_TOKENS


def prefill_operations(config: ModelConfig, tokens: int) -> int:
    """Counts only needed work: attention is causal, and one row goes on after the last layer's."""
    qkv, rest, head = _matrix_sizes(config)
    products = tokens * (config.layers * (qkv + rest) - rest) + rest + head
    attention = config.layers * config.heads * config.head_dim * tokens * (tokens + 1)
    return 2 * (products + attention)


def _matrix_sizes(config: ModelConfig) -> tuple[int, int, int]:
    """A layer's weights before its attention, those after it, and the output head's."""
    width = config.heads * config.head_dim
    qkv = config.hidden * (width + 2 * config.kv_heads * config.head_dim)
    return qkv, config.hidden * (width + 3 * config.intermediate), config.hidden * config.vocab
