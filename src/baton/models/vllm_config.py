"""Reads the config.json of a model that vLLM runs, whatever its architecture.

The result gives the vocabulary, the context length and estimates of cost. It is too rough to
compute the model with.
"""

from pathlib import Path
from typing import Any

from baton.model_files import read_loose_json
from baton.protocol.media import Modality
from baton.protocol.model import ModelConfig, Rope

Fields = dict[str, Any]

_NESTS = ("thinker_config", "text_config", "llm_config", "language_config", "decoder")
_POSITIONS = (
    "max_position_embeddings n_positions max_seq_len seq_length max_sequence_length "
    "max_seq_length seq_len model_max_length max_target_positions n_ctx"
)
# If the config gives no vocabulary size, vLLM is left to refuse a token id that is too large.
_ANY_VOCAB = 1 << 20
# The names of the tokens that may stand for an item, the likeliest first.
_PLACEHOLDERS: dict[Modality, tuple[str, ...]] = {
    "image": ("image", "boi"),
    "video": ("video",),
    "audio": ("audio", "boa"),
}
_BRACKETS = ("eoi", "eoa", "vision", "vision_start", "vision_end", "audio_start", "audio_end")


def read_rough_config(folder: Path) -> ModelConfig:
    levels = _levels(read_loose_json(folder / "config.json"))

    def size(names: str, default: int) -> int:
        found = (level.get(name) for level in reversed(levels) for name in names.split())
        return next((each for each in found if type(each) is int and each > 0), default)

    # The defaults are Llama's, since a nested config leaves out its class's default values.
    hidden = size("hidden_size n_embd d_model n_embed dim", 4096)
    heads = size("num_attention_heads n_head n_heads num_heads", 32)
    shares_one = any(level.get("multi_query") is True for level in levels)
    kv_names = "num_key_value_heads num_kv_heads n_head_kv n_kv_heads multi_query_group_num"
    return ModelConfig(
        vocab=size("vocab_size padded_vocab_size", _ANY_VOCAB),
        hidden=hidden,
        intermediate=size("intermediate_size n_inner ffn_dim ffn_hidden_size d_ff", 4 * hidden),
        layers=size("num_hidden_layers n_layer n_layers num_layers", 32),
        heads=heads,
        kv_heads=size(kv_names, 1 if shares_one else heads),
        head_dim=size("head_dim kv_channels", max(1, hidden // heads)),
        max_positions=size(_POSITIONS, 2048),
        norm_epsilon=1e-6,
        rope=Rope(10000.0),
        tied=any(level.get("tie_word_embeddings") is True for level in levels),
        media_depth=int(any(_ids(levels, names) for names in _PLACEHOLDERS.values())),
    )


def media_tokens(folder: Path) -> tuple[dict[Modality, list[int]], list[int]]:
    """The ids that may be each modality's placeholder, and the ids that surround media."""
    levels = _levels(read_loose_json(folder / "config.json"))
    candidates = {modality: _ids(levels, names) for modality, names in _PLACEHOLDERS.items()}
    return candidates, _ids(levels, _BRACKETS)


def _levels(fields: Fields) -> list[Fields]:
    """Lists the nested configs, from the whole model's down to its language model's."""
    inner = next((fields[name] for name in _NESTS if isinstance(fields.get(name), dict)), None)
    return [fields, *_levels(inner)] if inner else [fields]


def _ids(levels: list[Fields], names: tuple[str, ...]) -> list[int]:
    keys = [f"{name}_token_{ending}" for name in names for ending in ("id", "index")]
    found = (level.get(key) for key in keys for level in levels)
    return list(dict.fromkeys(each for each in found if type(each) is int and each >= 0))
