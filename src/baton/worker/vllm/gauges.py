"""What a vLLM server's /metrics says of its load and its KV pool."""

import re
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

_WANTED = re.compile(
    r"^vllm:(?:num_requests_(?:running|waiting)|kv_cache_usage_perc|num_preemptions_total"
    r"|cache_config_info)[{ ].*",
    re.MULTILINE,
)


class Rank(NamedTuple):
    """One data-parallel engine."""

    running: int = 0
    waiting: int = 0
    used: float = 0.0  # the share of its KV pool
    preemptions: int = 0
    kv_tokens: int = 0


def read_ranks(metrics: bytes) -> dict[int, Rank]:
    """Only the few lines that are wanted are parsed, of about a thousand."""
    lines = "\n".join(_WANTED.findall(metrics.decode(errors="replace")))
    ranks: dict[int, Rank] = {}
    for family in text_string_to_metric_families(lines):
        for name, labels, figure, *_ in family.samples:
            number = int(labels.get("engine", 0))
            rank = ranks.get(number, Rank())
            match name.removeprefix("vllm:"):
                case "num_requests_running":
                    ranks[number] = rank._replace(running=int(figure))
                case "num_requests_waiting":
                    ranks[number] = rank._replace(waiting=int(figure))
                case "kv_cache_usage_perc":
                    ranks[number] = rank._replace(used=figure)
                case "num_preemptions_total":
                    ranks[number] = rank._replace(preemptions=int(figure))
                case _:
                    ranks[number] = rank._replace(kv_tokens=_kv_tokens(labels))
    return ranks


def _kv_tokens(labels: dict[str, str]) -> int:
    def count(name: str) -> int:
        return int(labels[name]) if labels.get(name, "").isdigit() else 0

    return count("kv_cache_size_tokens") or count("num_gpu_blocks") * count("block_size")
