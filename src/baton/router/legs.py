"""Opens and closes one sequence's legs. Each has a new epoch, and is closed once."""

from typing import NamedTuple, Protocol

from baton.protocol.messages import Cancel, Command, Directive
from baton.protocol.sequence import LegId
from baton.router.worker_state import Leg, Reason, Stage, WorkerState


class Send(NamedTuple):
    worker: str
    command: Command | Directive


class Outbox(Protocol):
    def append(self, action: Send, /) -> None: ...


class Legs:
    def __init__(self, frontend: str, sequence: int, actions: Outbox) -> None:
        self._frontend = frontend
        self._sequence = sequence
        self._actions = actions
        self._epoch = 0

    def open(
        self, worker: WorkerState, stage: Stage, reason: Reason, length: int, now: float
    ) -> Leg:
        self._epoch += 1
        name = LegId(self._frontend, self._sequence, self._epoch)
        worker.open(leg := Leg(name, worker, stage, reason, now, length))
        return leg

    def send(self, leg: Leg, command: Command) -> None:
        leg.worker.commands += 1
        self._actions.append(Send(leg.worker.info.id, command))

    def close(self, leg: Leg, now: float) -> None:
        """For a leg whose worker knows that it has ended."""
        if leg.closed is None:
            leg.closed = now
            leg.worker.close(leg)

    def cancel(self, leg: Leg | None, now: float) -> None:
        if leg:
            self.close(leg, now)
            leg.worker.leases.discard(leg)
            self.send(leg, Cancel(leg.id))
