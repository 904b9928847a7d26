"""`--log-requests` in a worker: logs when a leg or a loan of a prefix arrives, and when it ends."""

from baton.log import note
from baton.protocol import messages as m
from baton.protocol.sequence import LegId
from baton.protocol.workers import WorkerSpec


class RequestLogger:
    def __init__(self, spec: WorkerSpec) -> None:
        self._worker = spec.id
        self._enabled = spec.log_requests
        self._open: dict[LegId, tuple[str, str]] = {}  # "leg" or "loan", and its request

    def received(self, command: m.Command) -> None:
        if not self._enabled:
            return
        match command:
            case m.Reserve() | m.Run():
                self._open[command.leg] = "leg", command.sequence.request
                name = type(command).__name__.lower()
                self._note(command.leg, "received", command=name, tokens=command.sequence.length)
            case m.Lend():
                self._open[command.leg] = "loan", command.request
                self._note(command.leg, "received", tokens=len(command.tokens))
            case m.Encode():
                self._open[command.leg] = "leg", command.request
                self._note(command.leg, "received", command="encode", tokens=command.rows)
            case m.Cancel():
                self._end(command.leg, "cancelled")
            case _:
                pass

    def sent(self, report: m.Report) -> None:
        if not self._enabled:
            return
        match report:
            case m.Token() if report.finish:
                self._end(report.leg, report.finish)
            case m.Released() | m.Refused() | m.Dropped():
                self._end(report.leg, type(report).__name__.lower())
            case _:
                pass

    def drop_frontend(self, frontend: str) -> None:
        for leg in [leg for leg in self._open if leg.frontend == frontend]:
            self._end(leg, "dropped")

    def _end(self, leg: LegId, outcome: str) -> None:
        if leg in self._open:
            self._note(leg, "ended", outcome=outcome)
            del self._open[leg]

    def _note(self, leg: LegId, what: str, **details: object) -> None:
        kind, request = self._open[leg]
        place = {"worker": self._worker, "sequence": leg.sequence, "epoch": leg.epoch}
        note(f"{kind}_{what}", request, **place, **details)
