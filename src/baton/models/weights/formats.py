"""Refuses the model formats that Baton does not read, and says what to use instead."""

import re
from collections.abc import Collection

from baton.errors import SetupError
from baton.model_files import INDEX, SINGLE

ADVICE = (
    "Use a copy of the model in another format, or the original's bf16 or fp16 safetensors, "
    "with --quantization int8 or int4 if memory is short."
)
_NO_CONFIG = "has no config.json. Use a model in the format that transformers saves."
_AUTOGPTQ_NAME = re.compile(r"gptq_model-\d+bit[^.]*(?<!-of-\d{5})\.safetensors")


def check_files(model: str, names: Collection[str]) -> None:
    """Checks by its file names that a folder or a repository holds a model that Baton reads."""
    weights = SINGLE in names or INDEX in names
    if not weights and "adapter_config.json" in names:
        problem = (
            "is a LoRA adapter, not a whole model. Serve its base model, with "
            f"--lora-modules NAME={model}."
        )
    elif "hf_quant_config.json" in names:
        problem = f"holds modelopt weights, which Baton does not read. {ADVICE}"
    elif not weights and (named := sorted(filter(_AUTOGPTQ_NAME.fullmatch, names))):
        problem = f"has its GPTQ weights in {named[0]}. In a local copy, rename that to {SINGLE}."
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
