"""The autoscaler's decisions: takes the workers, the demand and the time, and returns a change.

- Roles change first. A worker is started only if no split of the present ones carries the load.
- A change is made only after it has been wanted for a whole cooldown, and any change restarts every
  cooldown. If a change is soon undone, the cooldown for that kind of change grows.
- Nothing is started or stopped while a worker is starting, unless the count is out of its range.
- A change by anyone else, such as the operator, is not undone for a while.
- The planner starts and stops only the workers that this frontend owns, and the range counts only
  those. It also changes the roles of other workers, unless another frontend uses them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from baton.protocol.workers import Role, Split
from baton.router.scaling.demand import Demand
from baton.router.worker_state import WorkerState

# A pool's load is the number of workers that it needs, divided by the number that it has.
_HIGH_LOAD = 0.9  # above this, a pool asks the other pool for a worker
_MIN_GAIN = 0.85  # it gets one if the higher of the two loads would fall to this share
_TARGET_LOAD = 0.8  # what growing aims for, and the most that a role change leaves to decoders
_LOW_LOAD = 0.6  # the highest load that shrinking may leave
_MAX_BACKOFF = 16
_BACKOFF_SECONDS = 900.0  # how long a cooldown stays longer, beyond the cooldown itself


class Pace(NamedTuple):
    """The autoscaler's timing, in seconds."""

    sample: float = 0.25
    recent: float = 4.0  # demand is averaged over this long, for roles
    lasting: float = 15.0  # and over this long too, for the number of workers
    role: float = 2.0  # this and the next two are the cooldowns
    grow: float = 5.0
    shrink: float = 60.0
    retry: float = 30.0  # the wait after a start or stop that failed
    respect: float = 300.0  # how long a change by anyone else is left alone


class Worker(NamedTuple):
    """A worker that is not draining, as the planner sees it."""

    id: str
    role: Role
    ready: bool = True
    owned: bool = True  # this frontend owns it
    shared: bool = False  # another frontend has work there
    legs: int = 0

    @classmethod
    def of(cls, worker: WorkerState, *, owned: bool) -> "Worker":
        shared = bool(worker.others_streams or worker.others_tokens)
        legs = len(worker.legs) + worker.others_streams
        return cls(worker.info.id, worker.role, True, owned, shared, legs)


class Assign(NamedTuple):
    workers: list[str]
    role: Role
    why: str


class Start(NamedTuple):
    roles: list[Role]
    why: str


class Stop(NamedTuple):
    workers: list[str]
    why: str


Change = Assign | Start | Stop


class _Cooldown:
    """How long one kind of change must be wanted. It grows if such changes are soon undone."""

    def __init__(self, seconds: float) -> None:
        self.wanted_since: float | None = None
        self.last_made = -math.inf
        self._least = self._seconds = seconds
        self._backed_off = -math.inf

    @property
    def is_backed_off(self) -> bool:
        return self._seconds > self._least

    def is_over(self, wanted: bool, now: float) -> bool:
        if not wanted or self.wanted_since is None:
            self.wanted_since = now if wanted else None
        if now - self._backed_off > _BACKOFF_SECONDS + self._seconds:
            self._seconds = self._least
        return self.wanted_since is not None and now - self.wanted_since >= self._seconds

    def undone(self, now: float) -> None:
        if now - self.last_made < 15 * self._least:
            self._seconds = min(4 * self._seconds, _MAX_BACKOFF * self._least)
            self._backed_off = now
        self.last_made = -math.inf


class Planner:
    def __init__(self, least: int, most: int, split: Split, pace: Pace) -> None:
        self._least, self._most, self._split, self._pace = least, most, split, pace
        self._recent = self._lasting = Demand()
        self._sampled: float | None = None
        self._to_prefill, self._to_decode = _Cooldown(pace.role), _Cooldown(pace.role)
        self._growing, self._shrinking = _Cooldown(pace.grow), _Cooldown(pace.shrink)
        # What the planner expects to find next time. Any difference is someone else's change.
        self._roles: dict[str, Role] = {}  # of the ready workers
        self._owned: int | None = None  # how many workers this frontend owns; None if unknown
        self._decoder: Role = "both"  # the role that the operator gives to workers that decode
        self._owes_prefill = False  # the last prefill worker has gone, and should be replaced
        self._role_fixed: dict[str, float] = {}  # until when each worker's role is left alone
        self._may_grow = self._may_shrink = self._may_retry = -math.inf
        self._tries = 0  # attempts to resize since the last one that worked

    def plan(self, workers: Sequence[Worker], demand: Demand, now: float) -> Change | None:
        """Call this every `Pace.sample`. Between calls, make the change or call `refused`."""
        workers = [worker for worker in workers if worker.role != "encode"]
        self._average(demand, now)
        self._notice(workers, now)
        change = self._assign([w for w in workers if w.ready], now) or self._resize(workers, now)
        if change:
            self._restart()
        return change

    def refused(self, now: float) -> None:
        """The last change was not made, or not in full."""
        self._owned = None
        if now >= self._may_retry:
            self._back_off(now)

    def _average(self, demand: Demand, now: float) -> None:
        # After a pause, one sample must not count for the whole of the pause.
        seconds = 0 if self._sampled is None else min(now - self._sampled, 4 * self._pace.sample)
        self._recent = self._recent.towards(demand, -math.expm1(-seconds / self._pace.recent))
        self._lasting = self._lasting.towards(demand, -math.expm1(-seconds / self._pace.lasting))
        self._sampled = now

    def _notice(self, workers: list[Worker], now: float) -> None:
        """Finds the changes that others have made since the last call."""
        until = now + self._pace.respect
        self._role_fixed = {name: end for name, end in self._role_fixed.items() if end > now}
        for worker in workers:
            is_changed = self._roles.get(worker.id, worker.role) != worker.role
            if is_changed or (worker.shared and not worker.owned):
                self._role_fixed[worker.id] = until
            if self._tries and worker.owned and worker.ready and worker.id not in self._roles:
                self._tries, self._may_retry = 0, now + self._pace.lasting  # wait to see its effect
        roles = {worker.id: worker.role for worker in workers if worker.ready}
        if roles != self._roles:
            self._restart()
        owned = sum(worker.owned for worker in workers)
        if self._owned is not None and owned > self._owned:
            self._may_shrink = until
        elif self._owned is not None and owned < self._owned:  # or one has failed to start
            self._may_grow = until
        gone = self._roles.keys() - {worker.id for worker in workers}
        self._owes_prefill |= any(self._roles[name] == "prefill" for name in gone)
        self._roles, self._owned = roles, owned
        present = {worker.role for worker in workers}
        self._owes_prefill &= "prefill" not in present
        if present:
            self._decoder = "both" if "both" in present and "decode" not in present else "decode"

    def _restart(self) -> None:
        for cooldown in (self._to_prefill, self._to_decode, self._growing, self._shrinking):
            cooldown.wanted_since = None

    def _assign(self, ready: list[Worker], now: float) -> Assign | None:
        free = sorted((w for w in ready if w.id not in self._role_fixed), key=lambda w: w.legs)
        prefillers = [worker.id for worker in free if worker.role == "prefill"]
        decoders = [worker.id for worker in free if worker.role != "prefill"]
        present = sum(worker.role == "prefill" for worker in ready)
        choices = range(present - len(prefillers), present + len(decoders) + 1)
        best = self._best_split(self._recent, present, len(ready), choices)
        if self._to_prefill.is_backed_off or self._to_decode.is_backed_off:
            lasting = self._best_split(self._lasting, present, len(ready), choices)
            best = sorted([present, best, lasting])[1]  # change only as far as both averages agree
        more = best - present
        is_due = self._to_prefill.is_over(more > 0, now), self._to_decode.is_over(more < 0, now)
        if not any(is_due):
            return None
        role: Role = "prefill" if more > 0 else self._decoder
        names = (decoders if more > 0 else prefillers)[: abs(more)]
        made, undone = self._to_prefill, self._to_decode
        if more < 0:
            made, undone = undone, made
        made.last_made = now
        undone.undone(now)
        self._roles |= dict.fromkeys(names, role)
        why = f"{self._recent}; {present} prefill and {len(ready) - present} decode"
        return Assign(names, role, why)

    def _best_split(self, demand: Demand, present: int, total: int, choices: range) -> int:
        """How many of the `total` workers should prefill, given that `present` do now."""
        prefill, decode = demand.prefill, demand.decode
        if total < 2 or not (present or self._owes_prefill):
            return present
        if self._split == "never":  # prefill workers get no work
            return choices[0] if prefill + decode > _HIGH_LOAD * (total - present) else present

        def load(count: int) -> float:
            return max(prefill / max(count, 0.5), decode / max(total - count, 0.5))

        # More prefill workers are no use while the streams would miss the gap target.
        if decode > total - present and present > 1:
            most = max(1, total - math.ceil(decode), choices[0])
        else:
            most = max(present, total - max(1, math.ceil(decode / _TARGET_LOAD)))
        allowed = [count for count in choices if 1 <= count <= most]
        best = min(allowed, key=load, default=present)
        pays = load(present) > _HIGH_LOAD and load(best) < _MIN_GAIN * load(present)
        return best if pays or present > most else present

    def _resize(self, workers: list[Worker], now: float) -> Start | Stop | None:
        owned, total = sum(worker.owned for worker in workers), len(workers)
        may_try = now >= self._may_retry
        if not self._least <= owned <= self._most:
            if not may_try:
                return None
            why = f"it keeps {owned}, and --autoscale is {self._least}:{self._most}"
            if owned < self._least:
                return self._start(workers, self._least - owned, why, now)
            return self._stop(workers, owned - self._most, why)
        # A burst is no reason to grow, nor a lull to shrink.
        low = Demand(*map(min, self._recent, self._lasting))
        high = Demand(*map(max, self._recent, self._lasting))
        is_split = self._is_split(workers)
        is_settled = all(worker.ready for worker in workers)
        can_grow = is_settled and may_try and owned < self._most and now >= self._may_grow
        can_shrink = is_settled and owned > self._least and now >= self._may_shrink
        surplus = total - _size(high, _LOW_LOAD, is_split)
        grows = self._growing.is_over(can_grow and self._is_short(low, workers), now)
        shrinks = self._shrinking.is_over(can_shrink and surplus > 0, now)
        if grows:
            short = min(total, _size(low, _TARGET_LOAD, is_split) - total)
            if any(worker.shared for worker in workers):  # their planners will add the rest
                short = math.ceil(short * owned / total)
            self._shrinking.undone(now)
            count = min(short, self._most - owned)
            return self._start(workers, count, f"{low}; it has {total}", now)
        if shrinks:
            self._shrinking.last_made = now
            count = min(surplus, math.ceil(owned / 2), owned - self._least)
            return self._stop(workers, count, f"{high}; it has {total}")
        return None

    def _is_short(self, demand: Demand, workers: list[Worker]) -> bool:
        # A queue that is this far below its lasting average will be gone in a few minutes.
        if self._recent.queued < 0.95 * self._lasting.queued and demand.decode < demand.prefill:
            return False
        is_split = self._is_split(workers)
        if is_split and demand.prefill > max(1, sum(w.role == "prefill" for w in workers)):
            # A decoder gives up its role only if the rest stay below the target load.
            demand = demand._replace(decode=demand.decode / _TARGET_LOAD)
        return _size(demand, 1, is_split) > len(workers)

    def _is_split(self, workers: list[Worker]) -> bool:
        has_prefill = self._owes_prefill or any(worker.role == "prefill" for worker in workers)
        return has_prefill and self._split != "never"

    def _start(self, workers: list[Worker], count: int, why: str, now: float) -> Start:
        roles, is_split = [worker.role for worker in workers], self._is_split(workers)
        for _ in range(count):
            prefill = roles.count("prefill")
            decode = len(roles) - prefill
            is_behind = self._lasting.prefill * decode > self._lasting.decode * prefill
            wanted = is_split and decode and (is_behind or not prefill)
            roles.append("prefill" if wanted else self._decoder)
        self._owned = (self._owned or 0) + count
        self._back_off(now)  # until one of them is ready
        return Start(roles[len(workers) :], why)

    def _stop(self, workers: list[Worker], count: int, why: str) -> Stop:
        staying, names = workers.copy(), []
        for _ in range(count):
            prefill = sum(worker.role == "prefill" for worker in staying)
            decode = len(staying) - prefill
            is_ahead = self._lasting.prefill * (decode - 1) < self._lasting.decode * (prefill - 1)
            from_prefill = decode < 2 or is_ahead or self._split == "never"
            *_, leaver = min(
                ((w.role == "prefill") != from_prefill, w.ready, w.legs, w)
                for w in staying
                if w.owned
            )
            staying.remove(leaver)
            names.append(leaver.id)
        self._owes_prefill = self._is_split(workers) and all(w.role != "prefill" for w in staying)
        self._owned = (self._owned or 0) - count
        return Stop(names, why)

    def _back_off(self, now: float) -> None:
        self._may_retry = now + self._pace.retry * min(2**self._tries, _MAX_BACKOFF)
        self._tries += 1


def _size(demand: Demand, load: float, is_split: bool) -> int:
    """The fewest workers that would have no more than this load."""
    together = max(1, math.ceil((demand.prefill + demand.decode) / load))
    if together == 1 or not is_split:
        return together
    return max(1, math.ceil(demand.prefill / load)) + max(1, math.ceil(demand.decode / load))
