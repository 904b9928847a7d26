"""Reads the adapters that a Python caller's `lora_request`s name, and keeps the latest few."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from baton.errors import RequestError
from baton.frontend.services import Services
from baton.llm.params import LoRARequest
from baton.protocol.adapters import Adapter

# Takes an adapter's path, and the name of the model that it is for.
ReadAdapter = Callable[[str, str], Awaitable[Adapter]]

_KEPT_BYTES = 2 << 30  # an adapter that no longer fits is read from its path again


class AdapterCache:
    def __init__(self, services: Services, read: ReadAdapter) -> None:
        self._services, self._read = services, read
        self._kept: dict[tuple[str, str, int, str], Adapter] = {}  # the latest used is last
        self._reading = asyncio.Lock()  # so that many streams of one adapter read it once

    async def get(self, model: str, requests: Iterable[LoRARequest]) -> dict[LoRARequest, Adapter]:
        return {request: await self._get(model, request) for request in dict.fromkeys(requests)}

    async def _get(self, model: str, request: LoRARequest) -> Adapter:
        if not request.lora_path:
            if adapter := self._services.named(model).adapters.get(request.lora_name):
                return adapter
            message = f"the adapter {request.lora_name!r} needs a lora_path"
            raise RequestError(message, param="lora_request")
        key = model, request.lora_name, request.lora_int_id, str(request.lora_path)
        if request.load_inplace or key not in self._kept:
            async with self._reading:
                if request.load_inplace or key not in self._kept:
                    self._kept[key] = await self._read(str(request.lora_path), model)
        adapter = self._kept[key] = self._kept.pop(key)
        while sum(len(each.data) for each in self._kept.values()) > _KEPT_BYTES:
            del self._kept[next(iter(self._kept))]
        return adapter
