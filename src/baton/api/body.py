"""Reads a request's body, within limits on its size and time."""

import asyncio
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest

from baton.errors import RequestError
from baton.frontend.parsing import decode

MAX_BODY_BYTES = 16 << 20
_BODY_SECONDS = 60.0
# A larger body is decoded on a thread, so that streams go on between the decoder's passes.
_INLINE_BYTES = 1 << 20


async def read_fields(
    http: HttpRequest, context_tokens: int = 0, file_bytes: int = 0
) -> dict[str, Any]:
    """Reads a JSON object. The size limit grows to fit `file_bytes` of files in base64."""
    parts = await read_body(http, MAX_BODY_BYTES + file_bytes * 4 // 3)
    if sum(map(len, parts)) <= _INLINE_BYTES:
        return decode(b"".join(parts), context_tokens)
    return await asyncio.to_thread(lambda: decode(b"".join(parts), context_tokens))


async def read_body(http: HttpRequest, limit: int) -> list[bytes]:
    too_large = RequestError(f"the body exceeds {limit} bytes", status=413)
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    parts, size = [], 0
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in http.stream():
                parts.append(part)
                if (size := size + len(part)) > limit:
                    raise too_large
    except (ClientDisconnect, TimeoutError) as error:
        raise RequestError("the body did not arrive whole", status=408) from error
    return parts
