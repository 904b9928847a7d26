"""Runs one step on the torch back end's ranks, as threads of this process."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import torch

from baton.backends.sharding import check_size
from baton.backends.torch.kv_cache import KVCache
from baton.backends.torch.rank import Rank
from baton.models.config import read_config
from baton.protocol.pages import pages_for
from baton.worker.load import network_builder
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
    group = Barrier(count), [None] * count
    check_size(config, count)
    pages = list(range(pages_for(len(tokens))))

    def run(number):
        rank = ThreadRank(device, number, count, group)
        network = build(rank)
        step = device_step([(tokens, 0, pages, len(tokens))], rank.device)
        kv = KVCache(config, rank, len(pages)).kv.to(rank.dtype)
        with torch.inference_mode():
            return network.forward(step, kv)[1], network

    with ThreadPoolExecutor(count) as threads:
        return next(threads.map(run, range(count)))
