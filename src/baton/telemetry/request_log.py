"""Logs where each leg is sent, and why."""

from baton.log import note
from baton.router.dispatcher import Observer
from baton.router.handoff import RoutedSequence
from baton.router.worker_state import Leg


class LegLogger(Observer):
    def began(self, seq: RoutedSequence, leg: Leg) -> None:
        note(
            "leg_routed",
            seq.request,
            worker=leg.worker.info.id,
            sequence=leg.id.sequence,
            epoch=leg.id.epoch,
            stage=leg.stage,
            cause=leg.reason.cause,
            reason=leg.reason.text,
        )
