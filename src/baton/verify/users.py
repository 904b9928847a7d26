"""Clients that replay the recorded requests, and check each event as it comes."""

import contextlib
import random
import time
from collections import Counter
from dataclasses import dataclass, field

from baton.bench.client import Client, ClientError
from baton.verify.answers import Answer, compare, read
from baton.verify.cases import Case
from baton.verify.findings import Findings

Recording = list[tuple[Case, Answer]]

USERS = 6  # of the first model and its adapters
OTHER_USERS = 3  # of each other model
_ABANDONED_SHARE = 0.15


@dataclass
class Users:
    client: Client
    findings: Findings
    stopping: bool = False
    # For each open request, when each unfinished choice last had an event, or else was sent.
    _open: dict[object, dict[int, float]] = field(default_factory=dict)

    async def run(self, draw: random.Random, recording: Recording) -> None:
        """Plays one user, who repeats the requests in random order until `stopping` is set."""
        while True:
            for case, answer in draw.sample(recording, len(recording)):
                if self.stopping:
                    return
                leaves = draw.random() < _ABANDONED_SHARE
                limit = draw.randrange(sum(map(len, answer))) if leaves else None
                try:
                    await self._replay(case, answer, limit)
                except ClientError as error:
                    self.findings.answers += 1
                    raise ClientError(f"a request ({case.name}) failed: {error}") from error

    def have_progressed(self, since: float) -> bool:
        """Whether every sequence that was open at `since` has had a token after that."""
        return all(at >= since for heard in self._open.values() for at in heard.values())

    async def _replay(self, case: Case, answer: Answer, limit: int | None) -> None:
        """Replays one request. With a `limit`, disconnects after that many events."""
        findings, counts, now = self.findings, [0] * len(answer), time.monotonic()
        heard = self._open[key := object()] = dict.fromkeys(range(len(answer)), now)
        difference, response = None, ""
        try:
            async with contextlib.aclosing(read(self.client, case)) as events:
                async for response, event in events:  # noqa: B007 (it is used after the loop)
                    choice, now = event["index"], time.monotonic()
                    if difference := compare(case, answer, choice, counts[choice], event):
                        break
                    if counts[choice]:
                        findings.pause(now - heard[choice])
                    heard[choice] = now
                    if event["finish_reason"]:
                        del heard[choice]
                    findings.events += 1
                    if sum(counts) == limit:
                        findings.abandoned += 1
                        return
                    counts[choice] += 1
        finally:
            del self._open[key]
        for choice, count in enumerate(counts):
            difference = difference or compare(case, answer, choice, count, None)
        findings.answers += 1
        findings.identical += difference is None
        findings.difference = findings.difference or difference
        if not difference:
            await self._count_legs(case, response)

    async def _count_legs(self, case: Case, response: str) -> None:
        """An answer changed hands if several legs, other than a prefill, wrote one choice.

        A text that is pooled changed hands if it had a second leg.
        """
        legs = (await self.client.get(f"/cluster/requests/{response}"))["legs"]
        self.findings.drafted += sum(leg["drafted_tokens"] for leg in legs)
        self.findings.accepted += sum(leg["accepted_tokens"] for leg in legs)
        writers = Counter(
            leg["choice"] for leg in legs if leg["stage"] != "prefill" and leg["output_tokens"]
        )
        if case.texts:
            writers = Counter(leg["choice"] for leg in legs)
        if any(count > 1 for count in writers.values()):
            self.findings.interrupted[case.name] += 1
