"""Logs where each leg is sent, and why."""

from baton.log import note
from baton.router.dispatcher import Observer
from baton.router.handoff import Relay
from baton.router.worker_state import Leg


class Journal(Observer):
    def began(self, relay: Relay, leg: Leg) -> None:
        note(
            "leg_routed",
            relay.request,
            worker=leg.member.info.id,
            sequence=leg.id.sequence,
            epoch=leg.id.epoch,
            stage=leg.stage,
            cause=leg.reason.cause,
            reason=leg.reason.text,
        )
