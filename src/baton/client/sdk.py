"""Hooks into an SDK's HTTP client, and replaces each stream's body with one that reconnects.

The SDK's own client sends every try, so its timeouts, proxies and TLS settings apply to them all.
"""

import json
import ssl
import time
from collections.abc import AsyncIterator, Iterator
from typing import TypeVar

import anyio
import httpx2

from baton.client.resumption import (
    PATIENCE_SECONDS,
    RETRIED_STATUSES,
    ResumeError,
    Resumption,
    error_message,
)

C = TypeVar("C", bound=httpx2.Client | httpx2.AsyncClient)

_IS_RETRY = "baton_is_retry"  # an extension of a request, which the hook leaves alone
# A read timeout is not here, since it is the caller's own limit.
_CUTS = (
    httpx2.NetworkError,
    httpx2.RemoteProtocolError,
    httpx2.ProxyError,
    httpx2.ConnectTimeout,
    ConnectionError,
    ssl.SSLError,  # httpx2 lets this and the next through, if a TLS connection breaks
    anyio.EndOfStream,
)


def resumable(client: C, *, patience: float = PATIENCE_SECONDS) -> C:
    """Makes an SDK's HTTP client, sync or async, resume Baton's streams, and returns it.

        OpenAI(base_url=..., http_client=resumable(openai.DefaultHttpxClient()))

    After a cut, it waits up to `patience` seconds in all for the server to come back.
    """
    if not isinstance(client, httpx2.Client | httpx2.AsyncClient):
        raise TypeError(
            f"resumable() takes an httpx2 client, such as openai.DefaultHttpxClient(), "
            f"not {client!r}; an SDK that still uses httpx needs an upgrade"
        )

    def hook(response: httpx2.Response) -> None:
        if "Baton-Resumable" not in response.headers or _IS_RETRY in response.request.extensions:
            return
        if isinstance(client, httpx2.Client):
            response.stream = _SyncBody(client, response, patience)
        else:
            response.stream = _AsyncBody(client, response, patience)
        for name in ("Content-Encoding", "Content-Length"):  # they describe the first connection
            response.headers.pop(name, None)

    async def async_hook(response: httpx2.Response) -> None:
        hook(response)

    client.event_hooks["response"].append(hook if isinstance(client, httpx2.Client) else async_hook)
    return client


class _Body:
    """What the sync and the async body share."""

    def __init__(self, response: httpx2.Response, patience: float) -> None:
        self._request = response.request
        self._resumption = Resumption(patience)
        self._is_closed = False
        # The current connection's reply. The first is a copy, since the SDK reads the original.
        self._reply = httpx2.Response(
            response.status_code,
            headers=response.headers,
            stream=response.stream,
            request=response.request,
        )

    def _retry(self) -> httpx2.Request:
        first, headers = self._request, self._request.headers.copy()
        headers.update(self._resumption.headers)
        return httpx2.Request(
            first.method,
            first.url,
            headers=headers,
            stream=first.stream,
            extensions={**first.extensions, _IS_RETRY: True},
        )

    def _check_reply(self) -> None:
        if (status := self._reply.status_code) != 200:
            kind = ConnectionError if status in RETRIED_STATUSES else ResumeError
            raise kind(f"HTTP {status}: {error_message(self._reply.content)}")
        self._resumption.begin(self._reply.headers)

    def _delay_after(self, cut: Exception | None) -> float:
        """Raises what the SDKs report as an `APIConnectionError`, if it is time to give up."""
        if not self._resumption.can_resume or (delay := self._resumption.next_delay()) is None:
            cause = cut or "it ended early"
            raise httpx2.ReadError(f"the stream was cut, and could not be resumed: {cause}")
        return delay


class _SyncBody(_Body, httpx2.SyncByteStream):
    def __init__(self, client: httpx2.Client, response: httpx2.Response, patience: float) -> None:
        super().__init__(response, patience)
        self._client = client

    def __iter__(self) -> Iterator[bytes]:
        while not self._is_closed:
            cut = None
            try:
                if self._reply.is_closed:
                    self._reply = self._client.send(self._retry(), stream=True)
                if self._reply.status_code != 200:
                    self._reply.read()
                self._check_reply()
                for data in self._reply.iter_bytes():
                    yield from self._resumption.feed(data)
            except _CUTS as error:
                cut = error
            except ResumeError as error:
                yield _error_event(error)
                return
            finally:
                self._reply.close()
            if self._resumption.has_ended:
                return
            time.sleep(self._delay_after(cut))

    def close(self) -> None:
        self._is_closed = True
        self._reply.close()


class _AsyncBody(_Body, httpx2.AsyncByteStream):
    def __init__(
        self, client: httpx2.AsyncClient, response: httpx2.Response, patience: float
    ) -> None:
        super().__init__(response, patience)
        self._client = client

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while not self._is_closed:
            cut = None
            try:
                if self._reply.is_closed:
                    self._reply = await self._client.send(self._retry(), stream=True)
                if self._reply.status_code != 200:
                    await self._reply.aread()
                self._check_reply()
                async for data in self._reply.aiter_bytes():
                    for event in self._resumption.feed(data):
                        yield event
            except _CUTS as error:
                cut = error
            except ResumeError as error:
                yield _error_event(error)
                return
            finally:
                await self._reply.aclose()
            if self._resumption.has_ended:
                return
            await anyio.sleep(self._delay_after(cut))

    async def aclose(self) -> None:
        self._is_closed = True
        await self._reply.aclose()


def _error_event(error: ResumeError) -> bytes:
    """An event that each SDK raises as its own `APIError`, which callers already catch."""
    message = f"the stream was cut, and cannot be resumed: {error}"
    body = {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
    return f"event: error\ndata: {json.dumps(body)}\n\n".encode()
