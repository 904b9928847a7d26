"""The interface for starting workers. A launcher and its handles are used on one event loop."""

from abc import ABC, abstractmethod
from typing import Protocol

from baton.protocol.workers import WorkerSpec


class Handle(Protocol):
    """A started process. `end` and `kill` return at once, and do nothing if it has ended."""

    pid: int

    async def wait(self) -> str:
        """Returns how the process ended, once it has. It may be cancelled, and called again."""

    def end(self) -> None:
        """Asks the process to stop."""

    def kill(self) -> None:
        """Makes `wait` return soon, whatever the process is doing."""


class Launcher(ABC):
    # Whether the workers use this host's cores and memory, as their specs say.
    is_local = True

    @abstractmethod
    async def start(self, spec: WorkerSpec) -> Handle:
        """Does not wait for the model to load."""

    async def reserve(self, slices: list[int]) -> None:  # noqa: B027 (optional)
        """Holds room for a worker of each size, or raises a SetupError and holds none."""

    async def close(self) -> None:  # noqa: B027 (optional)
        """Called after all workers have ended."""
