"""torch's sums depend on how many threads share them, so here none is shared."""

import torch


def work_alone() -> None:
    """Keeps torch, OpenMP and MKL from giving the calling thread any helpers."""
    # The counts belong to a thread, and torch sets them on its first use there. Asking is such a
    # use, so it cannot come later and undo this.
    if torch.get_num_threads() != 1:
        torch.set_num_threads(1)
