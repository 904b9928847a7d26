"""The parameters of the Python API. The names and defaults are vLLM's."""

import os
from dataclasses import dataclass
from enum import Enum
from typing import Any

from baton.text.grammar.compile import Structure

StructuredOutputsParams = Structure


class RequestOutputKind(Enum):
    CUMULATIVE = 0  # each output of a stream repeats everything so far
    DELTA = 1  # only what is new
    FINAL_ONLY = 2


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """Validated when used, by the server's rules. None means the model's default."""

    n: int = 1
    temperature: float | None = 1.0
    top_p: float | None = 1.0
    top_k: int | None = 0
    min_p: float | None = 0.0
    seed: int | None = None
    presence_penalty: float | None = 0.0
    frequency_penalty: float | None = 0.0
    repetition_penalty: float | None = 1.0
    logit_bias: dict[int, float] | None = None
    max_tokens: int | None = 16
    min_tokens: int | None = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    detokenize: bool = True
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | dict[str, Any] | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE


@dataclass(kw_only=True, slots=True)
class PoolingParams:
    """For embeddings, scores and classes. None means the model's default."""

    use_activation: bool | None = None  # normalises an embedding, or turns logits into scores
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class LoRARequest:
    """Names a PEFT adapter. It is read once for each name, id and path, unless `load_inplace`."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""  # empty for one of `lora_modules`
    base_model_name: str | None = None  # a note for the caller, as in vLLM
    load_inplace: bool = False
