"""Drafts with the target's multi-token head.

The head reads each token with the hidden state that the token was sampled from: the target's for a
real token, and its own for a drafted one. So it sees only what this worker has decoded, and starts
afresh after any gap in that.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from baton.backends.batch import Chunk, StepOutput, make_batch
from baton.backends.drafting import MOST_SEQUENCES, DraftNetwork
from baton.engine.scheduler import Plan
from baton.engine.speculation.drafts import MAX_DRAFT
from baton.engine.state import SequenceState, SequenceStatus
from baton.protocol.workers import WorkerSpec
from baton.worker.drafting.drafter import Follower, ModelDrafter

_MOST_UNREAD = 64  # states that are kept for a sequence while the head has no turn


@dataclass
class _Unread:
    first: int  # the position of the token that was sampled from the first of the states
    states: NDArray[np.float32]

    @property
    def end(self) -> int:
        return self.first + len(self.states)

    def take(self, count: int) -> NDArray[np.float32]:
        taken, self.states = self.states[:count], self.states[count:]
        self.first += count
        return taken


class HeadDrafter(ModelDrafter):
    def __init__(self, network: DraftNetwork, spec: WorkerSpec, *, on_gpu: bool) -> None:
        super().__init__(network, spec, on_gpu=on_gpu)
        self._unread: dict[SequenceState, _Unread] = {}
        self._own_states: dict[Follower, NDArray[np.float32]] = {}  # from its latest step

    def observe(
        self,
        plan: Plan,
        rows: Sequence[range],
        outputs: Sequence[StepOutput],
        states: NDArray[np.float32],
    ) -> None:
        running = SequenceStatus.RUNNING
        self._unread = {seq: each for seq, each in self._unread.items() if seq.status is running}
        if len(plan) > MOST_SEQUENCES:
            return
        for (seq, chunk), own, output in zip(plan.items(), rows, outputs, strict=True):
            if chunk.sample and output.tokens:
                new = states[own.start : own.start + len(output.tokens)]
                if (unread := self._unread.get(seq)) and unread.end == chunk.sample.position:
                    unread.states = np.concatenate([unread.states, new])
                    if len(unread.states) > _MOST_UNREAD:
                        unread.take(_MOST_UNREAD // 2)
                else:
                    self._unread[seq] = _Unread(chunk.sample.position, new.copy())

    def _follow(self, seq: SequenceState) -> Follower | None:
        if not (unread := self._unread.get(seq)) or unread.end != len(seq.tokens):
            return None
        start, known = unread.first, self._followers.get(seq)
        goes_on = known and known.start + known.shadow.computed == start
        if known and goes_on and unread.end - known.start + MAX_DRAFT <= self._context:
            start = known.start
        # Its KV depends on more than the tokens that it has read, so no other sequence may find it.
        return self._follow_from(seq, start, secrets.token_bytes(len(seq.keys[0])))

    def _forward(self, chunks: dict[Follower, Chunk]) -> list[StepOutput]:
        given = [
            self._unread[follower.seq].take(len(chunk.tokens))
            if chunk.position < len(follower.shadow.tokens)
            else self._own_states[follower]
            for follower, chunk in chunks.items()
        ]
        batch = make_batch(list(chunks.values()), self._network.config)
        batch.inputs.media.append((0, len(batch.inputs.tokens), np.vstack(given).data.cast("B")))
        pending = self._network.submit(batch)
        outputs = pending.result()
        sampled = (follower for follower, chunk in chunks.items() if chunk.sample)
        self._own_states = dict(zip(sampled, pending.states().copy(), strict=False))
        return outputs
