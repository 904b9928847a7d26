"""Arguments for the kernels, laid out as the decoder lays them out."""

import torch

from baton.backends.batch import Chunk, flatten
from baton.backends.torch import kernels
from baton.backends.torch.ops import TorchOps
from baton.backends.torch.rank import Rank
from baton.backends.torch.runner import ModelRunner
from baton.models import rotary
from baton.models.arch.llama import Llama
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import pages_for
from tests.support.steps import device_step

META = torch.device("meta")  # its tensors have shapes and no values


def normal(device, *shape, seed=0, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def projected(device, rows, heads, kv_heads, dim, dtype=torch.bfloat16):
    """Queries, keys and values, as one matrix."""
    return normal(device, rows, heads + 2 * kv_heads, dim, dtype=dtype)


def paged(device, sequences, kv_heads, dim):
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
    return *kv.unbind(), device_step(pieces, device)


def text_step(sequences):
    """The input for (rows, length) sequences, which each want their last row."""
    chunks = [Chunk([0] * n, end - n, [0] * pages_for(end)) for n, end in sequences]
    return flatten(chunks, None, [1] * len(chunks))


def llama_8b_layers(layers):
    sizes = 128256, 4096, 14336, layers, 32, 8
    return Llama(*sizes, max_position_embeddings=131072).model_config()


class MetaWeights(dict):
    require = dict.update

    def read(self, name, *_):
        return torch.empty(self[name], device=META)


def meta_runner(config):
    """A GPU's runner with no memory behind it. The caller must keep its kernels from running."""
    rank = Rank(META)
    rank.dtype, rank.kernels = torch.bfloat16, kernels
    model = (
        lambda ops: Llama.forward(config, ops),
        rotary.frequencies(config.rope, config.head_dim),
    )
    runner = ModelRunner(
        config, rank, TorchOps(config, *model, MetaWeights(), rank, MetaWeights.read)
    )
    runner.allocate(1024)
    return runner
