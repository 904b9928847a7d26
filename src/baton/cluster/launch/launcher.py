"""What starts a worker, and what it gives back. Both are used from the frontend's event loop."""

from typing import Protocol

from baton.protocol.workers import WorkerSpec


class Handle(Protocol):
    """`end` and `kill` return at once, and do nothing to a worker that has ended."""

    @property
    def pid(self) -> int: ...

    async def wait(self) -> str:
        """Returns how the worker ended, once it has. It may be cancelled, and called again."""

    def end(self) -> None:
        """Asks it to stop."""

    def kill(self) -> None:
        """Makes `wait` return soon, whatever the worker is doing."""


class Launcher(Protocol):
    @property
    def is_local(self) -> bool:
        """Whether its workers use this host's cores and memory, as their specs say."""

    async def reserve(self, slices: list[int]) -> None:
        """Holds room for a worker of each size, or raises a SetupError and holds none."""

    async def start(self, spec: WorkerSpec) -> Handle:
        """Does not wait for the model to load."""

    async def close(self) -> None:
        """Once its workers have ended."""
