"""Makes tokens of a request's known output, so that only the rest of it has to be computed."""

from collections.abc import Iterator

from msgspec.structs import replace

from baton.frontend.context import KnownOutput
from baton.protocol.messages import Token
from baton.protocol.sequence import Finish, LegId, Sequence

NO_LEG = LegId("", 0, 0)


class Replay:
    def __init__(self, sequences: list[Sequence], known: KnownOutput) -> None:
        self._sequences = sequences
        # Copied, since the caller's lists may grow.
        self._known = [
            each[: sequence.sampling.max_tokens] if each and _suffices(each[0], sequence) else ()
            for sequence, each in zip(sequences, known, strict=False)
        ]
        self.length = sum(map(len, self._known))

    def is_whole(self, index: int) -> bool:
        """Whether the known output of this choice has its last token."""
        known = self._known[index] if index < len(self._known) else ()
        return bool(known) and self._token(index, len(known) - 1).finish is not None

    def continued(self, index: int) -> Sequence:
        """The choice's sequence with its known output. No sequence may have its last token."""
        if index >= len(self._known):
            return self._sequences[index]
        ids = tuple(each if isinstance(each, int) else each.id for each in self._known[index])
        return replace(self._sequences[index], output=ids[:-1] if self.is_whole(index) else ids)

    def __iter__(self) -> Iterator[tuple[int, Token | None]]:
        for index, known in enumerate(self._known):
            for at in range(len(known)):
                yield index, self._token(index, at)

    def _token(self, index: int, at: int) -> Token:
        if isinstance(known := self._known[index][at], Token):
            return replace(known, leg=NO_LEG)
        sequence = self._sequences[index]
        finish: Finish | None = "length" if at + 1 == sequence.sampling.max_tokens else None
        finish = "stop" if known in sequence.sampling.stop_ids else finish
        return Token(NO_LEG, len(sequence.prompt) + at, known, finish)


def has_scores(sequence: Sequence) -> bool:
    """Whether its tokens bring logprobs, which their ids cannot give back."""
    return sequence.sampling.logprobs is not None or sequence.sampling.prompt_logprobs is not None


def _suffices(known: int | Token, sequence: Sequence) -> bool:
    return isinstance(known, Token) or not has_scores(sequence)
