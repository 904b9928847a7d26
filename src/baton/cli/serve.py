"""`baton serve`: its flags."""

from pathlib import Path
from typing import Annotated, Any

import typer

from baton.app import logs
from baton.app.settings import MAX_WORKERS, Settings, default_cache_dir
from baton.cli.common import allow_many_connections, flag
from baton.protocol.model import Quantization
from baton.protocol.workers import Split, Transfer

_HTTP, _POOLS, _ENGINE, _HOST = "HTTP", "Workers", "Each worker", "This host"


def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hugging Face model id, or a folder.")],
    host: Annotated[str, flag(_HTTP, "The address to listen on.")] = Settings.host,
    port: Annotated[int, flag(_HTTP, "0 picks a free one.", 0, 65535)] = Settings.port,
    served_model_name: Annotated[
        str | None, flag(_HTTP, "The name that clients use. Default: MODEL.")
    ] = None,
    max_num_queued_reqs: Annotated[
        int, flag(_HTTP, "Requests that may wait for a first token. More get a 429.", 1)
    ] = Settings.max_num_queued_reqs,
    workers: Annotated[
        int | None,
        flag(_POOLS, "Workers that do both. Default: 1 if no pool is given.", 0, MAX_WORKERS),
    ] = None,
    prefill: Annotated[int, flag(_POOLS, "Workers that read prompts.", 0, MAX_WORKERS)] = 0,
    decode: Annotated[int, flag(_POOLS, "Workers that write answers.", 0, MAX_WORKERS)] = 0,
    split: Annotated[
        Split, flag(_POOLS, "When to hand off from prefill to decode.")
    ] = Settings.split,
    transfer: Annotated[Transfer, flag(_POOLS, "How KV pages move.")] = Settings.transfer,
    quantization: Annotated[
        Quantization, flag(_ENGINE, "int8 halves the weights, and changes answers a little.")
    ] = Settings.quantization,
    step_tokens: Annotated[
        int, flag(_ENGINE, "The token budget of a step.", 1)
    ] = Settings.step_tokens,
    kv_tokens: Annotated[
        int | None, flag(_ENGINE, "KV capacity. Default: from free memory.", 1)
    ] = None,
    max_model_len: Annotated[
        int | None, flag(_ENGINE, "Longest prompt plus answer. Default: the model's.", 2)
    ] = None,
    max_num_seqs: Annotated[
        int, flag(_ENGINE, "Sequences that run at once.", 1)
    ] = Settings.max_num_seqs,
    cpus: Annotated[
        str | None, flag(_HOST, "CPUs for the workers, such as 0-3,8. Default: all allowed.")
    ] = None,
    cache_dir: Annotated[
        Path | None, flag(_HOST, "Where packed weights are kept. Default: ~/.cache/baton.")
    ] = None,
) -> None:
    """Serve a model to OpenAI clients."""
    from baton.app.server import serve

    logs.configure("frontend")
    allow_many_connections()
    chosen: dict[str, Any] = {"cache_dir": cache_dir or default_cache_dir()}
    chosen["served_model_name"] = (served_model_name,) if served_model_name else ()
    serve(Settings(**context.params | chosen))
