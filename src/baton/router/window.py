"""Holds back most of a request that has many sequences, and releases them as others get on.

A prompt's other choices wait for its first, and then run where its KV is. Prompts are released only
as fast as the workers can read them. So a large request keeps every worker busy, but neither fills
their queues nor counts against the wait that is predicted for others.
"""

from collections import deque
from collections.abc import Collection, Iterator

from baton.router.handoff import Phase, RoutedSequence
from baton.router.worker_state import WorkerState

# Each worker may be given this many steps' worth of one request's prompts, or two prompts.
_STEPS_AHEAD = 8


class Window:
    def __init__(self, prompts: list[list[RoutedSequence]]) -> None:
        """Takes each prompt's choices."""
        self.held = {seq for choices in prompts for seq in choices}
        self._leaders = deque(choices[0] for choices in prompts)
        self._followers = {choices[0]: choices[1:] for choices in prompts if choices[1:]}
        self._ready: deque[tuple[RoutedSequence, RoutedSequence]] = (
            deque()
        )  # followers, each with its leader
        self._released: set[RoutedSequence] = set()  # until they end
        self._reading: set[RoutedSequence] = set()  # leaders, until their first token
        self._reading_tokens = 0

    def update(self, seq: RoutedSequence) -> None:
        """To be called after any change to one of its sequences."""
        if has_ended := seq.phase is Phase.ENDED:
            self.held.discard(seq)
            self._released.discard(seq)
        if seq in self._reading and (seq.output or has_ended):
            self._reading.remove(seq)
            self._reading_tokens -= seq.prompt_length
        if seq in self._followers and seq.has_settled:
            self._ready += ((follower, seq) for follower in self._followers.pop(seq))

    def release(
        self, workers: Collection[WorkerState]
    ) -> Iterator[tuple[RoutedSequence, RoutedSequence | None]]:
        """The sequences that may start now, each with the choice whose prefill it shares."""
        limits = [worker.info.limits for worker in workers if worker.capacity]
        slots = max(1, sum(_slots(worker) for worker in workers if worker.capacity))
        tokens = max(1, _STEPS_AHEAD * sum(each.step_tokens for each in limits))
        while len(self._released) < slots:
            leader: RoutedSequence | None = None
            may_read = self._reading_tokens < tokens or len(self._reading) < 2 * len(limits)
            if self._ready:
                seq, leader = self._ready.popleft()
            elif self._leaders and may_read:
                seq = self._leaders.popleft()
            else:
                return
            if seq in self.held:  # or it has been aborted
                self.held.remove(seq)
                self._released.add(seq)
                if leader is None:
                    self._reading.add(seq)
                    self._reading_tokens += seq.prompt_length
                yield seq, leader


def _slots(worker: WorkerState) -> int:
    """A worker that admits in order of arrival keeps an eighth of them for other requests."""
    slots = worker.info.limits.max_num_seqs
    return slots if worker.can("share") else slots - slots // 8
