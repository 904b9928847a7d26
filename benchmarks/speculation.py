"""Measures speculation on real text: each server against `--no-speculate`, in one run.

python benchmarks/speculation.py [ROW ...] [--rounds N] [--tokens N] [-- FLAGS FOR EVERY BATON]

The servers run side by side and take turns, so memory must hold them all. To add llama.cpp, without
speculation, with its n-grams and with a draft model:

    --llama-server PROGRAM --llama-model FILE.gguf [--llama-draft FILE.gguf]

A ratio is to the same program without speculation, and so is the count of identical answers.
"""

import argparse
import asyncio
import contextlib
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request

from rich import box
from rich.console import Console
from rich.table import Table

from baton.bench.figures import Series, Server, Targets
from baton.bench.loads import Scenario, text_workload, workload
from baton.bench.prompts import TextOptions
from baton.bench.report import number
from baton.bench.rounds import compare

# Each row's workload, its options, and whether servers with a draft model run it too.
ROWS = {
    "edit": ("edit", {}, False),
    "document": ("document", {}, True),
    "chat": ("chat", {}, True),
    "sampled": ("chat", {"temperature": 0.7}, True),
    "json": ("json", {}, False),
    "users": ("chat", {"users": 16, "requests": 16}, False),
    "prefill": ("prefill", {}, False),
}
START_SECONDS = 900


def scenario(row: str, options: argparse.Namespace) -> Scenario:
    name, own, _ = ROWS[row]
    if name == "prefill":  # random tokens, but there is no answer to draft
        return workload(name, 1)
    shared = TextOptions(requests=options.requests, max_tokens=options.tokens, seed=options.seed)
    return text_workload(name, shared._replace(**own))._replace(name=row)


def commands(options: argparse.Namespace, flags: list[str]) -> dict[str, list[str]]:
    """By label. Each program's first does not speculate."""
    baton = [sys.executable, "-m", "baton", "serve", options.model, "--kv-tokens=8192", *flags]
    found = {"baton off": [*baton, "--no-speculate"], "baton": baton}
    if options.draft_model:
        found["baton draft"] = [*baton, "--draft-model", options.draft_model]
    if options.llama_server:
        llama = [options.llama_server, "-m", options.llama_model, "--cache-ram", "0", "-kvu"]
        llama += ["-t", str(len(os.sched_getaffinity(0))), "-c", "8192", "-np", "16"]
        found |= {"llama off": llama, "llama": [*llama, *shlex.split(options.llama_ngrams)]}
        if options.llama_draft:
            found["llama draft"] = [
                *llama,
                "--spec-type",
                "draft-simple",
                "-md",
                options.llama_draft,
            ]
    return found


@contextlib.contextmanager
def serving(command: list[str]):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    route = "/ready" if command[0] == sys.executable else "/health"
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as p,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not answers(url + route):
                if p.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{shlex.join(command)} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield url
        finally:
            p.terminate()


def answers(url: str) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False


def cells(series: Series, base: Series) -> list[str]:
    found = [series.scenario.name, series.server.label]
    for figure in (series.scenario.headlines[0], "decode_tokens_per_s"):
        rate, ratio = series.spread(figure), series.ratio(figure, base)
        found.append(number(rate.median) if rate else "")
        is_compared = ratio and series is not base
        found.append(
            f"{ratio.median:.2f} ({ratio.low:.2f}-{ratio.high:.2f})" if is_compared else ""
        )
    is_compared = base.answers and series is not base
    return [*found, f"{series.same_answers(base)} of {len(base.answers)}" if is_compared else ""]


def parse() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)}; default: all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument(
        "--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="'' for none"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, help="in a round, where there is one user")
    parser.add_argument("--tokens", type=int, help="cuts answers short")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--llama-server")
    parser.add_argument("--llama-model")
    parser.add_argument("--llama-draft")
    parser.add_argument("--llama-ngrams", default="--spec-default", help="its flags for them")
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    options = parser.parse_args(words[:end])
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}")
    if options.llama_server and not options.llama_model:
        parser.error("--llama-server needs --llama-model")
    return options, words[end + 1 :]


def main() -> None:
    options, flags = parse()
    known = commands(options, flags)
    labels = {
        row: [label for label in known if ROWS[row][2] or not label.endswith("draft")]
        for row in options.rows or ROWS
    }
    headings = ["row", "server", "tokens/s", "ratio", "after the first", "ratio", "identical"]
    table = Table(*headings, box=box.MARKDOWN)
    with contextlib.ExitStack() as stack:
        needed = [label for label in known if any(label in each for each in labels.values())]
        urls = {label: stack.enter_context(serving(known[label])) for label in needed}
        for row, each in labels.items():
            servers, loads = (
                [Server(label, urls[label]) for label in each],
                [scenario(row, options)],
            )
            work = compare(
                servers, loads, rounds=options.rounds, targets=Targets(), model=None, api_key=None
            )
            results = dict(zip(each, asyncio.run(work)[0], strict=True))
            for label, series in results.items():
                table.add_row(*(line := cells(series, results[f"{label.split()[0]} off"])))
                print(*line, *series.errors, sep="  ", file=sys.stderr)
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
