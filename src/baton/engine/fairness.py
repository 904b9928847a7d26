"""How one worker is shared between users, and then between each user's requests.

- Users take turns at having their prompts computed first in a step.
- One user's prompts are ordered by priority: the tokens computed here when the prompt arrived, plus
  a multiple of its length. So a short prompt overtakes a long one, but only for a while. The
  prompts of a request line up behind one another, so a thousand short ones count as one long one.
- A worker has `max_num_seqs` slots. When slots or pages run out, whoever has the most slots gives
  one up to whoever has at least two fewer.
"""

import bisect
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter

from baton.engine.state import RequestKey, SequenceState
from baton.protocol.workers import OVERTAKING, Limits

# A request with no more than this share of the slots and pages is never preempted for its user's
# other requests. Otherwise a few choices would run one after another on a busy worker.
_MODEST_SHARE = 1 / 8
_PRIORITY = attrgetter("priority")


class WaitingQueue:
    """The sequences that hold no pages, in the order in which they are to be admitted."""

    def __init__(self) -> None:
        self.clock = 0  # tokens computed here so far
        # By user, and then in order of priority. None is empty.
        self._queues: dict[str, deque[SequenceState]] = {}
        self._led_at: dict[str, int] = {}  # when each user's prompts last went first
        self._last_priorities: dict[RequestKey, float] = {}
        self._seq_counts = Counter[RequestKey]()  # waiting or not

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def __iter__(self) -> Iterator[SequenceState]:
        return chain.from_iterable(sorted(self._queues.values(), key=lambda q: self.rank(q[0])))

    def first(self) -> SequenceState:
        return min((queue[0] for queue in self._queues.values()), key=self.rank)

    def rank(self, seq: SequenceState) -> tuple[int, float]:
        """The lowest goes first, whether it is waiting or has begun."""
        return self._led_at.get(seq.user, -1), seq.priority

    def led(self, seq: SequenceState) -> None:
        """The sequence's prompt went first in this step, so its user goes last in the next."""
        self._led_at[seq.user] = self.clock

    def add(self, seq: SequenceState, tokens: int) -> None:
        """Takes a new sequence, which has `tokens` to compute."""
        key = seq.request_key
        seq.priority = max(self.clock, self._last_priorities.get(key, 0)) + OVERTAKING * tokens
        self._last_priorities[key] = seq.priority
        self._seq_counts[key] += 1
        bisect.insort(self._queues.setdefault(seq.user, deque()), seq, key=_PRIORITY)

    def put_first(self, seq: SequenceState) -> None:
        """Puts a preempted sequence ahead of its user's other sequences."""
        if queue := self._queues.setdefault(seq.user, deque()):
            seq.priority = min(seq.priority, queue[0].priority)
        queue.appendleft(seq)

    def remove(self, seq: SequenceState) -> None:
        self._queues[seq.user].remove(seq)
        if not self._queues[seq.user]:
            del self._queues[seq.user]

    def ended(self, seq: SequenceState) -> None:
        key = seq.request_key
        self._seq_counts[key] -= 1
        if not self._seq_counts[key]:
            del self._seq_counts[key], self._last_priorities[key]


class SlotShares:
    """Who holds a worker's slots at one moment. It chooses whom to preempt."""

    def __init__(self, seqs: Iterable[SequenceState], limits: Limits) -> None:
        """Other things being equal, the last of `seqs` is preempted first."""
        self._limits = limits
        self._order = {seq: index for index, seq in enumerate(seqs)}
        self._counts = Counter(seq.user for seq in self._order)
        self._requests: dict[str, dict[RequestKey, list[SequenceState]]] = {}
        for seq in self._order:
            self._requests.setdefault(seq.user, {}).setdefault(seq.request_key, []).append(seq)
        self._largest = {user: self._find_largest(user) for user in self._requests}

    def victim(self) -> SequenceState:
        """The newest sequence of the largest request of the user who has the most slots."""
        user = max(self._largest, key=lambda u: (self._counts[u], self._size(self._largest[u])))
        return self._largest[user][-1]

    def victim_for(self, newcomer: SequenceState) -> SequenceState | None:
        """The sequence that should give its slot up for `newcomer`, if any should."""
        if len(self._largest) > (newcomer.user in self._largest):
            seq = self.victim()
            if self._counts[seq.user] >= self._counts[newcomer.user] + 2:
                return seq
        largest = self._largest.get(newcomer.user, [])
        own = self._requests.get(newcomer.user, {}).get(newcomer.request_key, [])
        is_unfair = len(largest) >= len(own) + 2 and not self._is_modest(largest)
        return largest[-1] if is_unfair else None

    def remove(self, seq: SequenceState) -> None:
        """Takes a result of `victim_for`, whose user always has another sequence."""
        self._counts[seq.user] -= 1
        self._requests[seq.user][seq.request_key].remove(seq)
        self._largest[seq.user] = self._find_largest(seq.user)

    def _find_largest(self, user: str) -> list[SequenceState]:
        return max(filter(None, self._requests[user].values()), key=self._size)

    def _size(self, seqs: list[SequenceState]) -> tuple[int, int]:
        return len(seqs), self._order[seqs[-1]]

    def _is_modest(self, seqs: list[SequenceState]) -> bool:
        return (
            len(seqs) <= _MODEST_SHARE * self._limits.max_num_seqs
            and sum(seq.pages for seq in seqs) <= _MODEST_SHARE * self._limits.pages
        )
