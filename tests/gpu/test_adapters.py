"""LoRA adapters, in plain torch and in Triton."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from baton.backends.batch import Chunk, LogprobsRequest, flatten
from baton.backends.ops import Lora, Weight
from baton.backends.torch import kernels, ops, reference
from baton.backends.torch import runner as runners
from baton.backends.torch.adapters import Adapters, SentLora
from baton.backends.torch.ops import TorchOps
from baton.backends.torch.rank import Rank
from baton.backends.torch.runner import ModelRunner
from baton.backends.torch.step import lay_out
from baton.backends.torch.weights import Shards
from baton.errors import SetupError
from baton.models.arch.llama import Llama
from baton.models.rotary import frequencies_by_rope
from tests.gpu.cases import META, load_adapter, load_backend, normal, random_loras
from tests.models.slices import on_ranks
from tests.support.models import write_model
from tests.support.plain_ops import PlainOps
from tests.support.quantized import FORMATS, RandomCheckpoint
from tests.support.steps import ONE_TABLE, run_step

TOKENS = [3, 99, 41, 0]
CONFIG = Llama(100, 64, 128, 1, 8, 2, head_dim=16, attention_bias=True).model_config()
FORWARD = partial(Llama.forward, CONFIG)
# By slot: of different ranks, and for different weights.
ADAPTERS = {
    0: random_loras(FORWARD, 4, ("v_proj", "up_proj")),
    2: random_loras(FORWARD, 20, ("proj", "lm_head")),
}
# Formats by a part of a matrix's name. GPTQ's inputs are reordered, and Q8_0's cannot join it.
STORAGE = {"plain": {}, "packed": {"k_proj": "Q8_0", "up_proj": "Q8_0", "proj": "GPTQ"}}


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.cuda)


def checkpoint_of(storage):
    formats = STORAGE[storage].items()
    checkpoint = RandomCheckpoint(lambda n: next((FORMATS[f] for p, f in formats if p in n), None))
    Runner(checkpoint, Rank(META), {})  # so that the ranks' threads find the tensors drawn
    return checkpoint


class Runner(ModelRunner):
    def __init__(self, checkpoint, rank, adapters=ADAPTERS):
        network = TorchOps(CONFIG, FORWARD, frequencies_by_rope(CONFIG), checkpoint, rank)
        super().__init__(CONFIG, rank, network)
        self.allocate(4)
        if rank.count > 1:
            self._graphs._capture = None  # the ranks are threads, which wait for each other
        for slot, loras in adapters.items():
            load_adapter(self, slot, loras)

    def logits(self, *pieces):
        """A piece is a slot, a start, a stop, and how many rows it wants. A slot has its page."""
        chunks = [Chunk(TOKENS[a:b], a, [slot + 1], adapter=slot) for slot, a, b, _ in pieces]
        wanted = [piece[3] for piece in pieces]
        return self.compute(flatten(chunks, CONFIG, wanted))[1][: sum(wanted)].clone()


def assert_near(found, checkpoint, loras, rows=slice(None)):
    tensors = {name: checkpoint.read(name, 0, None) for name in checkpoint.tensors}
    expected = FORWARD(PlainOps(CONFIG, TOKENS, tensors, adapter=loras))[rows]
    errors = np.linalg.norm(found.cpu().numpy() - expected, axis=1)
    assert (errors < 0.04 * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.triton
@pytest.mark.parametrize(
    ("inputs", "widths", "parts"),
    [(1100, (130, 7), 0), (72, (40,), 8), on_gpu(14336, (4096,), 8), on_gpu(4096, (4096, 1024), 0)],
)
def test_the_kernels_add_each_rows_own_change_whatever_its_company(device, inputs, widths, parts):
    weights = [Weight(f"w{number}", (width, inputs)) for number, width in enumerate(widths)]
    adapters = Adapters(weights, Shards(None, rank := Rank(device), 1, "none"), rank)
    for slot, (size, names) in enumerate([(3, ("w0",)), (33, ("w",))]):
        loras = random_loras(lambda ops: ops.linear(None, *weights), size, names)
        adapters.put(slot, adapters.upload({n: SentLora.of(each) for n, each in loras.items()}))
    slots = [0] * 9 + [-1, 1] + [0] * 9 + [1]
    x = normal(device, len(slots), inputs)
    before = normal(device, *[parts] * bool(parts), len(slots), sum(widths), seed=1)

    def added(chosen, rows):
        chunks = [Chunk([0], 0, [0], adapter=slot) for slot in slots[rows]]
        groups = lay_out(flatten(chunks, ONE_TABLE, [1] * len(chunks)), ONE_TABLE)["adapted"]
        out = before[..., rows, :].clone(memory_format=torch.contiguous_format)
        groups = torch.tensor(groups, dtype=torch.int32, device=device)
        chosen.add_lora(out, x[rows].clone(), adapters.of(tuple(weights)), groups)
        return out

    found = added(kernels, slice(None))
    assert_close(found, added(reference, slice(None)), atol=0.02, rtol=0.01)
    assert (found != before).any(-1).view(-1, len(slots)).all(0).tolist() == [s >= 0 for s in slots]
    assert torch.equal(found[..., 9, :], before[..., 9, :])
    assert torch.equal(added(kernels, slice(19, 21)), found[..., 19:, :])


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_a_mixed_batch_gets_what_numpy_gives_each_sequence(device, storage, ranks):
    """The last layer has fewer rows than the others, and the decodes are padded."""
    checkpoint, slots = checkpoint_of(storage), [2, -1, 0]

    def steps(rank):
        runner = Runner(checkpoint, rank)
        prompts = runner.logits(*((slot, 0, 3, 2) for slot in slots))
        return prompts, runner.logits(*((slot, 3, 4, 1) for slot in slots))

    prompts, decodes = on_ranks(ranks, device, steps)
    for slot, *found in zip(slots, prompts.chunk(3), decodes.chunk(3), strict=True):
        assert_near(torch.cat(found), checkpoint, ADAPTERS.get(slot), slice(1, 4))
    assert (decodes[[0, 2]] - decodes[1]).norm(dim=1).min() > 0.2 * decodes[1].norm()


@pytest.mark.triton
@pytest.mark.parametrize(("storage", "ranks"), [("packed", 2), on_gpu("plain", 8)])
def test_the_same_bits_alone_mixed_decoded_and_on_a_slice(device, monkeypatch, storage, ranks):
    """Two rows take the path of a long prompt. With no adapter, the bits are a plain server's."""
    monkeypatch.setattr(ops, "_FEW_ROWS", 1)
    checkpoint = checkpoint_of(storage)
    plain = Runner(checkpoint, Rank(device), {}).logits((-1, 0, 2, 2))
    runner = Runner(checkpoint, Rank(device))
    alone = runner.logits((2, 0, 2, 2))
    assert_near(alone, checkpoint, ADAPTERS[2], slice(2))
    assert torch.equal(
        runner.logits((2, 1, 2, 1), (-1, 0, 1, 1)), torch.cat([alone[1:], plain[:1]])
    )
    pieces = (0, 0, 1, 0), (-1, 0, 2, 1), (2, 0, 2, 1)
    sliced = on_ranks(ranks, device, lambda rank: Runner(checkpoint, rank).logits(*pieces))
    assert torch.equal(sliced, torch.cat([plain[1:], alone[1:]]))


def test_replayed_decodes_follow_a_slot_that_is_filled_again(device, caplog):
    """The last adapter has a higher rank and more weights than any that a graph has seen."""
    runner = Runner(checkpoint := checkpoint_of("plain"), Rank(device), {})
    for loras in (ADAPTERS[0], random_loras(FORWARD, 9, ("v_proj",)), ADAPTERS[2]):
        load_adapter(runner, 0, loras)
        found = [runner.logits((0, n, n + 1, 1)) for n in range(len(TOKENS))]
        assert_near(torch.cat(found), checkpoint, loras)
    assert not caplog.records


def test_an_adapter_that_does_not_fit_is_refused_and_changes_nothing(device, monkeypatch, tmp_path):
    backend = load_backend(write_model(tmp_path), device.type)
    forward = partial(Llama.forward, backend.fingerprint.config)
    small, large = (random_loras(forward, size, ("proj",)) for size in (8, 64))

    def scores(slot):
        score = LogprobsRequest(TOKENS[1:], 0, 100)
        return run_step(backend, [Chunk(TOKENS[:3], 0, [0], logprobs=score, adapter=slot)])

    backend.load_adapter(0, small)
    expected = scores(0)
    assert expected != scores(-1)
    adapters, limits = backend._runner.adapters, backend._spec.limits
    room = adapters.bytes_with(1, {}) * 2
    room += (limits.step_tokens + limits.decode_rows) * adapters.row_bytes()
    monkeypatch.setattr(runners, "room_for_adapters", lambda *_: room)
    for slot in (1, 1, 0):
        backend.load_adapter(slot, small)
    name, (a, b, _) = next(iter(small.items()))
    for slot, loras, message in [
        (2, small, "no room for the adapter .* --gpu-memory-utilization"),
        (0, large, "no room for the adapter"),
        (0, {name: Lora(a[:, 1:], b, 1.0)}, f"do not have the shape of {name}"),
        (0, {"model.norm.weight": small[name]}, "cannot apply an adapter to model.norm.weight"),
    ]:
        with pytest.raises(SetupError, match=message):
            backend.load_adapter(slot, loras)
    assert scores(0) == expected
