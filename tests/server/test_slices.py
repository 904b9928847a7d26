"""Slices, from the flags to the specs that a launcher is given."""

import asyncio
import contextlib
import sys

import pytest

from baton.cluster.host.devices import Devices
from baton.cluster.host.topology import Topology
from baton.config.options import read_settings
from baton.config.settings import Settings
from baton.controller.controller import Controller
from baton.controller.plan import backends
from baton.controller.plan.plan import LaunchPlan
from baton.errors import RequestError, SetupError
from tests.support.models import write_model


def test_slices_give_the_pools_their_sizes():
    settings = Settings("m", engine="vllm", prefill_slices="2, 1", decode_slices="2x2", decode=3)
    assert settings.roles == ["prefill"] * 2 + ["decode"] * 3
    assert (settings.slices("prefill"), settings.slices("decode")) == ((2, 1), (4, 4, 4))
    assert Settings("m", decode_slices="1,1").roles == ["decode"] * 2


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        *(({"decode_slices": bad}, "such as 2,2") for bad in ("", "0", "2,", "2x", "-1", "99x99")),
        ({"prefill_slices": "1,1", "prefill": 3}, "lists 2 workers, but --prefill is 3"),
    ],
)
def test_bad_slices_are_refused(given, cause):
    with pytest.raises(SetupError, match=cause):
        Settings("m", **given)


class Lingering:
    """A worker that exits only when the test says so."""

    pid = 0

    def __init__(self, spec):
        self.spec, self.exited = spec, asyncio.Event()

    async def wait(self):
        await self.exited.wait()
        return "it exited"

    def end(self):
        pass

    kill = end


class Host:
    is_local = True

    def __init__(self):
        self.workers = []

    async def reserve(self, slices):
        pass

    async def start(self, spec):
        self.workers.append(Lingering(spec))
        return self.workers[-1]

    async def close(self):
        pass

    async def exit(self, number):
        self.workers[number].exited.set()
        await settle()

    @property
    def slices(self):
        return ["".join(worker.spec.placement.devices) for worker in self.workers]


async def settle():
    for _ in range(50):
        await asyncio.sleep(0)


@pytest.fixture
def serving(tiny, monkeypatch):
    @contextlib.asynccontextmanager
    async def serve(devices, **given):
        host = Host()
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(devices))
        monkeypatch.setattr(Controller, "_choose_launcher", lambda _: host)
        if not any("backend" in name for name in given):
            given |= {"engine": "vllm", "vllm_command": sys.executable}
        plan = LaunchPlan(read_settings({"model": tiny, **given}))
        plan.host.topology = Topology({0: list(range(6))})
        controller = Controller(plan)
        try:
            await controller.start()
            await settle()
            yield controller, host
        finally:
            for worker in host.workers:
                worker.exited.set()
            await controller.close()

    return serve


async def test_too_few_devices_are_an_error_at_the_start(serving):
    with pytest.raises(SetupError, match=r"need 4 cuda device\(s\), and 3 of the 3 here \(5,6,7\)"):
        async with serving("567", prefill_slices="2", decode_slices="2"):
            pass


async def test_a_replacement_keeps_its_devices(serving):
    async with serving("4567", prefill_slices="1", decode_slices="2") as (controller, host):
        controller.membership._lifecycles["worker-1"].ready.set_result(None)
        await host.exit(1)
        assert host.slices == ["4", "67", "67"]
        assert [worker.spec.ranks for worker in host.workers] == [1, 2, 2]


async def test_scaling_takes_free_devices_and_not_those_of_a_draining_worker(serving):
    async with serving("012345", prefill_slices="1,1", decode_slices="2") as (controller, host):
        await controller.scale({"decode": 2})
        assert host.slices == ["0", "1", "23", "45"]
        await controller.scale({"decode": 1})
        with pytest.raises(RequestError, match=r"need 1 cuda device\(s\), and 0 of the 6") as error:
            await controller.scale(
                {"prefill": 3, "decode": 0}
            )  # a slice of 2 cannot fill that place
        assert error.value.status == 409
        assert controller.pools.sizes == {"prefill": 2, "decode": 1}
        await host.exit(2)
        await controller.scale({"prefill": 3})
        assert host.slices[4:] == ["2"]


async def test_a_successor_waits_for_devices_only_if_none_are_free(serving):
    async with serving("012", workers=2) as (controller, host):
        for worker in ("worker-0", "worker-1"):
            controller.pools.leaving(worker, for_good=False)
        await settle()
        await controller.scale({"both": 2})  # the one that waits counts
        assert host.slices == ["0", "1", "2"]
        await host.exit(1)
        assert host.slices == ["0", "1", "2", "1"]

        controller.pools.leaving("worker-2", for_good=False)
        await settle()
        await controller.scale({"both": 1})
        await host.exit(2)
        assert len(host.workers) == 4
        assert controller.pools.sizes == {"both": 1}


async def test_servers_on_a_cpu_keep_their_cores_and_lend_none(serving):
    async with serving("", prefill_slices="1", decode_slices="2") as (controller, _):
        await controller.scale({"prefill": 2})
        placements = [child.spec.placement for child in controller.supervisor.children]
        assert [each.cpus for each in placements] == [(0, 1), (2, 3, 4, 5), (0,)]
        assert not any(each.board or each.borrowed or each.devices for each in placements)


@pytest.mark.parametrize(
    ("devices", "given", "cause"),
    [
        ("", {"prefill_slices": "2"}, "needs --backend torch or --engine vllm"),
        ("", {"backend": "torch", "decode_slices": "3"}, "these sizes do: 1, 2, 4"),
        ("", {"backend": "torch", "decode_slices": "2", "launcher": "thread"}, "are processes"),
        ("", {"prefill": 1, "decode": 1, "prefill_backend": "torch"}, "give --allow-mixed"),
        ("", {"backend": "torch", "engine": "vllm"}, "--backend is for Baton's own engine"),
        ("", {"backend": "cuda"}, "--backend takes native, torch, not 'cuda'"),
        ("", {"backend": "torch", "gpu_memory_utilization": 1.5}, "utilization: .* <= 1"),
        ("0", {"backend": "torch", "launcher": "thread"}, "cannot give a worker its own GPU"),
        ("0", {"backend": "torch", "decode_slices": "2"}, "ranks of a slice cannot share"),
        ("0", {"backend": "torch", "workers": 2, "workers_per_gpu": 1}, "1 of the 1 here"),
        ("0", {"engine": "vllm", "workers_per_gpu": 2}, "is for Baton's own engine"),
        ("0", {"launcher": "ray", "workers_per_gpu": 2}, "Ray, which assigns whole GPUs"),
        ("5,6,7", {"backend": "torch", "decode_slices": "4"}, "need 4 cuda.*sizes that fit.*1, 2$"),
    ],
)
def test_what_a_back_end_cannot_do_is_refused(tiny, monkeypatch, devices, given, cause):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", devices)
    with pytest.raises(SetupError, match=cause):
        LaunchPlan(read_settings({"model": tiny, **given}))


def test_a_model_that_transformers_computes_is_not_quantized(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert LaunchPlan(Settings(str(tiny), backend="torch", quantization="int4")).limits.pages
    folder = write_model(tmp_path, tokenizer=tiny, hidden_act="gelu")
    with pytest.raises(SetupError, match=r"int4 is for Baton's own .* computes LlamaForCausalLM"):
        LaunchPlan(Settings(str(folder), backend="torch", quantization="int4"))


@pytest.mark.parametrize(
    ("devices", "activation", "given", "speculates"),
    [
        ("", "silu", {"backend": "native"}, True),
        ("", "silu", {"backend": "native", "speculate": False}, False),
        ("", "silu", {}, False),
        ("", "silu", {"speculate": True}, True),
        ("0", "silu", {}, True),
        ("0", "gelu", {}, False),  # transformers computes it
    ],
)
async def test_by_default_only_workers_that_keep_their_bits_speculate(
    serving, tiny, tmp_path, devices, activation, given, speculates
):
    model = write_model(tmp_path, tokenizer=tiny, hidden_act=activation)
    async with serving(devices, model=model, **{"backend": "torch"} | given) as (_, host):
        assert [worker.spec.limits.speculate for worker in host.workers] == [speculates]


def test_other_accelerators_are_left_to_vllm(tiny, monkeypatch):
    monkeypatch.setattr(backends, "find_devices", lambda _: Devices("rocm", ("0",)))
    with pytest.raises(SetupError, match="the devices here are rocm; use --engine vllm"):
        LaunchPlan(Settings(str(tiny), backend="torch"))


def test_torch_on_a_cpu_needs_memory_for_each_rank(tiny, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("baton.cluster.host.topology.free_memory", lambda: 2 << 30)
    assert LaunchPlan(Settings(str(tiny), backend="torch", decode_slices="2")).limits.pages
    with pytest.raises(SetupError, match="of memory is free, which is too little"):
        LaunchPlan(Settings(str(tiny), backend="torch", decode_slices="4"))


def test_a_gpu_that_is_not_asked_for_is_mentioned_and_not_used(tiny, monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert not LaunchPlan(Settings(str(tiny))).engine.devices.names
    assert "found 2 cuda device(s), but this runs on the CPU; " in caplog.text
    assert "give --backend torch" in caplog.text


@pytest.mark.parametrize("given", [{}, {"backend": "native"}, {"launcher": "thread"}])
def test_a_gpu_by_default_gives_way_to_flags(tiny, monkeypatch, given):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(backends, "GPU_BY_DEFAULT", True)
    assert LaunchPlan(Settings(str(tiny), **given)).engine.uses_devices("both") == (not given)


async def test_workers_share_a_gpu_if_there_are_too_few(serving, caplog):
    async with serving("5", backend="torch", prefill=1, decode=1) as (controller, host):
        assert "up to 2 workers share each GPU (5)" in caplog.text
        with pytest.raises(RequestError, match=r"0 free place\(s\) at 2 workers each"):
            await controller.scale({"decode": 2})
        controller.pools.leaving("worker-1", for_good=False)
        await settle()
        assert host.slices == ["5", "5"]  # the draining worker still has its part of the memory
        await host.exit(1)
        assert host.slices == ["5", "5", "5"]
        assert {worker.spec.placement.workers_per_device for worker in host.workers} == {2}


async def test_places_on_a_gpu_can_be_kept_for_later_workers(serving):
    async with serving("01", backend="torch", workers_per_gpu=2) as (controller, host):
        await controller.scale({"both": 3})
        controller.pools.leaving("worker-0", for_good=False)
        await settle()
        assert host.slices == ["0", "1", "0", "1"]
        assert {worker.spec.placement.workers_per_device for worker in host.workers} == {2}


async def test_torch_workers_get_their_own_gpus_and_size_their_own_pools(serving):
    given = {"prefill_slices": "1", "decode_slices": "2", "gpu_memory_utilization": 0.5}
    async with serving("34567", backend="torch", max_model_len=64, **given) as (controller, host):
        await controller.scale({"prefill": 2})
        assert host.slices == ["3", "56", "4"]
        for spec in (worker.spec for worker in host.workers):
            assert (spec.placement.platform, spec.placement.cpus) == ("cuda", ())
            assert (spec.gpu_memory_utilization, spec.exact_pages) == (0.5, False)
            assert (spec.limits.step_tokens, spec.limits.pages) == (2048, 256 * 3)
        listed = [(each.backend, each.ranks, each.devices) for each in await controller.workers()]
        assert listed[1] == ("torch", 2, ("5", "6"))
        with pytest.raises(RequestError, match=r"need 2 cuda device\(s\), and 1 of the 5"):
            await controller.scale({"decode": 2})


async def test_pools_that_are_mixed_keep_their_own_back_ends(serving):
    given = {"prefill": 1, "decode": 2, "allow_mixed": True, "kv_tokens": 640}
    async with serving("78", prefill_backend="torch", **given) as (controller, host):
        await controller.scale(
            {"prefill": 2, "decode": 1}
        )  # a native worker cannot fill that place
        specs = [worker.spec for worker in host.workers]
        assert host.slices == ["7", "", "", "8"]
        assert [spec.backend for spec in specs] == ["torch", "native", "native", "torch"]
        assert [spec.limits.step_tokens for spec in specs] == [2048, 256, 256, 2048]
        assert [spec.placement.cpus for spec in specs[1:3]] == [(0, 1, 2), (3, 4, 5)]
        assert {(spec.limits.pages, spec.exact_pages) for spec in specs} == {(20, True)}


async def test_torch_on_a_cpu_gets_cores_by_rank_and_lends_none(serving):
    async with serving("", backend="torch", prefill_slices="1", decode_slices="2") as (_, host):
        placements = [worker.spec.placement for worker in host.workers]
        assert [each.cpus for each in placements] == [(0, 1), (2, 3, 4, 5)]
        assert not any(each.board or each.borrowed or each.idle for each in placements)
