"""Shared memory in which a host's workers mark their busy cores, so that idle ones can be borrowed.

See csrc/board.h.
"""

import contextlib
import os
import sys

import numpy as np

from baton._native import CORE_WORDS, mark_cores
from baton.protocol.workers import Placement


class CoreTable:
    """An anonymous file, which workers open through /proc. Off Linux there is none."""

    def __init__(self, cpus: set[int]) -> None:
        self.path: str | None = None
        if sys.platform == "linux":
            self._fd = os.memfd_create("baton-cores")
            os.ftruncate(self._fd, 8 * CORE_WORDS * (max(cpus) + 1))
            self.path = f"/proc/{os.getpid()}/fd/{self._fd}"

    def close(self) -> None:
        if self.path:
            os.close(self._fd)
            self.path = None


class CoreMark:
    """Marks a worker's cores as busy with work outside the kernels. A mark expires after 2 s."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self._words = None
        if placement.board:
            with contextlib.suppress(OSError):  # without the table, no cores are borrowed
                self._words = np.memmap(placement.board, np.uint64, "r+").reshape(-1, CORE_WORDS)

    def set(self, busy: bool) -> None:
        if self._words is not None:
            mark_cores(self._words, self.placement.cpus[: self.placement.threads], busy)
