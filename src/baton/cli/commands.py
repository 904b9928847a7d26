"""Commands and their flags."""

from pathlib import Path
from typing import Annotated, Any

import typer

from baton.app import logs
from baton.app.settings import MAX_WORKERS, Settings, default_cache_dir
from baton.protocol.workers import Split, Transfer

app = typer.Typer(
    help="An LLM server with prefill and decode on separate workers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_HTTP, _POOLS, _ENGINE, _HOST = "HTTP", "Workers", "Each worker", "This host"


def _flag(topic: str, text: str, low: int | None = None, high: int | None = None) -> Any:
    return typer.Option(help=text, rich_help_panel=topic, min=low, max=high)


@app.command()
def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hugging Face model id, or a folder.")],
    host: Annotated[str, _flag(_HTTP, "The address to listen on.")] = Settings.host,
    port: Annotated[int, _flag(_HTTP, "0 picks a free one.", 0, 65535)] = Settings.port,
    served_model_name: Annotated[
        str | None, _flag(_HTTP, "The name that clients use. Default: MODEL.")
    ] = None,
    max_num_queued_reqs: Annotated[
        int, _flag(_HTTP, "Requests that may wait for a first token. More get a 429.", 1)
    ] = Settings.max_num_queued_reqs,
    workers: Annotated[
        int | None,
        _flag(_POOLS, "Workers that do both. Default: 1 if no pool is given.", 0, MAX_WORKERS),
    ] = None,
    prefill: Annotated[int, _flag(_POOLS, "Workers that read prompts.", 0, MAX_WORKERS)] = 0,
    decode: Annotated[int, _flag(_POOLS, "Workers that write answers.", 0, MAX_WORKERS)] = 0,
    split: Annotated[
        Split, _flag(_POOLS, "When to hand off from prefill to decode.")
    ] = Settings.split,
    transfer: Annotated[Transfer, _flag(_POOLS, "How KV pages move.")] = Settings.transfer,
    step_tokens: Annotated[
        int, _flag(_ENGINE, "The token budget of a step.", 1)
    ] = Settings.step_tokens,
    kv_tokens: Annotated[
        int | None, _flag(_ENGINE, "KV capacity. Default: from free memory.", 1)
    ] = None,
    max_model_len: Annotated[
        int | None, _flag(_ENGINE, "Longest prompt plus answer. Default: the model's.", 2)
    ] = None,
    max_num_seqs: Annotated[
        int, _flag(_ENGINE, "Sequences that run at once.", 1)
    ] = Settings.max_num_seqs,
    cpus: Annotated[
        str | None, _flag(_HOST, "CPUs for the workers, such as 0-3,8. Default: all allowed.")
    ] = None,
    cache_dir: Annotated[
        Path | None, _flag(_HOST, "Where packed weights are kept. Default: ~/.cache/baton.")
    ] = None,
) -> None:
    """Serve a model to OpenAI clients."""
    from baton.app.server import serve

    logs.configure("frontend")
    chosen: dict[str, Any] = {"cache_dir": cache_dir or default_cache_dir()}
    serve(Settings(**context.params | chosen))


@app.command()
def chat(
    message: Annotated[str | None, typer.Argument(help="Ask this and exit.")] = None,
    url: Annotated[str, typer.Option(help="The server.")] = "http://127.0.0.1:8000",
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer.")] = None,
) -> None:
    """Talk to a running server."""
    from baton.cli.chat import converse

    converse(url, message, system, {"temperature": temperature, "max_tokens": max_tokens})
