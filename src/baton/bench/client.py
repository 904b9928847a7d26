"""A small streaming client for OpenAI-compatible servers."""

from collections.abc import AsyncGenerator
from typing import Any, Self

import aiohttp
import msgspec

from baton.tls import client_context, describe_failure


class ClientError(Exception):
    pass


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
            read_bufsize=1 << 20,  # limits an event's size; one may hold a whole prompt's logprobs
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
            raise ClientError(f"no server answers at {self.url} ({error}){advice}") from error

    def _tls_error(self, error: aiohttp.ClientSSLError) -> ClientError:
        cause = describe_failure(error.__cause__ or error)
        return ClientError(f"cannot connect to {self.url}: {cause}")

    async def stream(self, route: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any]]:
        """The events of a streamed reply."""
        try:
            data = msgspec.json.encode(body | {"stream": True})
        except UnicodeEncodeError as error:
            raise ClientError("the text is not valid UTF-8") from error
        headers = {"Content-Type": "application/json"}
        try:
            async with self._session.post(self.url + route, data=data, headers=headers) as response:
                await _check(response)
                async for line in response.content:
                    if not line.startswith(b"data:"):
                        continue
                    if line[5:].strip() == b"[DONE]":
                        return
                    event = msgspec.json.decode(line[5:], type=dict[str, Any])
                    if event.get("error"):
                        raise ClientError(_message(line[5:]))
                    yield event
        except aiohttp.ClientSSLError as error:
            raise self._tls_error(error) from error
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise ClientError(str(error) or type(error).__name__) from error
        raise ClientError("the stream ended early")


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status == 401:  # the server's own advice is about headers, not flags
        has_key = "Authorization" in response.request_info.headers
        fault = "refuses this key" if has_key else "needs a key"
        raise ClientError(
            f"HTTP 401: {response.url.origin()} {fault}; give --api-key, or set BATON_API_KEY"
        )
    if response.status != 200:
        raise ClientError(f"HTTP {response.status}: {_message(await response.read())}")


def _message(body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["error"]["message"])
    except (msgspec.DecodeError, LookupError, TypeError):
        return body[:200].decode(errors="replace")
