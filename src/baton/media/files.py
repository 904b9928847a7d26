"""Wraps media files as items without decoding them, for vLLM workers, which process the files."""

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
        """`placeholders` gives the id and the text of each modality's placeholder token."""
        self._placeholders = placeholders
        self._reserved = reserved

    async def ready(self) -> Ready:
        spellings = {modality: text for modality, (_, text) in self._placeholders.items()}
        return Ready(spellings, self._reserved)

    async def prepare(self, request: ProcessRequest, data: bytes) -> Item:
        if request.kind == "image_embeds":
            raise _unsupported("image_embeds", None)
        if request.options != "{}":
            raise _unsupported("a request's own mm_processor_kwargs", "mm_processor_kwargs")
        token, text = self._placeholders[request.kind]
        payload = msgspec.msgpack.encode(File(request.kind, token, data))
        return Item(request.key, text * FILE_ROWS, token, (Stretch(FILE_ROWS),), payload)

    async def close(self) -> None:
        pass


def _unsupported(what: str, param: str | None) -> RequestError:
    message = f"with --engine vllm, only --passthrough takes {what}"
    return RequestError(message, param=param, code="unsupported_parameter")
