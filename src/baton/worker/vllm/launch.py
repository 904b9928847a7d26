"""Builds a vLLM server's command line and environment. The operator's own flags take precedence."""

import json
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from baton.cluster.host import devices
from baton.protocol.vllm_args import given, value
from baton.protocol.workers import VllmSpec, WorkerSpec

# vLLM's routes have no authentication, so only this host may reach them.
HOST = "127.0.0.1"
# Long, since a taker renews it only between steps, and a late pull silently reads reused blocks.
_LEASE_SECONDS = 120
# The launcher sets these for Baton's own workers.
_NOT_INHERITED = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BATON_API_KEY", "BATON_CLUSTER_TOKEN")


class Ports(NamedTuple):
    """All but `http` are the first of a range, with one port for each data-parallel rank."""

    http: int
    side_channel: int
    events: int
    replay: int


def data_ranks(vllm: VllmSpec) -> int:
    return int(value(vllm.arguments, "data_parallel_size") or 1)


def command(spec: WorkerSpec, vllm: VllmSpec, ports: Ports) -> list[str]:
    stages = int(value(vllm.arguments, "pipeline_parallel_size") or 1)
    encodes, reads_media = spec.role == "encode", vllm.fingerprint.config.media_depth > 0
    flags: dict[str, object] = {
        "tensor_parallel_size": max(1, spec.ranks // (stages * data_ranks(vllm))),
        "enable_prompt_tokens_details": True,
        "disable_uvicorn_access_log": True,
        "enable_scale_out": reads_media and not vllm.passthrough,
    }
    if not encodes:
        flags["kv_events_config"] = {
            "enable_kv_cache_events": True,
            "endpoint": f"tcp://{HOST}:{ports.events}",
            "replay_endpoint": f"tcp://{HOST}:{ports.replay}",
        }
    if vllm.connects and not encodes:
        # kv_both, since a role may change; recompute, so that a failed pull fails no request.
        flags["kv_transfer_config"] = {
            "kv_connector": "NixlConnector",
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {"kv_lease_duration": _LEASE_SECONDS},
        }
    if vllm.encoder_cache:
        flags["ec_transfer_config"] = {
            "ec_connector": "ECExampleConnector",
            "ec_role": "ec_producer" if encodes else "ec_consumer",
            "ec_connector_extra_config": {"shared_storage_path": vllm.encoder_cache},
        }
    if not vllm.passthrough:
        flags["structured_outputs_config"] = {"backend": "guidance"}
    if spec.placement.platform == "cpu":
        flags["kv_cache_memory_bytes"] = vllm.kv_bytes

    words = [*vllm.command, "serve", vllm.model, "--served-model-name", *vllm.names]
    words += ["--host", HOST, "--port", str(ports.http)]
    for name, setting in flags.items():
        if setting and not given(vllm.arguments, name):
            words += ["--" + name.replace("_", "-"), *[json.dumps(setting)] * (setting is not True)]
    return [*words, *vllm.arguments]


def environment(
    spec: WorkerSpec, vllm: VllmSpec, ports: Ports, inherited: Mapping[str, str]
) -> dict[str, str]:
    variables = {name: text for name, text in inherited.items() if name not in _NOT_INHERITED}
    variables.setdefault("VLLM_NIXL_SIDE_CHANNEL_HOST", spec.advertise_host)
    variables["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(ports.side_channel)
    variables["VLLM_SERVER_DEV_MODE"] = "1"  # or its caches could not be reset
    if given(vllm.arguments, "allowed_media_domains"):
        # vLLM checks only the first URL against that list, and would follow a redirect anywhere.
        variables.setdefault("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")
    if spec.placement.platform == "cpu":
        variables |= _cores(spec)
    return variables | devices.environment(spec.placement)


def _cores(spec: WorkerSpec) -> dict[str, str]:
    cpus, threads, ranks = spec.placement.cpus, spec.placement.threads, spec.ranks
    if not cpus:
        each = str(max(1, threads // ranks))
        return {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": each}
    starts = [rank * threads // ranks for rank in range(ranks + 1)]
    shares = [cpus[low : max(high, low + 1)] for low, high in pairwise(starts)]
    return {"VLLM_CPU_OMP_THREADS_BIND": "|".join(",".join(map(str, each)) for each in shares)}
