"""How a model is divided among the ranks of a slice."""

from baton.errors import SetupError
from baton.protocol.model import ModelConfig


def share(size: int, rank: int, ranks: int) -> range:
    """A rank's part of `size` rows, heads or experts."""
    return range(size * rank // ranks, size * (rank + 1) // ranks)


def kv_heads_of(total: int, rank: int, ranks: int) -> range:
    """A rank's KV heads. With fewer heads than ranks, several ranks keep the same head."""
    own = share(total, rank, ranks)
    return own or range(own.start, own.start + 1)


def fitting_sizes(config: ModelConfig) -> list[int]:
    """The numbers of ranks that the model can be divided among."""
    key_heads = config.recurrent.key_heads if config.recurrent else 0
    return [
        size
        for size in range(1, (config.max_ranks or config.heads) + 1)
        if not (config.heads % size or key_heads % size)
        and not any(group.kv_heads % size and size % group.kv_heads for group in config.attention)
    ]


def check_size(config: ModelConfig, ranks: int) -> None:
    if ranks in (sizes := fitting_sizes(config)):
        return
    kv_heads = " or ".join(map(str, sorted({group.kv_heads for group in config.attention})))
    limit = f"the model's {config.heads} heads and {kv_heads} KV heads"
    if config.max_ranks == 1:
        limit = f"{config.transformers_model.partition(':')[0]}, whose layers Baton cannot divide"
    elif ranks > config.max_ranks > 0 and config.max_ranks < config.heads:
        limit = f"the model's {config.max_ranks} experts"
    if config.recurrent and config.recurrent.key_heads % ranks:
        limit = f"the {config.recurrent.key_heads} key heads of the model's recurrent layers"
    raise SetupError(
        f"a slice of {ranks} does not fit {limit}; these sizes do: {', '.join(map(str, sizes))}"
    )
