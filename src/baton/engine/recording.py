"""Adds a step's results to a sequence: its pages, logprobs, accepted drafts and tokens."""

from collections.abc import Sequence

from baton.backends.batch import Chunk, StepOutput
from baton.engine.cache.manager import KVCacheManager
from baton.engine.scheduler import Action
from baton.engine.speculation.drafts import DraftSource
from baton.engine.state import SequenceState
from baton.protocol import messages as m
from baton.protocol.sequence import Finish


def record_chunk(
    seq: SequenceState,
    chunk: Chunk,
    output: StepOutput,
    cache: KVCacheManager,
    actions: list[Action],
) -> None:
    """Records all but the step's last token, which the caller adds if the sequence is computed."""
    end = chunk.position + len(chunk.tokens)
    # Each row that was to be sampled and gave no token: a wrong draft's, or one with no mask.
    unwanted = 1 + len(chunk.drafts) - len(output.tokens) if chunk.sample else 0
    if unwanted and not output.tokens:
        seq.mask_is_late = seq.mask is None
    if draft := seq.drafts.planned:
        _accept_drafts(seq, draft.source, chunk.drafts, output, actions)
    if chunk.logprobs or chunk.pool:
        seq.output_rows = end - unwanted
        seq.prompt_logprobs += output.prompt_logprobs or []
        seq.pooled[:] = output.pooled or b""
    cache.commit(seq, end, unwanted)
    if chunk.position < seq.prompt_length:
        seq.computed_prompt += min(seq.computed, seq.prompt_length) - chunk.position


def _accept_drafts(
    seq: SequenceState,
    source: DraftSource,
    drafts: Sequence[int],
    output: StepOutput,
    actions: list[Action],
) -> None:
    """Reports all of a step's tokens but the last. No draft is one that ends the sequence."""
    seq.drafts.planned, accepted = None, max(0, len(output.tokens) - 1)
    # A draft may also end at a row whose mask was late. The rest of it was then never checked.
    went_wrong = output.tokens and output.tokens[-1] not in drafts[accepted : accepted + 1]
    seq.drafted[source] += len(drafts) if went_wrong else accepted
    for number in range(accepted):
        seq.accepted[source] += 1  # one by one, since a stop string may end it at any
        add_token(seq, output, number, actions)


def add_token(
    seq: SequenceState, output: StepOutput, number: int, actions: list[Action]
) -> Finish | None:
    """Adds one of a step's tokens to the sequence, and sends it."""
    # A pooled sequence samples nothing, and ends with a token that has no meaning.
    token, position = output.tokens[number] if output.tokens else 0, len(seq.tokens)
    is_scored = seq.sampling.prompt_logprobs is not None and seq.needs_prompt_outputs
    seq.drafts.learn(position, token)
    seq.tokens.append(token)
    report = m.Token(
        seq.leg,
        position,
        token,
        seq.finish(),
        output.logprobs[number] if output.logprobs else None,
        seq.new_counts(),
        seq.prompt_logprobs if is_scored else None,
        output.pooled,
    )
    actions.append(report)
    return report.finish
