"""A driver's placement groups: one for each worker, taken all together or not at all."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray._private.state import available_resources_per_node  # a developer API, with no other path
from ray.util.placement_group import PlacementGroup

from baton.cluster.ray_messages import Job, Share
from baton.cluster.ray_slices import Bundles, Node, Slice, default_cpus, lay_out, shortage
from baton.protocol.errors import SetupError

# Ray's count of what is free lags, so room that was just given back gets this long to show.
_LAG_SECONDS = 1.5
_GRANT_SECONDS = 10.0
_LOOK_SECONDS = 0.25


class Group(NamedTuple):
    placement: PlacementGroup
    bundles: Bundles
    share: Share


class Groups:
    def __init__(self, job: Job, note: Callable[[int, str], None]) -> None:
        self._strategy = job.strategy
        self._note = note
        self._home = ray.get_runtime_context().get_node_id()
        self._held: list[Group] = []
        self._spare: list[Group] = []  # held for workers that are about to be started
        self._taking = asyncio.Lock()
        cpus = job.cpus or default_cpus(self._survey(_living()), job.gpus, job.most_workers)
        self._slice = Slice(cpus, job.gpus)
        note(logging.INFO, f"each worker gets {self._slice} from Ray; --worker-cpus changes that")

    async def reserve(self, count: int) -> None:
        """Raises if there is no room for so many."""
        self._spare += await self._take_soon(count)

    async def claim(self, worker: str) -> Group:
        """One that was reserved, or else the next for which there is room."""
        if self._spare:
            return self._spare.pop(0)
        try:
            return (await self._take_soon(1))[0]
        except SetupError as error:
            self._note(logging.WARNING, f"{worker} is waiting for room, since {error}")
        while True:
            try:
                return (await self._take(1))[0]
            except SetupError:
                await asyncio.sleep(_LAG_SECONDS)

    def release(self, group: Group) -> None:
        self._held.remove(group)
        ray.util.remove_placement_group(group.placement)

    def close(self) -> None:
        for group in self._held.copy():
            self.release(group)

    async def _take_soon(self, count: int) -> list[Group]:
        deadline = time.monotonic() + _LAG_SECONDS
        while True:
            try:
                return await self._take(count)
            except SetupError:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_LOOK_SECONDS)

    async def _take(self, count: int) -> list[Group]:
        async with self._taking:
            living = _living()
            nodes = self._survey(living)
            laid = lay_out(nodes, self._slice, count, self._strategy)
            if len(laid) < count:
                raise SetupError(shortage(nodes, self._slice, count, self._strategy))
            groups = [_create(bundles, living) for bundles in laid]
            self._held += groups
            try:
                await _granted(groups)
            except BaseException:
                for group in groups:
                    self.release(group)
                raise
            return groups

    def _survey(self, living: dict[str, Any]) -> list[Node]:
        """The frontend's own node comes first."""
        reported, nodes = available_resources_per_node(), []  # type: ignore[no-untyped-call]
        for name, node in living.items():
            left = _slice(node["Resources"])  # its own groups may not be in the report yet
            for group in self._held:
                left -= group.bundles.get(name, Slice(0))
            free = left.within(_slice(reported.get(name, {})))
            nodes.append(Node(name, node["NodeManagerAddress"], free))
        return sorted(nodes, key=lambda node: (node.id != self._home, node.address, node.id))


def _living() -> dict[str, Any]:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return {node["NodeID"]: node for node in nodes if node["Alive"]}


def _slice(resources: dict[str, float]) -> Slice:
    return Slice(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))


def _create(bundles: Bundles, living: dict[str, Any]) -> Group:
    placement = ray.util.placement_group(
        [{"CPU": part.cpus, "GPU": part.gpus} for part in bundles.values()],
        "STRICT_PACK" if len(bundles) == 1 else "STRICT_SPREAD",
        bundle_label_selector=[{"ray.io/node-id": name} for name in bundles],
    )
    name, own = next(iter(bundles.items()))
    address, whole = living[name]["NodeManagerAddress"], living[name]["Resources"]
    share = Share(address, own.cpus, int(whole["CPU"]), int(whole.get("memory", 0)))
    return Group(placement, bundles, share)


async def _granted(groups: list[Group]) -> None:
    deadline = time.monotonic() + _GRANT_SECONDS
    for group in groups:
        while not await asyncio.to_thread(group.placement.wait, 1):
            if time.monotonic() > deadline:
                parts = " plus ".join(map(str, group.bundles.values()))
                raise SetupError(
                    f"Ray listed {parts} as free for a worker on {group.share.address}, and did "
                    f"not grant them in {_GRANT_SECONDS:.0f} s: another job was first, or a node "
                    "is failing"
                )
