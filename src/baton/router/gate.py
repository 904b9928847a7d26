"""Turns a request away if it could never be served, or if too much is waiting already."""

import math
from collections.abc import Mapping

from baton.protocol.errors import RequestError
from baton.protocol.media import too_many_rows
from baton.protocol.pages import pages_for
from baton.protocol.sequence import Sequence
from baton.router.choice import Policy
from baton.router.handoff import Relay
from baton.router.member import Member


class Gate:
    def __init__(self, policy: Policy, members: Mapping[str, Member]) -> None:
        self.queued: dict[Relay, int] = {}  # those with no token yet, and the tokens they hold
        self.queued_tokens = 0
        self._policy = policy
        self._members = members
        self._media_bytes: dict[Relay, int] = {}  # of each request, under its last sequence

    def enqueue(self, relay: Relay, tokens: int) -> None:
        self.queued[relay] = tokens
        self.queued_tokens += tokens

    def dequeue(self, relay: Relay) -> None:
        self.queued_tokens -= self.queued.pop(relay, 0)

    def hold_media(self, relay: Relay, payloads: Mapping[bytes, bytes]) -> None:
        self._media_bytes[relay] = sum(map(len, payloads.values()))

    def release_media(self, relay: Relay) -> None:
        self._media_bytes.pop(relay, None)

    def check_queue(self) -> None:
        for count, limit, what in [
            (len(self.queued), self._policy.max_queued, "sequences"),
            (self.queued_tokens, self._policy.max_queued_tokens, "prompt tokens"),
        ]:
            if count >= limit:
                raise RequestError(
                    f"{count} {what} are already waiting; try again shortly", status=429
                )

    def check_fit(self, sequence: Sequence) -> None:
        """Workers that joined may have less room than this frontend's context length."""
        room = max((member.capacity for member in self._members.values()), default=0)
        if 0 < room < sequence.kv_tokens:
            raise RequestError(
                f"this request needs KV for {sequence.kv_tokens} tokens, and no worker has more "
                f"than {room}; lower max_tokens, or the server's --max-model-len",
                code="context_length_exceeded",
            )

    def check_wait(self, wait: float) -> None:
        limit = self._policy.max_queue_seconds
        if limit is not None and wait > limit:
            message = f"this request would wait about {wait:.0f} s for its turn; try again later"
            raise RequestError(message, status=429, retry_after=math.ceil(wait - limit))

    def check_media(self, sequence: Sequence) -> None:
        rows = max(span.total for span in sequence.media)
        blocks = max((m.info.limits.embedding_blocks for m in self._members.values()), default=0)
        if 0 < blocks < pages_for(rows):
            raise RequestError(too_many_rows(rows, blocks))
        if sum(self._media_bytes.values()) >= self._policy.max_media_bytes:
            raise RequestError("too much media is being served; try again shortly", status=429)
