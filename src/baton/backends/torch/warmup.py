"""The steps that a GPU worker runs before it serves.

They compile every kernel, so that no request waits for the compiler. They also take as much memory
as any real step, so the KV pool can have the rest.
"""

from collections.abc import Iterator

from baton.backends.batch import (
    Batch,
    Chunk,
    LogprobsRequest,
    PoolRequest,
    SampleRequest,
    make_batch,
)
from baton.backends.torch.graphs import bucket_of
from baton.backends.torch.sampling import trial_samplings
from baton.protocol.model import ModelConfig
from baton.protocol.page_layout import page_layout
from baton.protocol.pages import pages_for
from baton.protocol.workers import Limits

# A step scores at most 256 rows of prompts, and a product has its largest tile above that many.
_SCORED_ROWS = 257


def trial_pages(config: ModelConfig, prompt: int) -> int:
    """The pool that a trial step needs for a prompt of up to that many tokens."""
    return len(set(_pages(config, min(prompt, config.max_positions))))


def trial_batches(config: ModelConfig, limits: Limits) -> Iterator[Batch]:
    """The largest comes first, so that the others reuse its memory."""
    if not config.causal:
        most = max(limits.step_tokens, config.max_positions)  # a text is never cut into chunks
        sizes = (min(most, 1 << power) for power in range(_SCORED_ROWS.bit_length() + 1))
        yield from (_texts(config, tokens) for tokens in (most, *sizes))
        return
    tokens, slots = min(limits.step_tokens, config.max_positions), limits.max_num_seqs
    yield trial_batch(config, tokens, slots)
    for power in range(1, min(tokens, _SCORED_ROWS).bit_length() + 1):
        yield trial_batch(config, min(tokens, 1 << power), 0)
    most = limits.decode_rows  # a drafted row has a stream's shapes
    for rows in sorted({bucket_of(streams + 1) for streams in range(most)}, reverse=True):
        yield trial_batch(config, 0, min(rows, most))


def trial_batch(config: ModelConfig, prompt: int, streams: int) -> Batch:
    """A batch of one prompt and some streams, which uses every feature of sampling."""
    samplings, pages = trial_samplings(config.vocab), _pages(config, prompt)
    chunks = []
    for number in range(streams):
        draw = SampleRequest(samplings[number % len(samplings)], 1, 1, [0])
        chunks.append(Chunk([0], 0, _pages(config, 1), draw if config.generates else None))
    if prompt and config.generates:
        score = LogprobsRequest([0] * min(prompt, _SCORED_ROWS), 1, config.vocab)
        chunks.append(Chunk([0] * prompt, 0, pages, logprobs=score))
    elif prompt:
        chunks.append(Chunk([0] * prompt, 0, pages, pool=PoolRequest("sum", prompt, b"")))
    return make_batch(chunks, config)


def _texts(config: ModelConfig, tokens: int) -> Batch:
    """So many tokens for a model that is not causal, in texts that are as long as can be."""
    longest = config.max_positions
    sizes = [min(longest, tokens - start) for start in range(0, tokens, longest)]
    chunks = [Chunk([0] * size, 0, [], pool=PoolRequest("sum", size, b"")) for size in sizes]
    return make_batch(chunks, config)


def _pages(config: ModelConfig, tokens: int) -> list[int]:
    """All sequences share pages. They write the same KV there, and none reads any state."""
    layout = page_layout(config)
    tables, state = len(layout.tables), list(range(layout.state_pages))
    pages = [len(state) + n * tables + t for t in range(tables) for n in range(pages_for(tokens))]
    return pages + state + state
