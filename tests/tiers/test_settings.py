import pytest

from baton.cluster.host import topology
from baton.config.options import read_settings
from baton.controller.plan.baton import BatonPlan
from baton.errors import SetupError
from tests.support.tools import require_module


def host_bytes(tiny, **options):
    settings = read_settings({"model": str(tiny), "kv_tokens": 256} | options)
    plan = BatonPlan(settings, topology.read_topology(topology.allowed_cpus()), None)
    try:
        return plan.needs().host_bytes
    finally:
        plan.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_gb": 5}, "--kv-cache-gb needs --kv-cache-dir"),
        ({"kv_cache_dir": ""}, "--kv-cache-dir may not be empty"),
        ({"kv_cache_dir": "kv", "kv_cache_gb": 1e-7}, "--kv-cache-gb 1e-07 is too small"),
        ({"kv_offloading_size": 1}, "--kv-offloading-size is for --backend torch"),
        ({"kv_offloading_backend": "lmcache"}, "use --kv-cache-dir"),
        ({"kv_cache_dir": "kv", "engine": "vllm"}, "--kv-cache-dir is for Baton's own engine"),
        ({"kv_offloading_size": 1, "engine": "vllm"}, "put it after `--`"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tiny, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SetupError, match=message):
        host_bytes(tiny, **options)


@pytest.mark.slow
def test_the_memory_plan_counts_each_workers_host_tier(tiny, monkeypatch):
    require_module("torch")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch = {"backend": "torch", "workers": 2}
    more = host_bytes(tiny, **torch, kv_offloading_size=0.25) - host_bytes(tiny, **torch)
    assert 0.5 < more / 2**30 < 0.7
    with pytest.raises(SetupError, match="--kv-offloading-size 100000 takes"):
        host_bytes(tiny, **torch, kv_offloading_size=1e5)
