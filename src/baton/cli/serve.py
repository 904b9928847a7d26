"""`baton serve`, `baton worker` and `baton run-batch`. config/groups.py declares their flags."""

import contextlib
import logging
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from baton import log as logs
from baton.cli.common import allow_many_connections, flag
from baton.cli.flags.sources import UNKNOWN_VARIABLES
from baton.cli.flags.spelling import EXTRA_OPTIONS, MORE_MODELS
from baton.cli.setting_flags import setting_flags
from baton.config.groups import (
    ChatGroup,
    JoinGroup,
    LaunchGroup,
    MediaGroup,
    PoolsGroup,
    ServeGroups,
    SharedGroups,
)
from baton.config.options import read_settings
from baton.config.settings import POOL_SIZES, Settings
from baton.errors import SetupError
from baton.protocol.workers import Role

_Model = Annotated[str | None, typer.Argument(help="A Hugging Face model id, a folder or a GGUF.")]
_MoreModels = Annotated[
    list[str] | None,
    typer.Argument(help="Flags apply to the first model. --config can give each its own settings."),
]


@setting_flags(SharedGroups, ServeGroups)
def serve(
    context: typer.Context, model: _Model = None, more_models: _MoreModels = None, **_: Any
) -> None:
    """Serve models to OpenAI clients. vLLM's common flags are understood too."""
    options = _begin(context, "frontend")
    others = [{"model": each} for each in options.pop("more_models") or ()]
    options["api_key"] = options["api_key"] or os.environ.get("VLLM_API_KEY") or None
    settings = read_settings(options, others or context.meta.get(MORE_MODELS, ()))

    from baton.server.main import serve

    with _reporting_errors(settings):
        serve(settings)


@setting_flags(SharedGroups, JoinGroup)
def worker(
    context: typer.Context,
    model: _Model = None,
    role: Annotated[
        Role | None, flag(PoolsGroup.__doc__, "Start one worker with this role. Default: both.")
    ] = None,
    **_: Any,
) -> None:
    """Start workers that serve a frontend on this host or another."""
    options = _begin(context, "owner")
    del options["role"]
    if role:
        if any(map(options.get, (*POOL_SIZES.values(), "prefill_slices", "decode_slices"))):
            raise SetupError("give --role for one worker, or pool sizes such as --decode 2")
        options |= {"workers": 0, POOL_SIZES[role]: 1}
    elif options["encode"] and options["workers"] is None:
        options["workers"] = 0
    settings = read_settings(options)

    from baton.server.joiner import work

    with _reporting_errors(settings):
        work(settings)


def _file(text: str, *spellings: str) -> Any:
    return typer.Option(*spellings, help=text, rich_help_panel="Files", metavar="FILE")


@setting_flags(SharedGroups, ChatGroup, LaunchGroup, MediaGroup, "router", "split")
def run_batch(
    context: typer.Context,
    input_file: Annotated[str, _file("Requests, one a line.", "--input-file", "-i")],
    output_file: Annotated[str, _file("Results, in the same order.", "--output-file", "-o")],
    model: _Model = None,
    **_: Any,
) -> None:
    """Answer a file of requests in OpenAI's batch format. The same command resumes a run."""
    options = _begin(context, "batch")
    names = [options.pop("input_file"), options.pop("output_file")]
    if any(name == "-" or "://" in name for name in names):
        raise SetupError("--input-file and --output-file take local files, and no URL or pipe")
    settings = read_settings(options)

    from baton.llm.batch import run

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with _reporting_errors(settings):
            run.run_batch(settings, *(Path(name).expanduser() for name in names))
    except KeyboardInterrupt:
        logging.getLogger("baton").warning("interrupted; the same command resumes")
        raise typer.Exit(130) from None


def _begin(context: typer.Context, process_name: str) -> dict[str, Any]:
    """Sets up the process's log and file limit, and returns the options that were given."""
    options, extra = context.params, context.meta[EXTRA_OPTIONS]
    logs.configure(process_name, options["log_format"] or Settings.log_format)
    allow_many_connections()
    if bool(options["model"]) == bool(extra.get("model")):
        usage = f"baton {context.info_name} MODEL ..."
        raise SetupError(f"give one model, before any flag that takes a list: {usage}")
    if unknown := context.meta.get(UNKNOWN_VARIABLES):
        logging.getLogger("baton").warning("these name no flag: %s", ", ".join(unknown))
    return {**options, **extra}


@contextlib.contextmanager
def _reporting_errors(settings: Settings) -> Iterator[None]:
    """With `--log-format json`, logs a fatal error, so that every line of output is JSON."""
    try:
        yield
    except SetupError as error:
        if settings.log_format == "text":
            raise
        logging.getLogger("baton").error("%s", error)
        raise typer.Exit(1) from None
