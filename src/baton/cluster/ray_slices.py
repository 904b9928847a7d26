"""Lays workers' slices over the nodes of a Ray cluster.

Ray's own strategies act within one group only, and wait silently for room. So the nodes are chosen
here, and each bundle is tied to its node.
"""

from typing import Literal, NamedTuple

from msgspec import Struct

Strategy = Literal["strict", "fill", "span"]

_NODES_NAMED = 8


class Slice(Struct, frozen=True):
    cpus: int
    gpus: int = 0

    def __str__(self) -> str:
        return f"{self.cpus} CPU(s)" + f" and {self.gpus} GPU(s)" * bool(self.gpus)

    def __sub__(self, other: "Slice") -> "Slice":
        return Slice(self.cpus - other.cpus, self.gpus - other.gpus)

    def within(self, other: "Slice") -> "Slice":
        return Slice(min(self.cpus, other.cpus), min(self.gpus, other.gpus))


class Node(NamedTuple):
    id: str
    address: str
    free: Slice


# A slice's parts, by node id. The worker runs on the first.
Bundles = dict[str, Slice]


def lay_out(nodes: list[Node], wanted: Slice, count: int, strategy: Strategy) -> list[Bundles]:
    """As many of `count` slices as fit. `fill` takes the nodes in the order given."""
    free = {node.id: node.free for node in nodes}
    laid: list[Bundles] = []
    while len(laid) < count and (bundles := _lay_one(free, wanted, strategy)):
        laid.append(bundles)
        free |= {node: free[node] - part for node, part in bundles.items()}
    return laid


def _lay_one(free: dict[str, Slice], wanted: Slice, strategy: Strategy) -> Bundles | None:
    def room(node: str) -> tuple[int, int]:
        return free[node].gpus if wanted.gpus else 0, free[node].cpus

    if whole := [node for node in free if wanted.within(free[node]) == wanted]:
        # The emptiest, so that the loss of one node takes few workers.
        return {whole[0] if strategy == "fill" else max(whole, key=room): wanted}
    if strategy != "span":
        return None
    bundles = {}
    for node in sorted(free, key=lambda node: (free[node].cpus > 0, room(node)), reverse=True):
        if (part := wanted.within(free[node])) != Slice(0):
            bundles[node], wanted = part, wanted - part
    return bundles if wanted == Slice(0) else None


def default_cpus(nodes: list[Node], gpus: int, workers: int) -> int:
    """The most that each of so many workers could have on one node, and at least one."""
    sizes = range(max((node.free.cpus for node in nodes), default=1), 1, -1)
    fits = (n for n in sizes if len(lay_out(nodes, Slice(n, gpus), workers, "fill")) == workers)
    return next(fits, 1)


def shortage(nodes: list[Node], wanted: Slice, count: int, strategy: Strategy) -> str:
    """Says what was asked for and what is free."""
    fitting = len(lay_out(nodes, wanted, count, strategy))
    roomiest = sorted(nodes, key=lambda node: (node.free.cpus, node.free.gpus), reverse=True)
    free = [
        f"{node.free.cpus} CPU(s) and {node.free.gpus} GPU(s) on {node.address}"
        for node in roomiest[:_NODES_NAMED]
    ]
    if len(nodes) > _NODES_NAMED:
        free.append(f"and {len(nodes) - _NODES_NAMED} more node(s)")
    advice = ["add nodes", *["ask for fewer workers"] * bool(fitting)]
    advice += ["lower --worker-cpus"] * (wanted.cpus > 1)
    advice += ["lower --worker-gpus"] * bool(wanted.gpus)
    return (
        f"the Ray cluster is too small: asked for {count} worker(s) with {wanted} each "
        f"(--placement {strategy}), and there is room for {fitting}. "
        f"Free: {', '.join(free) or 'nothing'}. {', or '.join(advice).capitalize()}."
    )
