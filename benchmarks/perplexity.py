"""Compares the perplexity of int8 with that of bf16.

python benchmarks/perplexity.py TEXT_FILE [MODEL] [WINDOWS]
"""

import mmap
import sys
from pathlib import Path

import numpy as np

from baton.backends.batch import Chunk, flatten
from baton.cluster.host.topology import allowed_cpus
from baton.config.groups import default_cache_dir
from baton.models.config import read_config, read_fingerprint
from baton.models.hub import find_folder
from baton.protocol.pages import pages_for
from baton.protocol.workers import Placement
from baton.text.tokenizer.tokenizer import Tokenizer
from baton.worker.load import load_native

WINDOW = 512


def main(
    file: str, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", windows: str = "32"
) -> None:
    folder = find_folder(model)
    config, pages = read_config(folder), list(range(pages_for(WINDOW)))
    ids = Tokenizer(folder).encode(Path(file).read_text(), add_special_tokens=False)
    starts = range(0, len(ids) - WINDOW, WINDOW)[: int(windows)]
    results = {}
    for quantization in ("none", "int8"):
        backend = load_native(
            folder,
            read_fingerprint(folder, config, quantization),
            memoryview(mmap.mmap(-1, len(pages) * config.page_bytes)),
            Placement(len(allowed_cpus())),
            default_cache_dir(),
        )
        losses = []
        for start in starts:
            chunk = Chunk(ids[start : start + WINDOW], 0, pages, None)
            logits = backend.logits(flatten([chunk], config, [WINDOW]))[:, : config.vocab]
            logits -= logits.max(axis=1, keepdims=True)
            chosen = logits[np.arange(WINDOW), ids[start + 1 : start + WINDOW + 1]]
            losses.append(np.log(np.exp(logits).sum(axis=1)) - chosen)
        results[quantization] = np.exp(np.mean(losses))
        print(f"{quantization}: {results[quantization]:.3f} over {len(starts) * WINDOW} tokens")
    print(f"int8 is {results['int8'] / results['none'] - 1:+.2%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
