"""The real routers and engines, around made-up arithmetic and a network that a seed controls."""

from tests.support.simulation.arithmetic import (
    ADAPTERS,
    FINGERPRINT,
    MODELS,
    POOLING,
    VOCAB,
    inputs,
    pooled,
    right_answer,
    running_hashes,
    sequence,
    state_page,
    with_media,
)
from tests.support.simulation.cluster import TEST, Simulation, served
from tests.support.simulation.worker import COSTS, FakeWorker, worker_info

__all__ = [
    "ADAPTERS",
    "COSTS",
    "FINGERPRINT",
    "MODELS",
    "POOLING",
    "TEST",
    "VOCAB",
    "FakeWorker",
    "Simulation",
    "inputs",
    "pooled",
    "right_answer",
    "running_hashes",
    "sequence",
    "served",
    "state_page",
    "with_media",
    "worker_info",
]
