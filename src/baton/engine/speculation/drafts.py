"""A sequence's drafts from every source, and how often each source has been right for it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

DraftSource = Literal["text", "prediction", "grammar", "model"]

MAX_DRAFT = 15  # tokens for one sequence in one step
_LEVELS = 10  # tokens whose priors are this close share a record
_PRIOR_WEIGHT = 4  # a prior counts as this many trials
_MEMORY = 0.97  # of older trials, at each new one


class Draft(NamedTuple):
    source: DraftSource
    position: int  # of its first token
    tokens: Sequence[int]
    # For each token, the source's guess at the chance that it is right if those before it are.
    priors: Sequence[float]


class Drafter(Protocol):
    """A source that is quick enough to be asked while a step is planned.

    Slower sources, such as a grammar or a model, hand their drafts to `Drafts.offer`.
    """

    def draft(self, tokens: Sequence[int]) -> Draft | None:
        """`tokens` are the whole sequence. They only ever grow."""


class Drafts:
    """Every draft is compared with the real tokens, whether or not a step checked it.

    So a source that is not worth its rows now is still measured, at no cost. Nothing is shared
    between sequences, so no user's text affects another's drafts.
    """

    def __init__(self, drafters: Sequence[Drafter] = ()) -> None:
        self.planned: Draft | None = None  # what its step in flight checks
        self._drafters = drafters
        self._standing: dict[DraftSource, Draft] = {}
        self._records: dict[tuple[DraftSource, int], tuple[float, float]] = {}  # hits and trials

    def offer(self, draft: Draft) -> None:
        self._standing[draft.source] = draft

    def chance(self, source: DraftSource, prior: float) -> float:
        """Corrects a prior by what has become of others like it."""
        hits, trials = self._records.get((source, int(prior * _LEVELS)), (0, 0))
        return (hits + _PRIOR_WEIGHT * prior) / (trials + _PRIOR_WEIGHT)

    def best(self, tokens: Sequence[int]) -> tuple[Draft, list[float]] | None:
        """The most promising draft, and for each of its tokens the chance that it is accepted."""
        for drafter in self._drafters:
            if draft := drafter.draft(tokens):
                self.offer(draft)
        current = (draft for draft in self._standing.values() if draft.position == len(tokens))
        rated = [(draft, self._reaches(draft)) for draft in current]
        # A step seldom has rows for a long draft, so its first tokens matter most.
        return max(rated, key=lambda each: sum(each[1][:4]), default=None)

    def learn(self, position: int, token: int) -> None:
        """Takes the real token at `position`. A draft that had it right stands for the next."""
        standing, self._standing = self._standing, {}
        for source, (_, start, tokens, priors) in standing.items():
            if start != position or not tokens:
                continue
            key, is_hit = (source, int(priors[0] * _LEVELS)), tokens[0] == token
            hits, trials = self._records.get(key, (0, 0))
            self._records[key] = hits * _MEMORY + is_hit, trials * _MEMORY + 1
            if is_hit and len(tokens) > 1:
                self.offer(Draft(source, position + 1, tokens[1:], priors[1:]))

    def _reaches(self, draft: Draft) -> list[float]:
        reach = 1.0
        return [reach := reach * self.chance(draft.source, prior) for prior in draft.priors]
