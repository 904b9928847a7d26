"""Schedules a model that is not causal, such as BERT.

Such a model keeps no KV, so a sequence is computed whole, in one step, and holds nothing before or
after. A step takes sequences in the order of fairness.py for as long as they fit its budget. The
first always fits.
"""

from baton.backends.batch import Chunk, PoolRequest
from baton.engine.scheduler import Plan, Scheduler
from baton.engine.state import SequenceState, SequenceStatus
from baton.protocol.messages import Computing


class PoolingScheduler(Scheduler):
    @property
    def speculates(self) -> bool:
        return False

    def enqueue(self, seq: SequenceState) -> None:
        self.waiting.add(seq, len(seq.tokens))

    def admit_takers(self) -> None:
        """There are none, since nothing can be handed off."""

    def plan(self, in_flight: Plan) -> Plan:
        plan: Plan = {}
        if any(seq.isolated for seq in in_flight):
            return plan
        waiting, rows = self.waiting, 0
        while waiting and len(plan) < self.limits.max_num_seqs:
            seq = waiting.first()
            if seq.isolated and (plan or in_flight):
                break
            if plan and rows + len(seq.tokens) > self.limits.step_tokens:
                break
            plan[seq] = self._start(seq)
            rows += len(seq.tokens)
            if seq.isolated:
                break
        if plan:
            waiting.led(next(iter(plan)))
            waiting.clock += rows
        return plan

    def _start(self, seq: SequenceState) -> Chunk:
        self.waiting.remove(seq)
        seq.move(SequenceStatus.RESERVED)
        seq.move(SequenceStatus.RUNNING)
        self.running[seq] = None
        self._actions.append(Computing(seq.leg, 0))
        return Chunk(seq.tokens.copy(), 0, [], pool=_pooled(seq), second_segment=seq.second_segment)


def _pooled(seq: SequenceState) -> PoolRequest:
    """Asks for as few rows as it can, since the last layer computes only those."""
    reduction, rows = seq.sampling.reduction, seq.pooled_rows
    assert reduction
    if reduction == "last" or (reduction == "first" and not seq.unpooled):
        return PoolRequest(reduction, 1, b"")
    # "first" with one row would mean the sequence's first, and not the first that is pooled.
    return PoolRequest("last" if reduction == "first" and rows == 1 else reduction, rows, b"")
