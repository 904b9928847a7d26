"""Bounds the total memory of HTTP replies that have been generated but not yet sent.

A reply's size is unknown in advance, so tokens are counted as they arrive. Over the limit, the
largest reply of the user who holds the most memory fails with a 429.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass

from baton.errors import RequestError
from baton.frontend.output import OutputProcessor
from baton.protocol.messages import Token
from baton.router.dispatcher import Observer
from baton.router.handoff import RoutedSequence

MAX_BYTES = 1 << 30
# The approximate size in Python objects of a token, and of each of its logprobs.
_TOKEN_BYTES, _LOGPROB_BYTES = 400, 120
_GRACE_SECONDS = 1.0  # how long a reply that is cut has to send its error


@dataclass(eq=False)
class _Reply:
    output: OutputProcessor
    user: str
    deadline: asyncio.Timeout
    size: int = 0


class ReplyMemory(Observer):
    def __init__(self) -> None:
        self.total = 0
        self._replies: dict[str, _Reply] = {}  # by response id

    @contextlib.asynccontextmanager
    async def holding(self, output: OutputProcessor, user: str) -> AsyncIterator[None]:
        """Counts a reply while the block sends it. If it is evicted, the block gets a deadline."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as deadline:
                if not output.refusal:  # a resumed stream may have replaced it already
                    self._replies[output.id] = _Reply(output, user, deadline)
                try:
                    yield
                finally:
                    self._forget(output)

    def token(self, seq: RoutedSequence, token: Token, now: float) -> None:
        if reply := self._replies.get(seq.request):
            size = token_bytes(token)
            if token.prompt_logprobs or token.reduced:
                size += prompt_bytes(token)
            reply.size, self.total = reply.size + size, self.total + size
            if self.total > MAX_BYTES:  # an observer may not call the dispatcher itself
                asyncio.get_running_loop().call_soon(self._evict)

    def sent(self, output: OutputProcessor, tokens: Iterable[Token | None]) -> None:
        """Stops counting tokens that have been streamed."""
        if reply := self._find(output):
            size = min(reply.size, sum(token_bytes(token) for token in tokens if token))
            reply.size, self.total = reply.size - size, self.total - size

    def cut(self, output: OutputProcessor, error: RequestError) -> None:
        """Fails a reply, and ends its sending soon even if its client reads nothing."""
        output.fail(error)
        if reply := self._find(output):
            self._forget(output)
            reply.deadline.reschedule(asyncio.get_running_loop().time() + _GRACE_SECONDS)

    def _find(self, output: OutputProcessor) -> _Reply | None:
        reply = self._replies.get(output.id)
        return reply if reply and reply.output is output else None

    def _forget(self, output: OutputProcessor) -> None:
        if reply := self._find(output):
            del self._replies[output.id]
            self.total -= reply.size

    def _evict(self) -> None:
        while self.total > MAX_BYTES:
            by_user = Counter[str]()
            for each in self._replies.values():
                by_user[each.user] += each.size
            reply = max(self._replies.values(), key=lambda r: (by_user[r.user], r.size))
            message = (
                f"unsent replies hold more than {MAX_BYTES >> 20} MiB, and this is the largest; "
                "stream it and read it as it comes, or ask for fewer choices or logprobs"
            )
            self.cut(reply.output, RequestError(message, status=429))


def token_bytes(token: Token) -> int:
    scores = len(token.logprobs.top) + 1 if token.logprobs else 0
    return _TOKEN_BYTES + scores * _LOGPROB_BYTES + (len(token.reply.data) if token.reply else 0)


def prompt_bytes(token: Token) -> int:
    """The size of a token's prompt logprobs and embedding, which last until the reply ends."""
    scores = token.prompt_logprobs or []
    count = len(scores) * (len(scores[0].top) + 1) if scores else 0
    return 2 * count * _LOGPROB_BYTES + len(token.reduced or b"")  # they are also kept as JSON
