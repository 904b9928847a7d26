"""The driver's placement groups, one for each worker. A reservation gets all of them or none."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from msgspec.structs import astuple, replace
from ray._private.state import available_resources_per_node  # a developer API, with no other path
from ray.util.placement_group import PlacementGroup

from baton.cluster.ray.messages import Job, Share
from baton.cluster.ray.slices import (
    Bundles,
    Node,
    Slice,
    default_cpus,
    in_whole_ranks,
    lay_out,
    shortage,
)
from baton.errors import SetupError

# Ray's count of what is free lags, so resources that were just released get this long to show.
_LAG_SECONDS = 1.5
_GRANT_SECONDS = 10.0
_POLL_SECONDS = 0.25
_RESOURCES = ("CPU", "GPU", "TPU")  # in the order of a Slice


class Group(NamedTuple):
    placement: PlacementGroup
    bundles: Bundles
    shares: list[Share]  # of each bundle
    ranks: int

    @property
    def address(self) -> str:
        return self.shares[0].address


class Groups:
    def __init__(self, job: Job, log: Callable[[int, str], None]) -> None:
        self._strategy = job.strategy
        self._cuts_slices = job.has_ranks and job.strategy == "span"
        self._log = log
        self._own_node = ray.get_runtime_context().get_node_id()
        self._held: list[Group] = []
        self._reserved: list[Group] = []  # held for workers that are about to be started
        self._allocating = asyncio.Lock()
        alive = _live_nodes()
        rank = _accelerator(alive) if job.uses_devices and not job.gpus else Slice(1, job.gpus)
        cpus = job.cpus or default_cpus(self._free_resources(alive), rank, job.most_slices)
        self._rank = replace(rank, cpus=cpus)
        who = "worker" if max(job.most_slices) == 1 else "rank"
        log(logging.INFO, f"each {who} gets {self._rank} from Ray; --worker-cpus changes that")

    async def reserve(self, slices: list[int]) -> None:
        """Raises unless there is room for all of the slices."""
        self._reserved += await self._allocate_with_retry(slices)

    async def claim(self, worker: str, ranks: int) -> Group:
        """Takes a reserved group, or else waits until there is room for a new one."""
        if reserved := next((group for group in self._reserved if group.ranks == ranks), None):
            self._reserved.remove(reserved)
            return reserved
        try:
            return (await self._allocate_with_retry([ranks]))[0]
        except SetupError as error:
            self._log(logging.WARNING, f"{worker} is waiting for room, since {error}")
        while True:
            try:
                return (await self._allocate([ranks]))[0]
            except SetupError:
                await asyncio.sleep(_LAG_SECONDS)

    def release(self, group: Group) -> None:
        self._held.remove(group)
        ray.util.remove_placement_group(group.placement)

    def close(self) -> None:
        for group in self._held.copy():
            self.release(group)

    async def _allocate_with_retry(self, slices: list[int]) -> list[Group]:
        deadline = time.monotonic() + _LAG_SECONDS
        while True:
            try:
                return await self._allocate(slices)
            except SetupError:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_POLL_SECONDS)

    async def _allocate(self, slices: list[int]) -> list[Group]:
        async with self._allocating:
            alive = _live_nodes()
            nodes = self._free_resources(alive)
            usable = in_whole_ranks(nodes, self._rank) if self._cuts_slices else nodes
            laid = lay_out(usable, [self._rank * ranks for ranks in slices], self._strategy)
            if len(laid) < len(slices):
                raise SetupError(shortage(nodes, self._rank, slices, self._strategy, len(laid)))
            sizes = sorted(slices, reverse=True)
            groups = [_create(*each, alive) for each in zip(laid, sizes, strict=True)]
            self._held += groups
            try:
                await _wait_until_granted(groups)
            except BaseException:
                for group in groups:
                    self.release(group)
                raise
            return groups

    def _free_resources(self, alive: dict[str, Any]) -> list[Node]:
        """The frontend's own node comes first."""
        reported, nodes = available_resources_per_node(), []  # type: ignore[no-untyped-call]
        for name, node in alive.items():
            left = _slice(node["Resources"])  # our groups may not be in the report yet
            for group in self._held:
                left -= group.bundles.get(name, Slice(0))
            free = left.within(_slice(reported.get(name, {})))
            nodes.append(Node(name, node["NodeManagerAddress"], free))
        return sorted(nodes, key=lambda node: (node.id != self._own_node, node.address, node.id))


def _live_nodes() -> dict[str, Any]:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return {node["NodeID"]: node for node in nodes if node["Alive"]}


def _slice(resources: dict[str, float]) -> Slice:
    return Slice(*(int(resources.get(name, 0)) for name in _RESOURCES))


def _accelerator(alive: dict[str, Any]) -> Slice:
    """A rank's resources: one CPU, and one GPU or TPU if the cluster has any."""
    whole = [_slice(node["Resources"]) for node in alive.values()]
    if any(node.gpus for node in whole):
        return Slice(1, gpus=1)
    return Slice(1, tpus=int(any(node.tpus for node in whole)))


def _create(bundles: Bundles, ranks: int, alive: dict[str, Any]) -> Group:
    placement = ray.util.placement_group(
        [dict(zip(_RESOURCES, astuple(part), strict=True)) for part in bundles.values()],
        "STRICT_PACK" if len(bundles) == 1 else "STRICT_SPREAD",
        bundle_label_selector=[{"ray.io/node-id": name} for name in bundles],
    )
    return Group(placement, bundles, [_share(own, alive[n]) for n, own in bundles.items()], ranks)


def _share(own: Slice, node: dict[str, Any]) -> Share:
    cpus, memory = (int(node["Resources"].get(name, 0)) for name in ("CPU", "memory"))
    return Share(node["NodeManagerAddress"], own.cpus, cpus, memory, own.devices)


async def _wait_until_granted(groups: list[Group]) -> None:
    deadline = time.monotonic() + _GRANT_SECONDS
    for group in groups:
        while not await asyncio.to_thread(group.placement.wait, 1):
            if time.monotonic() > deadline:
                parts = " plus ".join(map(str, group.bundles.values()))
                raise SetupError(
                    f"Ray listed {parts} as free for a worker on {group.address}, and did "
                    f"not grant them in {_GRANT_SECONDS:.0f} s: another job was first, or a node "
                    "is failing"
                )
