"""PEFT LoRA folders with random matrices, written without torch."""

import json

import numpy as np
import safetensors.numpy

from baton.models.config import read_config
from baton.models.lora import adapter_weights, read_adapter
from baton.models.lora.targets import find_targets
from tests.support.models import bf16


def write_adapter(folder, model, *, rank=4, seed=0, targets=None, edit=None, **settings):
    """An adapter for the folder `model`, strong enough to change its answers.

    `targets` are endings of modules' names, and by default every dense projection is adapted.
    `edit` may change the tensors before they are saved. `settings` go to adapter_config.json.
    """
    found = find_targets(read_config(model), model)
    # Of two names for the same matrices, as a router may have, the first is used.
    modules = {tuple(target.rows): name for name, target in reversed(found.items())}
    modules = [name for name in sorted(modules.values()) if name.endswith(tuple(targets or [""]))]
    rng, tensors = np.random.default_rng(seed), {}
    for module in modules:
        outputs, inputs = found[module].shape
        name = f"base_model.model.{module}.lora_{{}}.weight"
        tensors[name.format("A")] = bf16(rng.normal(0, inputs**-0.5, (rank, inputs)))
        tensors[name.format("B")] = bf16(rng.normal(0, 0.25 * rank**-0.5, (outputs, rank)))
    if edit:
        edit(tensors)
    usual = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 2 * rank}
    usual |= {"target_modules": list(targets or modules), "base_model_name_or_path": str(model)}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(usual | settings))
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def lora_weights(folder, model):
    """What `Backend.load_adapter` takes, and `PlainOps` as its `adapter`."""
    config = read_config(model)
    return adapter_weights(read_adapter(str(folder), config, model).data, config, model)
