"""A worker's step thread: plans a step, has the back end compute it, and records the result.

It holds the worker's lock while it uses the engine, and never while the back end computes.
"""

import itertools
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from baton.backends.backend import Backend
from baton.backends.batch import make_batch
from baton.backends.outputs import PendingStep, SamplingStep
from baton.engine.costs import StepTimer
from baton.engine.engine import Engine
from baton.engine.scheduler import Plan
from baton.models.pooling_head import Head
from baton.protocol.workers import Placement, Role
from baton.worker.adapters import AdapterLoader
from baton.worker.drafting.drafter import ModelDrafter
from baton.worker.drafting.head import HeadDrafter
from baton.worker.grammar import Masks
from baton.worker.pooling import apply_head

# How often a busy worker sends its status.
_STATUS_SECONDS = 0.1
# How long a step waits, once it has its logits, for the masks of grammars that are usually quick.
_MASK_SECONDS = 0.005
# The most that a step waits for grammars' guesses before it is planned, as a share of its own time.
_GUESS_SHARE = 0.1


class _Step(NamedTuple):
    plan: Plan
    pending: PendingStep
    sampling: SamplingStep


class StepHooks(Protocol):
    """What `StepLoop` needs from its worker."""

    engine: Engine
    placement: Placement  # the latest that was set
    is_stopping: bool

    @property
    def role(self) -> Role: ...
    def act(self) -> None: ...
    def send_status(self) -> None: ...


class StepLoop:
    def __init__(
        self,
        worker: StepHooks,
        backend: Backend,
        work: threading.Condition,
        pin: Callable[[tuple[int, ...]], None],
        *,
        masks: Masks,
        adapters: AdapterLoader,
        drafter: ModelDrafter | None,
        head: Head | None,
    ) -> None:
        """`work` has the worker's lock, and is notified when a step may have something to do."""
        self._worker, self._engine, self._backend = worker, worker.engine, backend
        self._work, self._pin = work, pin
        self._masks, self._adapters, self._drafter, self._head = masks, adapters, drafter, head
        self._placed = worker.placement  # the one that this thread has
        self._reported = 0.0  # when it last sent the worker's status
        self._step: int | None = None  # the number of the latest step, while any is in flight
        self._step_numbers = itertools.count()
        self._timer = StepTimer()

    def progress(self) -> int | None:
        """A number that grows while a step is being computed, or None if none is in flight."""
        return None if self._step is None else self._step + self._backend.progress()

    def run(self) -> None:
        """Each turn submits a step, records the one before if that is in flight, and samples.

        Sampling comes last because penalties and grammars need the tokens of the step before. A
        back end that does not overlap has its step recorded in the same turn.
        """
        backend, config = self._backend, self._backend.fingerprint.config
        current: _Step | None = None
        while current or not self._worker.is_stopping:
            if self._placed != self._worker.placement and not current:
                self._placed = placed = self._worker.placement
                self._pin(placed.cpus)
                backend.arrange(placed)
            if self._adapters.has_unpacked:
                self._adapters.install_next(backend)
            must_pause = self._must_pause
            if self._drafter and not must_pause:
                must_pause = self._draft(self._drafter, is_busy=current is not None)
            plan = {} if must_pause else self._plan(current)
            pending = backend.submit(make_batch(list(plan.values()), config)) if plan else None
            if current:
                self._record(current, is_followed=bool(plan))
            current = pending and _Step(plan, pending, pending.sample(self._ready_masks(plan)))
            if current and not backend.overlaps:
                self._record(current, is_followed=False)
                current = None

    @property
    def _must_pause(self) -> bool:
        """Whether the step thread has something to do that needs no step to be in flight."""
        return self._worker.is_stopping or self._placed != self._worker.placement

    def _draft(self, drafter: ModelDrafter, *, is_busy: bool) -> bool:
        """Gives the drafter a turn if that pays. True if the step in flight must end first."""
        with self._work:
            if not is_busy:  # a good guess spares the drafter its turn
                self._wait_for_guesses()
            self._engine.speculator.spent = 0
            turn = None if self._worker.role == "prefill" else drafter.plan(self._engine)
            if turn is None or is_busy:
                return turn is not None
            self._step, start = next(self._step_numbers), time.monotonic()
        drafts = drafter.run(turn)
        with self._work:
            self._step, self._engine.speculator.spent = None, time.monotonic() - start
            for seq, draft in drafts.items():
                self._engine.drafted(seq, draft)
        return False

    def _wait_for_guesses(self) -> None:
        if self._engine.would_check_drafts:
            self._masks.wait_for_guesses(self._work, _GUESS_SHARE * self._engine.costs.step)

    def _plan(self, current: _Step | None) -> Plan:
        """If there is nothing to compute and nothing in flight, waits for work."""
        with self._work:
            rest = self._engine.rest_seconds(time.monotonic())
            if not (current or self._drafter):
                self._wait_for_guesses()
            plan = {} if rest else self._engine.plan(current.sampling.rows if current else ())
            self._worker.act()
            is_idle = not (plan or current)
            if (now := time.monotonic()) - self._reported > _STATUS_SECONDS or is_idle:
                self._reported = now
                self._worker.send_status()
            if is_idle and not (self._must_pause or self._adapters.has_unpacked):
                self._backend.rest()
                self._work.wait(rest or None)
            elif plan:
                self._step = next(self._step_numbers)
                self._timer.submitted(now)
            return plan

    def _ready_masks(self, plan: Plan) -> dict[int, list[bytes]]:
        seqs = {n: s for n, (s, c) in enumerate(plan.items()) if s.sampling.grammar and c.sample}
        if not seqs:
            return {}
        with self._work:
            due = self._masks.is_due
            # A step that overlaps has only just begun, and its logits take at least this long.
            seconds = _MASK_SECONDS + self._engine.costs.step * self._backend.overlaps
            self._work.wait_for(lambda: not any(map(due, seqs.values())), seconds)
            return {n: [seq.mask, *seq.draft_masks] for n, seq in seqs.items() if seq.mask}

    def _record(self, step: _Step, *, is_followed: bool) -> None:
        start = time.monotonic()
        hidden = step.sampling.wait()
        waited = time.monotonic() - start
        outputs = step.sampling.outputs(hidden)
        if self._head:
            apply_head(self._head, step.plan, outputs)
        if isinstance(self._drafter, HeadDrafter):
            self._drafter.observe(step.plan, step.sampling.rows, outputs, step.pending.states())
        with self._work:
            now = time.monotonic()
            if not is_followed:
                self._step = None
            if timing := self._timer.collected(step.plan.values(), waited, now):
                self._engine.timed(timing, self._backend.own_share())
            self._engine.record(step.plan, outputs, now)
            self._worker.act()
