"""Runs one step on the torch back end's ranks, as threads of this process."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import torch

from baton.backends.sharding import check_size
from baton.backends.torch.kv_cache import KVCache
from baton.backends.torch.rank import Rank
from baton.models.config import read_config
from baton.worker.load import network_builder
from tests.support.steps import device_step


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


def run_slice(folder, count, tokens):
    """Returns the logits of up to 96 tokens, and the first rank's network."""
    config, group = read_config(folder), (Barrier(count), [None] * count)
    check_size(config, count)

    def run(number):
        rank = ThreadRank(torch.device("cpu"), number, count, group)
        network = network_builder(folder, config)(rank)
        step = device_step([(tokens, 0, [0, 1, 2], len(tokens))], rank.device)
        with torch.inference_mode():
            return network.forward(step, KVCache(config, rank, 3).kv.float())[1], network

    with ThreadPoolExecutor(count) as threads:
        return next(threads.map(run, range(count)))
