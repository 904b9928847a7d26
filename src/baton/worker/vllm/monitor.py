"""Polls a vLLM server for its load and speed, and ends the worker if the server is stuck."""

import asyncio
import contextlib
import time

from baton.protocol.model import PAGE_TOKENS
from baton.protocol.pages import pages_for
from baton.protocol.workers import Load, PageCounts
from baton.worker.vllm.client import ServerError
from baton.worker.vllm.legs import LegTasks
from baton.worker.vllm.server import Server

# Writing its metrics takes the server about 10 ms, in which it serves nothing.
_POLL_SECONDS = 2.0
_FRESH_SECONDS = 0.1


class Monitor:
    def __init__(self, server: Server, legs: LegTasks, patience: float) -> None:
        self.reports_seen = 0  # counts the legs' reports, each a sign of progress
        self.outside_requests = (
            0  # requests that the server has from other clients than this worker
        )
        self._server, self._legs = server, legs
        self._patience = patience
        self._measuring = asyncio.Lock()
        self._measured = 0.0

    async def run(self) -> None:
        server, seen, since = self._server, (0, 0.0), time.monotonic()
        while True:
            await self._time_steps(min(_POLL_SECONDS, self._patience / 4))
            await self.refresh()
            # Only the engine's CPU time tells a long prefill from a hang. An adopted one has none.
            busy = self._legs.sent and server.process and server.process.engine_seconds()
            if not busy or seen != (self.reports_seen, busy):
                seen, since = (self.reports_seen, busy or 0.0), time.monotonic()
            elif time.monotonic() - since > self._patience:
                raise server.lost(f"vLLM's engine did nothing for {self._patience:.0f} s")

    async def refresh(self) -> None:
        async with self._measuring:
            if time.monotonic() - self._measured < _FRESH_SECONDS:
                return
            own, begun = self._legs.sent, self._legs.begun
            with contextlib.suppress(ServerError, TimeoutError):
                async with asyncio.timeout(self._patience / 4):
                    await self._server.measure()
                has = sum(rank.running + rank.waiting for rank in self._server.ranks.values())
                self.outside_requests = max(0, has - own - (self._legs.begun - begun))
                self._measured = time.monotonic()
                return
            await self._server.check_health()

    def load(self) -> Load:
        ranks = self._server.ranks.values()
        running, total = sum(rank.running for rank in ranks), pages_for(self._server.kv_tokens)
        pinned = round(sum(rank.used * rank.kv_tokens for rank in ranks) / PAGE_TOKENS)
        cached = max(0, min(len(self._server.cache_index.pages), total) - pinned)
        return Load(
            running=running,
            waiting=max(sum(rank.waiting for rank in ranks), len(self._legs) - running),
            preemptions=sum(rank.preemptions for rank in ranks),
            pages=PageCounts(total, pinned, cached),
        )

    async def _time_steps(self, seconds: float) -> None:
        """Sleeps. If the same streams decoded throughout, their tokens give the time of a step."""
        start, begun = time.monotonic(), self._legs.begun
        before = {e: e.length for e in self._legs.exchanges().values()}
        is_steady = all(e.first_token and not e.sequence.forward for e in before)
        await asyncio.sleep(seconds)
        is_steady &= begun == self._legs.begun and len(before) == len(self._legs)
        made = sum(exchange.length - length for exchange, length in before.items())
        if is_steady and made and not self.outside_requests:
            step = (time.monotonic() - start) * len(before) / made
            self._server.timing.decoded(len(before), sum(before.values()), step)
