"""Decode steps from a fixed buffer, and what a CUDA graph needs of them."""

import json
from functools import partial

import pytest
import torch
import triton
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from baton.backends.batch import Chunk, flatten
from baton.backends.torch import graphs
from baton.backends.torch.rank import Rank
from baton.backends.torch.runner import ModelRunner
from baton.backends.torch.step import to_device
from baton.models.arch.llama import Llama
from baton.models.config import forward_of, read_config
from baton.protocol.page_layout import page_layout
from baton.worker.load import network_builder
from tests.gpu.cases import (
    EVERY_OPERATION,
    META,
    every_operation,
    llama_8b_layers,
    load_adapter,
    meta_runner,
    mixed_layouts,
    random_loras,
    text_step,
)
from tests.support.hybrid_models import QWEN3_5_MOE
from tests.support.windowed_models import GEMMA4


def test_a_bucket_wastes_under_half_of_its_rows_and_there_are_few():
    assert all(rows <= graphs.bucket_of(rows) < 2 * rows for rows in range(1, 1025))
    assert len({graphs.bucket_of(rows) for rows in range(1, 257)}) == 14


class Recorder(TorchDispatchMode):
    """Lists the work that a forward pass gives the device, with all that a graph would freeze."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.work = []
        monkeypatch.setattr(triton.JITFunction, "run", lambda *a, **k: self.record(*a, **k))

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        self.record(function, arguments, options, result)
        return result

    def record(self, *arguments, **options):
        for value in tree_leaves([arguments, options]):
            if isinstance(value, torch.Tensor):
                assert value.device == META, "a tensor is on the host"
                value = value.shape, value.stride(), value.storage_offset(), value.dtype
            self.work.append(value)


@pytest.mark.parametrize(
    ("model", "kernels"),
    [
        ([llama_8b_layers(2)], 20),
        ([llama_8b_layers(2), mixed_layouts], 22),
        ([replace(EVERY_OPERATION, max_positions=131072), lambda _: None, every_operation], 29),
        (QWEN3_5_MOE, 95),
        (GEMMA4, 150),
    ],
    ids=["Llama", "packed", "experts", "Qwen3.5", "Gemma 4"],
)
def test_a_captured_step_reads_no_value_on_the_host_and_has_one_shape(
    monkeypatch, tmp_path, model, kernels
):
    """A meta tensor has no values, so a sync or a shape that depends on them raises."""
    if isinstance(model, dict):
        (tmp_path / "config.json").write_text(json.dumps(model))
        config = replace(read_config(tmp_path), max_positions=131072, bidirectional_media=True)
        model = config, lambda _: None, forward_of(config)
    recorder, runner = Recorder(monkeypatch), meta_runner(*model)
    runner.compute(text_step([(2, 2)], model[0]))  # which loads the weights
    found = []
    lengths = [1, 2, 3, 4, 5], [100_000, 257, 9, 9, 9, 9, 5000, 64]
    steps = [text_step([(1, length) for length in each], model[0]) for each in lengths]
    drafted = text_step([(1, 9), (5, 258)], model[0])
    drafted.chunks[1], drafted.drafts[1] = (253, 5, 5, False), 4
    drafted.pages.extend([0] * 4 * page_layout(model[0]).state_pages)
    for inputs in [*steps, drafted]:
        assert graphs.is_decode(inputs)
        # A new buffer each time, so that nothing is the same merely because it was kept.
        runner.allocate(8)
        step = runner._graphs.load(inputs)
        recorder.work = []
        with recorder:
            runner._graphs.run(step)
        found.append(recorder.work)
    assert found[0] == found[1] == found[2]
    assert sum(isinstance(each, triton.JITFunction) for each in found[0]) == kernels
    with pytest.raises(RuntimeError, match="meta"):
        step.tokens[0].item()


def test_adapters_have_graphs_of_their_own_which_outlast_a_load_that_fits_them(monkeypatch):
    config = llama_8b_layers(1)
    recorder, runner = Recorder(monkeypatch), meta_runner(config)
    loras = partial(random_loras, partial(Llama.forward, config))

    @torch.inference_mode()
    def work(*slots):
        inputs = replace(text_step([(1, 9)] * 4), adapters=list(slots))
        runner.compute(inputs)  # as a GPU does before it captures
        step, recorder.work = runner._graphs.load(inputs), []
        with recorder:
            runner._graphs.run(step)
        return recorder.work.copy()

    plain = work()
    load_adapter(runner, 3, loras(20, ("proj",)))
    first = work(3, -1, -1, 3)
    launches = [sum(isinstance(each, triton.JITFunction) for each in w) for w in (plain, first)]
    assert launches[1] - launches[0] == 2 * 4 + 1  # two for each product, and the activation
    load_adapter(runner, 0, loras(4, ("v_proj",)))
    assert len(runner._graphs._replays) == 2
    assert work(0, 0, 0, -1) == first
    for slot, rank, name in (4, 4, "proj"), (0, 33, "proj"), (0, 4, "lm_head"):
        load_adapter(runner, slot, loras(rank, (name,)))
        assert len(runner._graphs._replays) == 1
        assert work(slot, -1, -1, slot) != first
    assert work() == plain


def decode_steps(device, model, spoil=None):
    """Yields the logits of padded decode steps, and of the same steps laid out afresh."""
    config, rank = read_config(model), Rank(device)
    runner = ModelRunner(config, rank, network_builder(model, config)(rank))
    runner.allocate(8)
    if spoil:
        spoil(runner)
    for position, streams in enumerate([7, 5, 8, 3, 3, 1, 1]):
        chunks = [Chunk([10 * n + position], position, [n]) for n in range(min(streams, 7))]
        inputs = flatten(chunks, config, [1] * len(chunks))
        if position == 0:
            runner.kv_cache.memory.zero_()
        found = runner.compute(inputs)[1][: len(chunks)].clone()
        assert not runner.kv_cache.memory[7].any(), "padding has written to a page"
        with torch.inference_mode():
            step = to_device(inputs, config, device)
            yield found, runner.network.forward(step, runner.kv_cache)[1]


def check(steps, device):
    tolerance = 0 if device.type == "cuda" else 1e-2  # on a CPU, sums follow the batch
    for found, expected in steps:
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def test_padded_steps_give_the_logits_of_plain_ones(device, model, caplog):
    check(decode_steps(device, model), device)
    assert not caplog.records


def test_a_failed_capture_is_logged_once_and_the_steps_go_on(device, model, caplog):
    def spoil(runner):
        capture = runner._graphs._capture

        def waiting_for_the_device(work):
            if capture is None:
                raise RuntimeError("operation not permitted when stream is capturing")
            return capture(lambda: work()[1].sum().item())

        runner._graphs._capture = waiting_for_the_device

    check(decode_steps(device, model, spoil), device)
    [record] = caplog.records
    assert "could not be captured" in record.message
    assert "stream is capturing" in record.message
