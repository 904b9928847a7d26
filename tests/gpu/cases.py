"""Arguments for the kernels, laid out as the decoder lays them out."""

import numpy as np
import torch
from msgspec import msgpack
from msgspec.structs import replace

from baton.backends.batch import Chunk, flatten
from baton.backends.ops import Expert, Lora, Weight, trace_weights
from baton.backends.torch import kernels
from baton.backends.torch.adapters import SentLora
from baton.backends.torch.backend import TorchBackend
from baton.backends.torch.ops import TorchOps
from baton.backends.torch.packed import Packed
from baton.backends.torch.pages import codes_and_scales
from baton.backends.torch.rank import Rank
from baton.backends.torch.runner import LoadAdapter, ModelRunner, RankCommand
from baton.backends.torch.step import to_device
from baton.models.arch.llama import Llama
from baton.models.config import read_config, read_fingerprint
from baton.models.rotary import frequencies_by_rope
from baton.protocol.model import PAGE_TOKENS, AttentionLayers, ModelConfig, Rope
from baton.protocol.page_layout import page_layout
from baton.protocol.pages import pages_for
from baton.protocol.workers import Limits, Placement, WorkerSpec
from baton.worker.load import network_builder
from tests.support.models import chunk_pages, pages_needed
from tests.support.quantized import FORMATS, random_quantized
from tests.support.steps import ONE_TABLE, device_step

META = torch.device("meta")  # its tensors have shapes and no values


def normal(device, *shape, seed=0, dtype=torch.bfloat16):
    if device == META:
        return torch.empty(shape, dtype=dtype, device=META)
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def random_packed(device, name, rows, inputs, columns=None):
    """Some columns of a matrix in that format, and their values."""
    columns, layout = columns or range(inputs), FORMATS[name]
    source = random_quantized(layout, rows, inputs, np.random.default_rng(0))
    matrix = Packed(layout, rows, columns, device)
    matrix.write(0, source)
    return matrix, torch.from_numpy(source.values()[:, columns]).to(device).contiguous()


def projected(device, rows, heads, kv_heads, dim, dtype=torch.bfloat16):
    """Queries, keys and values, as one matrix."""
    return normal(device, rows, heads + 2 * kv_heads, dim, dtype=dtype)


def int8_pages(kv):
    """Pages of about the same values in int8. A token that is NaN has that as its scale."""
    pages = kv.new_empty((*kv.shape[:-1], kv.shape[-1] + 4), dtype=torch.int8)
    codes, scales = codes_and_scales(pages)
    scales.copy_(kv.abs().amax(-1).float() / 127)
    codes.copy_((kv / scales[..., None]).nan_to_num(99).round())
    return pages


def paged(device, sequences, kv_heads, dim, kv_type="bfloat16"):
    """A step of (rows, length) sequences on shuffled pages. What is not their KV is NaN."""
    count = sum(pages_for(length) for _, length in sequences)
    free = (torch.randperm(count, generator=torch.Generator().manual_seed(0)) + 1).tolist()
    kv = normal(device, 2, count + 1, kv_heads, PAGE_TOKENS, dim, seed=1)
    kv[:, 0] = torch.nan
    pieces = []
    for rows, length in sequences:
        pages = [free.pop() for _ in range(pages_for(length))]
        kv[:, pages[-1], :, (length - 1) % PAGE_TOKENS + 1 :] = torch.nan
        pieces.append(([0] * rows, length - rows, pages, 1))
    kv = int8_pages(kv) if kv_type == "int8" else kv
    return *kv.unbind(), device_step(pieces, device)


def windowed_step(device, sequences, window, runs=()):
    """A step of (rows, length) sequences with a full table and a window's, and its pool's size.

    `runs` are bidirectional.
    """
    groups = AttentionLayers((0,)), AttentionLayers((1,), window)
    config = replace(ONE_TABLE, layers=2, cache=groups, bidirectional_media=True)
    each = pages_needed(config, max(length for _, length in sequences))
    chunks = [
        Chunk([0] * rows, end - rows, chunk_pages(config, end - rows, end, number * each))
        for number, (rows, end) in enumerate(sequences)
    ]
    inputs = replace(flatten(chunks, config, [1] * len(chunks)), bidirectional=list(runs))
    return to_device(inputs, config, device), each * len(chunks)


def recurrent_step(device, group, sequences, apart=False, drafts=0):
    """A step of (rows, length) sequences, and a pool whose stripes end within a layer's matrices.

    With `apart`, the state is written to other pages than it is read from. The last `drafts`
    rows of each sequence are drafts, as far as it has more than one.
    """
    attention = AttentionLayers((9,), kv_heads=group.key_heads, head_dim=group.key_dim // 2)
    config = replace(ONE_TABLE, cache=(attention, group))
    layout = page_layout(config)
    count, chunks = layout.state_pages, []
    each, drafted = (2 + drafts) * count, [min(drafts, rows - 1) for rows, _ in sequences]
    for number, (rows, end) in enumerate(sequences):
        own = list(range(number * each, (number + 1) * each))[::-1]
        read, earlier = own[:count], own[2 * count :][: drafted[number] * count]
        pages = [0] * pages_for(end) + read + earlier + (own[count : 2 * count] if apart else read)
        chunks.append(Chunk([0] * rows, end - rows, pages))
    shape = each * len(chunks), group.key_heads, layout.stripe_bytes // 4
    inputs = replace(flatten(chunks, config, [1] * len(chunks)), drafts=drafted)
    step = to_device(inputs, config, device)
    return normal(device, *shape, seed=9, dtype=torch.float32), step


def delta_inputs(device, group, rows, dtype=torch.bfloat16):
    """The projections and the weights that `delta_net` takes."""
    heads = group.value_heads
    channels = 2 * group.key_heads * group.key_dim + heads * group.value_dim
    widths, shapes = (channels, heads, heads), ((channels, group.conv_width), (heads,), (heads,))
    return (
        *(normal(device, rows, width, seed=n, dtype=dtype) for n, width in enumerate(widths)),
        tuple(normal(device, *s, seed=n, dtype=torch.float32) - n for n, s in enumerate(shapes)),
    )


def text_step(sequences, config=ONE_TABLE):
    """The input for (rows, length) sequences, which each want their last row."""
    chunks = [Chunk([0] * n, end - n, chunk_pages(config, end - n, end)) for n, end in sequences]
    return flatten(chunks, config, [1] * len(chunks))


def worker_spec(folder="", platform="cpu", pages=32, **fields):
    placement = Placement(torch.get_num_threads(), platform=platform)
    limits = Limits(pages, 512, 8)
    return WorkerSpec("a", "both", str(folder), "", (), "", None, limits, placement, **fields)


def load_backend(folder, platform, pages=32, kv_type="bfloat16", **fields):
    config = replace(read_config(folder), kv_type=kv_type)
    model = read_fingerprint(folder, config, "none"), network_builder(folder, config)
    return TorchBackend(*model, worker_spec(folder, platform, pages, **fields))


def random_loras(forward, rank, names):
    """For the matrices that have one of `names` in theirs."""
    rng, loras = np.random.default_rng(rank), {}
    for weight in trace_weights(forward):
        if len(weight.shape) == 2 and any(name in weight.name for name in names):
            shapes = (rank, weight.shape[1]), (weight.shape[0], rank)
            a, b = (rng.standard_normal(s, np.float32) * s[1] ** -0.5 for s in shapes)
            loras[weight.name] = Lora(a, b, 0.7)
    return loras


def load_adapter(runner, slot, loras):
    """As a rank other than the first does, from the bytes that it is sent."""
    command = LoadAdapter(slot, {name: SentLora.of(lora) for name, lora in loras.items()})
    received = msgpack.decode(msgpack.encode(command), type=RankCommand)
    assert runner.load_adapter(received, worker_spec())


def llama_8b_layers(layers):
    sizes = 128256, 4096, 14336, layers, 32, 8
    return Llama(*sizes, max_position_embeddings=131072).model_config()


_GROUPS = AttentionLayers((0,), 3, rope=Rope(10.0, amplitude=1.2)), AttentionLayers((1,))
EVERY_OPERATION = ModelConfig(50, 32, 32, 2, 6, 6, 8, 512, 1e-6, Rope(1e4), True, cache=_GROUPS)


def every_operation(ops, biased=False, **options):
    """A forward pass for `EVERY_OPERATION`: a layer like Gemma's, and then one like gpt-oss's."""

    def normed(x, name):
        return ops.rms_norm(x, Weight(name, (32,)), 1e-6)

    def attended(x, layer, **more):
        projections = (Weight(f"{kind}.{layer}", (48, 32), "heads") for kind in "qkv")
        qkv = ops.linear(x, *projections)
        x = ops.attention(qkv, layer, wanted_only=layer == 1, norms=None, **more)
        return ops.linear(x, Weight(f"o.{layer}", (32, 48), "columns"), biases=[bias("o", "whole")])

    def bias(name, split="expert"):
        return Weight(f"{name}.bias", (32,), split)

    def expert(number):
        names = [f"expert.{number}.{kind}" for kind in ("gate", "up", "down")]
        biases = tuple(map(bias, names)) if biased else ()
        return Expert(*(Weight(name, (32, 32), "expert") for name in names), biases)

    table = Weight("table", (50, 32), "vocab")
    x = ops.scale(ops.embed(table), 5.5)
    x = ops.add(x, normed(attended(normed(x, "first"), 0, scale=0.6), "second"))
    gated = ops.glu(x, *(Weight(name, (32, 32), "rows") for name in ("gate", "up")), "gelu")
    x = ops.add(x, ops.linear(gated, Weight("down", (32, 32), "columns")), 0.3)
    seen = attended(normed(x, "third"), 1, sinks=Weight("sinks", (6,), "rows"))
    x = ops.add(ops.keep_wanted(x), seen)
    inputs = normed(x, "fourth")
    scores = ops.scale(ops.linear(inputs, Weight("router", (5, 32))), 0.5)
    x = ops.add(x, ops.experts(inputs, scores, [*map(expert, range(5))], chosen=3, **options), 2.0)
    return ops.scale(ops.linear(ops.take_pooled(x), table), 0.25)


class MetaWeights:
    """A checkpoint with no values. `layout` gives a matrix's layout from its name."""

    def __init__(self, layout):
        self.layout, self._shapes = layout, {}
        self.require = self._shapes.update

    def input_order(self, name):
        return np.arange(self._shapes[name][1], dtype=np.int32)


def meta_runner(config, layout=lambda _: None, forward=None):
    """A GPU's runner with no memory behind it. The caller must keep its kernels from running."""
    rank = Rank(META)
    rank.dtype, rank.kernels = torch.bfloat16, kernels
    model = forward or (lambda ops: Llama.forward(config, ops)), frequencies_by_rope(config)
    network = TorchOps(config, *model, MetaWeights(layout), rank)
    network._shards._read = lambda weight: torch.empty(weight.shape, device=META)
    network._shards._fill = lambda *_: None
    runner = ModelRunner(config, rank, network)
    runner.allocate(1024)
    return runner


def mixed_layouts(name):
    """Each kind of codes, scales and offsets, and neighbours that cannot be fused."""
    kinds = {"v_proj": "FP8", "o_proj": "IQ4_NL", "down": "GPTQ", "embed": "Q6_K", "head": "Q6_K"}
    return FORMATS[next((kind for part, kind in kinds.items() if part in name), "Q4_K")]
