"""Reads a vLLM server's load and KV pool size from its /metrics."""

import re
from collections import defaultdict
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

_WANTED = re.compile(
    r"^vllm:(?:num_requests_(?:running|waiting)|kv_cache_usage_perc|num_preemptions_total"
    r"|cache_config_info)[{ ].*",
    re.MULTILINE,
)


class Rank(NamedTuple):
    """The load of one data-parallel engine."""

    running: int = 0
    waiting: int = 0
    used: float = 0.0  # the share of its KV pool
    preemptions: int = 0
    kv_tokens: int = 0


def read_ranks(metrics: bytes) -> dict[int, Rank]:
    """Returns each rank's figures. Parses only the few wanted lines, of about a thousand."""
    lines = "\n".join(_WANTED.findall(metrics.decode(errors="replace")))
    ranks: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for family in text_string_to_metric_families(lines):
        for name, labels, value, *_ in family.samples:
            figure = _kv_tokens(labels) if name == "vllm:cache_config_info" else value
            ranks[int(labels.get("engine", 0))][name.removeprefix("vllm:")] = figure
    return {
        number: Rank(
            running=int(figures["num_requests_running"]),
            waiting=int(figures["num_requests_waiting"]),
            used=figures["kv_cache_usage_perc"],
            preemptions=int(figures["num_preemptions_total"]),
            kv_tokens=int(figures["cache_config_info"]),
        )
        for number, figures in ranks.items()
    }


def _kv_tokens(labels: dict[str, str]) -> int:
    def count(name: str) -> int:
        return int(labels[name]) if labels.get(name, "").isdigit() else 0

    return count("kv_cache_size_tokens") or count("num_gpu_blocks") * count("block_size")
