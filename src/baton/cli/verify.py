"""`baton verify`: its flags, and its progress bar."""

import asyncio
import shlex
import signal
import sys
from collections.abc import Awaitable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from baton.cli.common import flag
from baton.config.vllm_flags import spell
from baton.errors import SetupError
from baton.protocol.workers import BackendName, Transfer

if TYPE_CHECKING:
    from baton.verify.findings import Findings

_RUN, _SERVE = "The run", "As for baton serve"


def verify(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hugging Face model id, or a folder.")],
    seconds: Annotated[
        int, flag(_RUN, "How long to make faults. There is at least one of each kind.", 1)
    ] = 35,
    seed: Annotated[int, flag(_RUN, "Of the requests, the faults and the disconnects.", 0)] = 0,
    revision: Annotated[str | None, flag(_SERVE, "A branch, tag or commit on the hub.")] = None,
    chat_template: Annotated[str | None, flag(_SERVE, "A Jinja file or text.")] = None,
    backend: Annotated[
        BackendName, flag(_SERVE, "Only native promises the same bits, which this compares.")
    ] = "native",
    quantization: Annotated[str | None, flag(_SERVE, "none or int8.", shape="NAME")] = None,
    transfer: Annotated[Transfer | None, flag(_SERVE, "How KV pages move.")] = None,
    kv_tokens: Annotated[str, flag(_SERVE, "Each worker's KV capacity.", shape="N")] = "8192",
    step_tokens: Annotated[str | None, flag(_SERVE, "A step's token budget.", shape="N")] = None,
    max_num_seqs: Annotated[int | None, flag(_SERVE, "Sequences that run at once.", 1)] = None,
    worker_timeout: Annotated[
        float | None, flag(_SERVE, "A frozen worker is replaced within this.", shape="SECONDS")
    ] = None,
    cpus: Annotated[str | None, flag(_SERVE, "CPUs for the workers, such as 0-3,8.")] = None,
    cache_dir: Annotated[Path | None, flag(_SERVE, "Where packed weights are kept.")] = None,
) -> None:
    """Check that answers survive faults. It kills, freezes and drains its own workers."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    from baton.verify import report
    from baton.verify.trial import trial

    if backend != "native":
        raise SetupError(
            "baton verify compares answers bit for bit, which only the native back end promises; "
            "torch's vary a little with batching and slices"
        )
    flags = [
        f"{spell(name)}={value}"
        for name, value in context.params.items()
        if name not in ("model", "seconds", "seed", "backend") and value is not None
    ]
    console = Console(stderr=True)
    with Progress(
        BarColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        refresh_per_second=2,  # it shares its cores with the server
        transient=True,
        disable=not console.is_terminal,
    ) as progress:
        bar = progress.add_task("", total=1)

        def show(text: str, share: float | None) -> None:
            # A bar that is full would stop its clock.
            progress.update(bar, description=text, completed=min(share or 0, 0.99))

        try:
            findings = asyncio.run(
                _until_signal(trial(model, [*flags, "--backend=native"], seconds, seed, show))
            )
        except asyncio.CancelledError:
            print("baton: interrupted; the server has been stopped", file=sys.stderr)
            raise typer.Exit(130) from None
    again = ["baton", "verify", model, f"--seconds={seconds}", f"--seed={seed}", *flags]
    print(*report.lines(findings, shlex.join(again)), sep="\n")
    raise typer.Exit(1 if findings.failure else 0)


async def _until_signal(work: Awaitable["Findings"]) -> "Findings":
    """Signals go through the loop, so that a second one cannot cut the clearing up short."""
    task = asyncio.ensure_future(work)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # under nohup
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    return await task
