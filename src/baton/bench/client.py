"""A small streaming client for OpenAI-compatible servers."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any, Self

import aiohttp
import msgspec

from baton.client.resumption import (
    RETRIED_STATUSES,
    ResumeError,
    Resumption,
    error_message,
    fields,
)
from baton.tls import client_context, describe_failure


class ClientError(Exception):
    pass


class Disconnected(ClientError):
    """The connection failed or broke, or the server is away for now."""


class Client:
    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        ca_file: str | None = None,
        silence: float = 600.0,
    ) -> None:
        """`url` may end in /v1 or not. A reply that is silent for `silence` seconds has failed."""
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=client_context(ca_file)),
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=silence),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def model(self) -> str:
        """The first listed model that generates. Only Baton's list says which ones do not."""
        try:
            cards = msgspec.json.decode(await self._read("GET", "/v1/models"))["data"]
            generating = (card for card in cards if card.get("task", "generate") == "generate")
            return str(next(generating, cards[0])["id"])
        except (msgspec.DecodeError, LookupError, TypeError, AttributeError) as error:
            raise ClientError(f"{self.url}/v1/models lists no model") from error

    async def get(self, route: str) -> Any:
        return await self._call("GET", route)

    async def post(self, route: str, body: object = None) -> Any:
        return await self._call("POST", route, body)

    async def _call(self, method: str, route: str, body: object = None) -> Any:
        try:
            return msgspec.json.decode(await self._read(method, route, body))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ClientError(f"{self.url}{route} is not JSON") from error

    async def _read(self, method: str, route: str, body: object = None) -> bytes:
        try:
            async with self._session.request(method, self.url + route, json=body) as response:
                await _check(response)
                return await response.read()
        except aiohttp.ClientSSLError as error:
            raise self._tls_error(error) from error
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            # A TLS port hangs up on plain HTTP.
            hung_up = isinstance(error, aiohttp.ServerDisconnectedError)
            advice = "; if it has TLS, use https://" * (hung_up and self.url.startswith("http:"))
            raise Disconnected(f"no server answers at {self.url} ({error}){advice}") from error

    def _tls_error(self, error: aiohttp.ClientSSLError) -> ClientError:
        cause = describe_failure(error.__cause__ or error)
        return ClientError(f"cannot connect to {self.url}: {cause}")

    async def stream(
        self,
        route: str,
        body: dict[str, Any],
        resumption: Resumption | None = None,
        on_cut: Callable[[Disconnected], None] = lambda _: None,
    ) -> AsyncGenerator[dict[str, Any]]:
        """The events of a streamed reply. Only with a `resumption` does it go on after a cut.

        `on_cut` is called before each new try.
        """
        try:
            data = msgspec.json.encode(body | {"stream": True})
        except UnicodeEncodeError as error:
            raise ClientError("the text is not valid UTF-8") from error
        resumption = resumption or Resumption(patience=0)
        while True:
            try:
                async with contextlib.aclosing(self._connect(route, data, resumption)) as events:
                    async for event in events:
                        yield event
                return
            except Disconnected as cut:
                if not resumption.can_resume or (delay := resumption.next_delay()) is None:
                    raise
                on_cut(cut)
                await asyncio.sleep(delay)
            except ResumeError as error:
                raise ClientError(f"the stream was cut, and cannot be resumed: {error}") from error

    async def _connect(
        self, route: str, data: bytes, resumption: Resumption
    ) -> AsyncGenerator[dict[str, Any]]:
        """The events that come over one connection."""
        headers = {"Content-Type": "application/json"} | resumption.headers
        try:
            async with self._session.post(self.url + route, data=data, headers=headers) as response:
                if resumption.can_resume and response.status != 200:
                    kind = Disconnected if response.status in RETRIED_STATUSES else ResumeError
                    raise kind(f"HTTP {response.status}: {error_message(await response.read())}")
                await _check(response)
                resumption.begin(response.headers)
                async for received in response.content.iter_any():
                    for found in map(fields, resumption.feed(received)):
                        if (text := found.get(b"data")) is None:
                            continue
                        if text == b"[DONE]":
                            return
                        event = msgspec.json.decode(text, type=dict[str, Any])
                        if event.get("error"):
                            raise ClientError(error_message(text))
                        yield event
                        if event.get("type") == "message_stop":
                            return
        except aiohttp.ClientSSLError as error:
            raise self._tls_error(error) from error
        except (aiohttp.SocketTimeoutError, msgspec.DecodeError) as error:
            raise ClientError(str(error)) from error
        except (aiohttp.ClientError, TimeoutError, ConnectionError) as error:
            raise Disconnected(str(error) or type(error).__name__) from error
        raise Disconnected("the stream ended early")


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status == 401:  # the server's own advice is about headers, not flags
        has_key = "Authorization" in response.request_info.headers
        fault = "refuses this key" if has_key else "needs a key"
        raise ClientError(
            f"HTTP 401: {response.url.origin()} {fault}; give --api-key, or set BATON_API_KEY"
        )
    if response.status != 200:
        raise ClientError(f"HTTP {response.status}: {error_message(await response.read())}")
