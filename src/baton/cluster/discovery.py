"""`--join URL`: asks a frontend over HTTP for the control addresses that workers should dial."""

import asyncio
import logging
import re
from collections.abc import Callable
from urllib.parse import urlsplit

import msgspec

from baton.addresses import ANY_IPV4, ANY_IPV6, address_towards
from baton.errors import SetupError
from baton.protocol.joining import JOIN_PATH, FrontendAddress, Invitation, join_request
from baton.tls import client_context, describe_failure

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_REPLY_SECONDS = 5.0
_MAX_REPLY_BYTES = 1 << 20


class Polling:
    """Polls a frontend, which may not have started yet and may restart."""

    def __init__(self, url: str, token: str, ca_file: str | None = None) -> None:
        self._tls = client_context(ca_file)
        self._url = url.rstrip("/").removesuffix("/v1")
        self._shown = re.sub(r"//[^/]*@", "//", self._url)  # without a password
        self._has_worked = False
        self._body = msgspec.json.encode(join_request(token))

    async def run(self, found: Callable[[list[FrontendAddress]], None]) -> None:
        """Calls `found` with all the frontends after every poll, and keeps going through outages.

        Raises SetupError if the join is refused before it has ever worked.
        """
        import aiohttp  # slow to import, and most servers never join another

        timeout, trouble = aiohttp.ClientTimeout(_REPLY_SECONDS), None
        connector = aiohttp.TCPConnector(ssl=self._tls)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            while True:
                try:
                    async with session.post(
                        self._url + JOIN_PATH, data=self._body, allow_redirects=False
                    ) as reply:
                        if reply.status >= 500 or reply.status in (408, 429):
                            raise aiohttp.ClientError(f"HTTP {reply.status}")
                        body = b""
                        while len(body) < _MAX_REPLY_BYTES and not reply.content.at_eof():
                            body += await reply.content.readany()
                    found([await self._locate(each) for each in self._read(reply.status, body)])
                    self._has_worked, trouble = True, None
                except (aiohttp.ClientError, TimeoutError, SetupError) as error:
                    # After a successful join, a passing error from a proxy must not end every host.
                    if isinstance(error, SetupError) and not self._has_worked:
                        raise
                    if isinstance(error, aiohttp.ClientSSLError) and not self._has_worked:
                        cause = describe_failure(error.__cause__ or error)
                        raise SetupError(f"cannot join {self._shown}: {cause}") from None
                    found([])
                    if trouble is None:
                        trouble = str(error).replace(self._url, self._shown) or "it does not answer"
                        log.info("waiting for the frontend at %s: %s", self._shown, trouble)
                await asyncio.sleep(_POLL_SECONDS)

    def _read(self, status: int, body: bytes) -> list[FrontendAddress]:
        try:
            if status != 200:
                message = msgspec.json.decode(body)["error"]["message"]
                raise SetupError(f"{self._shown} refused to be joined: {message}")
            return msgspec.json.decode(body, type=Invitation).frontends
        except (msgspec.DecodeError, LookupError, TypeError):
            raise SetupError(f"{self._shown} is not a Baton frontend (HTTP {status})") from None

    async def _locate(self, frontend: FrontendAddress) -> FrontendAddress:
        """Replaces a wildcard in the frontend's control address with the host in the URL."""
        host, address = urlsplit(self._url).hostname or "", frontend.address
        wildcard = f"//{ANY_IPV4}:"
        if f"//[{ANY_IPV6}]:" in address:  # it accepts IPv4 and IPv6; this host may have only one
            wildcard = f"//[{ANY_IPV6}]:"
            if ":" in (await asyncio.to_thread(address_towards, host) or host):
                host = f"[{host}]"
        return FrontendAddress(frontend.name, address.replace(wildcard, f"//{host}:"))
