"""`baton verify`: its flags, and its progress bar."""

import asyncio
import shlex
import signal
import sys
from collections.abc import Awaitable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from baton.cli.common import flag
from baton.cli.setting_flags import setting_flags
from baton.config.vllm_flags import spell
from baton.errors import SetupError
from baton.protocol.workers import BackendName

T = TypeVar("T")

_RUN, _SERVE = "The run", "As for baton serve"
_MODEL_FLAGS = ("revision", "chat_template", "quantization", "kv_cache_dtype", "cache_dir")
_WORKER_FLAGS = ("transfer", "step_tokens", "max_num_seqs", "worker_timeout", "cpus")
_DRAFT_FLAGS = ("draft_model", "draft_revision")
_GPU_FLAGS = ("gpu_memory_utilization",)
_LORA_FLAGS = ("lora_modules", "max_loras")
_KV_TOKENS = 8192


@setting_flags(
    *_MODEL_FLAGS, *_WORKER_FLAGS, *_DRAFT_FLAGS, *_GPU_FLAGS, *_LORA_FLAGS, topic=_SERVE
)
def verify(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hugging Face model id, a folder or a GGUF.")],
    more_models: Annotated[
        list[str] | None, typer.Argument(help="Served beside it. Flags apply to the first model.")
    ] = None,
    seconds: Annotated[
        int, flag(_RUN, "How long to inject faults. There is at least one of each kind.", 1)
    ] = 35,
    seed: Annotated[int, flag(_RUN, "Seeds the requests, faults and disconnects.", 0)] = 0,
    backend: Annotated[
        BackendName, flag(_SERVE, "torch needs a GPU, which its workers share if need be.")
    ] = "native",
    kv_tokens: Annotated[
        str | None, flag(_SERVE, f"Each worker's KV capacity. Default: {_KV_TOKENS}.", shape="N")
    ] = None,
    **_: Any,
) -> None:
    """Check that answers survive faults in its own workers, frontends and connections."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    from baton.cli.verify_backend import backend_flags
    from baton.models.config import read_config
    from baton.models.hub import find_small_files
    from baton.verify import report
    from baton.verify.trial import trial

    models, revision = [model, *(more_models or ())], context.params["revision"]
    if stray := [each for each in models[1:] if "=" in each and not Path(each).exists()]:
        raise SetupError(f"{stray[0]} is no model; give each adapter a --lora-modules of its own")
    extra = backend_flags(backend, model, revision)
    if kv_tokens is None and read_config(find_small_files(model, revision)).causal:
        extra.append(f"--kv-tokens={_KV_TOKENS}")
    flags = [
        f"{spell(name)}={each}"
        for name, value in context.params.items()
        if name not in ("model", "more_models", "seconds", "seed") and value is not None
        for each in (value if isinstance(value, list | tuple) else [value])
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
            # rich stops the clock of a full bar.
            progress.update(bar, description=text, completed=min(share or 0, 0.99))

        try:
            findings = asyncio.run(
                _until_signal(trial(models, [*flags, *extra], seconds, seed, show))
            )
        except asyncio.CancelledError:
            print("baton: interrupted; the server has been stopped", file=sys.stderr)
            raise typer.Exit(130) from None
    again = ["baton", "verify", *models, f"--seconds={seconds}", f"--seed={seed}", *flags]
    print(*report.lines(findings, shlex.join(again)), sep="\n")
    raise typer.Exit(1 if findings.failure else 0)


async def _until_signal(work: Awaitable[T]) -> T:
    """Handles signals on the event loop, so that a second signal cannot interrupt the cleanup."""
    task = asyncio.ensure_future(work)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # under nohup
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    return await task
