"""Shares a host's cores out among its workers."""

from msgspec.structs import replace

from baton.cluster.host import Topology
from baton.protocol.workers import Placement


def place(topology: Topology, workers: int) -> list[Placement]:
    return share(topology, choose_nodes(topology, [], workers))


def choose_nodes(topology: Topology, taken: list[int], count: int) -> list[int]:
    """A node for each of `count` more workers, given those of the others."""
    nodes, chosen = topology.nodes, taken.copy()
    for _ in range(count):
        chosen.append(max(nodes, key=lambda node: len(nodes[node]) / (chosen.count(node) + 1)))
    return chosen[len(taken) :]


def share(topology: Topology, homes: list[int]) -> list[Placement]:
    """Each worker gets physical cores of its own node. They share only if there are too few."""
    nodes, workers = topology.nodes, len(homes)
    guests = {node: [w for w, home in enumerate(homes) if home == node] for node in nodes}

    # A quota limits the threads and not the cores, so that containers which see the same cores
    # do not all crowd onto the first few.
    allowances = [len(part) for part in _divide(list(range(topology.quota or 0)), workers)]
    placements = {
        worker: Placement(min(len(cpus), allowances[worker] or len(cpus)), tuple(cpus), node)
        for node in nodes
        for worker, cpus in zip(guests[node], _divide(nodes[node], len(guests[node])), strict=True)
    }
    return [placements[worker] for worker in range(workers)]


def lend(placements: list[Placement], board: str | None) -> list[Placement]:
    """Lets each worker borrow the cores of its node's others, unless they share cores already."""

    def with_loans(own: Placement) -> Placement:
        others = [other for other in placements if other.node == own.node and other is not own]
        cpus = [cpu for each in (own, *others) for cpu in each.cpus]
        if not board or not others:
            return own
        borrowed = tuple(cpu for other in others for cpu in other.cpus[: other.threads])
        own = replace(own, idle=tuple(sorted(set(borrowed) - set(own.cpus))))
        return own if len(set(cpus)) < len(cpus) else replace(own, board=board, borrowed=borrowed)

    return list(map(with_loans, placements))


def _divide(cores: list[int], parts: int) -> list[list[int]]:
    if parts > len(cores):
        # Neighbours share, so an encoder is beside the prefill that waits for it, not a decode.
        return [[cores[part * len(cores) // parts]] if cores else [] for part in range(parts)]
    ends = [-(-part * len(cores) // parts) for part in range(1, parts + 1)]
    return [cores[start:end] for start, end in zip([0, *ends], ends, strict=False)]
