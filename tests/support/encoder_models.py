"""Tiny BERT, RoBERTa, XLM-RoBERTa and ModernBERT folders with random weights, without torch."""

import json
import re
import string

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from baton.backends.ops import trace_weights
from baton.models.arch import find_architecture
from baton.models.config import forward_of, read_config
from baton.models.pooling import describe_pooling
from tests.support.models import bf16, write_pooling
from tests.support.tools import PROSE

MAX_TOKENS = 256
_SIZES = {
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": MAX_TOKENS,
    "pad_token_id": 1,
}
_ROBERTA = {"max_position_embeddings": MAX_TOKENS + 2, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
_MODERNBERT = {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 16}
_MODERNBERT |= {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
_FIELDS = {"bert": {}, "roberta": _ROBERTA, "xlm-roberta": _ROBERTA, "modernbert": _MODERNBERT}
FAMILIES = ("bert", "xlm-roberta", "modernbert")
# ModernBERT saves these weights as one.
_FUSED = {r"attn\.W[qkv]\.": "attn.Wqkv.", r"mlp\.(gate|up)\.": "mlp.Wi."}


def write_encoder(
    folder, family="bert", *, labels=0, pooling=None, dense=(), seed=0, edit=None, **fields
):
    """An embedder, or with `labels` a sequence classifier; a reranker has one label.

    `pooling` is a mode by sentence-transformers' name, and `dense` has the widths of Dense modules
    to follow it. `edit` may change the tensors before they are saved. `fields` go to config.json.
    """
    architecture = find_architecture(family)
    kind = architecture.__name__ + ("ForSequenceClassification" if labels else "Model")
    config = {"model_type": family, "architectures": [kind]} | _SIZES | _FIELDS[family]
    if labels:
        config["id2label"] = {str(i): f"class {i}" for i in range(labels)}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | fields))
    rng, tensors = np.random.default_rng(seed), {}
    for weight in trace_weights(forward_of(read_config(folder))):
        name = architecture.prefix * bool(labels) + weight.name
        for pattern, fused in _FUSED.items():
            name = re.sub(pattern, fused, name)
        values = _random(rng, name, weight.shape)
        tensors[name] = np.concatenate([tensors[name], values]) if name in tensors else values
    for layer in describe_pooling(folder)[1] if labels else ():
        for name, shape in layer.shapes.items():
            saved = architecture.prefix * name.startswith("pooler") + name
            tensors[saved] = _random(rng, name, shape)
    if edit:
        edit(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    _write_tokenizer(folder, family)
    if pooling or dense:
        write_pooling(folder, pooling or "mean")
    for width in dense:
        add_dense(folder, width, seed=seed)
    return folder


def add_module(folder, kind, config=None, tensors=None):
    """Appends a module to a folder's modules.json."""
    modules = json.loads((folder / "modules.json").read_text())
    path = f"{len(modules)}_{kind}"
    modules.append({"type": f"sentence_transformers.models.{kind}", "path": path})
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / path).mkdir()
    if config is not None:
        (folder / path / "config.json").write_text(json.dumps(config))
    if tensors:
        safetensors.numpy.save_file(tensors, folder / path / "model.safetensors")
    return folder


def add_dense(folder, width, *, seed=0, **config):
    """Appends a Dense module, with tanh unless `config` says otherwise. The model may be causal."""
    inputs = describe_pooling(folder)[0].width or read_config(folder).hidden
    rng = np.random.default_rng(seed)
    shapes = {"linear.weight": (width, inputs), "linear.bias": (width,)}
    tensors = {name: _random(rng, name, shape) for name, shape in shapes.items()}
    config = {"in_features": inputs, "out_features": width} | config
    return add_module(folder, "Dense", config, tensors)


def _random(rng, name, shape):
    if name.endswith("bias"):
        return bf16(rng.normal(0, 0.1, shape))
    return bf16(rng.normal(len(shape) == 1, 1.5 / np.sqrt(shape[-1]), shape))


def _write_tokenizer(folder, family):
    """WordPiece, with the family's own way of joining a pair. Only BERT's has a second segment."""
    names = "<s> <pad> </s> <unk>" if "roberta" in family else "[CLS] [PAD] [SEP] [UNK]"
    cls, _, sep, unknown = special = names.split()
    letters = string.ascii_lowercase + string.digits
    words = sorted(set(re.findall("[a-z]{2,}", PROSE.lower())))[:800]
    pieces = [*special, *letters, *string.punctuation, *(f"##{each}" for each in letters), *words]
    inner = Tokenizer(models.WordPiece({p: i for i, p in enumerate(pieces)}, unk_token=unknown))
    inner.normalizer = normalizers.BertNormalizer()
    inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    inner.decoder = decoders.WordPiece()
    seconds = {"bert": f"$B:1 {sep}:1", "modernbert": f"$B {sep}"}
    second = seconds.get(family, f"{sep} $B {sep}")
    inner.post_processor = processors.TemplateProcessing(
        f"{cls} $A {sep}", f"{cls} $A {sep} {second}", [(cls, 0), (sep, 2)]
    )
    inner.add_special_tokens(special)
    inner.save(str(folder / "tokenizer.json"))
    config = dict(zip(["cls_token", "pad_token", "sep_token", "unk_token"], special, strict=True))
    inputs = ["input_ids", *["token_type_ids"] * (family == "bert"), "attention_mask"]
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs}
    config["model_max_length"] = MAX_TOKENS
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
