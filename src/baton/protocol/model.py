"""Describes a model and its KV cache, and checks that two workers hold the same model."""

import hashlib
from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, force_setattr, replace

PROTOCOL_VERSION = 11
PAGE_TOKENS = 32

Quantization = Literal["none", "int8", "int4"]
KvType = Literal["bfloat16", "int8"]
EngineName = Literal["baton", "vllm"]
Options = dict[str, bool | int | float | str]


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
    # For M-RoPE: the axis (0 time, 1 height, 2 width) that turns each pair of dimensions.
    axes: tuple[int, ...] = ()
    # One for each frequency, if any. A GGUF has Llama 3's scaling only in this form.
    divisors: tuple[float, ...] = ()
    # Partial rotary: only a head's first `dims` dimensions turn, as if they were the whole head.
    dims: int = 0
    # If not 0, only this many of the fastest pairs turn, and the others stand still.
    turning_pairs: int = 0


class AttentionLayers(Struct, frozen=True, tag=True):
    """Layers that keep keys and values of one shape. A zero or None means the model's own."""

    layers: tuple[int, ...]
    window: int = 0  # how many keys a query sees, its own included; 0 is all of them
    kv_heads: int = 0
    head_dim: int = 0
    rope: Rope | None = None

    def first_page(self, position: int) -> int:
        """The first page that the token at `position` reads."""
        return max(0, position + 1 - self.window) // PAGE_TOKENS if self.window else 0


class RecurrentLayers(Struct, frozen=True, tag=True):
    """Gated DeltaNet layers, whose state has the same size after any number of tokens."""

    layers: tuple[int, ...]
    key_heads: int
    value_heads: int  # a multiple of `key_heads`; neighbours share a key head
    key_dim: int
    value_dim: int
    conv_width: int  # in tokens


# Layers that keep the same kind of state for a sequence. One that reads another's KV is in none.
CacheGroup = AttentionLayers | RecurrentLayers


def attention_groups(windows: Sequence[int]) -> tuple[CacheGroup, ...]:
    """Groups the layers by the size of their windows, where 0 means full attention."""
    layers = {n: tuple(i for i, w in enumerate(windows) if w == n) for n in sorted(set(windows))}
    return tuple(AttentionLayers(layers[n], n) for n in layers)


class ModelConfig(Struct, frozen=True):
    """What the engine, the back ends and an architecture's forward pass know of a model."""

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
    architecture: str = ""  # a key of models.arch.ARCHITECTURES; empty if other code computes it
    options: Options = {}  # settings that only this architecture's forward pass reads
    cache: tuple[CacheGroup, ...] = ()  # if left out, a causal model's layers have full attention
    generates: bool = True  # false if the model has no output layer, and only embeds
    # How many hidden states a row of media has: one in place of the token's embedding, and then
    # one to be added after each of the first layers. 0 for a model that reads only text.
    media_depth: int = 0
    # Whether the rows of a media span see all of that span. A chunk then never ends inside one.
    bidirectional_media: bool = False
    # For a model that transformers computes: its class, a colon, and a digest of its config.
    transformers_model: str = ""
    max_ranks: int = 0  # the largest slice, or 0 if only the number of heads limits it
    # The weights that a token is multiplied by in all the layers. It is counted from the forward
    # pass if Baton has one. If left out, it is estimated as for a dense model with a gated MLP.
    layer_parameters: int = 0
    kv_type: KvType = "bfloat16"  # from --kv-cache-dtype, and not from the model's files
    # False for a model like BERT, whose tokens all see each other. It has no cache and does not
    # generate, and each sequence is computed whole, in one step.
    causal: bool = True

    def __post_init__(self) -> None:
        if self.causal and not self.cache:
            force_setattr(self, "cache", attention_groups([0] * self.layers))
        if not self.layer_parameters:
            width = 2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.intermediate
            force_setattr(self, "layer_parameters", self.layers * self.hidden * width)

    @property
    def attention(self) -> list[AttentionLayers]:
        """The groups of attention layers, with the model's own sizes and rope filled in."""
        return [
            replace(
                group,
                kv_heads=group.kv_heads or self.kv_heads,
                head_dim=group.head_dim or self.head_dim,
                rope=group.rope or self.rope,
            )
            for group in self.cache
            if isinstance(group, AttentionLayers)
        ]

    @property
    def recurrent(self) -> RecurrentLayers | None:
        """A model has at most one such group."""
        return next((group for group in self.cache if isinstance(group, RecurrentLayers)), None)

    def attention_of(self, layer: int) -> AttentionLayers:
        return next(group for group in self.attention if layer in group.layers)

    @property
    def media_width(self) -> int:
        return self.media_depth * self.hidden

    @property
    def embedding_block_bytes(self) -> int:
        return PAGE_TOKENS * self.media_width * 4


class Fingerprint(Struct, frozen=True):
    """Everything but the tokens that decides a page's bytes. Workers must agree on it."""

    weights: str  # a digest of the packed weights; empty in a process that has none
    config: ModelConfig
    quantization: Quantization = "none"
    tower: str = ""  # a digest of the weights that encode media
    checkpoint: str = ""  # a digest of the language model's tensors; empty if they are not here
    tokenizer: str = ""  # a digest of tokenizer.json, which workers use for grammars
    head: str = ""  # a digest of the layers that follow pooling, if there are any
    page_size: int = PAGE_TOKENS
    protocol_version: int = PROTOCOL_VERSION
    engine: EngineName = "baton"

    def digest(self) -> bytes:
        """Leaves out `weights`, which not every back end has. The handshake compares that field."""
        return hashlib.sha256(msgspec.msgpack.encode(replace(self, weights=""))).digest()

    def media_digest(self) -> bytes:
        """Covers everything that decides a media item's embeddings."""
        return hashlib.sha256(msgspec.msgpack.encode([self.tower, self.config])).digest()

    def mismatch(self, expected: "Fingerprint") -> str | None:
        """Names the first field that differs."""
        if not expected.checkpoint:  # a frontend without the weights cannot know these fields
            config = replace(expected.config, generates=self.config.generates)
            expected = replace(
                expected,
                config=config,
                tower=self.tower,
                checkpoint=self.checkpoint,
                head=self.head,
            )
        for field in ("engine", *self.__struct_fields__):
            ours, theirs = getattr(self, field), getattr(expected, field)
            if ours != theirs and (field != "weights" or (ours and theirs)):
                if field == "config":
                    ours, theirs = asdict(ours), asdict(theirs)
                    field = next(name for name in ours if ours[name] != theirs[name])
                    ours, theirs = ours[field], theirs[field]
                    is_flag = field == "kv_type"
                    field = "--kv-cache-dtype" if is_flag else f"the model differs: its {field}"
                elif field in ("checkpoint", "tower", "head"):
                    field = f"the model differs: the digest of its {field}'s weights"
                elif field == "tokenizer":
                    field = "the model differs: the digest of its tokenizer.json"
                return f"{field} is {ours}, where the cluster has {theirs}"
        return None
