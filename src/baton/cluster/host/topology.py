"""The cores and memory that this process may use, within its affinity and its cgroup's limits."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_ROOT = Path("/")


class Topology(NamedTuple):
    nodes: dict[int, list[int]]  # for each NUMA node, one CPU of each physical core
    quota: int | None = None  # how many cores' worth of time the cgroup allows


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(psutil.cpu_count(logical=False) or 1))


def pin(cpus: tuple[int, ...]) -> None:
    """Pins only the calling thread. Threads and processes that it starts inherit the pinning."""
    if cpus and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cpus)


def pin_process(cpus: tuple[int, ...], pid: int | None = None) -> None:
    if cpus and hasattr(os, "sched_setaffinity"):
        with contextlib.suppress(psutil.NoSuchProcess):
            for thread in psutil.Process(pid).threads():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, cpus)


def parse_cpus(text: str) -> set[int]:
    """Reads a list such as `0-3,8`."""
    cpus: set[int] = set()
    for part in text.split(","):
        first, dash, last = part.partition("-")
        low, high = int(first), int(last if dash else first)
        if not 0 <= low <= high < 1 << 16:
            raise ValueError(f"{part!r} is not a range of CPUs")
        cpus.update(range(low, high + 1))
    return cpus


def read_topology(cpus: set[int], root: Path = _ROOT) -> Topology:
    nodes: dict[int, list[int]] = {}
    covered: set[int] = set()
    for cpu in sorted(cpus):
        if cpu in covered:
            continue
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        covered |= parse_cpus(read_file(folder / "topology/thread_siblings_list") or str(cpu))
        node = next((int(link.name[4:]) for link in folder.glob("node[0-9]*")), 0)
        nodes.setdefault(node, []).append(cpu)
    return Topology(nodes, min(_quotas(root), default=None))


def free_memory(root: Path = _ROOT) -> int:
    """Bytes that can be used without swapping or meeting a cgroup's limit."""
    free = [psutil.virtual_memory().available]
    for group in _cgroups("memory", root):
        limit = read_file(group / "memory.max") or read_file(group / "memory.limit_in_bytes")
        if limit.isdigit():
            used = read_file(group / "memory.current") or read_file(group / "memory.usage_in_bytes")
            stat = dict(line.split() for line in read_file(group / "memory.stat").splitlines())
            # Cached files count as used, but the kernel gives them up when it must.
            prefix = "total_" if "total_inactive_file" in stat else ""
            files = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
            free.append(int(limit) - int(used or 0) + files)
    return max(0, min(free))


def _quotas(root: Path) -> Iterator[int]:
    for group in _cgroups("cpu", root):
        quota, period = read_file(group / "cpu.max").split() or (
            read_file(group / "cpu.cfs_quota_us"),
            read_file(group / "cpu.cfs_period_us"),
        )
        if quota.isdigit():
            # Rounded down: a throttled thread would stall every stream until the next period.
            yield max(1, math.floor(int(quota) / int(period)))


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and its ancestors, in cgroup v1 or v2."""
    for line in read_file(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in [group, *group.parents])


def read_file(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
