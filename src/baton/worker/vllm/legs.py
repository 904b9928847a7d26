"""Carries out frontends' commands on a vLLM server.

Each running leg has an asyncio task. Cancelling the task aborts the leg's request to vLLM.
"""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from baton.protocol import messages as m
from baton.protocol.sequence import LegId, Sequence
from baton.worker.vllm import bodies
from baton.worker.vllm.client import ServerError
from baton.worker.vllm.exchange import Exchange
from baton.worker.vllm.server import Server

Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]
# vLLM checks these limits only inside a step, which then fails for every request in it. The first
# is below vLLM's, which adds stop ids of its own.
_MAX_STOP_IDS, _MAX_BIASES = 112, 1024


@dataclass(eq=False)
class _Leg:
    exchange: Exchange | None  # None for an encode leg
    task: asyncio.Task[None] | None = None  # None while the leg is only reserved
    lacking: set[bytes] = field(default_factory=set)  # the media items that it waits for
    supplied: asyncio.Event = field(default_factory=asyncio.Event)


class LegTasks:
    def __init__(self, server: Server, report: Callable[[m.Report], None], spawn: Spawn) -> None:
        self.prefills = 0  # legs that were run in order to be handed off
        self.begun = 0  # requests sent to the server so far
        self._server, self._report, self._spawn = server, report, spawn
        self._legs: dict[LegId, _Leg] = {}

    def __len__(self) -> int:
        return len(self._legs)

    @property
    def sent(self) -> int:
        """How many of this worker's requests the server should have now."""
        return sum(leg.task is not None and not leg.lacking for leg in self._legs.values())

    def exchanges(self) -> dict[LegId, Exchange]:
        return {name: leg.exchange for name, leg in self._legs.items() if leg.exchange}

    def drop_frontend(self, frontend: str, *, report: bool) -> None:
        for name in [name for name in self._legs if name.frontend == frontend]:
            self._end(name)
            if report:
                self._report(m.Dropped(name))

    def handle(self, command: m.Command) -> None:
        name, leg = command.leg, self._legs.get(command.leg)
        match command:
            case m.Reserve():
                self._open(name, command.sequence, command.files)
                self._report(m.Reserved(name))
            case m.Run():
                self._run(command, leg)
            case m.Encode():
                leg = self._legs[name] = _Leg(None)
                leg.task = self._spawn(self._encode(command))
            case m.Offer() if leg:
                self._report(m.Offered(name))
            case m.Pull() if leg and leg.exchange:
                leg.task = self._spawn(self._catch_up(name, leg, leg.exchange))
            case m.Release() if leg and leg.exchange:
                self._end(name)
                self._report(m.Released(name, leg.exchange.length))
            case m.Supply():
                if command.source:
                    self._report(m.Supplied(name, command.source.lease, whole=True))
                if leg and command.key in leg.lacking:
                    leg.lacking.remove(command.key)
                    if not leg.lacking:
                        leg.supplied.set()
            case m.Cancel():
                self._end(name)
            case m.Lend():
                self._report(m.Dropped(name))
            case m.Offer() | m.Pull() | m.Release() | m.AdapterPiece():
                pass

    def _open(self, name: LegId, sequence: Sequence, files: dict[bytes, bytes]) -> _Leg:
        self._legs[name] = _Leg(Exchange(self._server, name, sequence, files, self._report))
        return self._legs[name]

    def _run(self, run: m.Run, reserved: _Leg | None) -> None:
        sequence, files = run.sequence, run.files
        if reserved and reserved.exchange:
            files = reserved.exchange.files
            self._end(run.leg)
        if why := _unservable(sequence):
            self._report(m.Refused(run.leg, why))
        elif sequence.media and not files:  # they went with a reservation that was dropped
            self._report(m.Dropped(run.leg))
        else:
            # A reservation is lost only after a long silence, so the lease may have ended too.
            handover = run.source.handover if run.source and reserved else b""
            self.prefills += run.hand_off
            leg = self._open(run.leg, sequence, files)
            leg.task = self._spawn(self._serve(run, leg, handover))

    async def _serve(self, run: m.Run, leg: _Leg, handover: bytes) -> None:
        exchange, sequence = leg.exchange, run.sequence
        assert exchange
        self._prepare(exchange)
        if self._server.encoder_cache and not handover:
            leg.lacking = {span.key for span in sequence.media if span.start >= exchange.cached}
            if leg.lacking:
                self._report(m.NeedEmbeddings(run.leg, list(leg.lacking)))
                await leg.supplied.wait()
        self._report(m.Computing(run.leg, sequence.length if handover else exchange.cached))
        was_alone, begun = len(self._legs) == 1, self.begun
        await exchange.run(hand_off=run.hand_off, handover=handover)
        del self._legs[run.leg]
        is_special = handover or sequence.media or sequence.forward or sequence.needs_prompt_outputs
        if not is_special and was_alone and begun == self.begun and exchange.first_token:
            seconds = exchange.first_token - exchange.began
            self._server.timing.prefilled(exchange.cached, sequence.length, seconds)

    async def _catch_up(self, name: LegId, leg: _Leg, exchange: Exchange) -> None:
        """vLLM cannot pull a running sequence's KV, so recompute it while the holder goes on."""
        self._prepare(exchange)
        await exchange.prefill()
        leg.task = None
        self._report(m.CaughtUp(name))

    def _prepare(self, exchange: Exchange) -> None:
        sequence, ranks = exchange.sequence, self._server.ranks
        self.begun += 1
        exchange.cached, number = self._server.cache_index.find(sequence)
        # vLLM picks a rank by load alone, so ask for the one that has most of the prompt cached.
        if len(ranks) > 1 and number in ranks and 2 * exchange.cached > sequence.length:
            is_free = ranks[number].waiting <= min(rank.waiting for rank in ranks.values())
            exchange.rank = number if is_free else None
        self._server.cache_index.expect(sequence)

    async def _encode(self, command: m.Encode) -> None:
        name = command.leg
        assert command.payload  # always sent, since this worker reports no cached media
        self._report(m.Computing(name, 0))
        cache = self._server.encoder_cache
        cached = cache is not None and cache.touch(command.key)
        try:
            if not cached:
                request = bodies.to_encode(command.key, command.payload)
                await self._server.client.call("POST", request.path, request.body())
        except ServerError as error:
            await self._server.check_health()
            self._report(m.Refused(name, f"vLLM says: {error}", error.status))
        else:
            self._report(m.Offered(name))
            self._report(m.Encoded(name, cached))
        del self._legs[name]

    def _end(self, name: LegId) -> None:
        if (leg := self._legs.pop(name, None)) and leg.task:
            leg.task.cancel()


def _unservable(sequence: Sequence) -> str | None:
    sampling = sequence.sampling
    if sampling.min_tokens and len(sampling.stop_ids) > _MAX_STOP_IDS:
        return f"with min_tokens, a vLLM server takes {_MAX_STOP_IDS} stop_token_ids"
    if len(sampling.bias) > _MAX_BIASES:
        return f"a vLLM server takes {_MAX_BIASES} entries of logit_bias"
    if sequence.scope.adapter and not sequence.forward:
        return "a vLLM server takes LoRA adapters only with --passthrough"
    if sampling.reduction:
        return "a vLLM server makes embeddings only with --passthrough"
    if sequence.media and sequence.needs_prompt_outputs:
        return "a vLLM server gives prompt logprobs for media only with --passthrough"
    return None
