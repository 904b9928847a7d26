"""The load patterns. Each sends its jobs, and says which requests and token gaps are measured."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from baton.bench.jobs import Job, Outcome, Sender
from baton.bench.pictures import data_url, new_picture
from baton.bench.prompts import Prompts, TextName, TextOptions, read_prompts

Name = Literal["single", "prefill", "batch", "mixed", "turns", "images"]
USUAL: tuple[Name, ...] = ("single", "prefill", "batch", "mixed")

# It asks for more than one token, so that a server with a prefill pool has to hand it off.
LONG_PROMPT = Job(1536, 4)
QUESTIONS = ("Describe this picture.", "Which colour is the most common here?")


class LoadResult(NamedTuple):
    outcomes: list[Outcome]  # every request that ran to an end
    timed: list[Outcome]  # those whose time to first token counts
    gaps: list[tuple[float, float]]  # when each gap ended, from the start, and its length
    seconds: float
    unfinished_tokens: int = 0  # of streams that were cut off when the run ended
    second_questions: Sequence[Outcome] = ()  # about pictures that the server has seen
    quiet_gaps: Sequence[float] = ()  # while no pictures arrived


@dataclass(frozen=True)
class Users:
    """A closed loop: each user sends its next request when the last is answered."""

    job: Job
    users: int
    requests: int

    async def run(self, sender: Sender) -> LoadResult:
        return await _closed_loop(sender, itertools.repeat(self.job, self.requests), self.users)


@dataclass(frozen=True)
class Texts:
    """A closed loop of real text. Each round has other requests, the same for every server."""

    prompts: Prompts
    options: TextOptions

    @property
    def requests(self) -> int:
        users = self.options.users
        return max(users, self.options.requests or users * self.prompts.requests)

    async def run(self, sender: Sender) -> LoadResult:
        first = sender.round_number * self.requests
        jobs = (self.prompts.job(first + n, self.options) for n in range(self.requests))
        return await _closed_loop(sender, jobs, self.options.users)


@dataclass(frozen=True)
class Arrivals:
    """An open loop: each request is sent on time, however slow the replies are."""

    schedule: tuple[tuple[float, Job], ...]

    @property
    def requests(self) -> int:
        return len(self.schedule)

    async def run(self, sender: Sender) -> LoadResult:
        start = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for offset, job in self.schedule:
                await asyncio.sleep(start + offset - time.perf_counter())
                group.create_task(sender.send(job, min(start + offset, time.perf_counter())))
        return _judge_all(sender.outcomes, start)


@dataclass(frozen=True)
class Mixed:
    """Users keep streaming while long prompts arrive one after another."""

    short: Job
    users: int
    job: Job
    requests: int

    async def run(self, sender: Sender) -> LoadResult:
        async with _streaming(sender, self.short, self.users):
            start = time.perf_counter()
            long = [await sender.send(self.job) for _ in range(self.requests)]
        short = [outcome for outcome in sender.outcomes if outcome.job is self.short]
        ended, unfinished = _ended(sender.outcomes)
        return LoadResult(ended, long, _gaps(short, start), time.perf_counter() - start, unfinished)


@dataclass(frozen=True)
class Images:
    """Measures requests with pictures, in two parts.

    First, an idle server gets two questions about each of some pictures. Then users keep streaming
    while new pictures arrive one after another, and for as long again while none do.
    """

    short: Job
    users: int
    asked_twice: int
    arriving: int

    @property
    def requests(self) -> int:
        return 2 * self.asked_twice + self.arriving

    async def run(self, sender: Sender) -> LoadResult:
        # Made beforehand, or making them would show in the gaps.
        pictures = [data_url(new_picture()) for _ in range(self.asked_twice + self.arriving)]
        began, firsts, seconds = time.perf_counter(), [], []
        for picture in pictures[: self.asked_twice]:
            firsts.append(await sender.send(question(picture, 0)))
            seconds.append(await sender.send(question(picture, 1)))
        async with _streaming(sender, self.short, self.users):
            start = time.perf_counter()
            for picture in pictures[self.asked_twice :]:
                await sender.send(question(picture, 0))
            busy = time.perf_counter() - start
            await asyncio.sleep(busy)
        gaps = _gaps([outcome for outcome in sender.outcomes if outcome.job is self.short], start)
        # A gap that began while a picture was in flight counts as caused by that picture.
        during = [(end, length) for end, length in gaps if end - length < busy]
        quiet = [length for end, length in gaps if end - length >= busy]
        ended, unfinished = _ended(sender.outcomes)
        return LoadResult(
            ended, firsts, during, time.perf_counter() - began, unfinished, seconds, quiet
        )


@dataclass(frozen=True)
class Turns:
    """Conversations. Each turn sends the whole history so far, plus a new message."""

    opening: Job
    job: Job
    users: int
    turns: int

    @property
    def requests(self) -> int:
        return self.users * self.turns

    async def run(self, sender: Sender) -> LoadResult:
        async def user(number: int) -> None:
            history: list[int] = []
            # Without pauses the users would keep in step, and any router would look lucky.
            for turn, pause in enumerate(np.random.default_rng(number).uniform(0, 2, self.turns)):
                await asyncio.sleep(pause)
                outcome = await sender.send(self.job if turn else self.opening, history=history)
                history = outcome.history

        start = time.perf_counter()
        await asyncio.gather(*map(user, range(self.users)))
        return _judge_all(sender.outcomes, start)


Load = Users | Texts | Arrivals | Mixed | Images | Turns


class Scenario(NamedTuple):
    name: str
    load: Load
    headlines: tuple[str, ...]  # the figures by which servers are compared
    sweep: tuple[str, float] | None = None  # in a sweep, the axis's name and this scenario's value


def workload(name: Name, answer: int) -> Scenario:
    match name:
        case "single":
            return Scenario(name, Users(Job(32, answer), 1, 2), ("output_tokens_per_s",))
        case "prefill":
            return Scenario(name, Users(Job(1024, 1), 1, 2), ("prompt_tokens_per_s",))
        case "batch":
            return Scenario(name, Users(Job(128, answer), 16, 16), ("output_tokens_per_s",))
        case "mixed":
            load = Mixed(Job(32, answer), 4, LONG_PROMPT, 6)
            return Scenario(name, load, ("gap_p99_ms", "ttft_p50_ms"))
        case "turns":
            return Scenario(name, Turns(Job(512, 32), Job(32, 32), 5, 6), ("ttft_mean_ms",))
        case "images":
            headlines = ("ttft_p50_ms", "second_ttft_p50_ms", "gap_p99_ms")
            return Scenario(name, Images(Job(32, answer), 4, 2, 2), headlines)


def text_workload(name: TextName, options: TextOptions) -> Scenario:
    headlines = ("output_tokens_per_s", "decode_tokens_per_s")
    return Scenario(name, Texts(read_prompts(name), options), headlines)


def question(picture: str, number: int) -> Job:
    return Job(0, LONG_PROMPT.output_tokens, picture=picture, question=QUESTIONS[number])


OPEN_LOOP_HEADLINES = ("goodput_per_s", "ttft_p99_ms", "gap_p99_ms")


def poisson(rate: float, job: Job, requests: int, seed: int, long_share: float = 0.0) -> Scenario:
    random = np.random.default_rng(seed)
    waits = random.exponential(1 / rate, requests)
    jobs = [
        LONG_PROMPT if rank < long_share * requests else job
        for rank in random.permutation(requests)
    ]
    schedule = tuple(zip((np.cumsum(waits) - waits[0]).tolist(), jobs, strict=True))
    return Scenario(f"rate {rate:g}", Arrivals(schedule), OPEN_LOOP_HEADLINES, ("requests/s", rate))


def concurrent(users: int, job: Job, requests: int) -> Scenario:
    headlines = ("output_tokens_per_s", "gap_p99_ms")
    name = "1 user" if users == 1 else f"{users} users"
    return Scenario(name, Users(job, users, requests), headlines, ("users", users))


async def _closed_loop(sender: Sender, jobs: Iterator[Job], users: int) -> LoadResult:
    async def user() -> None:
        for job in jobs:
            await sender.send(job)

    start = time.perf_counter()
    await asyncio.gather(*(user() for _ in range(users)))
    return _judge_all(sender.outcomes, start)


@contextlib.asynccontextmanager
async def _streaming(sender: Sender, job: Job, count: int) -> AsyncIterator[None]:
    """Has users repeat the job. The `with` starts once all are streaming; its end cuts them off."""

    async def user() -> None:
        while not (await sender.send(job)).error:
            pass

    def streaming() -> int:
        own = (outcome for outcome in sender.outcomes if outcome.job is job)
        return sum(len(o.arrivals) > 1 or o.error is not None for o in own)

    async with asyncio.TaskGroup() as group:
        users = [group.create_task(user()) for _ in range(count)]
        while streaming() < count and not all(u.done() for u in users):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        yield
        for task in users:
            task.cancel()


def _ended(outcomes: list[Outcome]) -> tuple[list[Outcome], int]:
    """Returns the outcomes that were not cut off, and the total tokens of those that were."""
    ended = [o for o in outcomes if o.error or o.tokens >= o.job.output_tokens]
    return ended, sum(o.tokens for o in outcomes) - sum(o.tokens for o in ended)


def _judge_all(outcomes: list[Outcome], start: float) -> LoadResult:
    return LoadResult(outcomes, outcomes, _gaps(outcomes, start), time.perf_counter() - start)


def _gaps(outcomes: list[Outcome], start: float) -> list[tuple[float, float]]:
    return [
        (after - start, after - before)
        for outcome in outcomes
        for before, after in itertools.pairwise(outcome.arrivals)
        if after >= start
    ]
