"""Clients that replay the recorded requests, and check each event as it comes."""

import contextlib
import random
import time
from collections import Counter
from dataclasses import dataclass

from baton.bench.client import Client, ClientError
from baton.verify.answers import Answer, compare, read
from baton.verify.cases import Case
from baton.verify.findings import Findings

Recording = list[tuple[Case, Answer]]

USERS = 6
_ABANDONED_SHARE = 0.15


@dataclass(eq=False)
class _Stream:
    sent: float
    heard: dict[int, float]  # when each unfinished choice last had an event, or `sent`


class Users:
    def __init__(self, client: Client, recording: Recording, findings: Findings) -> None:
        self.stopping = False
        self._client = client
        self._recording = recording
        self._findings = findings
        self._open: set[_Stream] = set()

    async def run(self, draw: random.Random) -> None:
        """One user, who goes through the requests again and again, in an order of its own."""
        while True:
            for case, answer in draw.sample(self._recording, len(self._recording)):
                if self.stopping:
                    return
                leaves = draw.random() < _ABANDONED_SHARE
                limit = draw.randrange(sum(map(len, answer))) if leaves else None
                try:
                    await self._replay(case, answer, limit)
                except ClientError as error:
                    self._findings.answers += 1
                    raise ClientError(f"a request ({case.name}) failed: {error}") from error

    def have_progressed(self, since: float) -> bool:
        """Whether every sequence that was open then has had a token since."""
        return all(
            heard > since
            for stream in self._open
            if stream.sent < since
            for heard in stream.heard.values()
        )

    async def _replay(self, case: Case, answer: Answer, limit: int | None) -> None:
        """It disconnects after `limit` events."""
        findings, counts, now = self._findings, [0] * len(answer), time.monotonic()
        self._open.add(stream := _Stream(now, dict.fromkeys(range(len(answer)), now)))
        difference, response = None, ""
        try:
            async with contextlib.aclosing(read(self._client, case)) as events:
                async for response, event in events:  # noqa: B007 (it is used after the loop)
                    choice, now = event["index"], time.monotonic()
                    if difference := compare(case, answer, choice, counts[choice], event):
                        break
                    if counts[choice]:
                        findings.pause(now - stream.heard[choice])
                    stream.heard[choice] = now
                    if event["finish_reason"]:
                        del stream.heard[choice]
                    findings.events += 1
                    if sum(counts) == limit:
                        findings.abandoned += 1
                        return
                    counts[choice] += 1
        finally:
            self._open.remove(stream)
        for choice, count in enumerate(counts):
            difference = difference or compare(case, answer, choice, count, None)
        findings.answers += 1
        findings.identical += difference is None
        findings.difference = findings.difference or difference
        if not difference and await self._changed_hands(response):
            findings.interrupted[case.name] += 1

    async def _changed_hands(self, response: str) -> bool:
        """Whether two legs wrote parts of one choice, its prefill aside."""
        legs = (await self._client.get(f"/cluster/requests/{response}"))["legs"]
        writers = Counter(
            leg["choice"] for leg in legs if leg["stage"] != "prefill" and leg["output_tokens"]
        )
        return any(count > 1 for count in writers.values())
