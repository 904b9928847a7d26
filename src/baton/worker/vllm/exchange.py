"""Makes one leg's HTTP requests to vLLM, and turns the replies into reports for the frontend.

- A handover is sent at most once, since the holder may reuse its blocks as soon as it has been.
- A request that fails before its first token is tried once more. If it fails later, the leg is
  dropped, and the frontend decides whether the sequence can go on elsewhere.
"""

import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from baton.protocol import messages as m
from baton.protocol.sequence import Forward, LegId, Reply, Sequence, TokenCounts
from baton.worker.vllm import bodies, replies
from baton.worker.vllm.client import JSON, ServerError, check, decode, events
from baton.worker.vllm.server import Server

log = logging.getLogger(__name__)

_STREAM = "text/event-stream"


class Handover(Struct):
    """What a prefill server gives a decode server, so that it can pull the prompt's KV."""

    params: dict[str, Any]  # the holder's kv_transfer_params, untouched
    tokens: int  # of the prompt, as the holder counted


@dataclass(eq=False)
class Exchange:
    server: Server
    leg: LegId
    sequence: Sequence
    files: dict[bytes, bytes]
    report: Callable[[m.Report], None]
    generated: int = 0  # tokens reported so far
    cached: int = 0  # tokens that the cache index expects the server to have
    rank: int | None = None  # the data-parallel rank to ask for
    began: float = 0.0
    first_token: float = 0.0
    _handover: Handover | None = None

    @property
    def length(self) -> int:
        return self.sequence.length + self.generated

    async def prefill(self) -> None:
        """Brings the sequence into the server's prefix cache. A failure is ignored."""
        with contextlib.suppress(ServerError):
            await self._post(bodies.to_prefill(self.sequence, self.files))

    async def run(self, *, hand_off: bool, handover: bytes) -> None:
        self._handover = msgspec.json.decode(handover, type=Handover) if handover else None
        self.began, forward = time.monotonic(), self.sequence.forward
        for is_last in (False, True):
            try:
                if hand_off:
                    await self._hand_over()
                else:
                    await (self._pass_through(forward) if forward else self._answer())
                return
            except ServerError as error:
                is_bad_request = error.status < 500
                if not is_bad_request:
                    await self.server.check_health()
                    log.warning("%s: vLLM failed it: %s", self.sequence.request, error)
                if self.generated:
                    return self.report(m.Dropped(self.leg))
                if (
                    hand_off and forward and is_bad_request
                ):  # the taker will pass vLLM's error through
                    return self.report(m.Released(self.leg, self.length))
                if is_bad_request or is_last:
                    return self.report(m.Refused(self.leg, f"vLLM says: {error}", error.status))
                self._handover = None

    async def _hand_over(self) -> None:
        request = bodies.to_prefill(self.sequence, self.files)
        reply = decode(await self._post(request, bodies.TO_HAND_OVER), replies.Prefilled)
        counts, handover = self._token_counts(reply.usage), b""
        self.first_token = time.monotonic()
        if reply.kv_transfer_params:
            tokens = counts.cached + counts.computed_prompt
            handover = msgspec.json.encode(Handover(reply.kv_transfer_params, tokens))
        else:
            log.warning("vLLM kept no KV for the taker; start it with --kv-transfer-config")
        self.report(m.Released(self.leg, self.length, handover, counts))

    async def _answer(self) -> None:
        sequence, sampling = self.sequence, self.sequence.sampling
        request = bodies.to_answer(sequence, self.files, self.server.max_length)
        transfer = self._handover.params if self._handover else None
        usage: replies.Usage | None = None
        last: m.Token | None = None  # held back until the usage, which follows it at once

        def take(reply: replies.Reply) -> None:
            nonlocal usage, last
            usage = reply.usage or usage
            for choice in reply.choices:
                if choice.finish_reason not in (None, "stop", "length"):
                    raise ServerError(f"it ended the request with {choice.finish_reason!r}")
                tokens = choice.tokens(sampling.logprobs)
                for number, (token, logprobs) in enumerate(tokens, 1):
                    made = m.Token(self.leg, self.length, token, logprobs=logprobs)
                    if not self.generated and sequence.needs_prompt_outputs:
                        count = sampling.prompt_logprobs or 0
                        made = replace(made, prompt_logprobs=reply.scores(sequence.prompt, count))
                    if choice.finish_reason and number == len(tokens):
                        is_stop = token in sampling.stop_ids
                        last = replace(made, finish="stop" if is_stop else "length")
                    else:
                        self._emit(made, usage)

        if sequence.needs_prompt_outputs:
            take(decode(await self._post(request, transfer), replies.Reply))
        else:
            client, body = self.server.client, request.body(transfer)
            async with client.open("POST", request.path, body, self._headers()) as response:
                await check(response)
                async for data in events(response):
                    for reply in replies.read_events(data):
                        take(reply)
        if last is None:
            raise ServerError("its reply ended before the answer did")
        self._emit(last, usage)

    async def _pass_through(self, forward: Forward) -> None:
        body = forward.body
        if self._handover:
            body = bodies.as_given(forward).body(self._handover.params)
        client = self.server.client
        async with client.open(forward.method, forward.path, body, self._headers()) as response:
            kind, rest = response.headers.get("content-type", ""), b""
            if response.status >= 500:
                await self.server.check_health()
            if kind.startswith(_STREAM):
                async for data in events(response):
                    if not self.generated and b'"error"' in data[:64]:
                        await self.server.check_health()  # if it is down, another worker takes over
                    reply = Reply(response.status, kind, data)
                    self._emit(m.Token(self.leg, self.length, 0, reply=reply), None)
            else:
                rest = await response.read()
        reply = Reply(response.status, kind, rest)
        self._emit(m.Token(self.leg, self.length, 0, "stop", reply=reply), None)

    def _emit(self, token: m.Token, usage: replies.Usage | None) -> None:
        if not self.generated or token.finish:
            token = replace(token, counts=self._token_counts(usage))
        if not self.generated:
            self.first_token = time.monotonic()
        self.generated += 1
        self.report(token)

    def _token_counts(self, usage: replies.Usage | None) -> TokenCounts:
        """Works out where the prompt's KV came from.

        vLLM reports cached tokens only at the end, and after a handover it reports the holder's.
        The cache index's estimate fills those gaps.
        """
        sequence, handover = self.sequence, self._handover
        known = handover.tokens if handover else sequence.length
        length = usage.prompt_tokens if usage else known
        expansion = length - sequence.length if sequence.media else 0
        is_past_media = sequence.media and self.cached > sequence.media[-1].start
        cached = min(max(0, self.cached + expansion * bool(is_past_media)), length - 1)
        if handover:
            return TokenCounts(cached, length - cached, expansion=expansion)
        cached = cached if usage is None or usage.cached is None else usage.cached
        computed = max(0, length - len(sequence.output) - cached)
        return TokenCounts(cached, computed_prompt=computed, expansion=expansion)

    async def _post(self, request: bodies.Request, transfer: bodies.Json | None = None) -> bytes:
        body = request.body(transfer)
        return await self.server.client.call("POST", request.path, body, self._headers())

    def _headers(self) -> dict[str, str]:
        leg, forward = self.leg, self.sequence.forward
        own = {"x-request-id": f"{self.sequence.request}-{leg.sequence}-{leg.epoch}"}
        rank = {} if self.rank is None else {"x-data-parallel-rank": str(self.rank)}
        return (forward.headers if forward else JSON | own) | rank
