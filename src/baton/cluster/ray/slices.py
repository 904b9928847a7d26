"""Chooses the nodes of a Ray cluster on which each worker's slice runs.

Ray's own strategies act within one group only, and wait silently for room. So the nodes are chosen
here, and each bundle is tied to its node.
"""

from collections import Counter
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import astuple, replace

Strategy = Literal["strict", "fill", "span"]
_Packing = Strategy | Literal["tight"]

_NODES_NAMED = 8


class Slice(Struct, frozen=True):
    cpus: int
    gpus: int = 0
    tpus: int = 0

    def __str__(self) -> str:
        counts = {"GPU": self.gpus, "TPU": self.tpus}
        return f"{self.cpus} CPU(s)" + "".join(f" and {n} {k}(s)" for k, n in counts.items() if n)

    def __sub__(self, other: "Slice") -> "Slice":
        return Slice(self.cpus - other.cpus, self.gpus - other.gpus, self.tpus - other.tpus)

    def __mul__(self, ranks: int) -> "Slice":
        return Slice(self.cpus * ranks, self.gpus * ranks, self.tpus * ranks)

    def within(self, other: "Slice") -> "Slice":
        return Slice(*map(min, astuple(self), astuple(other)))

    def __floordiv__(self, rank: "Slice") -> int:
        pairs = zip(astuple(self), astuple(rank), strict=True)
        return int(min(have // need for have, need in pairs if need))

    @property
    def devices(self) -> int:
        return self.gpus + self.tpus


class Node(NamedTuple):
    id: str
    address: str
    free: Slice


# A slice's parts, by node id. The worker runs on the first.
Bundles = dict[str, Slice]


def lay_out(nodes: list[Node], wanted: list[Slice], strategy: Strategy) -> list[Bundles]:
    """Places slices, largest first, until one does not fit. `fill` takes the nodes in order."""
    laid = _lay_all(nodes, wanted, strategy)
    if len(laid) < len(wanted) and len(set(wanted)) > 1:
        # The strategy may leave gaps that are too small, where a tight packing would not.
        return max(laid, _lay_all(nodes, wanted, "tight"), key=len)
    return laid


def in_whole_ranks(nodes: list[Node], rank: Slice) -> list[Node]:
    """A rank is one process, so a slice may be cut only between ranks."""
    return [node._replace(free=rank * (node.free // rank)) for node in nodes]


def _lay_all(nodes: list[Node], wanted: list[Slice], strategy: _Packing) -> list[Bundles]:
    free = {node.id: node.free for node in nodes}
    laid: list[Bundles] = []
    for each in sorted(wanted, key=astuple, reverse=True):
        if not (bundles := _lay_one(free, each, strategy)):
            break
        laid.append(bundles)
        free |= {node: free[node] - part for node, part in bundles.items()}
    return laid


def _lay_one(free: dict[str, Slice], wanted: Slice, strategy: _Packing) -> Bundles | None:
    def room(node: str) -> tuple[int, int]:
        return free[node].devices if wanted.devices else 0, free[node].cpus

    if whole := [node for node in free if wanted.within(free[node]) == wanted]:
        if strategy == "tight":
            return {min(whole, key=room): wanted}
        # The emptiest node, so that the loss of one node takes few workers.
        return {whole[0] if strategy == "fill" else max(whole, key=room): wanted}
    if strategy != "span":
        return None
    bundles = {}
    for node in sorted(free, key=lambda node: (free[node].cpus > 0, room(node)), reverse=True):
        if (part := wanted.within(free[node])) != Slice(0):
            bundles[node], wanted = part, wanted - part
    return bundles if wanted == Slice(0) else None


def default_cpus(nodes: list[Node], rank: Slice, slices: list[int]) -> int:
    """The most CPUs a rank can have if each slice must fit on one node. At least 1."""

    def fits(cpus: int) -> bool:
        wanted = [replace(rank, cpus=cpus) * size for size in slices]
        return len(lay_out(nodes, wanted, "fill")) == len(slices)

    return next(filter(fits, range(max((n.free.cpus for n in nodes), default=1), 1, -1)), 1)


def shortage(
    nodes: list[Node], rank: Slice, slices: list[int], strategy: Strategy, fitting: int
) -> str:
    """The error for a cluster with room for only `fitting` workers: what is wanted and free."""
    wanted = [rank * size for size in slices]
    asked = [f"{count} worker(s) with {each} each" for each, count in Counter(wanted).items()]
    roomiest = sorted(nodes, key=lambda node: (node.free.cpus, node.free.devices), reverse=True)
    kind = "TPU" if rank.tpus else "GPU"
    free = [
        f"{left.cpus} CPU(s) and {left.tpus if rank.tpus else left.gpus} {kind}(s) on {address}"
        for _, address, left in roomiest[:_NODES_NAMED]
    ]
    if len(nodes) > _NODES_NAMED:
        free.append(f"and {len(nodes) - _NODES_NAMED} more node(s)")
    advice = ["add nodes", *["ask for fewer workers"] * bool(fitting)]
    advice += ["lower --worker-cpus"] * (rank.cpus > 1)
    advice += ["lower --worker-gpus"] * (rank.gpus > 1)
    advice += ["use smaller slices"] * (max(slices) > 1)
    return (
        f"the Ray cluster is too small: asked for {', and '.join(asked)} "
        f"(--placement {strategy}), and there is room for {fitting}. "
        f"Free: {', '.join(free) or 'nothing'}. {', or '.join(advice).capitalize()}."
    )
