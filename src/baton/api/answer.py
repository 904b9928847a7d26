"""Reads a sequence's tokens as text. Streamed and whole replies are made of the same pieces."""

from collections.abc import Sequence as Items
from typing import NamedTuple

from baton.protocol.messages import Token
from baton.protocol.sequence import Finish
from baton.router.dispatcher import Stream
from baton.text.detokenizer import Detokenizer
from baton.text.stops import StopScanner


class Piece(NamedTuple):
    token: Token
    text: str  # what may now be shown
    offset: int  # of the token, in the answer's text
    number: int  # of tokens so far, with this one
    finish: Finish | None


class Answer:
    def __init__(self, stream: Stream, detokenizer: Detokenizer, stops: Items[str]) -> None:
        self.stream = stream
        self.finish: Finish | None = None
        self._detokenizer = detokenizer
        self._scanner = StopScanner(stops)
        self._tokens = 0
        self._offset = 0

    @property
    def cached_tokens(self) -> int:
        return next((leg.tally.cached for leg in self.stream.relays[0].legs if leg.tokens), 0)

    async def next(self) -> list[Piece]:
        """A piece for each new token, up to the one that ends the answer."""
        pieces = []
        for _, token in await self.stream.next():
            assert token
            pieces.append(self._read(token))
            if self.finish:
                break
        return pieces

    def _read(self, token: Token) -> Piece:
        decoded = "" if token.finish == "stop" else self._detokenizer.add(token.id)
        if token.finish:
            decoded += self._detokenizer.flush()
        text = self._scanner.add(decoded)
        self.finish = "stop" if self._scanner.stopped else token.finish
        if self.finish:
            text += self._scanner.flush()
        self._tokens += 1
        offset, self._offset = self._offset, self._offset + len(decoded)
        return Piece(token, text, offset, self._tokens, self.finish)
