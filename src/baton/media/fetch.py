"""Fetches the bytes of a media URL that a request gives.

- With a list of hosts, only those hosts are allowed, even private ones. `*` in the list, or no
  list at all, allows every public host.
- A host is looked up once for a connection, and only the addresses that were checked are used.
- Each redirect is checked as the first URL was, and may lead only to http(s).
- Errors name a host at most. The rest of a URL may be a secret, or megabytes long.
"""

import asyncio
import binascii
import contextlib
import io
import ipaddress
import os
import re
import socket
import stat
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from baton.errors import RequestError
from baton.media.limits import Limits

# Called with the size of each part of a file before that part is kept. Raises if there is no room.
Reserve = Callable[[int], None]

_PIECE = 1 << 17  # characters that are decoded between two turns of the event loop
_MAX_URL = 1 << 14
_REDIRECTS = (301, 302, 303, 307, 308)
_BASE64 = re.compile(r"; ?base64,", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_GLOBAL_V6 = ipaddress.IPv6Network("2000::/3")
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")
# Not every Python that we run on knows that these are not global. The last two are tunnels.
_SPECIAL = tuple(
    map(
        ipaddress.ip_network,
        ("192.0.0.0/24", "192.88.99.0/24", "3fff::/20", "2001::/23", "2002::/16"),
    )
)


def is_public(text: str) -> bool:
    """Whether this is a plainly written address of one host on the open internet."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    if isinstance(address, ipaddress.IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            address = ipaddress.IPv4Address(address.packed[-4:])
        elif address not in _GLOBAL_V6:
            return False
    special = any(address in network for network in _SPECIAL)
    return address.is_global and not address.is_multicast and not special


class _Guard(AbstractResolver):
    def __init__(self, allowed: Sequence[str], resolver: AbstractResolver | None) -> None:
        self._allowed = {_canonical(host) for host in allowed if host != "*"}
        self._allows_public = not allowed or "*" in allowed
        self._resolver = resolver

    def check_name(self, host: str) -> None:
        """Runs before the DNS look-up, which would itself leak a name to an outside server."""
        if not self._allows_public and _canonical(host) not in self._allowed:
            raise RequestError(
                f"{host[:255]} is not among the server's --allowed-media-domains; send a data URL"
            )

    def check(self, host: str, addresses: Iterable[str]) -> None:
        if _canonical(host) not in self._allowed and not all(map(is_public, addresses)):
            raise RequestError(
                f"{host} is a private, loopback or link-local address; send a data URL, "
                "or start the server with this host in --allowed-media-domains"
            )

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await (self._resolver or aiohttp.ThreadedResolver()).resolve(host, port, family)
        self.check(host, (each["host"] for each in found))
        return found

    async def close(self) -> None:
        """Whoever passed a resolver in must close it."""


class Fetcher:
    def __init__(
        self,
        limits: Limits,
        allowed_domains: Sequence[str],
        local_folder: Path | None,
        resolver: AbstractResolver | None = None,
    ) -> None:
        self._limits = limits
        self._guard = _Guard(allowed_domains, resolver)
        self._folder = local_folder.resolve() if local_folder else None
        # One session for each user: reusing a connection would reveal what another user fetched.
        self._sessions: dict[str, aiohttp.ClientSession] = {}

    async def fetch(self, url: str, reserve: Reserve = lambda _: None, user: str = "") -> bytes:
        if url[:5].lower() == "data:":
            return await self._decode(url, reserve)
        scheme = url[:16].lstrip().partition(":")[0].lower()
        if scheme not in ("http", "https", "file"):
            raise RequestError(
                "the URL must be http(s), or a data URL such as data:image/png;base64,..."
            )
        if len(url) > _MAX_URL:
            raise RequestError(f"the URL is longer than {_MAX_URL:,} characters")
        try:
            async with asyncio.timeout(self._limits.fetch_seconds):
                if scheme == "file":
                    path, size = await asyncio.to_thread(self._find, url.strip())
                    self._limits.check_bytes(size)
                    reserve(size)
                    return await asyncio.to_thread(_read, path, size)
                return await self._download(URL(url.strip()), reserve, self._client(user))
        except TimeoutError:
            raise RequestError(
                f"it was not fetched within {self._limits.fetch_seconds:g} seconds; "
                "check the URL, or send a data URL"
            ) from None
        except ValueError:
            raise RequestError("the URL, or one that it redirects to, is malformed") from None

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()

    async def _decode(self, url: str, reserve: Reserve) -> bytes:
        """Decodes a data URL in parts on the event loop. A thread would hold the GIL throughout."""
        # A browser's recording has commas before this: "video/webm;codecs=vp8,opus;base64,".
        header = _BASE64.search(url, 0, 1024)
        if header is None:
            raise RequestError("a data URL must be base64, as in data:image/png;base64,...")
        # Line breaks and escapes make the text longer than its 4/3, but never this long.
        self._limits.check_bytes((len(url) - header.end()) // 4)
        decoded, rest, start = io.BytesIO(), b"", header.end()
        try:
            while start < len(url):
                end = start + _PIECE
                if end < len(url) and (escape := url.find("%", end - 2, end)) >= 0:
                    end = escape
                text = rest + unquote_to_bytes(url[start:end]).translate(_URL_SAFE, b" \t\r\n")
                whole = len(text) - len(text) % 4
                self._append(decoded, binascii.a2b_base64(text[:whole], strict_mode=True), reserve)
                rest, start = text[whole:], end
                await asyncio.sleep(0)
            rest += b"=" * (-len(rest) % 4)
            self._append(decoded, binascii.a2b_base64(rest, strict_mode=True), reserve)
        except ValueError:
            raise RequestError(
                "the data is not valid base64; in Python, use base64.b64encode(data).decode()"
            ) from None
        return decoded.getvalue()

    def _append(self, file: io.BytesIO, piece: bytes, reserve: Reserve) -> None:
        self._limits.check_bytes(file.tell() + len(piece))
        reserve(len(piece))
        file.write(piece)

    async def _download(self, url: URL, reserve: Reserve, client: aiohttp.ClientSession) -> bytes:
        for _ in range(1 + self._limits.redirects):
            host = url.raw_host
            if url.scheme not in ("http", "https") or not host:
                raise RequestError("the URL, and any redirect, must be http(s) and name a host")
            self._guard.check_name(host)
            if ":" in host or host.replace(".", "").isdigit():  # aiohttp skips the resolver
                self._guard.check(host, [host])
            try:
                async with client.get(url, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        return await self._body(response, host, reserve)
                    url = url.join(URL(response.headers["Location"]))
            except (aiohttp.ClientError, OSError) as error:
                raise RequestError(f"{host} {_failure(error)}; check the URL") from None
        raise RequestError(f"the URL redirects more than {self._limits.redirects} times")

    def _client(self, user: str) -> aiohttp.ClientSession:
        self._sessions[user] = self._sessions.get(user) or aiohttp.ClientSession(
            # No cap on connections, or one client's stalled URLs would hold up everyone's.
            connector=aiohttp.TCPConnector(resolver=self._guard, use_dns_cache=False, limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=False,
            timeout=aiohttp.ClientTimeout(),
            headers={"User-Agent": "baton-serve", "Accept-Encoding": "identity"},
        )
        return self._sessions[user]

    async def _body(self, response: aiohttp.ClientResponse, host: str, reserve: Reserve) -> bytes:
        if response.status != 200:
            raise RequestError(f"{host} answered with HTTP {response.status}; check the URL")
        self._limits.check_bytes(response.content_length or 0)
        body = io.BytesIO()
        async for chunk in response.content.iter_any():
            self._append(body, chunk, reserve)
        return body.getvalue()

    def _find(self, url: str) -> tuple[Path, int]:
        """A local file, and its size."""
        if self._folder is None:
            raise RequestError(
                "file:// URLs are off; send a data URL, "
                "or start the server with --allowed-local-media-path"
            )
        parts = urlsplit(url)
        try:
            path = Path(unquote(parts.path)).resolve(strict=True)
            if parts.netloc not in ("", "localhost") or not path.is_relative_to(self._folder):
                raise _unreadable()
            status = path.lstat()
        except (OSError, RuntimeError):  # the second is a loop of links
            raise _unreadable() from None
        if not stat.S_ISREG(status.st_mode):
            raise _unreadable()
        return path, status.st_size


def _read(path: Path, size: int) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb", opener=_open_safely) as file:
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # it may have been replaced meanwhile
            return file.read(size)
    raise _unreadable()


def _unreadable() -> RequestError:
    """The same error for every cause, so that it reveals nothing outside the folder."""
    return RequestError("it is not a readable file inside --allowed-local-media-path")


def _open_safely(path: str, flags: int) -> int:
    """Opens without waiting on a pipe, or following a link that appeared after the check."""
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def _canonical(host: str) -> str:
    """Spells a host as a parsed URL does."""
    host = host.strip().strip("[]").rstrip(".").lower()
    try:
        return URL.build(host=host).raw_host or host
    except ValueError:
        return host


def _failure(error: Exception) -> str:
    """Describes a failure without aiohttp's message, which may hold the whole URL."""
    if isinstance(error, aiohttp.ClientSSLError):
        return "has no certificate that can be trusted"
    if isinstance(error, aiohttp.ClientConnectorError):
        return "cannot be reached"
    return "sent a broken or incomplete answer"
