"""`baton worker`: its flags, most of which are those of `baton serve`."""

import inspect
from typing import Annotated, Any

import typer

from baton import log as logs
from baton.cli.common import allow_many_connections, flag, reporting_errors
from baton.cli.serve import CLUSTER, POOLS, VLLM, given_options, serve
from baton.config.options import read_settings
from baton.errors import SetupError
from baton.protocol.workers import Role

_POOLS = {"both": "workers", "encode": "encode", "prefill": "prefill", "decode": "decode"}
_SHARED = (
    *("model", "revision", *_POOLS.values(), "worker_timeout", "shutdown_timeout", "transfer"),
    *("cluster_token", "advertise_host", "namespace", "nats_options", "mm_cache_gb", "gap_target"),
    *("quantization", "step_tokens", "kv_tokens", "max_model_len", "max_num_seqs"),
    *("cpus", "lend_cores", "cache_dir", "log_format", "enable_log_requests"),
    *("engine", "vllm_command", "encode_args", "prefill_args", "decode_args", "passthrough"),
    *("prefill_slices", "decode_slices", "encoder_cache_dir", "data_ports"),
    *("backend", "prefill_backend", "decode_backend", "allow_mixed", "gpu_memory_utilization"),
)


def worker(
    context: typer.Context,
    join: Annotated[
        str, flag(CLUSTER, "A frontend's http:// address, or a broker's nats://.", shape="URL")
    ],
    role: Annotated[
        Role | None, flag(POOLS, "Start one worker with this role. Default: both.")
    ] = None,
    url: Annotated[
        str | None, flag(VLLM, "Adopt the server that is running here.", shape="ADDRESS")
    ] = None,
    vllm_events: Annotated[
        str | None, flag(VLLM, "Where that one publishes KV events.", shape="ENDPOINT[,REPLAY]")
    ] = None,
    served_model_name: Annotated[
        list[str] | None, flag(VLLM, "The servers' names for it. Default: MODEL.", shape="NAME...")
    ] = None,
    **shared: Any,
) -> None:
    """Start workers that serve a frontend on this host or another."""
    logs.configure("keeper", shared["log_format"])
    options = given_options(context)
    if served_model_name and options["engine"] != "vllm":
        raise SetupError("a worker can be given --served-model-name only with --engine vllm")
    if options.pop("role", None):
        if any(options[pool] for pool in (*_POOLS.values(), "prefill_slices", "decode_slices")):
            raise SetupError("give --role for one worker, or pool sizes such as --decode 2")
        options |= {"workers": 0, _POOLS[str(role)]: 1}
    elif options["encode"] and options["workers"] is None:
        options["workers"] = 0
    settings = read_settings(options)

    from baton.server.joiner import work

    allow_many_connections()
    with reporting_errors(settings.log_format):
        work(settings)


def _signature() -> inspect.Signature:
    *own, _ = inspect.signature(worker).parameters.values()
    shared = [each for name, each in inspect.signature(serve).parameters.items() if name in _SHARED]
    worker.__annotations__ = {each.name: each.annotation for each in own + shared}
    return inspect.Signature(own + shared)


worker.__signature__ = _signature()  # type: ignore[attr-defined]
