"""Paces a request that has many sequences: holds most back, and releases them as others progress.

A prompt's first choice is its leader. The other choices, its followers, wait for the leader's
prefill and then run where its KV is. Prompts are released only as fast as the workers can prefill
them. So a large request keeps every worker busy, but neither fills their queues nor inflates the
wait that is predicted for other requests.
"""

from collections import deque
from collections.abc import Collection, Iterator

from baton.router.handoff import Phase, RoutedSequence
from baton.router.worker_state import WorkerState

# Each worker may be given this many steps' worth of one request's prompts, or two prompts.
_STEPS_AHEAD = 8


class RequestPacer:
    def __init__(self, prompts: list[list[RoutedSequence]]) -> None:
        """`prompts` has, for each prompt, a sequence for each choice."""
        self.held = {seq for choices in prompts for seq in choices}
        self._leaders = deque(choices[0] for choices in prompts)
        self._followers = {choices[0]: choices[1:] for choices in prompts if choices[1:]}
        self._ready: deque[tuple[RoutedSequence, RoutedSequence]] = deque()  # (follower, leader)
        self._released: set[RoutedSequence] = set()  # released, and not yet ended
        self._prefilling: set[RoutedSequence] = set()  # released leaders with no token yet
        self._prefilling_tokens = 0

    def update(self, seq: RoutedSequence) -> None:
        """Call this after any change to one of the request's sequences."""
        if has_ended := seq.phase is Phase.ENDED:
            self.held.discard(seq)
            self._released.discard(seq)
        if seq in self._prefilling and (seq.has_new_token or has_ended):
            self._prefilling.remove(seq)
            self._prefilling_tokens -= seq.prompt_length
        if seq in self._followers and seq.has_settled:
            self._ready += ((follower, seq) for follower in self._followers.pop(seq))

    def release(
        self, workers: Collection[WorkerState]
    ) -> Iterator[tuple[RoutedSequence, RoutedSequence | None]]:
        """Yields the sequences that may start now, each with its leader if it is a follower."""
        limits = [worker.info.limits for worker in workers if worker.capacity]
        slots = max(1, sum(_slots(worker) for worker in workers if worker.capacity))
        tokens = max(1, _STEPS_AHEAD * sum(each.step_tokens for each in limits))
        while len(self._released) < slots:
            leader: RoutedSequence | None = None
            may_prefill = self._prefilling_tokens < tokens or len(self._prefilling) < 2 * len(
                limits
            )
            if self._ready:
                seq, leader = self._ready.popleft()
            elif self._leaders and may_prefill:
                seq = self._leaders.popleft()
            else:
                return
            if seq in self.held:  # otherwise it has been aborted
                self.held.remove(seq)
                self._released.add(seq)
                if leader is None:
                    self._prefilling.add(seq)
                    self._prefilling_tokens += seq.prompt_length
                yield seq, leader


def _slots(worker: WorkerState) -> int:
    """The slots that one request may fill: all, or 7/8 on a first-come-first-served worker."""
    slots = worker.info.limits.max_num_seqs
    if not worker.is_causal:  # a step ends all its sequences, so the next steps' must be waiting
        return _STEPS_AHEAD * slots
    return slots if worker.can("share") else slots - slots // 8
