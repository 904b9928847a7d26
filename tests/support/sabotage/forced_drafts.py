"""The worker's side of tests/support/drafts.py. It uses the files in $DRAFTS."""

import hashlib
import json
import os
import random

from msgspec.structs import replace

from baton.engine.engine import Engine
from baton.engine.speculation.drafts import MAX_DRAFT, Draft, Drafts
from baton.engine.speculation.row_costs import RowCosts
from baton.engine.state import SequenceState
from baton.worker.drafting.drafter import Follower


def answer_file(folder, seq):
    sampling = seq.sampling if seq.sampling.temperature else replace(seq.sampling, seed=0)
    request = seq.keys[0], seq.tokens[: seq.prompt_length], sampling
    return folder / hashlib.sha256(repr(request).encode()).hexdigest()


class ForcedDrafts(Drafts):
    """Drafts from the recorded answer, and claims to be sure of them."""

    def __init__(self, kind, answer, prompt_length):
        super().__init__()
        self._kind, self._answer, self._prompt_length = kind, answer, prompt_length

    def best(self, tokens):
        # Seeded so that even an answer of 8 tokens has both right and wrong "random" drafts.
        position, written = len(tokens), len(tokens) - self._prompt_length
        rng = random.Random(written + 4)
        rest = self._answer[position : position + MAX_DRAFT]
        if self._kind == "wrong":
            rest = [token ^ 1 for token in rest[: rng.randint(1, 4)]]
        elif self._kind == "random":  # at some positions it has none, so that steps can overlap
            count = rng.randint(1, 5) * (written % 8 < 5)
            rest = [token ^ (rng.random() < 0.3) for token in rest[:count]]
        sure = [1.0] * len(rest)
        return (Draft("text", position, rest, sure), sure) if rest else None


class ModelDrafts(Drafts):
    """Goes on trusting a draft model, however often it is wrong."""

    def chance(self, source, prior):
        return 0.5


def force_drafts(folder):
    make, record, recording = SequenceState.of.__func__, Engine.record, set()

    def with_forced_drafts(*arguments):
        seq, kind = make(*arguments), (folder / "kind").read_text()
        if kind == "model" or type(seq) is not SequenceState:  # or it is a draft model's shadow
            seq.drafts = ModelDrafts()
            return seq
        path = answer_file(folder, seq)
        if kind == "none":
            recording.add(seq)
        is_known = kind != "none" and path.exists()
        answer = json.loads(path.read_text()) if is_known else []
        seq.drafts = ForcedDrafts(kind, answer, seq.prompt_length)
        return seq

    def noted_record(self, plan, outputs, now):
        pairs = (zip(c.drafts, o.tokens) for c, o in zip(plan.values(), outputs))  # noqa: B905
        if marks := "".join("-+"[draft == token] for each in pairs for draft, token in each):
            with (folder / "checked").open("a") as file:
                file.write(marks)
        record(self, plan, outputs, now)
        for seq in recording.intersection(plan):  # before the frontend hears of these tokens
            (part := folder / str(os.getpid())).write_text(json.dumps(seq.tokens))
            part.rename(answer_file(folder, seq))

    SequenceState.of, Engine.record = classmethod(with_forced_drafts), noted_record
    Follower.hope = lambda self: 0.5 * isinstance(self.seq.drafts, ModelDrafts)
    RowCosts.seconds = lambda self, rows: 1.0
    RowCosts.lacks_baseline = lambda self, rows: False
