"""Compares `baton serve` on an embedder with sentence-transformers and ONNX Runtime, both in fp32.

python benchmarks/embeddings.py [rate] [gaps] [--rounds N] [-- FLAGS FOR BATON]

`rate` times the three in turns, on the same texts of mixed lengths. Baton answers over HTTP, and
the others run in this process, sorted by length and at their best batch size. `gaps` serves a chat
model too, and times one stream's tokens with and without that load.
"""

import argparse
import base64
import itertools
import json
import os
import statistics
import sys
import threading
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.resources import files

import numpy as np
from launch import serving, summarise_ratios
from numpy.typing import NDArray

CORES = len(os.sched_getaffinity(0))
BATCH_SIZES = (1, 4, 8, 16, 32)
REQUEST_TEXTS, CLIENTS = 32, 4
Embed = Callable[[list[str]], NDArray[np.float32]]


def mixed_texts(count: int, seed: int) -> list[str]:
    """Runs of prose, whose lengths are spread evenly on a log scale from 4 to 180 words."""
    words = (files("baton.bench") / "texts/document.txt").read_text().split()
    rng = np.random.default_rng(seed)
    lengths = rng.permutation(np.geomspace(4, 180, count).round().astype(int))
    starts = rng.integers(len(words) - lengths)
    return [" ".join(words[i : i + n]) for i, n in zip(starts, lengths, strict=True)]


def embed_over_http(url: str, model: str, texts: list[str]) -> NDArray[np.float32]:
    def request(start: int) -> list[NDArray[np.float32]]:
        body = {"model": model, "input": texts[start : start + REQUEST_TEXTS]}
        body["encoding_format"] = "base64"  # as the openai client asks
        with urllib.request.urlopen(f"{url}/v1/embeddings", json.dumps(body).encode()) as reply:
            data = json.load(reply)["data"]
        return [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in data]

    with ThreadPoolExecutor(CLIENTS) as clients:
        return np.vstack(list(clients.map(request, range(0, len(texts), REQUEST_TEXTS))))


def peer_settings(options: argparse.Namespace) -> dict[str, dict[str, Embed]]:
    """For each peer, the ways to run it."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from sentence_transformers import SentenceTransformer
    from tokenizers import Tokenizer

    model = SentenceTransformer(options.model, device="cpu").float()
    tokenizer = Tokenizer.from_str(model.tokenizer.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.enable_truncation(model.max_seq_length)
    sessions = {}  # by how many batches run at once: one on all the cores, or one on each
    for streams in (1, CORES):
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = CORES // streams
        path = hf_hub_download(options.onnx, "onnx/model.onnx")
        sessions[streams] = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])

    def embed_with_onnx(texts: list[str], size: int, streams: int) -> NDArray[np.float32]:
        tokens = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(texts)), key=lambda i: -len(tokens[i]))

        def batch(start: int) -> NDArray[np.float32]:
            rows = [tokens[i] for i in order[start : start + size]]
            mask = np.arange(len(rows[0])) < np.array([[len(row)] for row in rows])
            ids = np.zeros(mask.shape, np.int64)
            ids[mask] = np.concatenate(rows)
            feed = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
            states = sessions[streams].run(None, feed | {"token_type_ids": 0 * ids})[0]
            return (mask[:, None].astype(np.float32) @ states)[:, 0]

        with ThreadPoolExecutor(streams) as threads:
            sums = np.vstack(list(threads.map(batch, range(0, len(texts), size))))
        return (sums / np.linalg.norm(sums, axis=1, keepdims=True))[np.argsort(order)]

    return {
        "sentence-transformers": {
            f"batches of {size}": partial(model.encode, batch_size=size, normalize_embeddings=True)
            for size in BATCH_SIZES
        },
        "ONNX Runtime": {
            f"batches of {size}, {n} at once": partial(embed_with_onnx, size=size, streams=n)
            for size, n in itertools.product(BATCH_SIZES, sessions)
        },
    }


def texts_per_second(embed: Embed, texts: list[str]) -> float:
    time.sleep(0.1)  # for the threads of the one before to stop spinning
    began = time.perf_counter()
    embed(texts)
    return len(texts) / (time.perf_counter() - began)


def rate(options: argparse.Namespace, flags: list[str]) -> None:
    texts, peers = mixed_texts(options.texts, 0), {}
    for name, ways in peer_settings(options).items():
        rates = {way: max(texts_per_second(ways[way], texts) for _ in range(2)) for way in ways}
        best = max(rates, key=rates.__getitem__)
        peers[f"{name} ({best})"] = ways[best]
    with serving(options.model, *flags) as url:
        baton = partial(embed_over_http, url, options.model)
        ours = baton(texts)
        cosines = {name: (embed(texts) * ours).sum(1).min() for name, embed in peers.items()}
        everyone = {"Baton": baton} | peers
        measured: dict[str, list[float]] = {name: [] for name in everyone}
        for seed in range(1, 1 + options.rounds):
            for name, embed in everyone.items():
                measured[name].append(texts_per_second(embed, mixed_texts(options.texts, seed)))
    for name, each in measured.items():
        print(f"{name:45}{statistics.median(each):7.0f} texts/s", end="")
        if name in peers:
            ratios = summarise_ratios(measured["Baton"], each)
            print(f"   Baton / this {ratios}, lowest cosine {cosines[name]:.5f}", end="")
        print()


def stream_gaps(url: str, model: str) -> NDArray[np.float64]:
    """The milliseconds between one answer's tokens."""
    body = {"model": model, "messages": [{"role": "user", "content": "Tell me a long story."}]}
    # With logprobs, a token that completes no text has an event too.
    asked = {"max_tokens": 200, "ignore_eos": True, "logprobs": True, "stream": True}
    request = json.dumps(body | asked).encode()
    with urllib.request.urlopen(f"{url}/v1/chat/completions", request) as reply:
        return 1000 * np.diff([time.perf_counter() for line in reply if b'"logprob"' in line])


def gaps(options: argparse.Namespace, flags: list[str]) -> None:
    texts = mixed_texts(options.texts, 0)
    found: dict[str, list[float]] = {"alone": [], "together": []}
    rates: dict[str, list[float]] = {"alone": [], "together": []}
    with serving(options.chat, options.model, "--no-speculate", *flags) as url:
        embed = partial(embed_over_http, url, options.model)

        def load(done: threading.Event) -> float:
            began, count = time.perf_counter(), 0
            while not done.is_set():
                count += len(embed(texts))
            return count / (time.perf_counter() - began)

        embed(texts)
        stream_gaps(url, options.chat)
        for _ in range(options.rounds):
            found["alone"].extend(stream_gaps(url, options.chat))
            rates["alone"].append(texts_per_second(embed, texts))
            with ThreadPoolExecutor(1) as thread:
                loading = thread.submit(load, done := threading.Event())
                try:
                    found["together"].extend(stream_gaps(url, options.chat))
                finally:
                    done.set()
            rates["together"].append(loading.result())
    for name, each in found.items():
        median, p99, most = np.percentile(each, [50, 99, 100])
        print(
            f"{name:10}gaps: median {median:.1f}, p99 {p99:.1f}, longest {most:.1f} ms;"
            f" {statistics.median(rates[name]):.0f} texts/s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["rate", "gaps"])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--onnx", default="Xenova/all-MiniLM-L6-v2", help="the same, mean-pooled")
    parser.add_argument("--chat", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--texts", type=int, default=128, help="in a round")
    parser.add_argument("--rounds", type=int, default=7)
    split = [*sys.argv, "--"].index("--")
    options = parser.parse_args(sys.argv[1:split])
    for part in options.parts:
        {"rate": rate, "gaps": gaps}[part](options, sys.argv[split + 1 :])


if __name__ == "__main__":
    main()
