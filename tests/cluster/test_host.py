import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.cluster.host.placement import place
from baton.cluster.host.topology import Topology, free_memory, parse_cpus, read_topology
from baton.config.settings import Settings
from baton.controller.plan.memory import kv_pages
from baton.errors import SetupError
from baton.models.config import read_config
from baton.protocol.page_layout import page_layout

GB = 1 << 30


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root


@pytest.fixture
def two_sockets(tmp_path):
    """Four cores a socket. CPU n and CPU n + 8 are one core's two threads."""
    for cpu in range(16):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        siblings = f"{cpu % 8},{cpu % 8 + 8}"
        write(folder, {"topology/thread_siblings_list": siblings, f"node{cpu % 8 // 4}": ""})
    return tmp_path


@pytest.mark.parametrize(
    ("allowed", "workers", "expected"),
    [
        ("0-15", 1, [(0, 1, 2, 3)]),
        ("0-15", 2, [(0, 1, 2, 3), (4, 5, 6, 7)]),
        ("0-15", 3, [(0, 1), (4, 5, 6, 7), (2, 3)]),
        ("3-7,11", 2, [(4, 5), (6, 7)]),
        ("1,9,10", 3, [(1,), (1,), (10,)]),
    ],
)
def test_workers_get_physical_cores_of_one_node(two_sockets, allowed, workers, expected):
    placements = place(read_topology(parse_cpus(allowed), two_sockets), workers)
    assert [p.cpus for p in placements] == expected
    assert all(p.threads == len(p.cpus) and p.node == p.cpus[0] % 8 // 4 for p in placements)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=4), st.integers(1, 40))
def test_cores_are_shared_only_when_there_are_too_few(sizes, workers):
    nodes = {node: list(range(100 * node, 100 * node + size)) for node, size in enumerate(sizes)}
    placements = place(Topology(nodes), workers)
    assert all(p.cpus and set(p.cpus) <= set(nodes[p.node]) for p in placements)
    cpus = [cpu for p in placements for cpu in p.cpus]
    assert (len(cpus) == len(set(cpus))) == (workers <= sum(sizes))


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "350000 100000"}
        | {"sys/fs/cgroup/a/b/cpu.max": "max 100000"},
        {"proc/self/cgroup": "2:cpu,cpuacct:/docker/x", "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 300}
        | {"sys/fs/cgroup/cpu/cpu.cfs_period_us": 100},
    ],
    ids=["v2", "v1"],
)
def test_a_cpu_quota_limits_the_threads(two_sockets, files):
    topology = read_topology(set(range(16)), write(two_sockets, files))
    assert [p.threads for p in place(topology, 2)] == [2, 1]
    assert [p.threads for p in place(topology, 5)] == [1] * 5


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used", "prefix"),
    [
        ("0::/a/b", "a", "memory.max", "memory.current", ""),
        ("4:memory:/a", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_free_memory_is_within_the_cgroup_s_limit(tmp_path, line, folder, limit, used, prefix):
    stat = f"anon 5\n{prefix}active_file 100\n{prefix}inactive_file 20"
    write(tmp_path / "sys/fs/cgroup" / folder, {limit: 1000, used: 600, "memory.stat": stat})
    assert free_memory(write(tmp_path, {"proc/self/cgroup": line})) == 520


def test_a_host_s_workers_share_what_the_weights_leave(smol):
    config = read_config(smol)

    def total(workers, **fields):
        settings = Settings("m", workers=workers, **fields)
        return (
            workers
            * page_layout(config).page_bytes
            * kv_pages(settings, config, 2 * GB, 8 * GB, [1] * workers)
        )

    assert 2 * GB < total(4) < total(1) < 3 * GB
    with pytest.raises(SetupError, match="--kv-tokens 100000 does not fit"):
        total(4, kv_tokens=100_000)
    with pytest.raises(SetupError, match="too little"):
        total(100)
