"""Shares a bounded resource, such as memory for media, so that nobody can take all of it.

A user may hold a fraction of what the other users leave free. A request may hold the same fraction
of what its user's other requests leave of that. So there is always room for a smaller newcomer.
"""

from collections import Counter

_FRACTION = 3 / 4


class Quota:
    def __init__(self, size: int) -> None:
        self.size = size
        self.by_user: Counter[str] = Counter()

    @property
    def most_for_a_request(self) -> int:
        """The most that a request can hold, when there is no other request."""
        return int(self.size * _FRACTION * _FRACTION)


class Reservation:
    """What one request holds of a quota."""

    def __init__(self, quota: Quota, user: str) -> None:
        self.amount = 0
        self._quota, self._user = quota, user

    def grow(self, more: int) -> bool:
        """Reserves `more`. If there is no room, it changes nothing and returns False."""
        held = self._quota.by_user
        for_user = _FRACTION * (self._quota.size - (held.total() - held[self._user]))
        for_request = _FRACTION * (for_user - (held[self._user] - self.amount))
        if self.amount + more > for_request:
            return False
        self.amount += more
        held[self._user] += more
        return True

    def release(self) -> None:
        self._quota.by_user -= Counter({self._user: self.amount})
        self.amount = 0
