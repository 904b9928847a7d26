"""Runs the router on an event loop, between requests and the control channel."""

import asyncio
import time
from collections.abc import Iterable

from baton.cluster.members import Members
from baton.protocol.errors import RequestError
from baton.protocol.messages import Command, Report, Token
from baton.protocol.sequence import Sequence
from baton.protocol.workers import Split, WorkerInfo
from baton.router.handoff import Relay, Send
from baton.router.router import Router


class Stream:
    """A request's tokens. A reader that falls behind costs at most the answers' own length."""

    def __init__(self, relays: list[Relay]) -> None:
        self.relays = relays
        self._tokens: list[tuple[int, Token | None]] = []
        self._error: RequestError | None = None
        self._news = asyncio.Event()

    async def next(self) -> list[tuple[int, Token | None]]:
        """At least one token, each with its sequence's index. None says that one was aborted."""
        await self._news.wait()
        if not self._tokens and self._error:
            raise self._error
        tokens, self._tokens = self._tokens, []
        if not self._error:
            self._news.clear()
        return tokens

    def add(self, number: int, token: Token | None) -> None:
        self._tokens.append((number - self.relays[0].number, token))
        self._news.set()

    def fail(self, error: RequestError) -> None:
        self._error = error
        self._news.set()


class Dispatcher:
    def __init__(self, token: str, split: Split, max_queued: int) -> None:
        self.members = Members(self, token)
        self._router = Router(self.members.incarnation, split, max_queued)
        self._streams: dict[int, Stream] = {}
        self._closed = False
        self._expiring = asyncio.create_task(self._expire())

    def close(self) -> None:
        self._closed = True
        self._expiring.cancel()
        self._router.fail_all("the server is shutting down", time.monotonic())
        self._act()
        self.members.close()

    def submit(self, prompts: Iterable[Iterable[Sequence]]) -> Stream:
        """Takes each prompt's choices. The caller must `abort` the stream, however it ends."""
        if self._closed:
            raise RequestError("the server is shutting down", status=503)
        stream = Stream(self._router.submit(prompts, time.monotonic()))
        self._streams |= {relay.number: stream for relay in stream.relays}
        self._act()
        return stream

    def abort(self, stream: Stream, index: int | None = None) -> None:
        """Ends one of the stream's sequences, or all, unless they have ended already."""
        # Last first, so that no choice is started by the end of the one that it follows.
        for relay in reversed(stream.relays) if index is None else [stream.relays[index]]:
            if self._streams.pop(relay.number, None):
                self._router.abort(relay.number, time.monotonic())
                stream.add(relay.number, None)
        self._act()

    def move(self, relay: Relay, worker: str, reason: str) -> bool:
        moving = self._router.move(relay.number, worker, reason, time.monotonic())
        self._act()
        return moving

    def joined(self, info: WorkerInfo) -> None:
        self._router.join(info, time.monotonic())
        self._act()

    def left(self, worker: str) -> None:
        self._router.lose(worker, time.monotonic())
        self._act()

    def reported(self, reports: list[Report]) -> None:
        now = time.monotonic()
        for report in reports:
            self._router.receive(report, now)
        self._act()

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._router.expire(time.monotonic())
            self._act()

    def _act(self) -> None:
        commands: dict[str, list[Command]] = {}
        for action in self._router.take_actions():
            if isinstance(action, Token):
                self._streams[action.leg.sequence].add(action.leg.sequence, action)
            elif isinstance(action, Send):
                commands.setdefault(action.worker, []).append(action.command)
            else:
                self._streams[action.sequence].fail(action.error)
        for worker, batch in commands.items():
            self.members.send(worker, batch)
