"""`Publishers`: each model's socket for KV events, which outlives a swap of its weights.

An endpoint has one publisher at a time. In an upgrade the old server clears its workers' pages and
closes its sockets, and then the successor opens them. Subscribers reconnect by themselves.
"""

import asyncio
import logging
from collections.abc import Collection, Mapping
from functools import partial

from baton.errors import SetupError
from baton.server.deployment import Deployment
from baton.server.tasks import together
from baton.telemetry.kv_events import KvEvents

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 0.2  # closing a socket drops what it has not sent
_RETRY_SECONDS = 0.05
_PATIENT_TRIES = 200


class Publishers:
    def __init__(self, current: Mapping[str, Deployment]) -> None:
        """`current` is kept up to date with each model's deployment."""
        self.inherited: Collection[str] = ()  # endpoints that only `take_over` opens
        self._current = current
        self._open: dict[str, KvEvents] = {}  # by the model's name

    def prepare(self, deployment: Deployment) -> None:
        """Opens the socket before any worker starts, so that a bad endpoint fails early."""
        endpoint = deployment.plan.settings.kv_events
        if endpoint and endpoint not in self.inherited and deployment.name not in self._open:
            self._open_for(deployment)

    def switch(self, old: Deployment | None, new: Deployment) -> None:
        if events := self._open.get(new.name):
            new.dispatcher.observers.append(events)
            if old:
                _detach(events, old)

    async def take_over(self) -> None:
        """Opens the inherited endpoints, as soon as the old server has closed them."""
        endpoints = {name: each.plan.settings.kv_events for name, each in self._current.items()}
        await together(*(self._take_over(n) for n in endpoints if endpoints[n] in self.inherited))

    async def hand_over(self) -> None:
        for name, events in self._open.items():
            _detach(events, self._current[name])
        if self._open:
            await asyncio.sleep(_FLUSH_SECONDS)
        self.close()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    async def _take_over(self, model: str) -> None:
        tries = 0
        while model not in self._open:
            try:
                self._open_for(self._current[model])
            except SetupError as error:
                if (tries := tries + 1) == _PATIENT_TRIES:
                    log.error("no KV events are published, until this passes: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
        self.switch(None, self._current[model])

    def _open_for(self, deployment: Deployment) -> None:
        settings = deployment.plan.settings
        assert settings.kv_events
        events = KvEvents(settings.kv_events, settings.kv_events_replay, settings.kv_events_topic)
        events.adapter_name = partial(self._adapter_name, deployment.name)
        self._open[deployment.name] = events

    def _adapter_name(self, model: str, digest: str) -> str | None:
        adapters = self._current[model].service.adapters
        return next((name for name, each in adapters.items() if each.digest == digest), None)


def _detach(events: KvEvents, deployment: Deployment) -> None:
    """Subscribers must forget these workers' pages, which no new request can use."""
    deployment.dispatcher.observers.remove(events)
    for worker in deployment.worker_ids:
        events.left(worker)
