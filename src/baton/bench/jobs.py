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
    """A request to send: a chat if it has a `question`, and otherwise a completion.

    A completion's prompt is random, except that `blocks` with equal ids are equal.
    """

    prompt_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()
    block_tokens: int = 0
    picture: str = field(default="", repr=False)  # a URL
    question: str = ""
    fields: dict[str, Any] = field(default_factory=dict, hash=False)  # more of the request's

    @property
    def is_text(self) -> bool:
        """Whether it is real text, whose answer may end before `output_tokens`."""
        return bool(self.question) and not self.picture


@dataclass
class Outcome:
    job: Job
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of each event that carried tokens
    tokens: int = 0
    error: str | None = None
    text: str = ""  # of a chat's answer
    history: list[int] = field(default_factory=list)  # the conversation's tokens, with this turn's

    @property
    def ttft(self) -> float:
        return self.arrivals[0] - self.sent


class Sender:
    """Sends one run's jobs to one server. No two runs share a prefix."""

    def __init__(
        self,
        client: Client,
        model: str,
        on_done: Callable[[Job], None] = lambda _: None,
        round_number: int = 0,
    ) -> None:
        self.round_number = round_number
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
        route = "/v1/chat/completions" if job.question else "/v1/completions"
        body: dict[str, Any] = {
            "model": self._model,
            **({"messages": _messages(job)} if job.question else {"prompt": prompt}),
            "max_tokens": job.output_tokens,
            "temperature": 0,
            "ignore_eos": not job.is_text,
            "stream_options": {"include_usage": True},
            **job.fields,
        }
        if job.is_text:
            # An earlier `baton bench` sent the same text. The second field is llama.cpp's.
            body |= {"cache_salt": str(self._salt), "cache_prompt": False}
        outcome = Outcome(job, due or time.perf_counter())
        if history is not None:
            body["return_token_ids"], outcome.history = True, prompt
        self.outcomes.append(outcome)
        has_usage = False
        try:
            async for event in self._client.stream(route, body):
                if event.get("choices") and not _only_opens(event["choices"][0]):
                    outcome.arrivals.append(time.perf_counter())
                    outcome.tokens += 1
                    outcome.history += event["choices"][0].get("token_ids") or []
                    outcome.text += _said(event["choices"][0])
                if isinstance(usage := event.get("usage"), dict):
                    outcome.tokens = usage.get("completion_tokens") or outcome.tokens
                    has_usage = True
                    if job.question:  # only the server knows how many tokens a chat has
                        outcome.job = replace(job, prompt_tokens=usage.get("prompt_tokens") or 0)
            if job.is_text:
                if not (outcome.arrivals and has_usage):  # an event may hold several tokens
                    outcome.error = "the stream had no answer, or no usage to count its tokens by"
            elif not outcome.arrivals or outcome.tokens < job.output_tokens:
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
    if not job.picture:
        return [{"role": "user", "content": job.question}]
    picture = {"type": "image_url", "image_url": {"url": job.picture}}
    return [{"role": "user", "content": [picture, {"type": "text", "text": job.question}]}]


def _said(choice: dict[str, Any]) -> str:
    delta = choice.get("delta") or {}
    reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
    return f"{reasoning}{delta.get('content') or ''}"


def _only_opens(choice: dict[str, Any]) -> bool:
    """Whether the event only announces a chat's role, which a server may do before any compute."""
    delta = choice.get("delta") or {}
    said = any(value for name, value in delta.items() if name != "role")
    return bool(delta.get("role")) and not said and not choice.get("finish_reason")
