"""Holds back most of a request that has many sequences, and releases them as others get on.

A prompt's other choices wait for its first, and then run where its KV is. Prompts are released only
as fast as the workers can read them. So a large request keeps every worker busy, but neither fills
their queues nor counts against the wait that is predicted for others.
"""

from collections import deque
from collections.abc import Collection, Iterator

from baton.router.handoff import Phase, Relay
from baton.router.worker_state import Member

# Each worker may be given this many steps' worth of one request's prompts, or two prompts.
_STEPS_AHEAD = 8


class Window:
    def __init__(self, prompts: list[list[Relay]]) -> None:
        """Takes each prompt's choices."""
        self.held = {relay for choices in prompts for relay in choices}
        self._leaders = deque(choices[0] for choices in prompts)
        self._followers = {choices[0]: choices[1:] for choices in prompts if choices[1:]}
        self._ready: deque[tuple[Relay, Relay]] = deque()  # followers, each with its leader
        self._released: set[Relay] = set()  # until they end
        self._reading: set[Relay] = set()  # leaders, until their first token
        self._reading_tokens = 0

    def update(self, relay: Relay) -> None:
        """To be called after any change to one of its sequences."""
        if has_ended := relay.phase is Phase.ENDED:
            self.held.discard(relay)
            self._released.discard(relay)
        if relay in self._reading and (relay.output or has_ended):
            self._reading.remove(relay)
            self._reading_tokens -= relay.prompt_length
        if relay in self._followers and relay.has_settled:
            self._ready += ((follower, relay) for follower in self._followers.pop(relay))

    def release(self, members: Collection[Member]) -> Iterator[tuple[Relay, Relay | None]]:
        """The sequences that may start now, each with the choice whose prefill it shares."""
        limits = [member.info.limits for member in members if member.capacity]
        seats = max(1, sum(_seats(member) for member in members if member.capacity))
        tokens = max(1, _STEPS_AHEAD * sum(each.step_tokens for each in limits))
        while len(self._released) < seats:
            leader: Relay | None = None
            may_read = self._reading_tokens < tokens or len(self._reading) < 2 * len(limits)
            if self._ready:
                relay, leader = self._ready.popleft()
            elif self._leaders and may_read:
                relay = self._leaders.popleft()
            else:
                return
            if relay in self.held:  # or it has been aborted
                self.held.remove(relay)
                self._released.add(relay)
                if leader is None:
                    self._reading.add(relay)
                    self._reading_tokens += relay.prompt_length
                yield relay, leader


def _seats(member: Member) -> int:
    """A worker that admits in order of arrival keeps an eighth of them for other requests."""
    seats = member.info.limits.max_num_seqs
    return seats if member.can("share") else seats - seats // 8
