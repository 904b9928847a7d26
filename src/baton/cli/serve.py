"""`baton serve`: its flags."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from baton import log as logs
from baton.cli.common import allow_many_connections, flag, reporting_errors
from baton.cli.flags.sources import STRANGERS
from baton.cli.flags.spelling import OTHERS
from baton.config.options import read_settings
from baton.config.settings import (
    GPU_STEP_TOKENS,
    MAX_WORKERS,
    LauncherName,
    PlacementName,
    Settings,
)
from baton.errors import SetupError
from baton.protocol.model import EngineName
from baton.protocol.workers import BackendName, LogFormat, RouterName, Split, Transfer

_MODEL, _HTTP, POOLS, _ENGINE, _HOST = "Model", "HTTP", "Workers", "Each worker", "This host"
_MEDIA, _ROUTING, _WATCH = "Images, video and audio", "Routing and overload", "Logs and traces"
CLUSTER, VLLM, _TORCH = "Several hosts", "vLLM servers as workers", "Back ends, GPUs and slices"
_RAY, _EVENTS = "Ray, with --launcher ray", "KV events"


def serve(
    context: typer.Context,
    model: Annotated[
        str | None, typer.Argument(help="A Hugging Face model id, or a folder.")
    ] = None,
    revision: Annotated[str | None, flag(_MODEL, "A branch, tag or commit on the hub.")] = None,
    chat_template: Annotated[
        str | None, flag(_MODEL, "A Jinja file or text. Default: the model's.")
    ] = None,
    default_chat_template_kwargs: Annotated[
        str | None, flag(_MODEL, "Given to the template, under a request's own.", shape="JSON")
    ] = None,
    tool_call_parser: Annotated[
        str, flag(_MODEL, "auto, hermes, llama3_json or mistral.", shape="NAME")
    ] = Settings.tool_call_parser,
    reasoning_parser: Annotated[
        str, flag(_MODEL, "auto, think or none.", shape="NAME")
    ] = Settings.reasoning_parser,
    generation_config: Annotated[
        str, flag(_MODEL, "Sampling defaults: auto is the model's, vllm is neutral.", shape="NAME")
    ] = Settings.generation_config,
    override_generation_config: Annotated[
        str | None, flag(_MODEL, "Sampling defaults that replace those.", shape="JSON")
    ] = None,
    host: Annotated[str, flag(_HTTP, "The address to listen on.", shape="HOST")] = Settings.host,
    port: Annotated[int, flag(_HTTP, "0 picks a free one.", 0, 65535)] = Settings.port,
    served_model_name: Annotated[
        list[str] | None, flag(_HTTP, "Names that clients use. Default: MODEL.", shape="NAME...")
    ] = None,
    api_key: Annotated[
        list[str] | None,
        flag(_HTTP, "Clients must send one. Default: $BATON_API_KEY.", shape="KEY..."),
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, flag(_HTTP, "Sites whose pages may call it (CORS).", shape="ORIGIN...")
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None,
        flag(_HTTP, "Host names that a reverse proxy passes on, with no key set.", shape="HOST..."),
    ] = None,
    workers: Annotated[
        int | None,
        flag(POOLS, "Workers that do both. Default: 1 if no pool is given.", 0, MAX_WORKERS),
    ] = None,
    encode: Annotated[int, flag(POOLS, "Workers that encode media.", 0, MAX_WORKERS)] = 0,
    prefill: Annotated[int, flag(POOLS, "Workers that read prompts.", 0, MAX_WORKERS)] = 0,
    decode: Annotated[int, flag(POOLS, "Workers that write answers.", 0, MAX_WORKERS)] = 0,
    worker_timeout: Annotated[
        float, flag(POOLS, "A frozen or stuck worker is replaced within this.", shape="SECONDS")
    ] = Settings.worker_timeout,
    shutdown_timeout: Annotated[
        float, flag(POOLS, "How long requests may go on after SIGTERM.", shape="SECONDS")
    ] = Settings.shutdown_timeout,
    launcher: Annotated[
        LauncherName | None, flag(POOLS, "What a worker runs as. Default: process.")
    ] = None,
    autoscale: Annotated[
        str | None, flag(POOLS, "Change roles and sizes with the load.", shape="MIN:MAX")
    ] = None,
    quantization: Annotated[
        str, flag(_ENGINE, "int8 halves the weights, and changes answers a little.", shape="NAME")
    ] = Settings.quantization,
    step_tokens: Annotated[
        str | None,
        flag(
            _ENGINE,
            f"Tokens in a step. Default: {Settings.step_tokens}; {GPU_STEP_TOKENS} on a GPU.",
            shape="N",
        ),
    ] = None,
    kv_tokens: Annotated[
        str | None, flag(_ENGINE, "KV capacity. Default: from free memory.", shape="N")
    ] = None,
    max_model_len: Annotated[
        str | None, flag(_ENGINE, "Longest prompt plus answer. Default: the model's.", shape="N")
    ] = None,
    max_num_seqs: Annotated[
        int | None,
        flag(_ENGINE, f"Sequences that run at once. Default: {Settings.max_num_seqs}.", 1),
    ] = None,
    cpus: Annotated[
        str | None,
        flag(_HOST, "CPUs for the workers, such as 0-3,8. Default: all allowed.", shape="LIST"),
    ] = None,
    lend_cores: Annotated[bool, flag(_HOST, "Let a worker use its idle siblings' cores.")] = True,
    cache_dir: Annotated[
        Path | None, flag(_HOST, "Where packed weights are kept. Default: ~/.cache/baton.")
    ] = None,
    backend: Annotated[
        BackendName | None,
        flag(_TORCH, "torch uses GPUs. Default: native, if it can run the model."),
    ] = None,
    prefill_backend: Annotated[
        BackendName | None, flag(_TORCH, "For the prefill pool. Default: --backend.")
    ] = None,
    decode_backend: Annotated[
        BackendName | None, flag(_TORCH, "For the decode pool. Default: --backend.")
    ] = None,
    allow_mixed: Annotated[
        bool, flag(_TORCH, "Accept workers whose arithmetic differs, as CPUs' and GPUs' does.")
    ] = False,
    gpu_memory_utilization: Annotated[
        float | None,
        flag(
            _TORCH,
            f"The share of a GPU that a worker fills. Default: {Settings.gpu_memory_utilization}.",
        ),
    ] = None,
    prefill_slices: Annotated[
        str | None, flag(_TORCH, "The devices of each prefill worker, such as 2,2.", shape="SIZES")
    ] = None,
    decode_slices: Annotated[
        str | None, flag(_TORCH, "The devices of each decode worker, such as 4.", shape="SIZES")
    ] = None,
    engine: Annotated[
        EngineName, flag(VLLM, "What runs the model. Arguments after -- go to every vLLM server.")
    ] = Settings.engine,
    vllm_command: Annotated[
        str, flag(VLLM, "What `serve MODEL` is given to. No shell reads it.", shape="WORDS")
    ] = Settings.vllm_command,
    encode_args: Annotated[
        str | None, flag(VLLM, "More arguments for the encode servers.", shape="WORDS")
    ] = None,
    prefill_args: Annotated[
        str | None, flag(VLLM, "More arguments for the prefill servers.", shape="WORDS")
    ] = None,
    decode_args: Annotated[
        str | None, flag(VLLM, "More arguments for the decode servers.", shape="WORDS")
    ] = None,
    encoder_cache_dir: Annotated[
        str | None,
        flag(VLLM, "Where encoders leave embeddings. Default: a temporary one.", shape="FOLDER"),
    ] = None,
    passthrough: Annotated[
        bool, flag(VLLM, "Forward requests to vLLM's own templates, parsers and adapters.")
    ] = False,
    cluster_token: Annotated[
        str | None, flag(CLUSTER, "The same on every host. Default: $BATON_CLUSTER_TOKEN.")
    ] = None,
    cluster_port: Annotated[
        int, flag(CLUSTER, "The control port that workers connect to. Default: any.", 0, 65535)
    ] = 0,
    data_ports: Annotated[
        str | None,
        flag(CLUSTER, "Each worker listens on one of these. Default: any.", shape="FIRST-LAST"),
    ] = None,
    advertise_host: Annotated[
        str | None, flag(CLUSTER, "Where other hosts reach this one.", shape="HOST")
    ] = None,
    min_workers: Annotated[
        str | None, flag(CLUSTER, "Not ready before: 3, or prefill=1,decode=2.", shape="COUNTS")
    ] = None,
    api_server_count: Annotated[int, flag(_HTTP, "Frontend processes on the port.", 1, 64)] = 1,
    cluster: Annotated[
        str | None, flag(CLUSTER, "A NATS broker, to share workers through.", shape="URL")
    ] = None,
    namespace: Annotated[
        str, flag(CLUSTER, "Keeps deployments on one broker apart.", shape="NAME")
    ] = Settings.namespace,
    nats_options: Annotated[
        str | None, flag(CLUSTER, "Credentials and TLS files for the broker.", shape="JSON")
    ] = None,
    prefill_queue: Annotated[
        bool, flag(CLUSTER, "Idle workers pull prefill jobs from the broker.")
    ] = False,
    placement: Annotated[
        PlacementName, flag(_RAY, "How workers are laid over nodes.")
    ] = Settings.placement,
    worker_cpus: Annotated[int | None, flag(_RAY, "CPUs for each worker.", 1)] = None,
    worker_gpus: Annotated[int | None, flag(_RAY, "GPUs for each worker.", 0)] = None,
    allowed_media_domains: Annotated[
        list[str] | None,
        flag(_MEDIA, "Fetch only from these hosts. * adds all public ones.", shape="HOST..."),
    ] = None,
    allowed_local_media_path: Annotated[
        str | None, flag(_MEDIA, "The folder that file:// URLs may read.", shape="FOLDER")
    ] = None,
    limit_mm_per_prompt: Annotated[
        str | None, flag(_MEDIA, 'Items in a request, such as {"image": 4}.', shape="JSON")
    ] = None,
    media_limits: Annotated[
        str | None,
        flag(_MEDIA, "Limits on items, bytes, pixels, frames, seconds and more.", shape="JSON"),
    ] = None,
    mm_processor_kwargs: Annotated[
        str | None, flag(_MEDIA, "Given to the processor, under a request's own.", shape="JSON")
    ] = None,
    mm_processor_timeout: Annotated[
        float, flag(_MEDIA, "An item that takes longer to decode is refused.", shape="SECONDS")
    ] = Settings.mm_processor_timeout,
    mm_processor_cache_gb: Annotated[
        float, flag(_MEDIA, "The frontend's cache of processed items.", shape="GIB")
    ] = Settings.mm_processor_cache_gb,
    mm_cache_gb: Annotated[
        float, flag(_MEDIA, "Each encoding worker's cache of embeddings.", shape="GIB")
    ] = Settings.mm_cache_gb,
    router: Annotated[
        RouterName, flag(_ROUTING, "How a pool's worker is chosen.")
    ] = Settings.router,
    split: Annotated[
        Split, flag(_ROUTING, "When to hand off from prefill to decode.")
    ] = Settings.split,
    ttft_target: Annotated[
        float | None, flag(_ROUTING, "The wait for a first token to stay within.", shape="MS")
    ] = None,
    gap_target: Annotated[
        float | None,
        flag(
            _ROUTING,
            "The gap that prompts may cause in streams. Default: 80, or 2.5 steps.",
            shape="MS",
        ),
    ] = None,
    max_num_queued_reqs: Annotated[
        int, flag(_ROUTING, "Requests that may wait for a first token. More get a 429.", 1)
    ] = Settings.max_num_queued_reqs,
    max_num_queued_tokens: Annotated[
        int, flag(_ROUTING, "Prompt tokens that may wait likewise.", 1)
    ] = Settings.max_num_queued_tokens,
    max_queue_seconds: Annotated[
        float | None,
        flag(_ROUTING, "A request that is predicted to wait longer gets a 429.", shape="SECONDS"),
    ] = Settings.max_queue_seconds,
    transfer: Annotated[
        Transfer | None, flag(POOLS, "How pages move. Default: shm on one host, else tcp.")
    ] = None,
    log_format: Annotated[
        LogFormat, flag(_WATCH, "json also logs each request's hops, without its prompt.")
    ] = Settings.log_format,
    enable_log_requests: Annotated[
        bool, flag(_WATCH, "Log each request's hops and prompt.")
    ] = False,
    otlp_traces_endpoint: Annotated[
        str | None, flag(_WATCH, "Send OpenTelemetry traces to this collector.", shape="URL")
    ] = None,
    kv_events: Annotated[
        str | None,
        flag(
            _EVENTS, "Publish cache events on ZeroMQ. A bare port is on loopback.", shape="ENDPOINT"
        ),
    ] = None,
    kv_events_replay: Annotated[
        str | None,
        flag(_EVENTS, "Where to replay them, or none. Default: the next port.", shape="ENDPOINT"),
    ] = None,
    kv_events_topic: Annotated[str | None, flag(_EVENTS, "Their topic. Default: empty.")] = None,
) -> None:
    """Serve a model to OpenAI clients. vLLM's common flags are understood too."""
    logs.configure("frontend", log_format)
    keys = api_key or os.environ.get("VLLM_API_KEY") or None
    settings = read_settings(given_options(context) | {"api_key": keys})

    from baton.server.main import serve

    allow_many_connections()
    with reporting_errors(log_format):
        serve(settings)


def given_options(context: typer.Context) -> dict[str, Any]:
    options, others = context.params, context.meta[OTHERS]
    if bool(options["model"]) == bool(others.get("model")):
        usage = f"baton {context.info_name} MODEL ..."
        raise SetupError(f"give one model, before any flag that takes a list: {usage}")
    if strangers := context.meta.get(STRANGERS):
        logging.getLogger("baton").warning("these name no flag: %s", ", ".join(strangers))
    return {**options, **others}
