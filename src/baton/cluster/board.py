"""The memory in which a host's workers mark the cores that they are using. See csrc/board.h."""

import os
import sys

from baton._native import CORE_WORDS


class Board:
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
