"""What a frontend asks of its media processor's process."""

from typing import Literal, Protocol

from msgspec import Struct

from baton.ipc import Payload
from baton.media.limits import Limits
from baton.protocol.media import Item, Modality

Kind = Literal["image", "video", "audio", "image_embeds"]
THREADS = 4  # items that are prepared at once


class Setup(Struct, frozen=True):
    folder: str
    limits: Limits
    defaults: str  # the server's mm_processor_kwargs, as JSON


class ProcessRequest(Struct, frozen=True):
    kind: Kind
    key: bytes
    detail: str | None
    options: str  # the request's mm_processor_kwargs, as JSON


class Ready(Struct, frozen=True):
    placeholders: dict[Modality, str]
    reserved: tuple[str, ...]


class ProcessorCalls(Protocol):
    async def load(self, setup: Setup) -> Ready: ...

    async def prepare(self, request: ProcessRequest, file: Payload) -> tuple[Item, Payload]:
        """The item's payload is returned beside it, so that it is not copied."""
