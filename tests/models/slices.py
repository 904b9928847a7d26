"""Runs one step on the torch back end's ranks, as threads of this process."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import torch

from baton.backends.sharding import check_size
from baton.backends.torch.kv_cache import KVCache
from baton.backends.torch.rank import Rank
from baton.models.config import read_config
from baton.worker.load import network_builder
from tests.support.models import chunk_pages, pages_needed
from tests.support.steps import device_step

CPU = torch.device("cpu")


class ThreadRank(Rank):
    """Its `group` is a barrier and a list that it shares with the other threads."""

    def gather(self, x):
        barrier, parts = self.group
        parts[self.number] = x.clone()
        barrier.wait(60)
        gathered = list(parts)
        barrier.wait(60)
        return gathered

    def scatter(self, own, parts):
        own.copy_(self.gather(torch.stack(parts) if parts else own)[0][self.number])

    def add_up(self, x):
        return x.copy_(sum(self.gather(x)))

    def all_gather(self, x):
        return torch.cat(self.gather(x))

    def all_to_all(self, x):
        return torch.stack([sent[self.number] for sent in self.gather(x)])


def run_slice(folder, count, tokens, device=CPU):
    """Returns the logits of the tokens, and the first rank's network."""
    config = read_config(folder)
    return run_ranks(config, network_builder(folder, config), count, tokens, device)


def run_ranks(config, build, count, tokens, device):
    check_size(config, count)
    pages = chunk_pages(config, 0, len(tokens))

    def run(rank):
        network = build(rank)
        step = device_step([(tokens, 0, pages, len(tokens))], rank.device, config)
        cache = KVCache(config, rank, pages_needed(config, len(tokens)), rank.dtype)
        cache.memory.fill_(-1)  # NaN
        with torch.inference_mode():
            return network.forward(step, cache)[1], network

    return on_ranks(count, device, run)


def on_ranks(count, device, run):
    """Calls `run` with each rank, and returns the first one's result."""
    group = Barrier(count), [None] * count
    ranks = [ThreadRank(device, number, count, group) for number in range(count)]
    with ThreadPoolExecutor(count) as threads:
        return next(threads.map(run, ranks))
