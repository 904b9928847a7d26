"""Finding devices in made-up trees, and sharing out devices and cores."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.cluster.host.devices import Devices, environment, find_devices
from baton.cluster.host.placement import share_for_good
from baton.cluster.host.topology import Topology
from baton.errors import SetupError
from baton.protocol.workers import Placement

KFD = "sys/class/kfd/kfd/topology/nodes"
NVIDIA = dict.fromkeys(["dev/nvidia2", "dev/nvidia5", "dev/nvidiactl", "dev/accel/accel0"], "")
AMD = {
    f"{KFD}/0/properties": "simd_count 0\ndrm_render_minor 0\n",
    **{f"{KFD}/{n}/properties": f"simd_count 8\ndrm_render_minor {127 + n}\n" for n in (1, 2, 3)},
    **dict.fromkeys(["dev/dri/renderD128", "dev/dri/renderD130"], ""),  # a container has these two
}
VFIO = {
    **dict.fromkeys(["dev/vfio/0", "dev/vfio/1", "dev/vfio/vfio"], ""),
    "sys/kernel/iommu_groups/0/devices/0000:00:04.0/vendor": "0x1ae0\n",
    "sys/kernel/iommu_groups/1/devices/0000:00:05.0/vendor": "0x15b3\n",
}
EIGHT = tuple("01234567")


def make(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "variables", "platform", "names"),
    [
        ({}, {}, "cpu", ""),
        (NVIDIA, {}, "cuda", "0 1"),
        (NVIDIA, {"CUDA_VISIBLE_DEVICES": "GPU-b, GPU-a,GPU-b,-1,0"}, "cuda", "GPU-b GPU-a"),
        (NVIDIA, {"CUDA_VISIBLE_DEVICES": ""}, "cpu", ""),
        (NVIDIA, {"CUDA_VISIBLE_DEVICES": "-1"}, "cpu", ""),
        (NVIDIA, {"VLLM_TARGET_DEVICE": "cpu"}, "cpu", ""),
        (NVIDIA, {"CUDA_VISIBLE_DEVICES": "1", "HIP_VISIBLE_DEVICES": "0"}, "cuda", "1"),
        (AMD, {}, "rocm", "0 1"),
        (AMD, {"CUDA_VISIBLE_DEVICES": "1"}, "rocm", "1"),
        (AMD, {"ROCR_VISIBLE_DEVICES": "1"}, "rocm", "0"),
        (AMD, {"ROCR_VISIBLE_DEVICES": ""}, "cpu", ""),
        ({"dev/accel0": "", "dev/accel1": ""}, {}, "tpu", "0 1"),
        (VFIO, {}, "tpu", "0"),
        ({}, {"CUDA_VISIBLE_DEVICES": "3,1"}, "cuda", "3 1"),
        ({}, {"ZE_AFFINITY_MASK": "0.0,0.1"}, "xpu", "0.0 0.1"),
    ],
)
def test_devices_are_found_within_the_users_variable(tmp_path, files, variables, platform, names):
    assert find_devices(variables, make(tmp_path, files)) == Devices(platform, tuple(names.split()))


def test_only_a_separate_intel_card_is_an_xpu(tmp_path):
    def plug(number, address):
        make(tmp_path, {f"dev/dri/renderD{number}": "", f"sys/devices/{address}/vendor": "0x8086"})
        (folder := tmp_path / f"sys/class/drm/renderD{number}").mkdir(parents=True)
        (folder / "device").symlink_to(tmp_path / "sys/devices" / address)
        return find_devices({}, tmp_path)

    assert plug(128, "0000:00:02.0") == Devices()
    assert plug(129, "0000:03:00.0") == Devices("xpu", ("0",))


def test_each_platform_is_confined_by_its_own_variables():
    def confining(platform):
        return environment(Placement(1, platform=platform, devices=("2", "3")))

    assert environment(Placement(1)) == {}
    assert confining("cuda") == {"CUDA_VISIBLE_DEVICES": "2,3"}
    assert confining("rocm") == {"CUDA_VISIBLE_DEVICES": "2,3", "HIP_VISIBLE_DEVICES": "2,3"}
    assert confining("xpu") == {"ZE_AFFINITY_MASK": "2,3"}
    shared = {"TPU_CHIPS_PER_PROCESS_BOUNDS": "1,2,1", "TPU_PROCESS_BOUNDS": "1,1,1"}
    assert confining("tpu").items() >= (shared | {"TPU_VISIBLE_CHIPS": "2,3"}).items()


def test_a_slice_is_of_neighbours_where_it_can_be_and_on_a_tpu_always():
    gpus, tpus = Devices("cuda", EIGHT), Devices("tpu", EIGHT)
    assert list(map("".join, tpus.allot([1, 2, 4, 1], ()))) == ["0", "23", "4567", "1"]
    assert gpus.allot([2], set("0246")) == [("1", "3")]
    for sizes, taken, cause in [
        ([2], "0246", "are neighbours"),
        ([3], "", "1, 2, 4 or 8 chips, not 3"),
        ([4, 4], "0", r"need 8 tpu device\(s\), and 7 of the 8 here"),
    ]:
        with pytest.raises(SetupError, match=cause):
            tpus.allot(sizes, set(taken))


@given(st.integers(1, 8), st.lists(st.integers(1, 8), min_size=1, max_size=8))
def test_shared_devices_fill_evenly_and_hold_one_rank_of_a_slice(count, sizes):
    sizes = [min(size, count) for size in sizes]
    gpus = Devices("cuda", EIGHT[:count], -(-sum(sizes) // count))
    slices = gpus.allot(sizes, ())
    assert [len(set(each)) for each in slices] == sizes
    held = [sum(name in each for each in slices) for name in gpus.names]
    assert gpus.workers_each == max(held) <= min(held) + 1


def test_a_slice_does_not_take_two_places_on_one_device():
    with pytest.raises(SetupError, match=r"2 free place.*ranks of a slice cannot share"):
        Devices("cuda", ("0", "1"), 2).allot([2], ["0", "0"])


def test_cores_go_by_rank_and_later_workers_take_the_free_or_least_used():
    host = Topology({0: [0, 1, 2, 3], 1: [4, 5, 6, 7]})
    first = share_for_good(host, [], [1, 1, 2], 4)
    assert [each.cpus for each in first] == [(0, 1), (2, 3), (4, 5, 6, 7)]
    assert share_for_good(host, first[1:], [1], 4) == first[:1]
    later = share_for_good(host, first, [2, 2], 8)
    assert [each.cpus for each in later] == [(0, 1), (2, 3)]
    limited = share_for_good(host._replace(quota=4), [], [1, 3], 4)
    assert [each.threads for each in limited] == [1, 3]


@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.lists(st.integers(1, 4), min_size=1))
def test_every_rank_has_a_core_and_none_is_shared_without_need(nodes, slices):
    host = Topology({node: [10 * node + n for n in range(size)] for node, size in enumerate(nodes)})
    placements = share_for_good(host, [], slices, sum(slices))
    for own, size in zip(placements, slices, strict=True):
        assert own.threads == len(set(own.cpus)) >= min(size, sum(nodes))
    if sum(slices) <= sum(nodes):
        used = [cpu for own in placements for cpu in own.cpus]
        assert len(used) == len(set(used))
