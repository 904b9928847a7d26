"""How one worker is shared between users, and then between each user's requests.

- Users take turns at having their prompts computed first in a step.
- One user's prompts go by their turn: the tokens computed here when the prompt arrived, plus a
  multiple of its length. So a short one overtakes a long one, but only for so long. The prompts of
  one request line up behind one another, so a thousand short ones count as a single long one.
- When seats or pages run out, whoever has the most seats gives one up to whoever has two fewer.
"""

import bisect
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter

from baton.engine.state import RequestKey, Slot
from baton.protocol.workers import OVERTAKING, Limits

# A request with no more than this part of the seats and of the pages is left alone by its user's
# other requests. Otherwise a few choices would run one after another on a busy worker.
_MODEST_SHARE = 1 / 8
_TURN = attrgetter("turn")


class WaitingQueue:
    """The slots that hold no pages, in the order in which they are to be admitted."""

    def __init__(self) -> None:
        self.clock = 0  # tokens computed here so far
        self._queues: dict[str, deque[Slot]] = {}  # by user, and then by turn; none is empty
        self._led_at: dict[str, int] = {}  # when each user's prompts last went first
        self._last_turns: dict[RequestKey, float] = {}
        self._slot_counts = Counter[RequestKey]()  # waiting or not

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def __iter__(self) -> Iterator[Slot]:
        return chain.from_iterable(sorted(self._queues.values(), key=lambda q: self.rank(q[0])))

    def first(self) -> Slot:
        return min((queue[0] for queue in self._queues.values()), key=self.rank)

    def rank(self, slot: Slot) -> tuple[int, float]:
        """The lowest goes first, whether it is waiting or has begun."""
        return self._led_at.get(slot.user, -1), slot.turn

    def led(self, slot: Slot) -> None:
        """The slot's prompt went first in this step, so its user goes last in the next."""
        self._led_at[slot.user] = self.clock

    def add(self, slot: Slot, tokens: int) -> None:
        """Takes a new slot, which has so many tokens to compute."""
        key = slot.request_key
        slot.turn = max(self.clock, self._last_turns.get(key, 0)) + OVERTAKING * tokens
        self._last_turns[key] = slot.turn
        self._slot_counts[key] += 1
        bisect.insort(self._queues.setdefault(slot.user, deque()), slot, key=_TURN)

    def put_first(self, slot: Slot) -> None:
        """Among its user's."""
        if queue := self._queues.setdefault(slot.user, deque()):
            slot.turn = min(slot.turn, queue[0].turn)
        queue.appendleft(slot)

    def remove(self, slot: Slot) -> None:
        self._queues[slot.user].remove(slot)
        if not self._queues[slot.user]:
            del self._queues[slot.user]

    def ended(self, slot: Slot) -> None:
        key = slot.request_key
        self._slot_counts[key] -= 1
        if not self._slot_counts[key]:
            del self._slot_counts[key], self._last_turns[key]


class Seats:
    """Who holds a worker's seats at one moment, to choose who gives one up."""

    def __init__(self, slots: Iterable[Slot], limits: Limits) -> None:
        """Of equals, the last of `slots` goes first."""
        self._limits = limits
        self._order = {slot: index for index, slot in enumerate(slots)}
        self._counts = Counter(slot.user for slot in self._order)
        self._requests: dict[str, dict[RequestKey, list[Slot]]] = {}
        for slot in self._order:
            self._requests.setdefault(slot.user, {}).setdefault(slot.request_key, []).append(slot)
        self._largest = {user: self._find_largest(user) for user in self._requests}

    def most_privileged(self) -> Slot:
        """The newest slot of the largest request of the user who has the most."""
        user = max(self._largest, key=lambda u: (self._counts[u], self._size(self._largest[u])))
        return self._largest[user][-1]

    def owes(self, newcomer: Slot) -> Slot | None:
        """The slot that should give its seat up for `newcomer`, if any should."""
        if len(self._largest) > (newcomer.user in self._largest):
            slot = self.most_privileged()
            if self._counts[slot.user] >= self._counts[newcomer.user] + 2:
                return slot
        largest = self._largest.get(newcomer.user, [])
        own = self._requests.get(newcomer.user, {}).get(newcomer.request_key, [])
        return (
            largest[-1] if len(largest) >= len(own) + 2 and not self._is_modest(largest) else None
        )

    def vacate(self, slot: Slot) -> None:
        """Takes what `owes` gave, whose user always keeps another."""
        self._counts[slot.user] -= 1
        self._requests[slot.user][slot.request_key].remove(slot)
        self._largest[slot.user] = self._find_largest(slot.user)

    def _find_largest(self, user: str) -> list[Slot]:
        return max(filter(None, self._requests[user].values()), key=self._size)

    def _size(self, slots: list[Slot]) -> tuple[int, int]:
        return len(slots), self._order[slots[-1]]

    def _is_modest(self, slots: list[Slot]) -> bool:
        return (
            len(slots) <= _MODEST_SHARE * self._limits.max_num_seqs
            and sum(len(slot.pages) for slot in slots) <= _MODEST_SHARE * self._limits.pages
        )
