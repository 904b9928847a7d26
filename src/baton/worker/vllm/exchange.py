"""One leg's requests to vLLM, and the reports that come of them.

- A handover is sent once at most, since its blocks may be reused as soon as it has been.
- A request that fails before its first token is tried once more. After that token the leg is
  dropped, and its frontend decides whether the sequence can go on.
"""

import contextlib
import logging
import time
from collections.abc import Callable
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
    params: dict[str, Any]  # the holder's kv_transfer_params, untouched
    tokens: int  # of the prompt, as the holder counted


class Exchange:
    def __init__(
        self,
        server: Server,
        leg: LegId,
        sequence: Sequence,
        files: dict[bytes, bytes],
        say: Callable[[m.Report], None],
    ) -> None:
        self.sequence = sequence
        self.length = sequence.length  # with the tokens that it has reported
        self.cached = 0  # as far as is known beforehand
        self.rank: int | None = None  # the data-parallel rank to ask for
        self.began = self.first_token = 0.0
        self._server = server
        self._leg = leg
        self.files = files
        self._say = say
        self._handover: Handover | None = None

    async def read(self) -> None:
        """Brings the sequence into the prefix cache, if it can."""
        with contextlib.suppress(ServerError):
            await self._post(bodies.to_read(self.sequence, self.files))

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
                is_own = error.status < 500
                if not is_own:
                    await self._server.check_health()
                    log.warning("%s: vLLM failed it: %s", self.sequence.request, error)
                if self.length > self.sequence.length:
                    return self._say(m.Dropped(self._leg))
                if hand_off and forward and is_own:  # the taker will give the client vLLM's own
                    return self._say(m.Released(self._leg, self.length))
                if is_own or is_last:
                    return self._say(m.Refused(self._leg, f"vLLM says: {error}", error.status))
                self._handover = None

    async def _hand_over(self) -> None:
        request = bodies.to_read(self.sequence, self.files)
        reply = decode(await self._post(request, bodies.TO_HAND_OVER), replies.Prefilled)
        counts, handover = self._tally(reply.usage), b""
        self.first_token = time.monotonic()
        if reply.kv_transfer_params:
            tokens = counts.cached + counts.computed_prompt
            handover = msgspec.json.encode(Handover(reply.kv_transfer_params, tokens))
        else:
            log.warning("vLLM kept no KV for the taker; start it with --kv-transfer-config")
        self._say(m.Released(self._leg, self.length, handover, counts))

    async def _answer(self) -> None:
        sequence, sampling = self.sequence, self.sequence.sampling
        request = bodies.to_answer(sequence, self.files, self._server.max_length)
        transfer = self._handover.params if self._handover else None
        usage: replies.Usage | None = None
        last: m.Token | None = None  # it waits for the usage, which follows at once

        def take(reply: replies.Reply) -> None:
            nonlocal usage, last
            usage = reply.usage or usage
            for choice in reply.choices:
                if choice.finish_reason not in (None, "stop", "length"):
                    raise ServerError(f"it ended the request with {choice.finish_reason!r}")
                tokens = choice.tokens(sampling.logprobs)
                for number, (token, logprobs) in enumerate(tokens, 1):
                    made = m.Token(self._leg, self.length, token, logprobs=logprobs)
                    if self.length == sequence.length and sequence.needs_prompt_outputs:
                        scores = reply.prompt_logprobs(
                            sequence.prompt, sampling.prompt_logprobs or 0
                        )
                        made = replace(made, prompt_logprobs=scores)
                    if choice.finish_reason and number == len(tokens):
                        last = replace(
                            made, finish="stop" if token in sampling.stop_ids else "length"
                        )
                    else:
                        self._emit(made, usage)

        if sequence.needs_prompt_outputs:
            take(decode(await self._post(request, transfer), replies.Reply))
        else:
            opening = self._server.client.open(
                "POST", request.path, request.body(transfer), self._headers()
            )
            async with opening as response:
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
        client = self._server.client
        async with client.open(forward.method, forward.path, body, self._headers()) as response:
            kind, rest = response.headers.get("content-type", ""), b""
            if response.status >= 500:
                await self._server.check_health()
            if kind.startswith(_STREAM):
                async for data in events(response):
                    if self.length == self.sequence.length and b'"error"' in data[:64]:
                        await self._server.check_health()  # another may still serve it
                    reply = Reply(response.status, kind, data)
                    self._emit(m.Token(self._leg, self.length, 0, reply=reply), None)
            else:
                rest = await response.read()
        reply = Reply(response.status, kind, rest)
        self._emit(m.Token(self._leg, self.length, 0, "stop", reply=reply), None)

    def _emit(self, token: m.Token, usage: replies.Usage | None) -> None:
        if (is_first := self.length == self.sequence.length) or token.finish:
            token = replace(token, counts=self._tally(usage))
            self.first_token = time.monotonic() if is_first else self.first_token
        self.length += 1
        self._say(token)

    def _tally(self, usage: replies.Usage | None) -> TokenCounts:
        """vLLM says what was cached only at the end, and then of the holder if there was one."""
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
        return await self._server.client.call("POST", request.path, body, self._headers())

    def _headers(self) -> dict[str, str]:
        leg, forward = self._leg, self.sequence.forward
        own = {"x-request-id": f"{self.sequence.request}-{leg.sequence}-{leg.epoch}"}
        rank = {} if self.rank is None else {"x-data-parallel-rank": str(self.rank)}
        return (forward.headers if forward else JSON | own) | rank
