"""Several controllers on one host: their cores, memory, GPUs, control port and packed weights."""

import asyncio
import contextlib
import os
import random
from functools import partial

import pytest

from baton.cluster.host import topology
from baton.cluster.host.models import Claim, divide_among_models
from baton.cluster.host.topology import Topology
from baton.cluster.launch.launcher import Launcher
from baton.config.options import read_settings
from baton.config.slices import WorkerShape
from baton.controller.controller import Controller
from baton.controller.plan import backends
from baton.controller.plan.plan import plan_models
from baton.errors import RequestError, SetupError
from baton.protocol.page_layout import page_layout
from tests.support.encoder_models import write_encoder
from tests.support.models import write_llama2_tokenizer, write_model

CHAT, SMALL = Claim({0}, 100, streams=True), Claim({0}, 4, streams=False)


@pytest.fixture(scope="module")
def write_chat(tmp_path_factory):
    write_llama2_tokenizer(tokenizer := tmp_path_factory.mktemp("tokenizer"))
    return partial(write_model, tokenizer=tokenizer, vocab_size=1024)


@pytest.fixture(scope="module")
def chat(tmp_path_factory, write_chat):
    return write_chat(tmp_path_factory.mktemp("chat"), max_position_embeddings=1 << 17)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture
def plan(tmp_path):
    def plan(first, *others, **server):
        first, *others = [
            {"served_model_name": f"m{n}"} | (each if isinstance(each, dict) else {"model": each})
            for n, each in enumerate([first, *others])
        ]
        return plan_models(read_settings(first | server | {"cache_dir": tmp_path / "c"}, others))

    return plan


class _NeverReady(Launcher):
    """Its workers only hold what they are given."""

    async def start(self, spec):
        class Handle:
            pid, ended = 0, asyncio.Event()
            wait, end, kill = ended.wait, ended.set, ended.set

        return Handle()


@pytest.fixture
async def start():
    async def start(*plans):
        controllers = list(map(Controller, plans))
        for controller in controllers:
            stack.push_async_callback(controller.close)
            await controller.start()
        return controllers

    async with contextlib.AsyncExitStack() as stack:
        yield start


@pytest.fixture
def no_processes(monkeypatch):
    monkeypatch.setattr(Controller, "_choose_launcher", lambda _: _NeverReady())


def placement(controller):
    [child] = controller.supervisor.children
    return child.spec.placement


@pytest.mark.parametrize(
    ("cores", "claims", "parts"),
    [
        (1, [CHAT, SMALL], [[0], [0]]),
        (2, [CHAT, SMALL, SMALL, SMALL], [[0], [1], [1], [1]]),
        (2, [SMALL, CHAT, CHAT], [[1], [0], [0]]),
        (3, [SMALL, SMALL, CHAT], [[1], [2], [0]]),
        (7, [CHAT, SMALL, SMALL], [[0, 1, 2, 3, 4], [5], [6]]),
    ],
)
def test_a_streaming_model_has_cores_to_itself(cores, claims, parts):
    divided = divide_among_models(Topology({0: list(range(cores))}), claims)
    assert [each.nodes[0] for each in divided] == parts


def test_every_core_goes_to_some_model_and_the_quota_is_kept():
    rng = random.Random(0)
    for _ in range(300):
        cores, quota = list(range(rng.randint(1, 20))), rng.choice([None, 1, 2, 5])
        claims = [
            Claim({0}, rng.randint(1, 10**9), rng.random() < 0.5) for _ in range(rng.randint(2, 6))
        ]
        parts = divide_among_models(Topology({0: cores}, quota), claims)
        distinct = {(tuple(each.nodes[0]), each.quota or 0) for each in parts}
        assert all(own for own, _ in distinct)
        assert sorted(core for own, _ in distinct for core in own) == cores
        assert sum(threads for _, threads in distinct) == min(quota or 0, len(cores))


@pytest.mark.usefixtures("no_processes")
async def test_cores_are_lent_between_models_and_given_back(plan, start, chat, embedder):
    plans = plan(chat, embedder, embedder)
    plans[0].host.topology = Topology({0: [0, 1]})
    first, second, third = controllers = await start(*plans)
    seen = [(p.cpus, p.borrowed, bool(p.board)) for p in map(placement, controllers)]
    assert seen == [((0,), (1,), True), ((1,), (0,), True), ((1,), (0,), True)]
    workers = [(w.id, w.model) for each in controllers for w in await each.workers()]
    assert workers == [("worker-0", "m0"), ("worker-1", "m1"), ("worker-2", "m2")]
    with pytest.raises(RequestError, match="m1 has no KV"):
        await second.scale({"decode": 1})
    await second.close()
    await third.close()
    assert (placement(first).cpus, placement(first).board) == ((0, 1), None)


def test_kv_pools_leave_room_for_the_other_models(plan, chat, embedder, monkeypatch):
    def kv_bytes(each):
        return each.limits.pages * page_layout(each.config).page_bytes

    monkeypatch.setattr(topology, "free_memory", lambda: 1000 << 20)
    [alone] = plan(chat)
    first, second, third = plan(chat, chat, embedder)
    assert kv_bytes(alone) > 300 << 20
    assert 20 << 20 < kv_bytes(first) == kv_bytes(second) < 25 << 20
    assert third.limits.pages == 0
    assert first.with_weights(str(chat)).limits == first.limits
    with pytest.raises(SetupError, match=r"too little for all the models \(m0 0.3 GB, m1 "):
        plan(chat, chat, chat, embedder)


@pytest.mark.parametrize(
    "setting",
    [
        {"prefill": 1},
        {"decode_slices": "2"},
        {"kv_tokens": 64},
        {"kv_cache_dtype": "int8"},
        {"speculate": True},
        {"min_workers": "decode=1"},
        {"lora_modules": "a=b"},
    ],
)
def test_a_model_with_no_kv_refuses_what_cannot_apply(plan, chat, embedder, setting, tmp_path):
    [name] = setting
    with pytest.raises(SetupError, match=f"--{name.replace('_', '-')} cannot apply to {embedder}"):
        plan(chat, {"model": embedder} | setting)
    assert not list(tmp_path.glob("c/snapshots/*/"))


@pytest.mark.usefixtures("no_processes")
async def test_new_weights_fit_beside_only_if_memory_and_ports_allow(
    plan, start, chat, embedder, monkeypatch
):
    [old] = await start(*plan(chat, data_ports="21000-21002"))
    shapes = [WorkerShape("prefill", 1), WorkerShape("decode", 1)]
    new = old.plan.with_weights(str(chat), None, shapes)
    assert (new.fits_beside, new.initial_shapes) == (True, shapes)
    assert not old.plan.with_weights(str(chat), None, shapes + shapes[:1]).fits_beside
    monkeypatch.setattr(topology, "free_memory", lambda: 100 << 20)
    tight = old.plan.with_weights(str(chat))
    assert (tight.fits_beside, tight.limits) == (False, old.plan.limits)
    with pytest.raises(SetupError, match="another kind of model than m0"):
        old.plan.with_weights(str(embedder))


@pytest.mark.usefixtures("no_processes")
async def test_models_share_a_gpu(plan, start, chat, embedder, monkeypatch, tmp_path):
    def report_used(mebibytes):
        (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho 81559, {mebibytes}\n")
        tool.chmod(0o700)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(backends, "require_extra", lambda *_: None)
    monkeypatch.setattr(topology, "free_memory", lambda: 64 << 30)
    on_gpu = [{"model": each, "backend": "torch"} for each in (embedder, chat)]
    assert [each.engine.devices.workers_each for each in plan(on_gpu[1], on_gpu[1])] == [2, 2]

    small, large = await start(*plan(*on_gpu))
    assert placement(small).devices == placement(large).devices == ("5",)
    assert placement(large).workers_per_device == 1
    assert 2 << 30 < placement(large).reserved_bytes < 3 << 30
    with pytest.raises(RequestError, match="0 of the 1 here"):
        await large.scale({"both": 2})
    report_used(70000)
    assert not large.plan.with_weights(str(chat)).fits_beside
    report_used(20000)
    [new] = await start(large.plan.with_weights(str(chat)))
    assert placement(new).devices == ("5",)


async def test_packed_weights_last_as_long_as_their_plan(plan, start, write_chat, tmp_path):
    def packs():
        return set(tmp_path.glob("c/*.weights"))

    [old] = await start(*plan(write_chat(tmp_path / "0"), kv_tokens=256))
    await old.come_up()
    first = packs()
    for step in (1, 2):
        folder = write_chat(tmp_path / str(step), seed=step)
        [new] = await start(old.plan.with_weights(str(folder)))
        await new.come_up()
        assert list(new.membership.ready) == [f"worker-{step}"]
        await old.close()
        assert first < packs()
        assert len(packs()) == 2
        old = new

    # With no worker to map the file, new weights from the same folder would take its place.
    held = packs()
    await old.supervisor.close()
    [new] = await start(old.plan.with_weights(str(write_chat(folder, seed=3))))
    await new.come_up()
    assert held < packs()
    await old.close()
    await new.close()
    assert {path for path in tmp_path.glob("c/*-node*") if path.suffix != ".lock"} == first
    assert len(list(tmp_path.glob("c/*.lock"))) <= 1
