"""Learns a vLLM server's costs from the outside, since its hardware may be anything."""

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
        """The first requests also warm the server up. The rest set the costs outright."""

        async def seconds(prompt: int, answer: int) -> float:
            ids = [vocab // 2 + number for number in range(prompt)]
            fields = {"prompt": ids, "max_tokens": answer, "ignore_eos": True, "temperature": 0}
            body = Request(COMPLETIONS, fields | {"cache_salt": secrets.token_hex(16)}).body()
            start = time.monotonic()
            await client.call("POST", COMPLETIONS, body)
            return time.monotonic() - start

        length = min(_PROMPT, max_length - 1) - 1  # less than a block, where those are 128
        await seconds(length, 1)
        await seconds(1, 2)
        one = await seconds(1, 1)
        more = await seconds(1, 1 + _STEPS)
        long = await seconds(length, 1)
        # No step takes less than a small part of a whole request, whatever the noise says.
        step, reading = max((more - one) / _STEPS, one / 10), max(long - one, one / 10)
        self._scale(step / self.costs.step, reading / self.costs.prefill(0, length))

    def decoded(self, streams: int, keys: int, seconds: float) -> None:
        """A step took so long, with no prompt in it."""
        self._scale(nudge(seconds / self.costs.decode(streams, keys)), 1.0)

    def prefilled(self, start: int, end: int, seconds: float) -> None:
        """With the server to itself."""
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
