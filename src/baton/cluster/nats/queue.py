"""The prefill queue on a broker: a JetStream work queue of tickets, and their claims.

router/tickets.py has the rules, which allow any message here to be lost, late or repeated.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable

from nats import errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import JetStreamContext
from nats.js.api import AckPolicy, ConsumerConfig, RetentionPolicy, StorageType
from nats.js.errors import NotFoundError

from baton.cluster.nats.connection import FAULTS, REPLY_SECONDS
from baton.cluster.nats.records import Claim, RecordError, Seal
from baton.protocol.sequence import LegId

_CONSUMER = "workers"
_TICKET_SECONDS = 30.0  # by then its frontend has stopped waiting for a claim
_MAX_BYTES = 16 << 20  # of the broker's memory, which is some 60,000 tickets
_MAX_PULLERS = 8192
_PULL_SECONDS = 5.0
_CLAIM_SECONDS = 1.0
# After a claim times out, that frontend's tickets are skipped for this long. Otherwise a frozen
# frontend would hold up a worker once for each of its tickets.
_SKIP_SECONDS = 3.0
_GRANTED, _REFUSED = b"granted", b"refused"

Subscription = JetStreamContext.PullSubscription


class PrefillQueue:
    """The queue, as seen through one connection."""

    def __init__(self, client: Client, seal: Seal) -> None:
        self._client = client
        self._js = client.jetstream(timeout=REPLY_SECONDS)
        self._seal = seal
        self._stream = f"baton_{seal.namespace}_prefill"
        self._subject = f"baton.{seal.namespace}.prefill"
        self._skipped: dict[str, float] = {}  # until when each frontend's tickets are skipped

    async def open(self) -> None:
        try:
            await self._js.consumer_info(self._stream, _CONSUMER)
        except NotFoundError:
            await self._js.add_stream(
                name=self._stream,
                subjects=[self._subject],
                retention=RetentionPolicy.WORK_QUEUE,
                storage=StorageType.MEMORY,
                max_age=_TICKET_SECONDS,
                max_bytes=_MAX_BYTES,
            )
            config = ConsumerConfig(
                durable_name=_CONSUMER,
                ack_policy=AckPolicy.EXPLICIT,
                ack_wait=2 * _CLAIM_SECONDS,
                max_waiting=_MAX_PULLERS,
            )
            await self._js.add_consumer(self._stream, config)

    async def publish(self, tickets: asyncio.Queue[LegId]) -> None:
        while True:
            await self._js.publish(self._subject, self._seal.close("ticket", await tickets.get()))

    async def answer(self, frontend: str, grants: Callable[[LegId, str], bool]) -> None:
        async def claimed(message: Msg) -> None:
            with contextlib.suppress(RecordError):
                claim = self._seal.open("claim", message.data, Claim)
                await message.respond(_GRANTED if grants(claim.ticket, claim.worker) else _REFUSED)

        await self._client.subscribe(self._claims(frontend), cb=claimed)

    async def subscribe(self) -> Subscription:
        return await self._js.pull_subscribe_bind(_CONSUMER, self._stream)

    async def unsubscribe(self, source: Subscription) -> None:
        with contextlib.suppress(*FAULTS):
            await source.unsubscribe()

    async def pull(self, source: Subscription, worker: str, is_idle: Callable[[], bool]) -> bool:
        """Waits a while for a ticket, and claims it. True if the claim was granted."""
        try:
            [message] = await source.fetch(1, _PULL_SECONDS)
        except TimeoutError:
            await self.open()  # a lost queue looks like an empty one, so check that it exists
            return False
        if not is_idle():
            await message.nak()
            return False
        try:
            granted = await self._claim(self._seal.open("ticket", message.data, LegId), worker)
        except RecordError:
            granted = False
        await message.ack()
        return granted

    async def _claim(self, ticket: LegId, worker: str) -> bool:
        if time.monotonic() < self._skipped.get(ticket.frontend, -math.inf):
            return False
        claim = self._seal.close("claim", Claim(ticket, worker))
        try:
            reply = await self._client.request(self._claims(ticket.frontend), claim, _CLAIM_SECONDS)
        except errors.NoRespondersError:
            return False
        except TimeoutError:
            now = time.monotonic()
            self._skipped = {name: until for name, until in self._skipped.items() if until > now}
            self._skipped[ticket.frontend] = now + _SKIP_SECONDS
            return False
        return reply.data == _GRANTED

    def _claims(self, frontend: str) -> str:
        return f"baton.{self._seal.namespace}.claims.{frontend}"
