"""What the engine asks its worker to do for a sequence that has a grammar.

The mask of allowed tokens is computed during the step. If it is not ready when sampling starts, the
step gives that sequence no token, and the sequence is left out of steps until the mask arrives.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.engine.state import SequenceState


@dataclass(frozen=True)
class ComputeMask:
    """Asks which tokens the sequence's grammar allows next."""

    seq: SequenceState


@dataclass(frozen=True)
class ComputeDraftMasks:
    """Asks for the mask after each of these drafts. Rows whose masks are late are not sampled."""

    seq: SequenceState
    drafts: Sequence[int]


@dataclass(frozen=True)
class DropGrammar:
    """The sequence has ended, so its grammar's state can be freed."""

    seq: SequenceState
