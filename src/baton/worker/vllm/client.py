"""An HTTP client for one vLLM server."""

import contextlib
import os
from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeVar

import aiohttp
import msgspec

T = TypeVar("T")

JSON = {"content-type": "application/json"}
_CONNECT_SECONDS = 10.0
_IDLE_SECONDS = 4.0  # vLLM closes an idle connection after 5


class ServerError(Exception):
    """A request failed. `status` is vLLM's, or 502 if there was no usable reply."""

    def __init__(self, message: str, status: int = 502) -> None:
        super().__init__(message)
        self.status = status


class Problem(msgspec.Struct):
    message: str = ""
    code: Any = None


class _Refusal(Problem):
    error: Problem | str | None = None
    detail: Any = None


class Client:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        key = os.environ.get("VLLM_API_KEY")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS),
            headers={"Authorization": f"Bearer {key}"} if key else None,
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._session.close()

    @contextlib.asynccontextmanager
    async def open(
        self, method: str, path: str, body: bytes = b"", headers: Mapping[str, str] = JSON
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving the `with` early closes the connection, which makes vLLM abort the request."""
        try:
            async with self._session.request(
                method, self._url + path, data=body or None, headers=headers, allow_redirects=False
            ) as response:
                yield response
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise ServerError(str(error) or type(error).__name__) from error

    async def call(
        self, method: str, path: str, body: bytes = b"", headers: Mapping[str, str] = JSON
    ) -> bytes:
        async with self.open(method, path, body, headers) as response:
            await check(response)
            return await response.read()

    async def read(self, path: str, shape: type[T]) -> T:
        return decode(await self.call("GET", path), shape)


def decode(data: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=shape)
    except msgspec.DecodeError as error:
        raise ServerError(f"its reply is not one of vLLM's: {error}") from None


async def check(response: aiohttp.ClientResponse) -> None:
    if response.status == 200:
        return
    said: object = None
    with contextlib.suppress(msgspec.DecodeError):
        refusal = msgspec.json.decode(await response.read(), type=_Refusal)
        problem = refusal.error or refusal
        said = (problem if isinstance(problem, str) else problem.message) or refusal.detail
    raise ServerError(str(said or response.reason)[:1000], response.status)


async def events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Yields the reply as it arrives, cut only between server-sent events."""
    rest = b""
    async for data in response.content.iter_any():
        whole, end, rest = (rest + data).rpartition(b"\n\n")
        if end:
            yield whole + end
    if rest:
        yield rest
