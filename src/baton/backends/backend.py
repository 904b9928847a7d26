"""What a worker asks of a back end."""

from collections.abc import Sequence
from typing import Protocol

from baton.backends.batch import Chunk, Masks, StepOutput
from baton.protocol.model import Fingerprint
from baton.protocol.workers import Placement


class Backend(Protocol):
    @property
    def arithmetic(self) -> str:
        """Its class. Only with --allow-mixed may a cluster have several."""

    @property
    def isa(self) -> str: ...

    @property
    def fingerprint(self) -> Fingerprint: ...

    def run(self, chunks: Sequence[Chunk], masks: Masks = dict) -> list[StepOutput]:
        """One step. Its KV is in its pages when this returns."""

    def arrange(self, placement: Placement) -> None: ...

    def progress(self) -> int:
        """Grows while a step is computing. Any thread may ask."""

    def rest(self) -> None:
        """Lets other workers use its cores, until its next step."""

    def own_share(self) -> float:
        """Of the work since the last call, the share that was not done on borrowed cores."""
