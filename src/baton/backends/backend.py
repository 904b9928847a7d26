"""The interface between a worker and the back end that computes its steps."""

from collections.abc import Mapping
from typing import Protocol

from baton.backends.batch import Batch
from baton.backends.ops import Lora
from baton.backends.outputs import PendingStep
from baton.protocol.model import Fingerprint
from baton.protocol.workers import Placement


class Backend(Protocol):
    @property
    def arithmetic(self) -> str:
        """Its arithmetic class. A cluster may have several only with --allow-mixed."""

    @property
    def isa(self) -> str: ...

    @property
    def fingerprint(self) -> Fingerprint: ...

    @property
    def overlaps(self) -> bool:
        """Whether `submit` returns before the step is computed, as on a GPU."""

    def submit(self, batch: Batch) -> PendingStep:
        """Starts a step.

        If the back end `overlaps`, the step before may still be in flight, with its sampling
        started. This one must run after that, and may have negative tokens that refer to it.
        """

    def load_adapter(self, slot: int, weights: Mapping[str, Lora]) -> None:
        """Replaces the adapter in a slot. `weights` are by `Weight.name`.

        Call it on the thread that submits steps, for a slot that no step in flight uses.
        """

    def arrange(self, placement: Placement) -> None:
        """Changes its threads, and the idle cores that it may borrow."""

    def progress(self) -> int:
        """A counter that grows while a step is computing. Any thread may read it."""

    def rest(self) -> None:
        """Lets other workers use its cores until its next step."""

    def own_share(self) -> float:
        """The share of the work since the last call that was done on its own cores."""
