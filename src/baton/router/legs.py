"""Opens and closes one sequence's legs, sends their commands, and keeps the workers' counts."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from baton.protocol.messages import Cancel, Command, Directive
from baton.protocol.sequence import LegId
from baton.router.worker_state import Leg, Reason, Stage, WorkerState


class Send(NamedTuple):
    """Send this command to this worker."""

    worker_id: str
    command: Command | Directive


class Outbox(Protocol):
    def append(self, action: Send, /) -> None: ...


@dataclass
class Legs:
    frontend: str
    sequence: int
    actions: Outbox
    epoch: int = 0  # of the last leg that was opened

    def open(
        self, worker: WorkerState, stage: Stage, reason: Reason, length: int, now: float
    ) -> Leg:
        self.epoch += 1
        name = LegId(self.frontend, self.sequence, self.epoch)
        worker.open(leg := Leg(name, worker, stage, reason, now, length))
        return leg

    def send(self, leg: Leg, command: Command) -> None:
        leg.worker.commands += 1
        self.actions.append(Send(leg.worker.info.id, command))

    def close(self, leg: Leg, now: float) -> None:
        """Ends a leg without telling its worker, which knows already."""
        if leg.closed is None:
            leg.closed = now
            leg.worker.close(leg)

    def cancel(self, leg: Leg | None, now: float) -> None:
        if leg:
            self.close(leg, now)
            leg.worker.leases.discard(leg)
            self.send(leg, Cancel(leg.id))
