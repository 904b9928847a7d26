"""`baton bench`: turns its flags into loads, runs them, and prints the report."""

import asyncio
import importlib.util
import math
import os
import re
from pathlib import Path
from typing import Annotated, get_args

import typer

from baton.cli.common import DEFAULT_URL, ServerCa, ServerKey, allow_many_connections, flag
from baton.errors import SetupError

_LOAD, _SHAPE, _REPORT, _SERVER = "What to run", "Requests", "Report", "Server"
_MAX_REQUESTS = 1_000_000
_MAX_USERS = 10_000
_MAX_TOKENS = 1 << 24


def bench(
    urls: Annotated[
        list[str] | None,
        typer.Argument(help="Servers, as URL or LABEL=URL. Ratios are to the first."),
    ] = None,
    workload: Annotated[
        str | None,
        flag(
            _LOAD,
            "Any of single,prefill,batch,mixed (the default), turns,images, "
            "and of real text edit,document,chat,json.",
        ),
    ] = None,
    rate: Annotated[str | None, flag(_LOAD, "Poisson arrivals a second, such as 0.5,1,2.")] = None,
    concurrency: Annotated[str | None, flag(_LOAD, "Users at once, such as 1,4,16.")] = None,
    trace: Annotated[Path | None, flag(_LOAD, "Replay a Mooncake-format trace.")] = None,
    rounds: Annotated[int, flag(_LOAD, "Times that each server runs each load.", 1, 1000)] = 3,
    requests: Annotated[
        int | None,
        flag(_SHAPE, "In a run. Default: 64, 2 a user, or the whole trace.", 1, _MAX_REQUESTS),
    ] = None,
    input_tokens: Annotated[
        int, flag(_SHAPE, "Prompt length for --rate and --concurrency.", 1, _MAX_TOKENS)
    ] = 128,
    output_tokens: Annotated[
        int | None,
        flag(_SHAPE, "Answer length. Default: 128. For real text, a limit.", 1, _MAX_TOKENS),
    ] = None,
    users: Annotated[int, flag(_SHAPE, "Users at once, for real text.", 1, _MAX_USERS)] = 1,
    temperature: Annotated[float, flag(_SHAPE, "For real text.", 0, 2)] = 0.0,
    long_share: Annotated[
        float, flag(_SHAPE, "The share of --rate's requests that are 1,536 in, 4 out.", 0, 1)
    ] = 0.0,
    length_scale: Annotated[float, flag(_SHAPE, "Multiplies a trace's lengths.", 0, 100)] = 1.0,
    time_scale: Annotated[float, flag(_SHAPE, "Multiplies a trace's times.", 0, 10**6)] = 1.0,
    seed: Annotated[int, flag(_SHAPE, "Seeds arrival times, and real text's requests.", 0)] = 0,
    ttft_target: Annotated[float | None, flag(_REPORT, "For goodput, in ms.", 0)] = None,
    gap_target: Annotated[float | None, flag(_REPORT, "For goodput, in ms.", 0)] = None,
    json: Annotated[Path | None, flag(_REPORT, "Write every figure to this file.")] = None,
    plot: Annotated[Path | None, flag(_REPORT, "Draw to this .png, .svg or .pdf file.")] = None,
    model: Annotated[
        str | None, flag(_SERVER, "Default: each server's first that generates.")
    ] = None,
    api_key: ServerKey = None,
    ca_file: ServerCa = None,
) -> None:
    """Measure and compare OpenAI-compatible servers."""
    from rich.console import Console

    from baton.bench import loads, report
    from baton.bench.client import ClientError
    from baton.bench.figures import Server, Targets
    from baton.bench.jobs import Job
    from baton.bench.prompts import TextName, TextOptions
    from baton.bench.rounds import compare
    from baton.bench.trace import replay

    _check_outputs(json, plot)
    if math.isnan(length_scale + time_scale + temperature):
        raise SetupError("--length-scale, --time-scale and --temperature take numbers")
    job = Job(input_tokens, output_tokens or 128)
    options = TextOptions(users, requests, output_tokens, temperature, seed)
    known = {name: loads.workload(name, job.output_tokens) for name in get_args(loads.Name)}
    known |= {name: loads.text_workload(name, options) for name in get_args(TextName)}
    names = workload.split(",") if workload else [] if rate or concurrency or trace else loads.USUAL
    if unknown := set(names) - set(known):
        raise SetupError(f"--workload takes {', '.join(known)}, not {min(unknown)!r}")
    if (users > 1 or temperature) and not set(names) & set(get_args(TextName)):
        raise SetupError("--users and --temperature need --workload edit, document, chat or json")
    scenarios = [known[name] for name in names]
    for each in _numbers("--rate", rate, float):
        scenarios.append(loads.poisson(each, job, requests or 64, seed, long_share))
    for count in map(int, _numbers("--concurrency", concurrency, int)):
        scenarios.append(loads.concurrent(count, job, max(count, requests or 2 * count)))
    if trace:
        scenarios.append(replay(trace, requests or _MAX_REQUESTS, length_scale, time_scale))

    allow_many_connections()
    servers = [Server(*_label_and_url(url)) for url in urls or [DEFAULT_URL]]
    targets = Targets(ttft_target, gap_target)
    work = compare(
        servers,
        scenarios,
        rounds=rounds,
        targets=targets,
        model=model,
        api_key=api_key,
        ca_file=ca_file,
    )
    try:
        results = asyncio.run(work)
    except ClientError as error:
        raise SetupError(str(error)) from error

    console = Console()
    for table in report.tables(results):
        console.print(table)
    if json:
        json.write_bytes(report.to_json(results, targets))
    if plot:
        from baton.bench.plot import draw

        draw(results, plot)


def _label_and_url(text: str) -> tuple[str, str]:
    labelled = re.fullmatch(r"([^=/]+)=(.+)", text)
    return (labelled[1], labelled[2]) if labelled else (re.sub("^https?://", "", text), text)


def _numbers(name: str, text: str | None, kind: type[float]) -> list[float]:
    try:
        numbers = [kind(part) for part in text.split(",")] if text else []
        if all(0 < number <= _MAX_USERS for number in numbers):
            return numbers
    except ValueError:
        pass
    raise SetupError(f"{name} takes a list such as 1,4,16, each above 0 and up to {_MAX_USERS}")


def _check_outputs(json: Path | None, plot: Path | None) -> None:
    """Checks the output files before the run, so that a bad path does not lose the results."""
    for path in filter(None, (json, plot)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise SetupError(f"cannot write {path}")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SetupError("--plot takes a .png, .svg or .pdf file")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise SetupError("--plot needs the plot extra: run `pip install matplotlib`")
