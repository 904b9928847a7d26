"""Keeps torch to one thread, since the bits of its sums depend on the number of threads."""

import torch


def work_alone() -> None:
    """Keeps torch, OpenMP and MKL from using extra threads for the calling thread's work."""
    # Each thread has its own count, which torch sets on first use. Reading the count is such a
    # use, so torch cannot set it later and undo this call.
    if torch.get_num_threads() != 1:
        torch.set_num_threads(1)
