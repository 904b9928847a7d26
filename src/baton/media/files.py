"""Items for workers that read files with a processor of their own. Nothing is decoded here."""

from collections.abc import Mapping

import msgspec

from baton.errors import RequestError
from baton.media.processor.messages import ProcessRequest, Ready
from baton.protocol.media import FILE_ROWS, File, Item, Modality, Stretch

PASS_THROUGH = "; if vLLM itself takes it, serve with --passthrough"


class FileWrapper:
    def __init__(
        self, placeholders: Mapping[Modality, tuple[int, str]], reserved: tuple[str, ...]
    ) -> None:
        """`placeholders` are each modality's token, by id and by spelling."""
        self._placeholders = placeholders
        self._reserved = reserved

    async def ready(self) -> Ready:
        spellings = {modality: text for modality, (_, text) in self._placeholders.items()}
        return Ready(spellings, self._reserved)

    async def prepare(self, order: ProcessRequest, data: bytes) -> Item:
        if order.kind == "image_embeds":
            raise _unsupported("image_embeds", None)
        if order.options != "{}":
            raise _unsupported("a request's own mm_processor_kwargs", "mm_processor_kwargs")
        token, text = self._placeholders[order.kind]
        payload = msgspec.msgpack.encode(File(order.kind, token, data))
        return Item(order.key, text * FILE_ROWS, token, (Stretch(FILE_ROWS),), payload)

    async def close(self) -> None:
        pass


def _unsupported(what: str, param: str | None) -> RequestError:
    message = f"with --engine vllm, only --passthrough takes {what}"
    return RequestError(message, param=param, code="unsupported_parameter")
