"""Divides a host's cores among its workers. A "node" here is a NUMA node."""

from collections import Counter
from itertools import islice

from msgspec.structs import replace

from baton.cluster.host.topology import Topology
from baton.protocol.workers import Placement


def place(topology: Topology, workers: int) -> list[Placement]:
    return share(topology, choose_nodes(topology, [], workers))


def choose_nodes(topology: Topology, taken: list[int], count: int) -> list[int]:
    """Chooses a node for each of `count` more workers. `taken` has the other workers' nodes."""
    nodes, chosen = topology.nodes, taken.copy()
    for _ in range(count):
        chosen.append(max(nodes, key=lambda node: len(nodes[node]) / (chosen.count(node) + 1)))
    return chosen[len(taken) :]


def share(topology: Topology, homes: list[int]) -> list[Placement]:
    """Gives each worker cores of its node in `homes`. Workers share only if cores are too few."""
    nodes, workers = topology.nodes, len(homes)
    on_node = {node: [w for w, home in enumerate(homes) if home == node] for node in nodes}

    # A quota limits the threads and not the cores, so that containers which see the same cores
    # do not all crowd onto the first few.
    allowances = [len(part) for part in _divide(list(range(topology.quota or 0)), workers)]
    placements = {
        worker: Placement(min(len(cpus), allowances[worker] or len(cpus)), tuple(cpus), node)
        for node in nodes
        for worker, cpus in zip(
            on_node[node], _divide(nodes[node], len(on_node[node])), strict=True
        )
    }
    return [placements[worker] for worker in range(workers)]


def share_by_rank(topology: Topology, homes: list[int], slices: list[int]) -> list[Placement]:
    """Like `share`, but a worker gets one share for each rank. `slices` has the rank counts."""
    ranks = [home for home, size in zip(homes, slices, strict=True) for _ in range(size)]
    parts, placements = iter(share(topology, ranks)), []
    for size in slices:
        own = list(islice(parts, size))
        cpus = tuple(dict.fromkeys(cpu for part in own for cpu in part.cpus))
        threads = min(len(cpus), sum(part.threads for part in own))
        placements.append(Placement(threads, cpus, own[0].node))
    return placements


def share_for_good(
    topology: Topology, others: list[Placement], slices: list[int], ranks: int
) -> list[Placement]:
    """Places workers whose cores cannot change later, beside `others` that cannot change either.

    `slices` has the new workers' rank counts, and `ranks` is the total over all workers. The new
    workers divide the free cores by rank. If too few are free, each takes its share of the whole
    host from the least used cores.
    """
    homes = {cpu: node for node, cpus in topology.nodes.items() for cpu in cpus}
    users = Counter(cpu for other in others for cpu in other.cpus)
    free = {node: [cpu for cpu in cpus if not users[cpu]] for node, cpus in topology.nodes.items()}
    if sum(map(len, free.values())) >= sum(slices) or (not others and set(slices) == {1}):
        vacant = Topology({node: cpus for node, cpus in free.items() if cpus})
        parts = iter(share(vacant, sorted(choose_nodes(vacant, [], sum(slices)))))
        chosen = [[cpu for part in islice(parts, size) for cpu in part.cpus] for size in slices]
    else:
        chosen = []
        for size in slices:
            count = max(size, len(homes) * size // ranks)
            chosen.append(sorted(homes, key=users.__getitem__)[:count])
            users.update(chosen[-1])
    allowed = [max(size, (topology.quota or len(homes) * ranks) * size // ranks) for size in slices]
    return [
        Placement(min(len(cpus), most), tuple(cpus), homes[cpus[0]])
        for cpus, most in zip(chosen, allowed, strict=True)
    ]


def lend(
    placements: list[Placement], board: str | None, *, even_if_shared: bool = False
) -> list[Placement]:
    """Lets each worker borrow the other workers' cores on its node, unless they share already.

    One model's workers tend to be busy together, but different models' do not: `even_if_shared`.
    """

    def with_borrowed(own: Placement) -> Placement:
        others = [other for other in placements if other.node == own.node and other is not own]
        cpus = [cpu for each in (own, *others) for cpu in each.cpus]
        if not board or not others:
            return own
        theirs = dict.fromkeys(cpu for other in others for cpu in other.cpus[: other.threads])
        borrowed = tuple(cpu for cpu in theirs if cpu not in own.cpus)
        own = replace(own, idle=tuple(sorted(borrowed)))
        may_borrow = even_if_shared or len(set(cpus)) == len(cpus)
        return replace(own, board=board, borrowed=borrowed) if may_borrow else own

    return list(map(with_borrowed, placements))


def _divide(cores: list[int], parts: int) -> list[list[int]]:
    if parts > len(cores):
        # Adjacent workers share, so an encoder shares with a prefill worker and not a decode one.
        return [[cores[part * len(cores) // parts]] if cores else [] for part in range(parts)]
    ends = [-(-part * len(cores) // parts) for part in range(1, parts + 1)]
    return [cores[start:end] for start, end in zip([0, *ends], ends, strict=False)]
