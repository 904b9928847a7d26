"""Compares one stream from `baton serve` with transformers' `generate`, and times a second start.

python benchmarks/versus_transformers.py [MODEL]
"""

import json
import statistics
import subprocess
import sys
import time
import urllib.request

import torch
from transformers import AutoModelForCausalLM

PROMPT, ANSWER, ROUNDS = 32, 128, 3


def start(model: str, *flags: str) -> tuple[subprocess.Popen[str], str, float]:
    began = time.perf_counter()
    command = [sys.executable, "-m", "baton", "serve", model, "--port", "0", *flags]
    command.append("--no-speculate")  # `generate` does not speculate either
    server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    assert server.stderr
    for line in server.stderr:
        if " serving " in line:
            return server, line.split()[-1], time.perf_counter() - began
    sys.exit("baton serve did not start")


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    theirs = {
        f"transformers {dtype}": AutoModelForCausalLM.from_pretrained(
            model, dtype=dtype, use_kernels=False
        )
        for dtype in ("bfloat16", "float32")
    }
    whole, whole_url, _ = start(model)
    split, split_url, seconds = start(model, "--prefill", "1", "--decode", "1", "--split", "always")
    print(f"second start, with two workers: {seconds:.2f} s")
    ours = {"baton, one worker": whole_url, "baton, split": split_url}

    def generate(name: str, prompt: torch.Tensor) -> None:
        if name in theirs:
            lengths = {"min_new_tokens": ANSWER, "max_new_tokens": ANSWER}
            theirs[name].generate(prompt[None], do_sample=False, **lengths)
            return
        body = {"prompt": prompt.tolist(), "max_tokens": ANSWER, "temperature": 0}
        data = json.dumps(body | {"ignore_eos": True, "stream": True}).encode()
        urllib.request.urlopen(f"{ours[name]}/v1/completions", data).read()

    rates: dict[str, list[float]] = {name: [] for name in [*theirs, *ours]}
    try:
        for _ in range(1 + ROUNDS):
            for name, measured in rates.items():
                began = time.perf_counter()
                generate(name, torch.randint(100, 1000, (PROMPT,)))
                measured.append(ANSWER / (time.perf_counter() - began))
    finally:
        whole.terminate()
        split.terminate()
    medians = {name: statistics.median(measured[1:]) for name, measured in rates.items()}
    best = max(medians[name] for name in theirs)
    for name, rate in medians.items():
        print(f"{name:24}{rate:7.1f} tokens/s {rate / best:6.2f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
