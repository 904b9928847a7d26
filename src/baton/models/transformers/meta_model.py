"""Builds transformers' model for a config, without weights. A folder's own code is never run."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import logging
from transformers.utils.generic import ContextManagers

from baton.errors import SetupError

PAGED_ATTENTION = "baton"
# Multimodal models whose language model reads text just as it would alone.
WRAPPERS = {"gemma3": "Gemma3ForConditionalGeneration"}
NO_ATTENTION_INTERFACE = "its attention does not go through transformers' AttentionInterface"
_ONLY_DECODERS = "only causal decoders with an output layer are served"
# While it builds or loads a model, transformers changes torch's defaults for every thread.
_building = threading.Lock()


class Unsupported(Exception):
    """Names a part of a model that Baton could not compute correctly."""


@contextlib.contextmanager
def refusing_errors(folder: Path, fields: dict[str, Any]) -> Iterator[None]:
    """Turns whatever transformers raises into a refusal of the model."""
    names = fields.get("architectures")
    name = names[0] if names else "the model"
    model = f"{name} (model_type {fields.get('model_type')!r}) in {folder} cannot be served"
    try:
        yield
    except (SetupError, torch.OutOfMemoryError):
        raise
    except Unsupported as error:
        raise SetupError(f"{model}: {error}. Try --engine vllm.") from error
    except Exception as error:  # each model checks its config in its own way
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        raise SetupError(f"{model}: transformers fails on it with {cause}") from error


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Lets one thread at a time build a model, and silences transformers meanwhile."""
    with _building:
        verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if bars:
                logging.enable_progress_bar()


def text_config(fields: dict[str, Any]) -> Any:
    """Turns the fields of config.json into transformers' config for the language model."""
    kind, names = str(fields.get("model_type")), fields.get("architectures")
    if kind not in transformers.CONFIG_MAPPING:
        own = ", and a folder's own code is never run" * ("auto_map" in fields)
        raise Unsupported(f"transformers {transformers.__version__} does not know it{own}")
    if kind == "gpt_neo":  # merely importing it makes transformers look for kernels on the hub
        raise Unsupported(NO_ATTENTION_INTERFACE)
    shape: Any = transformers.CONFIG_MAPPING[kind]
    config = shape.from_dict(shape._decode_special_floats(copy.deepcopy(fields)))
    if getattr(config, "is_encoder_decoder", False):
        raise Unsupported(f"it is an encoder-decoder, and {_ONLY_DECODERS}")
    if kind in WRAPPERS:
        config = config.text_config
    elif config.get_text_config() is not config:
        raise Unsupported(
            "its language model is part of a multimodal model that Baton does not know"
        )
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise Unsupported(_ONLY_DECODERS)
    if names and names != [wanted := WRAPPERS.get(kind, model_class(config).__name__)]:
        raise Unsupported(f"{_ONLY_DECODERS}, which for this model_type is {wanted}")
    return config


def model_class(config: Any) -> Any:
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def build(config: Any, dtype: torch.dtype, attention: str, experts: str | None) -> Any:
    """Builds on the meta device. It sets both implementations, or a config could name hub code."""
    kind, config = model_class(config), copy.deepcopy(config)
    config._attn_implementation, config._experts_implementation = attention, experts
    config.dtype, config.use_cache = dtype, False
    config.output_attentions = config.output_hidden_states = config.output_router_logits = False
    with ContextManagers(kind.get_init_context(dtype, False, False, False, config)):
        return kind(config).eval()


def body(model: Any) -> Any:
    """The module that gives the last hidden states. Some models name their LM head `decoder`."""
    decoder = model.get_decoder()
    return model.base_model if decoder is model.get_output_embeddings() else decoder


def set_attention(model: Any, attention: Callable[..., torch.Tensor]) -> None:
    """`attention` gets what an `AttentionInterface` does, and gives [1, rows, heads, dim]."""
    for module in model.modules():
        module.baton_attention = attention


def dispatch(module: Any, *given: Any, **named: Any) -> tuple[torch.Tensor, None]:
    return module.baton_attention(module, *given, **named), None


# This implementation has no mask function, so transformers builds no masks for it.
transformers.AttentionInterface.register(PAGED_ATTENTION, dispatch)
