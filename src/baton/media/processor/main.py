"""The entry point of the media processor's process, which client.py starts."""

import asyncio
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from baton.errors import RequestError, SetupError
from baton.ipc import Payload, Rpc, RpcMessage, connect_to_parent
from baton.media.processor.messages import Kind, ProcessorCalls, ProcessRequest, Ready, Setup
from baton.protocol.media import Item

Prepare = Callable[[Kind, bytes, bytes, Any, dict[str, Any]], Item]
Load = Callable[[Setup], tuple[Ready, Prepare]]
_NICENESS = 10


class _Handler(ProcessorCalls):
    def __init__(self, load: Load) -> None:
        self._load = load

    async def load(self, setup: Setup) -> Ready:
        try:
            ready, self._prepare = self._load(setup)
        except (SetupError, RequestError) as error:
            raise SetupError(str(error)) from error
        except Exception as error:
            raise SetupError(f"the model's media processor cannot be loaded: {error!r}") from error
        os.nice(_NICENESS)  # only after loading, so that it starts as fast as the workers do
        return ready

    async def prepare(self, request: ProcessRequest, file: Payload) -> tuple[Item, Payload]:
        arguments = request.kind, file.data, request.key, request.detail
        try:
            item = await asyncio.to_thread(self._prepare, *arguments, json.loads(request.options))
        except RequestError:
            raise
        except Exception as error:  # decoders and processors raise all kinds on a bad file
            raise RequestError(f"it cannot be processed: {error!r:.300}") from error
        return replace(item, payload=b""), Payload(item.payload)


async def serve(load: Load) -> None:
    frontend = connect_to_parent(RpcMessage)
    frontend.ended.add_done_callback(lambda _: os._exit(0))  # even while the processor loads
    await Rpc(frontend, _Handler(load)).closed.wait()


def _load(setup: Setup) -> tuple[Ready, Prepare]:
    from baton.media.processor.processor import Processor

    processor = Processor(Path(setup.folder), setup.limits, json.loads(setup.defaults))
    return Ready(processor.placeholders, processor.reserved), processor.prepare


if __name__ == "__main__":
    asyncio.run(serve(_load))
