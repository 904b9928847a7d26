"""What the engine asks for on behalf of a slot that has a grammar.

A mask is worked out while the step computes. If it is not ready by the time the logits are, the
step goes on without that slot's token, and the slot sits out until its mask has come.
"""

from dataclasses import dataclass

from baton.engine.state import SequenceState


@dataclass(frozen=True)
class ComputeMask:
    """Asks the worker what the slot's grammar allows after the tokens that it has now."""

    seq: SequenceState


@dataclass(frozen=True)
class DropGrammar:
    """The slot has ended, and its grammar's state can go."""

    seq: SequenceState
