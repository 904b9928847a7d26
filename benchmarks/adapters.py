"""Compares streams that use several LoRA adapters with as many on the base model, on one server.

python benchmarks/adapters.py [MODEL] [--rounds N] [-- FLAGS FOR BATON]

The adapters are random, and change every linear layer but the output layer. Each stream has its own
32 random tokens as a prompt. The rates include the prompts' time, and nothing is speculated.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import safetensors.numpy
from launch import serving, summarise_ratios

from baton.backends.ops import trace_weights
from baton.models.config import forward_of, read_config
from baton.models.hub import find_folder

PROMPT_TOKENS = 32


def write_adapter(folder: Path, model: str, rank: int, rng: np.random.Generator) -> Path:
    """A PEFT folder for a model whose modules are named as Llama's are."""
    tensors, modules = {}, set()
    for weight in trace_weights(forward_of(read_config(find_folder(model)))):
        if weight.name.endswith("_proj.weight"):
            module, (outputs, inputs) = weight.name.removesuffix(".weight"), weight.shape
            modules.add(module.split(".")[-1])
            for side, shape in [("A", (rank, inputs)), ("B", (outputs, rank))]:
                values = rng.normal(0, 0.01, shape).astype(np.float32)
                tensors[f"base_model.model.{module}.lora_{side}.weight"] = values
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 2 * rank}
    config["target_modules"] = sorted(modules)
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def tokens_per_second(url: str, models: list[str], tokens: int, rng: np.random.Generator) -> float:
    """Streams one answer from each of `models`, all at once."""

    def stream(model: str, prompt: list[int]) -> None:
        body = {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        request = json.dumps(body | {"ignore_eos": True, "stream": True}).encode()
        with urllib.request.urlopen(f"{url}/v1/completions", request) as reply:
            if b'"finish_reason":"length"' not in (events := reply.read()):
                raise RuntimeError(f"an answer was cut short: {events[-300:]!r}")

    prompts = rng.integers(100, 1000, (len(models), PROMPT_TOKENS)).tolist()
    began = time.perf_counter()
    with ThreadPoolExecutor(len(models)) as clients:
        list(clients.map(stream, models, prompts))
    return len(models) * tokens / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    counts = {"streams": 16, "adapters": 8, "rank": 16, "tokens": 128, "rounds": 7}
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    split = [*sys.argv, "--"].index("--")
    options, rng = parser.parse_args(sys.argv[1:split]), np.random.default_rng(0)

    names = [f"adapter{i}" for i in range(options.adapters)]
    loads = {
        "base model": [options.model] * options.streams,
        "adapters": [names[i % len(names)] for i in range(options.streams)],
    }
    rates: dict[str, list[float]] = {name: [] for name in loads}
    with tempfile.TemporaryDirectory() as folder:
        modules = [
            f"{name}={write_adapter(Path(folder, name), options.model, options.rank, rng)}"
            for name in names
        ]
        flags = ["--no-speculate", "--lora-modules", *modules, *sys.argv[split + 1 :]]
        with serving(options.model, *flags) as url:
            tokens_per_second(url, loads["adapters"], 4, rng)  # the workers load them
            for _ in range(options.rounds):
                for name, models in loads.items():
                    rates[name].append(tokens_per_second(url, models, options.tokens, rng))
    for name, each in rates.items():
        print(f"{name:12}{statistics.median(each):7.0f} tokens/s")
    print("ratio", summarise_ratios(rates["adapters"], rates["base model"]))


if __name__ == "__main__":
    main()
