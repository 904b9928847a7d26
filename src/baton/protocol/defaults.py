"""The defaults for sampling and for embeddings that a model's folder sets."""

import math
from typing import Literal

from msgspec import Struct

BANNED = -100.0  # the bias of a token that must not be chosen, as in OpenAI's API


class GenerationDefaults(Struct, frozen=True):
    """What a request gets for the fields that it leaves out."""

    temperature: float
    top_k: int
    top_p: float
    max_tokens: int | None
    stop_ids: tuple[int, ...]
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_tokens: int = 0
    stops: tuple[str, ...] = ()  # added to the request's stop strings
    bias: tuple[tuple[int, float], ...] = ()  # by token id


PoolingMode = Literal["last", "first", "mean", "weighted_mean", "mean_sqrt_length", "max"]
PoolingTask = Literal["embed", "classify"]
ScoreActivation = Literal["identity", "sigmoid", "softmax"]
# sentence-transformers gives every model prompts of these names, unless its folder replaces them.
STANDARD_PROMPTS = {"query": "", "document": ""}


def mean_divisor(mode: PoolingMode, rows: int, unpooled: int) -> float:
    """What divides the reduction of `rows` hidden states, which follow `unpooled` others."""
    divisors = {
        "mean": rows,
        "mean_sqrt_length": math.sqrt(rows),
        "weighted_mean": rows * (2 * unpooled + rows + 1) / 2,
    }
    return divisors.get(mode, 1.0)


class Pooling(Struct, frozen=True):
    """How a prompt's hidden states become one embedding, or a classifier's scores."""

    mode: PoolingMode = "last"
    normalize: bool = True
    prompts: dict[str, str] = {}  # by name, texts that go before an input
    default_prompt: str = ""  # the name of the prompt to use if a request names none
    include_prompt: bool = True  # whether the prompt's tokens are pooled too
    max_length: int | None = None  # the most tokens that the model is meant to embed
    dimensions: int | None = None
    refusal: str | None = None  # why Baton cannot compute this folder's embeddings correctly
    task: PoolingTask = "embed"
    labels: tuple[str, ...] = ()  # a classifier's, one for each logit; a reranker has one
    activation: ScoreActivation = "identity"  # turns a classifier's logits into its scores
    width: int = 0  # of the result, before `dimensions` cuts it; 0 means the model's hidden size
    # Whether workers apply models/pooling_head.py, which does the mean's division too.
    has_head: bool = False
    declared: bool = False  # whether the model is made to embed or classify, unlike a chat model
    lower_case: bool = False  # whether texts are put in lower case before they are tokenised
