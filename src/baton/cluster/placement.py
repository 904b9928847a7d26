"""Shares a host's cores out among its workers."""

from baton.cluster.host import Topology
from baton.protocol.workers import Placement


def place(topology: Topology, workers: int) -> list[Placement]:
    """Each worker gets physical cores of one node. They share only if there are too few."""
    nodes = topology.nodes
    guests: dict[int, list[int]] = {node: [] for node in nodes}
    for worker in range(workers):
        roomiest = max(nodes, key=lambda node: len(nodes[node]) / (len(guests[node]) + 1))
        guests[roomiest].append(worker)

    # A quota limits the threads and not the cores, so that containers which see the same cores
    # do not all crowd onto the first few.
    allowances = [len(part) for part in _divide(list(range(topology.quota or 0)), workers)]
    placements = {
        worker: Placement(min(len(cpus), allowances[worker] or len(cpus)), tuple(cpus), node)
        for node in nodes
        for worker, cpus in zip(guests[node], _divide(nodes[node], len(guests[node])), strict=True)
    }
    return [placements[worker] for worker in range(workers)]


def _divide(cores: list[int], parts: int) -> list[list[int]]:
    if parts > len(cores):
        return [[cores[part % len(cores)]] if cores else [] for part in range(parts)]
    ends = [-(-part * len(cores) // parts) for part in range(1, parts + 1)]
    return [cores[start:end] for start, end in zip([0, *ends], ends, strict=False)]
