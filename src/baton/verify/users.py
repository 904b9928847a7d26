"""Clients that replay the recorded requests, and check each event as it comes."""

import contextlib
import math
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from baton.bench.client import Client, ClientError, Disconnected
from baton.verify.answers import Answer, compare, read
from baton.verify.cases import Case
from baton.verify.cuts import Cut, Cutter
from baton.verify.findings import Findings

Recording = list[tuple[Case, Answer]]

USERS = 6  # of the first model and its adapters
OTHER_USERS = 3  # of each other model
_ABANDONED_SHARE = 0.15
_CUT_SHARE = 0.25


@dataclass
class Users:
    client: Client
    findings: Findings
    stopping: bool = False
    # For each open request, when each unfinished choice last had an event, or else was sent.
    _open: dict[object, dict[int, float]] = field(default_factory=dict)
    # A request that was sent before this time may have lost its frontend.
    _unsafe_until: float = -math.inf

    async def run(self, draw: random.Random, recording: Recording) -> None:
        """Plays one user, who repeats the requests in random order until `stopping` is set."""
        while True:
            for case, answer in draw.sample(recording, len(recording)):
                if self.stopping:
                    return
                leaves = draw.random() < _ABANDONED_SHARE
                limit = draw.randrange(sum(map(len, answer))) if leaves else None
                cuts = random.Random(draw.random()) if draw.random() < _CUT_SHARE else None
                try:
                    await self._replay(case, answer, limit, cuts)
                except ClientError as error:
                    self.findings.answers += 1
                    raise ClientError(f"a request ({case.name}) failed: {error}") from error

    def have_progressed(self, since: float) -> bool:
        """Whether every sequence that was open at `since` has had a token after that."""
        return all(at >= since for heard in self._open.values() for at in heard.values())

    @contextlib.contextmanager
    def losing_frontend(self) -> Iterator[None]:
        """Connections may break in this block. At any other time, that fails the run."""
        self._unsafe_until = math.inf
        yield
        self._unsafe_until = time.monotonic()

    async def _replay(
        self, case: Case, answer: Answer, limit: int | None, cuts: random.Random | None
    ) -> None:
        """Replays one request. With a `limit`, leaves after that many events."""
        findings, counts, now = self.findings, [0] * len(answer), time.monotonic()
        heard = self._open[key := object()] = dict.fromkeys(range(len(answer)), now)
        difference, response, sent = None, "", now
        cutter, lost = Cutter(cuts, sum(map(len, answer))), Counter[str]()

        def note_cut(error: Disconnected) -> None:
            is_ours = isinstance(error.__cause__, Cut)
            if not is_ours and sent > self._unsafe_until:
                raise ClientError(f"its connection broke, though no frontend died: {error}")
            lost["cuts" if is_ours else "breaks"] += 1

        try:
            async with contextlib.aclosing(read(self.client, case, cutter, note_cut)) as events:
                async for response, event in events:  # noqa: B007 (it is used after the loop)
                    choice, now = event["index"], time.monotonic()
                    if difference := compare(case, answer, choice, counts[choice], event):
                        break
                    if counts[choice] and not lost["cuts"]:
                        findings.pause(now - heard[choice])
                    heard[choice] = now
                    if event["finish_reason"]:
                        del heard[choice]
                    findings.events += 1
                    if sum(counts) == limit:
                        findings.abandoned += 1
                        return
                    counts[choice] += 1
        except Disconnected as error:
            note_cut(error)
            if any(counts):
                raise
            return  # its frontend died before it replied, so there is nothing to resume
        finally:
            del self._open[key]
        for choice, count in enumerate(counts):
            difference = difference or compare(case, answer, choice, count, None)
        findings.answers += 1
        findings.identical += difference is None
        findings.difference = findings.difference or difference
        if difference:
            return
        if lost:
            findings.resumed[case.route] += 1
            findings.cuts += lost["cuts"]
            findings.breaks += lost["breaks"]
            return
        try:
            await self._count_legs(case, response)
        except ClientError:
            if sent > self._unsafe_until:  # or else its record may have gone with its frontend
                raise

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
