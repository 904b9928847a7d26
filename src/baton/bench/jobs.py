"""Sends one request (a `Job`), and records what the client saw (an `Outcome`)."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from baton.bench.client import Client, ClientError

# Ids in this range exist in the vocabularies in common use, and are not special tokens.
_IDS = (1000, 30000)


@dataclass(frozen=True)
class Job:
    """A request to send. Its prompt is random, except that `blocks` with equal ids are equal."""

    prompt_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()
    block_tokens: int = 0
    picture: str = field(default="", repr=False)  # a URL; with one, the job is a chat
    question: str = ""


@dataclass
class Outcome:
    job: Job
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of each event that carried tokens
    tokens: int = 0
    error: str | None = None
    history: list[int] = field(default_factory=list)  # the conversation's tokens, with this turn's

    @property
    def ttft(self) -> float:
        return self.arrivals[0] - self.sent


class Sender:
    """Sends one run's jobs to one server. No two runs share a prefix."""

    def __init__(
        self, client: Client, model: str, on_done: Callable[[Job], None] = lambda _: None
    ) -> None:
        self.outcomes: list[Outcome] = []
        self._client = client
        self._model = model
        self._on_done = on_done
        self._random = np.random.default_rng()
        self._salt = int(self._random.integers(1 << 62))

    async def send(
        self, job: Job, due: float | None = None, history: list[int] | None = None
    ) -> Outcome:
        """Sends the job. Times count from `due`, so a generator that falls behind hides no delay.

        With a `history`, the job is the next turn of a conversation.
        """
        prompt = (history or []) + self._prompt(job)
        route = "/v1/chat/completions" if job.picture else "/v1/completions"
        body: dict[str, Any] = {
            "model": self._model,
            **({"messages": _messages(job)} if job.picture else {"prompt": prompt}),
            "max_tokens": job.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream_options": {"include_usage": True},
        }
        outcome = Outcome(job, due or time.perf_counter())
        if history is not None:
            body["return_token_ids"], outcome.history = True, prompt
        self.outcomes.append(outcome)
        try:
            async for event in self._client.stream(route, body):
                if event.get("choices") and not _only_opens(event["choices"][0]):
                    outcome.arrivals.append(time.perf_counter())
                    outcome.tokens += 1
                    outcome.history += event["choices"][0].get("token_ids") or []
                if isinstance(usage := event.get("usage"), dict):
                    outcome.tokens = usage.get("completion_tokens") or outcome.tokens
                    if job.picture:  # only the server knows how many tokens a picture has
                        outcome.job = replace(job, prompt_tokens=usage.get("prompt_tokens") or 0)
            if not outcome.arrivals or outcome.tokens < job.output_tokens:
                outcome.error = "the answer was shorter than asked for; is ignore_eos supported?"
        except ClientError as error:
            outcome.error = str(error)
        self._on_done(job)
        return outcome

    def _prompt(self, job: Job) -> list[int]:
        parts = [
            np.random.default_rng([self._salt, name]).integers(*_IDS, job.block_tokens)
            for name in job.blocks
        ]
        rest = max(0, job.prompt_tokens - len(parts) * job.block_tokens)
        ids = np.concatenate([*parts, self._random.integers(*_IDS, rest)])
        prompt: list[int] = ids[: job.prompt_tokens].tolist()
        return prompt


def _messages(job: Job) -> list[dict[str, Any]]:
    picture = {"type": "image_url", "image_url": {"url": job.picture}}
    return [{"role": "user", "content": [picture, {"type": "text", "text": job.question}]}]


def _only_opens(choice: dict[str, Any]) -> bool:
    """Whether the event only announces a chat's role, which a server may do before any compute."""
    delta = choice.get("delta") or {}
    said = any(value for name, value in delta.items() if name != "role")
    return bool(delta.get("role")) and not said and not choice.get("finish_reason")
