"""Estimates a vLLM server's costs by timing its requests, since its hardware may be anything."""

import secrets
import time

from baton.engine.costs import nudge
from baton.protocol.costs import Costs
from baton.worker.vllm.bodies import COMPLETIONS, Request
from baton.worker.vllm.client import Client

_PROMPT, _STEPS = 128, 4
_LEAST_SECONDS = 1e-4


class Timing:
    def __init__(self, guess: Costs) -> None:
        self.costs = guess

    async def probe(self, client: Client, vocab: int, max_length: int) -> None:
        """Sets the first estimates from trial requests. The first two only warm the server up."""

        async def seconds(prompt: int, answer: int) -> float:
            ids = [vocab // 2 + number for number in range(prompt)]
            fields = {"prompt": ids, "max_tokens": answer, "ignore_eos": True, "temperature": 0}
            body = Request(COMPLETIONS, fields | {"cache_salt": secrets.token_hex(16)}).body()
            start = time.monotonic()
            await client.call("POST", COMPLETIONS, body)
            return time.monotonic() - start

        length = min(_PROMPT, max_length - 1) - 1  # under a 128-token block, so none is cached
        await seconds(length, 1)
        await seconds(1, 2)
        one = await seconds(1, 1)
        more = await seconds(1, 1 + _STEPS)
        long = await seconds(length, 1)
        # Against noise, neither figure may fall below a tenth of a one-token request.
        step, reading = max((more - one) / _STEPS, one / 10), max(long - one, one / 10)
        self._scale(step / self.costs.step, reading / self.costs.prefill(0, length))

    def decoded(self, streams: int, keys: int, seconds: float) -> None:
        """Records the time of a step that only decoded."""
        self._scale(nudge(seconds / self.costs.decode(streams, keys)), 1.0)

    def prefilled(self, start: int, end: int, seconds: float) -> None:
        """Records the time of a prefill that had the server to itself."""
        if end - start >= _PROMPT:
            seconds = max(seconds - self.costs.step, _LEAST_SECONDS)
            self._scale(1.0, nudge(seconds / self.costs.prefill(start, end)))

    def _scale(self, reading: float, computing: float) -> None:
        c = self.costs
        self.costs = Costs(
            step=c.step * reading,
            stream=c.stream * computing,
            key=c.key * reading,
            token=c.token * computing,
            pair=c.pair * computing,
            moved=c.moved * computing,
        )
