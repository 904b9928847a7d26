"""Small models with random weights, and ways to run them."""

import itertools
import json
import mmap
import shutil

import numpy as np
import safetensors.numpy
from msgspec.structs import replace
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from baton.backends.batch import Chunk
from baton.backends.native.packing import to_bf16
from baton.models.config import read_config, read_fingerprint
from baton.protocol.page_layout import page_layout
from baton.protocol.pages import pages_for
from baton.protocol.workers import Placement
from baton.worker.load import load_native
from tests.support.steps import step_logits
from tests.support.tools import PROSE

TINY = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
}


def bf16(values):
    return (to_bf16(np.ascontiguousarray(values, np.float32)).astype(np.uint32) << 16).view("f4")


def random_tensors(config, seed=0):
    rng = np.random.default_rng(seed)
    hidden, inner = config.hidden, config.intermediate
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
    }
    experts = config.options.get("experts", 0)
    for mlp in [f"mlp.experts.{i}" for i in range(experts)] or ["mlp"]:
        layer |= {f"{mlp}.{name}_proj": (inner, hidden) for name in ("gate", "up")}
        layer[f"{mlp}.down_proj"] = (hidden, inner)
    if experts:
        layer["mlp.gate"] = (experts, hidden)
    if config.options.get("qk_norm"):
        layer |= {f"self_attn.{name}_norm": (config.head_dim,) for name in "qk"}
    shapes = {f"model.layers.{i}.{n}": s for i in range(config.layers) for n, s in layer.items()}
    shapes |= {"model.embed_tokens": (config.vocab, hidden), "model.norm": (hidden,)}
    if config.generates and not config.tied:
        shapes["lm_head"] = (config.vocab, hidden)
    tensors = {
        f"{name}.weight": bf16(rng.normal(len(shape) == 1, 1.5 / np.sqrt(shape[-1]), shape))
        for name, shape in shapes.items()
    }
    biased = ("q_proj", "k_proj", "v_proj") * config.options.get("qkv_bias", False)
    biased += ("o_proj",) * config.options.get("output_bias", False)
    return tensors | {
        f"{name}.bias": bf16(rng.normal(0, 0.5, shape[0]))
        for name, shape in shapes.items()
        if name.endswith(biased)
    }


def family(name, head="ForCausalLM"):
    """The config fields that name a family.

    `write_model` can write those that save each weight under the name that `forward` gives it.
    """
    model_type = {"Qwen3Moe": "qwen3_moe"}.get(name, name.lower())
    return {"model_type": model_type, "architectures": [name + head]}


EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}


def write_model(folder, *, tokenizer=None, seed=0, edit=None, **fields):
    """`edit` may change the tensors before they are saved."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(TINY | fields))
    tensors = random_tensors(read_config(folder), seed)
    if edit:
        edit(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    if tokenizer:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(tokenizer / name, folder / name)
    return folder


def write_pooling(folder, mode):
    """The files by which sentence-transformers names a pooling mode."""
    paths = {"Transformer": "", "Pooling": "pooling"}
    modules = [{"type": f"sentence_transformers.models.{k}", "path": p} for k, p in paths.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "pooling").mkdir(exist_ok=True)
    (folder / "pooling/config.json").write_text(json.dumps({"pooling_mode": mode}))
    return folder


LLAMA2_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content + ' ' + eos_token }}"
    "{% else %}{{ bos_token + '[INST] ' + m.content + ' [/INST]' }}{% endif %}{% endfor %}"
)


def write_llama2_tokenizer(folder, *, special=(), metaspace=False, **config):
    """Under 1000 SentencePiece-style tokens: <unk>, <s>, </s>, 256 bytes, pieces, then `special`.

    Pass the folder to `write_model` as `tokenizer`. `metaspace` is the file's newer layout.
    """
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator([PROSE], trainers.BpeTrainer(vocab_size=400, show_progress=False))
    learnt = json.loads(trained.to_str())["model"]
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    pieces = [*named.values(), *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"], "▁▁"]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    merges = [*map(tuple, learnt["merges"]), ("▁", "▁")]
    inner = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    if metaspace:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        inner.normalizer = normalizers.Sequence(marks)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    inner.add_special_tokens([*named.values(), *special])
    folder.mkdir(parents=True, exist_ok=True)
    inner.save(str(folder / "tokenizer.json"))
    usual = {"tokenizer_class": "LlamaTokenizer", "chat_template": LLAMA2_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | usual | config))
    return folder


def chunk_pages(config, start, stop, first=0):
    """`Chunk.pages` for the tokens from `start` to `stop` of a sequence.

    The sequence has the `pages_needed` pages from `first` on. Its state is updated in place.
    """
    layout = page_layout(config)
    state = list(range(first, first + layout.state_pages))
    first, tables = first + len(state), len(layout.tables)
    read = enumerate(layout.pages_read(start, stop))
    return [first + n * tables + table for table, numbers in read for n in numbers] + state + state


def pages_needed(config, tokens):
    layout = page_layout(config)
    return layout.state_pages + len(layout.tables) * pages_for(tokens)


def load(
    folder, cache_dir, *, threads=2, pages=None, node=0, quantization="none", kv_type="bfloat16"
):
    config = replace(read_config(folder), kv_type=kv_type)
    pages = pages or pages_needed(config, 2048)
    memory = mmap.mmap(-1, pages * page_layout(config).page_bytes)
    memory.write(b"\xff" * len(memory))  # NaN, so that reading what was never written shows
    placement = Placement(threads, node=node)
    return load_native(
        folder,
        read_fingerprint(folder, config, quantization),
        memoryview(memory),
        placement,
        cache_dir,
    )


def all_logits(backend, tokens, chunk=None, media=(), embeddings=None):
    """`chunk` is the size of every chunk, or a list of sizes that is repeated as needed."""
    config, rows, start = backend.fingerprint.config, [], 0
    sizes = itertools.cycle(chunk if isinstance(chunk, list) else [chunk or len(tokens)])
    while part := tokens[start : start + next(sizes)]:
        stop = start + len(part)
        keys = {span.key for span in media if span.start < stop and start < span.end}
        given = {key: embeddings[key] for key in keys} or None
        step = Chunk(part, start, chunk_pages(config, start, stop), media=media, embeddings=given)
        rows.append(step_logits(backend, [step], [len(part)]).copy())
        start = stop
    return np.concatenate(rows)[:, : config.vocab]
