"""The native back end, made to behave like a GPU, so that overlapped steps can be tested on a CPU.

Work is queued, and is done in order only when something waits for it. That is as late as a GPU
could do it, so a page that is reused or lent too early changes an answer.
"""

from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from baton.backends.batch import Batch
from baton.backends.native.backend import NativeBackend
from baton.backends.outputs import PendingStep, Sampled, SamplerInput

T = TypeVar("T")


class OverlappedBackend(NativeBackend):
    overlaps = True
    _step: PendingStep  # the latest that was computed
    _tokens: dict[int, int]  # what was sampled from it, by row

    def submit(self, batch: Batch) -> PendingStep:
        def forward() -> NDArray[np.float32]:
            tokens = [t if t >= 0 else self._tokens[-1 - t] for t in batch.inputs.tokens]
            resolved = Batch(replace(batch.inputs, tokens=tokens), batch.chunks)
            self._step, self._tokens = NativeBackend.submit(self, resolved), {}
            return self._step.wait().copy()

        def sample(inputs: list[SamplerInput]) -> list[Sampled]:
            results = self._step.sampler(inputs)()
            self._tokens = {each[0]: found[0] for each, found in zip(inputs, results, strict=True)}
            return results

        hidden = self._later(forward)
        states = self._later(lambda: self._step.states().copy())
        return PendingStep(
            batch.chunks, hidden, lambda inputs: self._later(lambda: sample(inputs)), states
        )

    @cached_property
    def _queue(self) -> deque[Callable[[], None]]:
        return deque()

    def _later(self, work: Callable[[], T]) -> Callable[[], T]:
        """Queues the work, and gives a function that waits for its result."""
        done: list[T] = []
        self._queue.append(lambda: done.append(work()))

        def wait() -> T:
            while not done:
                self._queue.popleft()()
            return done[0]

        return wait
