"""Applies a model's pooling head to the sequences that a step has finished pooling."""

from baton.backends.batch import StepOutput
from baton.engine.scheduler import Plan
from baton.models.pooling_head import Head


def apply_head(head: Head, plan: Plan, outputs: list[StepOutput]) -> None:
    for number, (seq, chunk) in enumerate(plan.items()):
        pooled = outputs[number].pooled
        if pooled and chunk.position + len(chunk.tokens) == seq.prompt_length:
            outputs[number] = StepOutput(pooled=head.apply(pooled, seq.pooled_rows, seq.unpooled))
