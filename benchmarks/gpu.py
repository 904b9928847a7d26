"""Measures `baton serve` on one GPU, through HTTP, and prints each figure beside its target.

The model has Llama 3.1 8B's shape and random weights. It takes 16 GB of a temporary folder, and
the 64 streams need a GPU of 40 GB. The exit status is 1 if a row could not be measured. A missed
target does not change it.
"""

import argparse
import asyncio
import contextlib
import json
import shutil
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

import torch
import uvloop
from gpu_model import SHORT_PROMPT, SIZES, Size, decode_bytes, prefill_operations, write_model

from baton.bench.client import Client
from baton.bench.jobs import Job, Outcome, Sender
from baton.bench.loads import Users
from baton.protocol.model import ModelConfig
from baton.verify.server import PrivateServer


class Sheet(NamedTuple):
    bandwidth: float  # GB/s
    peak: float  # TFLOP/s of dense bf16, which is half of the figure "with sparsity"


# NVIDIA's data sheets, by the name that CUDA gives each card.
SHEETS = {
    "NVIDIA A10": Sheet(600, 125),
    "NVIDIA A40": Sheet(696, 149.7),
    "NVIDIA A100-PCIE-40GB": Sheet(1555, 312),
    "NVIDIA A100-SXM4-40GB": Sheet(1555, 312),
    "NVIDIA A100 80GB PCIe": Sheet(1935, 312),
    "NVIDIA A100-SXM4-80GB": Sheet(2039, 312),
    "NVIDIA L4": Sheet(300, 121),
    "NVIDIA L40S": Sheet(864, 362),
    "NVIDIA H100 PCIe": Sheet(2000, 756),
    "NVIDIA H100 80GB HBM3": Sheet(3350, 989),
    "NVIDIA H200": Sheet(4800, 989),
}
ONE_STREAM_TARGET, STREAMS_TARGET, PREFILL_TARGET = 0.76, 0.70, 0.50
BASELINE_TARGET, START_TARGET_SECONDS = 0.9, 15
# bf16 explains a mean difference in logprobs far below this. A wrong kernel does not.
_MOST_DIFFERENCE = 0.25
_SHARED_MEMORY, _ROOM_BYTES = Path("/dev/shm"), 32 << 30


class Figure(NamedTuple):
    measured: str
    is_met: bool


class Table:
    """Prints each row as soon as it is known. All rows together have `seconds`."""

    def __init__(self, seconds: float, copy: Path | None) -> None:
        self.has_failed = False
        self._deadline, self._copy = time.monotonic() + seconds, copy
        self._lines: list[str] = []

    def print(self, line: str) -> None:
        print(line, flush=True)
        self._lines.append(line)
        if self._copy:
            self._copy.write_text("\n".join(self._lines) + "\n")

    async def add(self, name: str, target: str, measure: Callable[[], Awaitable[Figure]]) -> None:
        try:
            if (left := self._deadline - time.monotonic()) <= 0:
                raise TimeoutError
            # A row that hangs leaves some time for the others.
            async with asyncio.timeout(0.75 * left):
                measured, is_met = await measure()
            verdict = ("met" if is_met else "missed") if target else ""
        except Exception as error:  # whatever it was, the other rows are still worth having
            cause = "out of time" if isinstance(error, TimeoutError) else str(error) or repr(error)
            self.has_failed, measured, verdict = True, cause.partition("\n")[0][:200], "FAILED"
            traceback.print_exception(error, limit=-2, chain=False)
        self.print(f"| {name} | {measured} | {target} | {verdict} |")


class Serving:
    """Measures a server. Each load runs once more than `rounds`, as a warm-up."""

    def __init__(self, config: ModelConfig, size: Size, sheet: Sheet, rounds: int) -> None:
        self._config, self._size, self._sheet, self._rounds = config, size, sheet, rounds
        self._client: Client | None = None

    async def start(self, server: PrivateServer, stack: contextlib.AsyncExitStack) -> Figure:
        began, self._client = time.perf_counter(), None
        self._client = await stack.enter_async_context(await server.connect())
        ready = time.perf_counter() - began
        [outcome] = await self._send(Job(self._size.context, 2), 1)
        measured = f"ready in {ready:.1f} s; the first token took {outcome.ttft:.2f} s more"
        return Figure(measured, ready <= START_TARGET_SECONDS)

    async def decode(self, streams: int, context: int, target: float, int4: bool = False) -> Figure:
        job = Job(context, self._size.answer)
        rounds = [steady_decode(await self._send(job, streams)) for _ in range(1 + self._rounds)]
        rate, keys = statistics.median_low(rounds[1:])
        read = decode_bytes(self._config, keys, int4) * rate / streams
        share = read / (self._sheet.bandwidth * 1e9)
        return Figure(f"{rate:,.0f} tokens/s, {share:.1%} of the bandwidth", share >= target)

    async def prefill(self) -> Figure:
        job = Job(self._size.prompt, 1)
        times = [(await self._send(job, 1))[0].ttft for _ in range(1 + 3 * self._rounds)]
        seconds = statistics.median(times[1:])
        operations = prefill_operations(self._config, job.prompt_tokens)
        share = operations / seconds / (self._sheet.peak * 1e12)
        return Figure(f"{seconds * 1e3:.1f} ms, {share:.1%} of the peak", share >= PREFILL_TARGET)

    async def _send(self, job: Job, users: int) -> list[Outcome]:
        if not self._client:
            raise RuntimeError("the server did not start")
        run = await Users(job, users, users).run(Sender(self._client, "m"))
        if errors := [outcome.error for outcome in run.outcomes if outcome.error]:
            raise RuntimeError(errors[0])
        return run.outcomes


def steady_decode(outcomes: list[Outcome]) -> tuple[float, float]:
    """Tokens a second while every stream was decoding, and the mean number of keys in a step."""
    if any(len(outcome.arrivals) != outcome.tokens for outcome in outcomes):
        raise RuntimeError("a stream did not have one event for each token")
    start = max(outcome.arrivals[0] for outcome in outcomes)
    end = min(outcome.arrivals[-1] for outcome in outcomes)
    if end <= start:
        raise RuntimeError("the streams never all ran at once; their KV may not fit the GPU")
    contexts = [
        outcome.job.prompt_tokens + number
        for outcome in outcomes
        for number, arrival in enumerate(outcome.arrivals)
        if start < arrival <= end
    ]
    return len(contexts) / (end - start), statistics.mean(contexts) * len(outcomes)


async def against_baseline(folder: Path, size: str, rounds: int) -> Figure:
    """In another process, so that it can be stopped, and a CUDA error ends only this row."""
    script = Path(__file__).with_name("gpu_baseline.py")
    command = sys.executable, script, folder, f"--size={size}", f"--rounds={7 * rounds}"
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        said, _ = await process.communicate()
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    if process.returncode:
        raise RuntimeError(f"{script.name} ended with status {process.returncode}")
    steps = json.loads(said.splitlines()[-1])
    if not all(step["difference"] < _MOST_DIFFERENCE for step in steps):
        differences = ", ".join(f"{step['difference']:.2f}" for step in steps)
        raise RuntimeError(f"the two sides' logprobs differ by {differences}")
    ratios = [step["baseline"] / step["own"] for step in steps]
    measured = ", ".join(
        f"{ratio:.2f}x ({step['own'] * 1e3:.2f} ms against {step['baseline'] * 1e3:.2f})"
        for ratio, step in zip(ratios, steps, strict=True)
    )
    return Figure(measured, min(ratios) >= BASELINE_TARGET)


@contextlib.asynccontextmanager
async def serve(
    folder: Path, *more: str
) -> AsyncIterator[tuple[PrivateServer, contextlib.AsyncExitStack]]:
    flags = ["--backend=torch", "--served-model-name=m", f"--cache-dir={folder / 'cache'}"]
    server = PrivateServer(str(folder), [*flags, "--no-speculate", *more])
    try:
        async with contextlib.AsyncExitStack() as stack:
            yield stack.enter_context(server), stack
    finally:  # it says, for example, if a graph could not be captured
        print(*server.log, sep="\n", file=sys.stderr)


async def measure(table: Table, folder: Path, serving: Serving, given: argparse.Namespace) -> None:
    size = SIZES[given.size]
    table.print("| | measured | target | |\n|---|---|---|---|")
    async with serve(folder) as started:
        await table.add("a first start", "", lambda: serving.start(*started))
        await table.add(
            "one stream",
            f"{ONE_STREAM_TARGET:.0%}",
            lambda: serving.decode(1, SHORT_PROMPT, ONE_STREAM_TARGET),
        )
        await table.add(
            f"{size.streams} streams after {size.context:,} tokens",
            f"{STREAMS_TARGET:.0%}",
            lambda: serving.decode(size.streams, size.context, STREAMS_TARGET),
        )
        name = f"prefill of {size.prompt:,} tokens"
        await table.add(name, f"{PREFILL_TARGET:.0%}", serving.prefill)
    async with serve(folder) as started:
        target = f"{START_TARGET_SECONDS} s"
        await table.add("a second start", target, lambda: serving.start(*started))
    await table.add(
        "those three steps, against cuBLAS and torch's attention",
        f"{BASELINE_TARGET}x",
        lambda: against_baseline(folder, given.size, given.rounds),
    )
    if given.int4:
        async with serve(folder, "--quantization=int4") as started:
            await table.add("a start that quantizes", "", lambda: serving.start(*started))
            await table.add(
                "one stream in 4 bits", "", lambda: serving.decode(1, SHORT_PROMPT, 0, int4=True)
            )


def sheet_of(card: str, bandwidth: float | None, peak: float | None) -> Sheet:
    known = SHEETS.get(card)
    if not known and not (bandwidth and peak):
        sys.exit(f"the data sheet of {card} is not known here; give --bandwidth and --peak")
    return Sheet(bandwidth or known.bandwidth, peak or known.peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bandwidth", type=float, help="the data sheet's, in GB/s")
    parser.add_argument("--peak", type=float, help="the data sheet's for dense bf16, in TFLOP/s")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
    parser.add_argument("--seconds", type=float, default=600, help="the time limit for all rows")
    parser.add_argument("--output", type=Path, help="a file for a copy of the table")
    parser.add_argument("--size", choices=SIZES, default="8b", help="tiny also runs on a CPU")
    parser.add_argument("--int4", action="store_true", help="also measure --quantization int4")
    given = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the model is deleted

    is_gpu, size = torch.cuda.is_available(), SIZES[given.size]
    if not is_gpu and given.size != "tiny":
        sys.exit(f"torch {torch.__version__} sees no GPU")
    card = torch.cuda.get_device_name() if is_gpu else "a CPU"
    sheet, table = sheet_of(card, given.bandwidth, given.peak), Table(given.seconds, given.output)
    table.print(
        f"{card} ({sheet.bandwidth:g} GB/s, {sheet.peak:g} TFLOP/s), torch {torch.__version__}\n"
    )
    # A disk would take longer to write, and would go on writing during the measurements.
    has_room = _SHARED_MEMORY.exists() and shutil.disk_usage(_SHARED_MEMORY).free > _ROOM_BYTES
    with tempfile.TemporaryDirectory(dir=_SHARED_MEMORY if has_room else None) as name:
        config = write_model(folder := Path(name), size, "cuda" if is_gpu else "cpu")
        uvloop.run(measure(table, folder, Serving(config, size, sheet, given.rounds), given))
    sys.exit(int(table.has_failed))


if __name__ == "__main__":
    main()
