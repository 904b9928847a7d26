"""Measures the disk tier: a restart, the cost of writing, and conversations beyond the KV pool.

python benchmarks/kv_tiers.py [restart] [writing] [conversations]

The cache goes in a temporary folder, so TMPDIR chooses the disk. Linux only.
"""

import json
import os
import random
import statistics
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

from launch import serving, summarise_ratios

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RESTARTS = 3  # with the files in the page cache, and as many without
WRITING_ROUNDS, WRITING_TOKENS = 40, 1024
POOL_TOKENS, CONVERSATIONS, TURNS, TURN_TOKENS, ANSWER_TOKENS = 4096, 10, 6, 100, 8

rng = random.Random(0)


def call(url: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def random_tokens(count: int) -> list[int]:
    return rng.choices(range(100, 49000), k=count)


def complete(url: str, prompt: list[int], tokens: int = 1) -> tuple[float, list[Any]]:
    """The seconds until the first token, and each event's token ids and logprobs."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "logprobs": 5, "return_token_ids": True}
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    start, times, choices = time.perf_counter(), [], []
    with urllib.request.urlopen(request) as response:
        for line in response:
            if line.startswith(b"data: {"):
                times.append(time.perf_counter())
                choices += json.loads(line[6:])["choices"]
    return times[0] - start, [c for c in choices if c.get("token_ids")]


def bits(choices: list[Any]) -> list[Any]:
    return [each for choice in choices for each in choice["logprobs"]["top_logprobs"]]


def set_page_cache(folder: Path, *, is_dropped: bool) -> None:
    for path in folder.rglob("*.kv"):
        with path.open("rb") as file:
            if is_dropped:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                file.read()


def restart(folder: Path) -> None:
    """Each server's first request is the prompt that the server before it computed."""
    results: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
    prompt, cold, expected = list[int](), 0.0, list[Any]()
    for number in range(2 * RESTARTS + 1):
        set_page_cache(folder, is_dropped=(is_dropped := number % 2 == 0))
        with serving(MODEL, "--kv-cache-dir", str(folder)) as url:
            if prompt:
                seconds, choices = complete(url, prompt, 8)
                assert bits(choices) == bits(expected), "the logprobs differ"
                results[is_dropped].append((cold, seconds))
            cold, expected = complete(url, prompt := random_tokens(4000), 8)
    for is_dropped, pairs in results.items():
        colds, warms = zip(*pairs, strict=True)
        cold, warm = statistics.median(colds), statistics.median(warms)
        print(
            f"restart, files {'dropped from' if is_dropped else 'in'} the page cache: "
            f"{1000 * warm:.0f} ms against {1000 * cold:.0f} ms cold, "
            f"{summarise_ratios(colds, warms)} times sooner, with the same logprobs"
        )


def cpu_seconds(pid: int) -> float:
    """From the scheduler's nanoseconds, since psutil's times count in hundredths of a second."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def writing(folder: Path) -> None:
    """The folder is full, so that every write evicts too."""
    flags = MODEL, "--kv-tokens", str(POOL_TOKENS)
    tier = "--kv-cache-dir", str(folder), "--kv-cache-gb", "0.1"
    with serving(*flags, *tier) as on, serving(*flags) as off:
        pids = {url: call(f"{url}/cluster")["workers"][0]["pid"] for url in (on, off)}
        walls, cpus = ({on: list[float](), off: list[float]()} for _ in range(2))
        for number in range(-6, WRITING_ROUNDS):
            prompt = random_tokens(WRITING_TOKENS)
            for url in (on, off) if number % 2 else (off, on):
                before = cpu_seconds(pids[url])
                seconds, _ = complete(url, prompt)
                time.sleep(0.08)  # for the last step's blocks
                if number >= 0:
                    walls[url].append(seconds)
                    cpus[url].append(cpu_seconds(pids[url]) - before)
        [status] = call(f"{on}/cluster")["workers"][0]["tiers"]
    print(f"writing: {status['written_blocks']} blocks, of {(WRITING_ROUNDS + 6) * 32} computed")
    for name, times in [("time to the first token", walls), ("the worker's CPU time", cpus)]:
        extra = [100 * (a / b - 1) for a, b in zip(times[on], times[off], strict=True)]
        low, median, high = statistics.quantiles(extra)
        print(
            f"writing, {name}: {median:+.1f}% of {1000 * statistics.median(times[off]):.0f} ms "
            f"(quartiles {low:+.1f}% and {high:+.1f}%)"
        )


def conversations(folder: Path) -> None:
    """The conversations take turns, and by their last turn they total five times the pool."""
    flags = MODEL, "--kv-tokens", str(POOL_TOKENS)
    opening = 5 * POOL_TOKENS // CONVERSATIONS - TURNS * (TURN_TOKENS + ANSWER_TOKENS)
    histories = [random_tokens(opening) for _ in range(CONVERSATIONS)]
    with serving(*flags, "--kv-cache-dir", str(folder)) as on, serving(*flags) as off:
        waits = {on: list[float](), off: list[float]()}
        for history in histories * TURNS:
            history += random_tokens(TURN_TOKENS)
            answers = []
            for url in (on, off):
                seconds, choices = complete(url, history, ANSWER_TOKENS)
                waits[url].append(seconds)
                answers.append(bits(choices))
            assert answers[0] == answers[1], "the logprobs differ"
            history += [token for choice in choices for token in choice["token_ids"]]
    for name, first in [("all turns", 0), ("after the first turn", CONVERSATIONS)]:
        ours, theirs = (statistics.mean(waits[url][first:]) for url in (on, off))
        print(
            f"conversations, {name}: mean TTFT {1000 * ours:.0f} ms against {1000 * theirs:.0f} ms "
            f"without the tier, a ratio of {ours / theirs:.2f}"
        )


if __name__ == "__main__":
    for measure in (restart, writing, conversations):
        if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as temporary:
                measure(Path(temporary))
