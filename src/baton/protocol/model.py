"""What a model is, and whether two workers hold the same one."""

import hashlib
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

PROTOCOL_VERSION = 7
PAGE_TOKENS = 32

Quantization = Literal["none", "int8"]
EngineName = Literal["baton", "vllm"]


class Rope(Struct, frozen=True):
    """Rotary positions.

    `llama3` and `yarn` scale a frequency by how often it turns within the original positions:
    fully below `low_freq_factor` turns, and not at all above `high_freq_factor`.
    """

    theta: float
    kind: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 1.0
    original_positions: int = 0
    amplitude: float = 1.0  # multiplies the cosines and sines
    whole_pairs: bool = True  # yarn's ramp starts and ends on a pair of dimensions
    # Where positions follow an image's grid: which of time, height and width turns each pair.
    axes: tuple[int, ...] = ()


class ModelConfig(Struct, frozen=True):
    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_epsilon: float
    rope: Rope
    tied: bool
    qkv_bias: bool = False
    output_bias: bool = False  # of attention's output projection
    qk_norm: bool = False
    windows: tuple[int, ...] = ()  # for each layer, how many keys a query sees; 0 or absent is all
    generates: bool = True  # false if it has no output layer, and only embeds
    # How many hidden states a row of media has: one in place of the token's embedding, and then
    # one to be added after each of the first layers. 0 for a model that reads only text.
    media_depth: int = 0
    # Empty for Baton's own architectures. For one that transformers computes: its name, and a
    # digest of the config that shapes its arithmetic.
    foreign: str = ""
    most_ranks: int = 0  # of a slice, where more than the heads limit it

    @property
    def media_width(self) -> int:
        return self.media_depth * self.hidden

    @property
    def embedding_block_bytes(self) -> int:
        return PAGE_TOKENS * self.media_width * 4

    @property
    def page_bytes(self) -> int:
        """Keys and values of every layer, in bf16."""
        return self.layers * 2 * self.kv_heads * PAGE_TOKENS * self.head_dim * 2


class Fingerprint(Struct, frozen=True):
    """All that shapes a page besides its tokens. Workers that share pages must agree on it."""

    weights: str  # of the packed weights; empty for whoever has none
    config: ModelConfig
    quantization: Quantization = "none"
    tower: str = ""  # the weights that encode media
    checkpoint: str = ""  # of the language model's saved tensors; empty for a frontend without them
    tokenizer: str = ""  # of tokenizer.json, by which a worker applies grammars
    kv_type: str = "bf16"
    page_size: int = PAGE_TOKENS
    protocol_version: int = PROTOCOL_VERSION
    engine: EngineName = "baton"

    def digest(self) -> bytes:
        """Without `weights`, which not every back end has. The handshake compares those."""
        return hashlib.sha256(msgspec.msgpack.encode(replace(self, weights=""))).digest()

    def media_digest(self) -> bytes:
        """Of all that shapes an item's embeddings."""
        return hashlib.sha256(msgspec.msgpack.encode([self.tower, self.config])).digest()

    def mismatch(self, expected: "Fingerprint") -> str | None:
        """Names the first field that differs."""
        if not expected.checkpoint:  # then all that comes from the tensors is unknown
            config = replace(expected.config, generates=self.config.generates)
            expected = replace(
                expected, config=config, tower=self.tower, checkpoint=self.checkpoint
            )
        for field in ("engine", *self.__struct_fields__):
            ours, theirs = getattr(self, field), getattr(expected, field)
            if ours != theirs and (field != "weights" or (ours and theirs)):
                if field == "config":
                    field = next(
                        f for f in ours.__struct_fields__ if getattr(ours, f) != getattr(theirs, f)
                    )
                    ours, theirs = getattr(ours, field), getattr(theirs, field)
                    field = f"the model differs: its {field}"
                elif field in ("checkpoint", "tower"):
                    field = f"the model differs: the digest of its {field}'s weights"
                elif field == "tokenizer":
                    field = "the model differs: the digest of its tokenizer.json"
                return f"{field} is {ours}, where the cluster has {theirs}"
        return None
