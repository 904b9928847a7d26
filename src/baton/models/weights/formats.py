"""Refuses the model formats that Baton does not read, and says what to use instead."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from baton.errors import SetupError
from baton.model_files import INDEX, SINGLE

_ORIGINAL = (
    "Use the original model's bf16 or fp16 safetensors, "
    "with --quantization int8 if memory is short."
)
_NO_CONFIG = "has no config.json. Use a model in the format that transformers saves."
_METHODS = {"awq": "AWQ", "gptq": "GPTQ", "fp8": "FP8", "fbgemm_fp8": "FP8"}
# A file, or a repository and a tag as llama.cpp and Ollama take them.
_GGUF_NAME = re.compile(r".*(\.gguf|:(UD-)?([IT]?Q\d\w*|B?F16|F32)|-gguf:\w+)", re.IGNORECASE)


def refuse_gguf_name(model: str) -> None:
    if _GGUF_NAME.fullmatch(model):
        raise SetupError(f"{model} names GGUF weights, which Baton does not read. {_ORIGINAL}")


def refuse_quantized(path: Path, config: dict[str, Any]) -> None:
    for field in ("quantization_config", "compression_config", "quantization"):
        match config.get(field):
            case None:
                continue
            case {"quant_method": str(method)}:
                how = f"{_METHODS.get(method, method)} weights (quant_method {method!r})"
            case {"load_in_4bit": True} | {"load_in_8bit": True}:
                how = "bitsandbytes weights"
            case _:
                how = f"quantized weights ({field})"
        raise SetupError(f"{path} describes {how}, which Baton does not read. {_ORIGINAL}")


def check_files(model: str, names: Collection[str]) -> None:
    """Checks by its file names that a folder or a repository holds a model that Baton reads."""
    weights = SINGLE in names or INDEX in names
    if not weights and any(name.endswith(".gguf") for name in names):
        problem = f"holds GGUF weights, which Baton does not read. {_ORIGINAL}"
    elif not weights and "adapter_config.json" in names:
        problem = (
            "is a LoRA adapter, not a whole model. Merge it into its base model "
            "(merge_and_unload in PEFT), and serve the folder that save_pretrained writes."
        )
    elif "quantize_config.json" in names or "quant_config.json" in names:
        method = "GPTQ" if "quantize_config.json" in names else "AWQ"
        problem = f"holds {method} weights, which Baton does not read. {_ORIGINAL}"
    elif "config.json" not in names:
        problem = _NO_CONFIG
    elif not weights and any(name.startswith("pytorch_model") for name in names):
        problem = (
            "has its weights only as pytorch_model.bin, and Baton reads safetensors. "
            "Load the model in transformers, and serve the folder that save_pretrained writes."
        )
    elif not weights:
        problem = f"has no weights: there is neither {SINGLE} nor {INDEX}."
    else:
        return check_small_files(model, names)
    raise SetupError(f"{model} {problem}")


def check_small_files(model: str, names: Collection[str]) -> None:
    """Checks for the files that a frontend needs, whichever engine reads the weights."""
    if "config.json" not in names:
        raise SetupError(f"{model} {_NO_CONFIG}")
    if "tokenizer.json" not in names:
        other = " (tokenizer.model is not read)" * ("tokenizer.model" in names)
        raise SetupError(
            f"{model} has no tokenizer.json{other}. In a local copy of the model, write one with "
            "transformers: AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
        )
