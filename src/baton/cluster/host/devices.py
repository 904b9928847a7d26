"""Finds a host's accelerators without any vendor's library, and assigns them to workers.

A device is named as in its platform's variable, such as CUDA_VISIBLE_DEVICES, so a worker stays
within what the user's value of that variable allows. A device may hold several workers, but never
two ranks of one slice, which NCCL refuses.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from baton.cluster.host.topology import read_file
from baton.errors import SetupError
from baton.protocol.workers import Placement, Platform

_ROOT = Path("/")
# The first variable that is set counts. A child gets them all: vLLM refuses ROCm's if they differ.
_VARIABLES: dict[Platform, tuple[str, ...]] = {
    "cuda": ("CUDA_VISIBLE_DEVICES",),
    "rocm": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "xpu": ("ZE_AFFINITY_MASK",),
    "tpu": ("TPU_VISIBLE_CHIPS",),
}
# This variable applies first, and the others then number only the devices that it leaves.
_ROCM_FILTER = "ROCR_VISIBLE_DEVICES"
_NO_DEVICE = ("", "-1", "none", "nodevfiles")
# A process that has part of a host's chips must be told what shape they make.
_TPU_SHAPES = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}
_INTEL, _GOOGLE = "0x8086", "0x1ae0"
_INTEGRATED = "0000:00:02.0"  # where every Intel CPU has its own graphics


class Devices(NamedTuple):
    platform: Platform = "cpu"
    names: tuple[str, ...] = ()
    workers_each: int = 1  # how many workers one device may hold
    reserved_bytes: int = 0  # of each device's memory, for workers that have no KV

    def allot(self, sizes: list[int], taken: Iterable[str]) -> list[tuple[str, ...]]:
        """Returns a slice of devices for each size. On a CPU, every slice is empty.

        `taken` names a device once for each worker that it holds.
        """
        if self.platform == "cpu":
            return [() for _ in sizes]
        held, slices = Counter(taken), []
        room = sum(self.workers_each - held[name] for name in self.names)
        for size in sizes:
            free = [name for name in self.names if held[name] < self.workers_each]
            if size > len(free):
                raise SetupError(self._shortage(sizes, room))
            slices.append(chosen := self._choose(size, free, held))
            held.update(chosen)
        return slices

    def _choose(self, size: int, free: list[str], held: Counter[str]) -> tuple[str, ...]:
        """Takes the least used devices. Among those, an aligned block has the fastest links."""
        if self.platform == "tpu" and size not in _TPU_SHAPES:
            raise SetupError(f"a slice of one host's TPU has 1, 2, 4 or 8 chips, not {size}")
        least_used = sorted(free, key=lambda name: held[name])[:size]
        for start in range(0, len(self.names) - size + 1, size):
            block = self.names[start : start + size]
            if sorted(held[name] for name in block) == [held[name] for name in least_used]:
                return block
        if self.platform == "tpu":
            raise SetupError(f"no {size} of the free TPU chips ({','.join(free)}) are neighbours")
        return tuple(least_used)

    def _shortage(self, sizes: list[int], room: int) -> str:
        need = f"{len(sizes)} worker(s) need {sum(sizes)} {self.platform} device(s)"
        here = f"the {len(self.names)} here ({','.join(self.names)})"
        if self.workers_each == 1:
            return f"{need}, and {room} of {here} are free"
        return (
            f"{need}, and {here} have {room} free place(s) at {self.workers_each} workers each; "
            "the ranks of a slice cannot share a device"
        )


def environment(placement: Placement) -> dict[str, str]:
    """The variables that confine a process to these devices."""
    if not placement.devices:
        return {}
    variables = dict.fromkeys(_VARIABLES[placement.platform], ",".join(placement.devices))
    if placement.platform == "tpu" and (shape := _TPU_SHAPES.get(len(placement.devices))):
        for unit in ("PROCESS", "HOST"):  # the newer name, and the one that a TPU's host sets
            variables |= {f"TPU_CHIPS_PER_{unit}_BOUNDS": shape, f"TPU_{unit}_BOUNDS": "1,1,1"}
    return variables


def wants_cpu(variables: Mapping[str, str]) -> bool:
    """Whether vLLM's variable asks for the CPU, even on a host that has accelerators."""
    return variables.get("VLLM_TARGET_DEVICE") == "cpu"


def find_devices(variables: Mapping[str, str], root: Path = _ROOT) -> Devices:
    """Returns the devices that a process with these environment variables may use."""
    if wants_cpu(variables):
        return Devices()
    present = {platform: count for platform, count in _count(root).items() if count}
    listed = {platform: _listed(platform, variables) for platform in _VARIABLES}
    # Slurm sets every platform's variable, so the hardware decides which one is meant.
    for platform in present or _VARIABLES:
        if names := listed[platform]:
            return Devices(platform, names)
    if not present or () in listed.values():
        return Devices()
    platform, count = next(iter(present.items()))
    return Devices(platform, _numbers(count))


def _listed(platform: Platform, variables: Mapping[str, str]) -> tuple[str, ...] | None:
    """The devices that the platform's variables list, or None if none of them is set."""
    for variable in _VARIABLES[platform]:
        if variable in variables:
            return _names(variables[variable])
    if platform == "rocm" and _ROCM_FILTER in variables:
        return _numbers(len(_names(variables[_ROCM_FILTER])))
    return None


def _names(value: str) -> tuple[str, ...]:
    """As in CUDA, the list ends at the first entry that is no device."""
    names = takewhile(lambda name: name.lower() not in _NO_DEVICE, map(str.strip, value.split(",")))
    return tuple(dict.fromkeys(names))


def _numbers(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _count(root: Path) -> dict[Platform, int]:
    """Counts by device files, since a container's sysfs also lists devices that it cannot open."""
    dev, sysfs = root / "dev", root / "sys"
    renderers = {path.name for path in dev.glob("dri/renderD*")}
    amd = [
        node
        for node in sysfs.glob("class/kfd/kfd/topology/nodes/*/properties")
        if f"renderD{_property(node, 'drm_render_minor')}" in renderers
    ]
    intel = [
        card
        for card in (sysfs / "class/drm" / name / "device" for name in renderers)
        if read_file(card / "vendor") == _INTEL and card.resolve().name != _INTEGRATED
    ]
    chips = list(dev.glob("accel[0-9]*")) or [
        vendor
        for group in dev.glob("vfio/[0-9]*")
        for vendor in sysfs.glob(f"kernel/iommu_groups/{group.name}/devices/*/vendor")
        if read_file(vendor) == _GOOGLE
    ]
    nvidia = list(dev.glob("nvidia[0-9]*"))
    return {"cuda": len(nvidia), "rocm": len(amd), "xpu": len(intel), "tpu": len(chips)}


def _property(path: Path, name: str) -> str:
    lines = (line.partition(" ") for line in read_file(path).splitlines())
    return next((value for key, _, value in lines if key == name), "")
