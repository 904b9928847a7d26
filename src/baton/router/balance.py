"""Chooses which decoding sequences move, and where.

A sequence leaves a worker that is draining or no longer decodes, one that is about to run out of
pages, and one with many more streams than another. For the last two it needs a worker with room to
spare and must have stayed a while, so that none bounces back and forth.
"""

from collections.abc import Collection, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from baton.protocol.model import PAGE_TOKENS
from baton.protocol.workers import CROWDED_PAGES
from baton.router.handoff import Phase, Relay
from baton.router.worker_state import Leg, Member, Reason

# How long a sequence stays where it has moved to, unless it has to leave.
SETTLE_SECONDS = 2.0
# A move copies a whole context, which is not worth it unless steps are this much slower.
_SLOWER = 1.5
_BY_RANK = attrgetter("rank")


class Move(NamedTuple):
    relay: Relay
    to: Member
    reason: Reason


def moves(
    members: Collection[Member], relays: Iterable[Relay], now: float, *, evenly: bool
) -> Iterator[Move]:
    """Each is to be started before the next is asked for.

    With `evenly`, as when a worker has joined, streams are shared to within one. Otherwise only
    large differences are worth a move.
    """
    staying = [member for member in members if not member.draining and member.can("reserve")]
    decoders = [member for member in staying if member.role != "prefill"]
    streams = {member: len(member.streams) for member in members}
    movable: list[tuple[Relay, Leg]] = []
    for relay in relays:
        if (leg := relay.holder) and leg.stage != "prefill":
            if relay.phase is Phase.MOVING:
                streams[leg.member] -= 1
            elif leg.tokens and relay.can_leave(leg.member):
                movable.append((relay, leg))

    for relay, leg in reversed(movable):  # the newest have the fewest pages, and the longest to go
        source, name = leg.member, leg.member.info.id
        to: Member | None = None
        if source.draining:
            reason = Reason("drain", f"{name} is draining")
            to = _least_loaded(decoders, relay) or _least_loaded(staying, relay)
        elif source.role == "prefill":
            reason = Reason("role", f"{name} is a prefill worker, and a decode worker is ready")
            to = _least_loaded(decoders, relay)
        elif not source.can("stream_pages"):
            continue  # all of its context would be computed again
        elif leg.crowded:
            reason = Reason("memory", f"{name} was running out of pages")
            to = _least_loaded(
                [m for m in decoders if m is not source and _has_room(m, leg)], relay
            )
        elif evenly or now - leg.opened > SETTLE_SECONDS:
            fewest = min(decoders, key=streams.__getitem__, default=source)
            margin = 2 if evenly else max(3, streams[source] // 2)
            pays = evenly or source.decode_seconds > _SLOWER * fewest.decode_seconds
            if streams[source] - streams[fewest] >= margin and pays and _has_room(fewest, leg):
                text = f"{name} had {streams[source]} streams, and this one {streams[fewest]}"
                reason, to = Reason("balance", text), _least_loaded([fewest], relay)
        if to:
            streams[source], streams[to] = streams[source] - 1, streams[to] + 1
            yield Move(relay, to, reason)


def _least_loaded(members: list[Member], relay: Relay) -> Member | None:
    return min((m for m in members if m.fits(relay.kv_tokens)), key=_BY_RANK, default=None)


def _has_room(member: Member, leg: Leg) -> bool:
    """With twice the spare pages at which it would call itself crowded."""
    needed = sum(each.length + each.tokens + PAGE_TOKENS for each in (leg, *member.legs))
    spare = 2 * CROWDED_PAGES * PAGE_TOKENS * (len(member.streams) + 1)
    return member.fits(needed + spare) and len(member.legs) < member.info.limits.max_num_seqs
