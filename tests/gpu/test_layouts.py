"""Models with several page tables, heads of two shapes, or recurrent state, and their pages."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.testing import assert_close

from baton.backends.batch import Chunk, SampleRequest, flatten
from baton.backends.sharding import check_size
from baton.backends.torch import graphs, kv_cache
from baton.backends.torch.rank import Rank
from baton.backends.torch.runner import ModelRunner
from baton.backends.torch.warmup import trial_batches, trial_pages
from baton.errors import SetupError
from baton.models.config import read_config
from baton.protocol.page_layout import page_layout
from baton.protocol.sequence import Sampling
from baton.protocol.workers import Limits
from baton.worker.load import network_builder
from tests.models.slices import CPU, on_ranks
from tests.support.hybrid_models import QWEN3_5_MOE, write_hybrid
from tests.support.models import chunk_pages, load, pages_needed
from tests.support.plain_ops import exact_logits
from tests.support.steps import step_logits
from tests.support.windowed_models import GEMMA4, write_windowed

TOKENS = np.random.default_rng(0).integers(100, size=90).tolist()
each_model = pytest.mark.parametrize("name", ["Qwen3.5", "Gemma 4"])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    small = {"vocab_size": 100, "vocab_size_per_layer_input": 100, "max_position_embeddings": 128}
    fewer = {"num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 2}
    gemma = {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "sliding_window": 20}
    gemma["layer_types"] = ["sliding_attention", "full_attention", "full_attention"]
    return {
        "Qwen3.5": write_hybrid(tmp_path_factory.mktemp("qwen"), QWEN3_5_MOE | small | fewer),
        "Gemma 4": write_windowed(tmp_path_factory.mktemp("gemma"), GEMMA4 | small | fewer | gemma),
    }


class Runner(ModelRunner):
    """Has room for three sequences, in a pool of NaN."""

    def __init__(self, folder, rank, kv_type="bfloat16"):
        self.config = replace(read_config(folder), kv_type=kv_type)
        super().__init__(self.config, rank, network_builder(folder, self.config)(rank))
        self.each = pages_needed(self.config, len(TOKENS))
        self.allocate(3 * self.each)
        self.kv_cache.memory.fill_(-1)

    def chunk(self, sequence, start, stop):
        pages = chunk_pages(self.config, start, stop, sequence * self.each)
        return Chunk(TOKENS[start:stop], start, pages)

    def drafted(self, sequence, start, stop, spare):
        """All rows but the first are drafts. The states before them go to pages from `spare` on."""
        chunk, count = self.chunk(sequence, start, stop), page_layout(self.config).state_pages
        at = len(chunk.pages) - count
        chunk.pages[at:at] = range(spare, spare + count * (stop - start - 1))
        sample = SampleRequest(Sampling(1, 100), start + 1, drafts=chunk.tokens[1:])
        return replace(chunk, sample=sample)

    def logits(self, *chunks, wanted=None):
        wanted = wanted or [len(chunk.tokens) for chunk in chunks]
        return self.compute(flatten(chunks, self.config, wanted))[1][: sum(wanted)].clone()


def assert_near(found, expected, share=0.03):
    """A median, since rounding sends a few tokens to other experts."""
    found, expected = (torch.as_tensor(each).cpu().float() for each in (found, expected))
    assert found.isfinite().all()
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).median() < share


@each_model
@pytest.mark.triton
def test_the_kernels_have_the_same_bits_in_any_step_and_on_a_slice(device, folders, name):
    alone = Runner(folders[name], Rank(device))
    expected = alone.logits(alone.chunk(0, 0, 3))
    assert_near(expected, exact_logits(folders[name], TOKENS[:3]), 0.06)

    def in_pieces(rank):
        runner = Runner(folders[name], rank)
        first = runner.logits(runner.chunk(1, 0, 2), wanted=[1])
        step = flatten([runner.chunk(1, 2, 3)], runner.config, [1])
        runner._graphs._capture = None  # the ranks are threads, which wait for each other
        return torch.cat([first, runner.compute(step)[1]])

    assert torch.equal(on_ranks(2, device, in_pieces), expected[1:])


@each_model
def test_chunks_and_padded_decodes_give_the_logits_of_one_pass(device, folders, caplog, name):
    runner = Runner(folders[name], Rank(device))
    expected = runner.logits(runner.chunk(0, 0, 90))
    runner.kv_cache.memory.fill_(-1)
    steps = [[(0, 0, 2), (1, 0, 1)], [(0, 2, 62), (1, 1, 83), (2, 0, 1)]]
    steps += [[(0, 62 + n, 63 + n), (1, 83 + n, 84 + n), (2, 1 + n, 2 + n)] for n in range(3)]
    for pieces in steps:
        found = runner.logits(*(runner.chunk(*piece) for piece in pieces))
        rows = [row for _, start, stop in pieces for row in range(start, stop)]
        assert_close(found, expected[rows], rtol=0, atol=0 if device.type == "cuda" else 0.05)
    assert runner.logits(runner.chunk(2, 4, 9), wanted=[0]).shape == (0, 100)
    assert_near(runner.logits(runner.chunk(2, 9, 70), wanted=[3]), expected[67:70])
    assert not caplog.records


@each_model
@pytest.mark.parametrize("ranks", [1, 2])
def test_drafts_are_padded_decodes_and_a_sequence_goes_on_after_any(device, folders, name, ranks):
    def steps(rank):
        runner = Runner(folders[name], rank)
        count, spare = page_layout(runner.config).state_pages, 3 * runner.each
        runner.allocate(spare + 3 * count)
        runner.kv_cache.memory.fill_(-1)
        if runner._graphs and ranks > 1:
            runner._graphs._capture = None  # the ranks are threads, which wait for each other
        expected = runner.logits(runner.chunk(2, 0, 66))
        runner.logits(runner.chunk(0, 0, 62), runner.chunk(1, 0, 9))
        chunks = runner.drafted(0, 62, 66, spare), runner.chunk(1, 9, 10)
        assert graphs.is_decode(flatten(chunks, runner.config, [4, 1]))
        found = [runner.logits(*chunks)]
        for accepted in range(3):
            after, first = runner.chunk(0, 63 + accepted, 64 + accepted), spare + accepted * count
            at = len(after.pages) - 2 * count
            after.pages[at : at + count] = range(first, first + count)
            found.append(runner.logits(after))
        return torch.cat(found), expected[
            [62, 63, 64, 65, 9, 63, 64, 65]
        ] if not rank.number else None

    found, expected = on_ranks(ranks, device, steps)
    assert_close(found, expected, rtol=0, atol=0 if device.type == "cuda" else 0.05)


def test_state_may_be_written_to_other_pages_than_it_is_read_from(device, folders):
    runner = Runner(folders["Qwen3.5"], Rank(device))
    runner.logits(runner.chunk(0, 0, 40))
    count, step = page_layout(runner.config).state_pages, runner.chunk(0, 40, 41)
    others = list(range(runner.each, runner.each + count))
    apart = runner.logits(replace(step, pages=step.pages[:-count] + others))
    assert torch.equal(runner.logits(step), apart)
    state = runner.kv_cache.memory
    assert torch.equal(state[others], state[step.pages[-count:]])


@each_model
@pytest.mark.parametrize("kv_type", ["bfloat16", "int8"])
def test_pages_are_sent_alike_by_any_slice_before_and_after_they_are_used(
    monkeypatch, folders, name, kv_type
):
    monkeypatch.setattr(kv_cache, "_CONVERTED_BYTES", 1)
    holder = Runner(folders[name], Rank(CPU), kv_type)
    holder.logits(holder.chunk(0, 0, 70))
    pages = sorted(set(holder.chunk(0, 70, 71).pages))
    sent = holder.kv_cache.read_pages(pages)
    expected = holder.logits(holder.chunk(0, 70, 90))

    def take(rank):
        runner = Runner(folders[name], rank, kv_type)
        cache, own = runner.kv_cache, [page + runner.each for page in pages]
        cache.write_pages(own, None if rank.number else sent)
        unused = cache.read_pages(own)
        copies = [(page, page + runner.each) for page in own]
        step = replace(runner.chunk(2, 70, 71), copies=copies)
        cache.prepare(flatten([step], runner.config, [1]))
        converted = cache.read_pages([target for _, target in copies])
        return unused, converted, runner.logits(runner.chunk(1, 70, 90))

    results = [on_ranks(count, CPU, take) for count in (1, 2)]
    for unused, converted, logits in results:
        assert torch.equal(unused, sent)
        assert torch.equal(converted, sent)
        assert_near(logits, expected, 0.01)


@each_model
@pytest.mark.parametrize("kv_type", ["bfloat16", "int8"])
def test_a_sequence_goes_from_torch_to_native_and_back(device, folders, tmp_path, name, kv_type):
    """It changes hands within a page, and at an odd token, which shares its word with the next."""
    runner = Runner(folders[name], Rank(device), kv_type)
    native, cache = load(folders[name], tmp_path, kv_type=kv_type), runner.kv_cache
    expected = runner.logits(runner.chunk(2, 0, 90))
    runner.logits(runner.chunk(0, 0, 41))
    pages = runner.chunk(0, 41, 42).pages
    native._pool.view(np.uint8)[pages] = cache.read_pages(pages).cpu().numpy()
    found = step_logits(native, [runner.chunk(0, 41, 71)], [30])[:, :100]
    assert_near(found, expected[41:71], 0.05)
    pages = runner.chunk(0, 71, 72).pages
    data = torch.from_numpy(native._pool.view(np.uint8)[pages]).to(device)
    cache.write_pages([page + runner.each for page in pages], data)
    assert_near(runner.logits(runner.chunk(1, 71, 90)), expected[71:], 0.05)


@each_model
def test_a_picture_has_the_positions_and_sees_the_rows_that_it_does_natively(
    device, folders, tmp_path, name
):
    runner, native = Runner(folders[name], Rank(device)), load(folders[name], tmp_path)
    runner._config = config = replace(runner.config, bidirectional_media=True)
    inputs = flatten([runner.chunk(0, 0, 30)], config, [25])
    text = runner.compute(inputs)[1]
    if config.rope.axes:
        places = np.random.default_rng(0).integers(100, size=(3, 30))
        inputs = replace(inputs, grids=[(0, places.tobytes())])
    else:
        inputs = replace(inputs, bidirectional=[(5, 25)])
    found = runner.compute(inputs)[1]
    assert_near(found, native.logits(inputs)[:, :100], 0.05)
    assert (found - text).norm() > 0.15 * text.norm()


@each_model
def test_trial_steps_fit_their_pool(folders, name):
    runner = Runner(folders[name], Rank(CPU))
    runner.allocate(trial_pages(runner.config, 40))
    runner.kv_cache.memory.fill_(-1)
    for batch in trial_batches(runner.config, Limits(0, 40, 3)):
        assert runner.compute(batch.inputs)[1].isfinite().all()


def test_a_slice_must_divide_the_recurrent_layers_key_heads(folders):
    config = replace(read_config(folders["Qwen3.5"]), heads=4)
    with pytest.raises(SetupError, match=r"slice of 4 .* 2 key heads .* these sizes do: 1, 2$"):
        check_size(config, 4)
