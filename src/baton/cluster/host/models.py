"""Divides a host's cores among its models. placement.py divides each part among the workers.

A model's part is what it keeps while all are busy; it borrows the others' cores while they are
idle. Parts follow the square root of the models' sizes, which minimises the sum of their times for
a token. If cores are too few, models share them, but one that streams answers never shares with one
that does not, unless there is only one core.
"""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple

from baton.cluster.host.topology import Topology


class Claim(NamedTuple):
    nodes: set[int]  # the NUMA nodes on which the model has workers
    parameters: int  # that each token is multiplied by
    streams: bool


def divide_among_models(topology: Topology, claims: list[Claim]) -> list[Topology]:
    if len(claims) == 1:
        return [topology]
    nodes: list[dict[int, list[int]]] = [{} for _ in claims]
    quotas = [0] * len(claims)
    used = sorted({node for claim in claims for node in claim.nodes})
    for node in used:
        cores = topology.nodes[node]
        threads = min(len(cores), max(1, topology.quota // len(used))) if topology.quota else None
        here = {n: claim for n, claim in enumerate(claims) if node in claim.nodes}
        groups = _group(here, threads or len(cores))
        weights = [math.sqrt(sum(claims[n].parameters for n in group)) for group in groups]
        bounds = pairwise([0, *accumulate(_apportion(len(cores), weights))])
        allowances = _apportion(threads or len(cores), weights)
        for group, (start, end), allowance in zip(groups, bounds, allowances, strict=True):
            for model in group:
                nodes[model][node] = cores[start:end]
                quotas[model] += allowance
    return [Topology(n, topology.quota and quota) for n, quota in zip(nodes, quotas, strict=True)]


def _group(claims: dict[int, Claim], most: int) -> list[list[int]]:
    """Makes at most `most` groups of models. A group shares its cores."""
    if most == 1:
        return [list(claims)]
    streaming = [n for n, claim in claims.items() if claim.streams]
    others = [n for n, claim in claims.items() if not claim.streams]
    first = _deal(streaming, most - bool(others))
    return first + _deal(others, most - len(first))


def _deal(models: list[int], most: int) -> list[list[int]]:
    return [models[start::most] for start in range(min(most, len(models)))]


def _apportion(total: int, weights: list[float]) -> list[int]:
    """Whole shares of `total` in about the proportion of `weights`, and at least one each."""
    counts = [1] * len(weights)
    for _ in range(total - len(weights)):
        counts[max(range(len(counts)), key=lambda n: weights[n] / (counts[n] + 0.5))] += 1
    return counts
