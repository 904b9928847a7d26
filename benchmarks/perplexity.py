"""Prints a model's perplexity on a text, and the change that quantized weights or KV make."""

import argparse
import mmap
from pathlib import Path
from typing import get_args

import numpy as np
from msgspec.structs import replace

from baton.backends.batch import Chunk, flatten
from baton.cluster.host.topology import allowed_cpus
from baton.config.groups import default_cache_dir
from baton.models.config import read_config, read_fingerprint
from baton.models.hub import find_folder
from baton.protocol.model import KvType, Quantization
from baton.protocol.page_layout import page_layout
from baton.protocol.pages import pages_for
from baton.protocol.workers import Placement
from baton.text.tokenizer.tokenizer import Tokenizer
from baton.worker.load import load_native


def perplexity(
    folder: Path,
    windows: list[list[int]],
    quantization: Quantization,
    kv_type: KvType,
    scored: slice,
) -> float:
    """Each window has one token more than the model reads."""
    config, length = replace(read_config(folder), kv_type=kv_type), len(windows[0]) - 1
    pages = list(range(pages_for(length)))
    backend = load_native(
        folder,
        read_fingerprint(folder, config, quantization),
        memoryview(mmap.mmap(-1, len(pages) * page_layout(config).page_bytes)),
        Placement(len(allowed_cpus())),
        default_cache_dir(),
    )
    losses = []
    for ids in windows:
        inputs = flatten([Chunk(ids[:-1], 0, pages, None)], config, [length])
        logits = backend.logits(inputs)[:, : config.vocab]
        logits -= logits.max(axis=1, keepdims=True)
        chosen = logits[np.arange(length), ids[1:]]
        losses.append((np.log(np.exp(logits).sum(axis=1)) - chosen)[scored])
    return float(np.exp(np.mean(losses)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("windows", nargs="?", type=int, default=32)
    parser.add_argument("--window", type=int, default=512, help="tokens in each")
    parser.add_argument("--quantization", choices=get_args(Quantization), default="none")
    parser.add_argument("--kv-cache-dtype", choices=get_args(KvType), default="bfloat16")
    parser.add_argument("--second-half", action="store_true", help="score as llama-perplexity does")
    options = parser.parse_args()

    folder, length = find_folder(options.model), options.window
    ids = Tokenizer(folder).encode(options.text.read_text(), add_special_tokens=False)
    starts = range(0, len(ids) - length, length)[: options.windows]
    windows = [ids[start : start + length + 1] for start in starts]
    scored = slice(length // 2, -1) if options.second_half else slice(None)
    plain = perplexity(folder, windows, "none", "bfloat16", scored)
    print(f"as it is: {plain:.4f} over {len(windows)} windows")
    if (options.quantization, options.kv_cache_dtype) != ("none", "bfloat16"):
        changed = perplexity(folder, windows, options.quantization, options.kv_cache_dtype, scored)
        print(f"quantized: {changed:.4f}, which is {changed / plain - 1:+.2%}")


if __name__ == "__main__":
    main()
