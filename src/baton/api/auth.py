"""Access control: API keys, operator-only routes, and requests from other websites.

- Each API key is one user. The first key is the operator's, and only the operator can see or change
  the cluster.
- With no keys, anyone who can reach the server is the operator. A web page that the operator
  happens to visit must not get that power, so cross-site browser requests are refused.
"""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection, Mapping, Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.api import dashboard
from baton.api.resuming import RESUMABLE_HEADER, RESUMED_HEADER
from baton.api.sse import error_response
from baton.errors import RequestError
from baton.frontend.context import LARGE_BYTES, RequestContext
from baton.protocol.joining import JOIN_PATH
from baton.protocol.sequence import OPERATOR

# These need no API key. Health probes carry none and reveal nothing, and a joining worker presents
# the cluster token instead.
OPEN_PATHS = ("/health", "/ready", JOIN_PATH)
ID_HEADER = "x-baton-request-id"  # gives Baton's request id on a reply from vLLM
# This covers all of /cluster except /cluster/requests/ID, which checks the request's user itself.
_OPERATORS_PATHS = re.compile(
    r"/(cluster(?!/requests/.)|metrics|reset_|clear_|start_|stop_|update_|v1/load_|v1/unload_)"
)
# Names that no other site can point at this machine: localhost, and addresses.
_LOCAL_HOST = re.compile(r"(.*\.)?localhost|[\d.]*|\[.*\]")


def users_by_key(api_keys: Sequence[str]) -> dict[str, str]:
    """Names each key's user, alike on every frontend and after a restart.

    Names reach workers and logs, so the hash is a slow one, against guesses at a weak key.
    """
    names = {
        key: hashlib.scrypt(key.encode(), salt=b"baton user", n=1 << 12, r=8, p=1, dklen=16).hex()
        for key in api_keys[1:]
    }
    return names | dict.fromkeys(api_keys[:1], OPERATOR)


def context_of(http: Request) -> RequestContext:
    """Reads the context of a request that `guard` has let through."""
    headers = http.headers
    trace = {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}
    size = int(headers.get("content-length", LARGE_BYTES))  # a chunked body counts as large
    return RequestContext(
        http.scope.get("user", OPERATOR), headers.get("x-request-id"), trace, size
    )


def guard(
    app: ASGIApp, users: Mapping[str, str], origins: Sequence[str], hosts: Collection[str]
) -> ASGIApp:
    """Wraps `app` in the checks. `origins` may call from a browser; `hosts` name this server."""
    app = _Guard(app, users, origins, hosts)
    if origins:  # outermost, because a browser's preflight has no key
        exposed = [ID_HEADER, RESUMABLE_HEADER, RESUMED_HEADER]
        app = CORSMiddleware(
            app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed
        )
    return app


class _Guard:
    def __init__(
        self, app: ASGIApp, users: Mapping[str, str], origins: Sequence[str], hosts: Collection[str]
    ) -> None:
        self._app = app
        self._users = [(key.encode(), user) for key, user in users.items()]
        self._origins = origins
        self._hosts = set(map(_host_name, hosts))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, headers = self._app, Headers(scope=scope)
        try:
            self._check_key(scope, headers)
            self._check_site(scope, headers)
        except RequestError as error:
            app = error_response(error, scope)
        await app(scope, receive, send)

    def _check_key(self, scope: Scope, headers: Headers) -> None:
        """Also records the key's user in `scope`."""
        if not self._users or (path := scope["path"]) in OPEN_PATHS or path in dashboard.FILES:
            return
        found = (
            user
            for key in _keys_in(headers)
            for known, user in self._users
            if hmac.compare_digest(key, known)
        )
        user = scope["user"] = next(found, None)
        if user is None:
            message = (
                "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or "
                "`x-api-key: KEY`"
            )
            raise RequestError(message, status=401, code="invalid_api_key")
        if user != OPERATOR and _OPERATORS_PATHS.match(path):
            message = "this needs the operator's API key, which is the server's first"
            raise RequestError(message, status=403, code="operator_only")

    def _check_site(self, scope: Scope, headers: Headers) -> None:
        path, host = scope["path"], _host_name(headers.get("host", ""))
        # A web page cannot know a key, but a proxy may add one, so admin routes are always checked.
        is_checked = not self._users or path.startswith("/cluster") or _OPERATORS_PATHS.match(path)
        changes = is_checked and scope["method"] not in ("GET", "HEAD")
        needs_known_host = not self._users and path not in OPEN_PATHS
        if needs_known_host and self._may_be_rebound(host, scope["server"][0]):
            message = (
                f"this server does not answer to the name {host[:100]!r}; behind a reverse proxy, "
                "start it with --allowed-hosts NAME or with --api-key"
            )
            raise RequestError(message, status=403, code="host_not_allowed")
        if changes and self._is_from_another_site(headers):
            message = "pages of other sites may not call this server; see --allowed-origins"
            raise RequestError(message, status=403, code="origin_not_allowed")

    def _may_be_rebound(self, host: str, local_address: str) -> bool:
        """Detects DNS rebinding, where a site points its name at loopback to read our replies."""
        if _LOCAL_HOST.fullmatch(host) or not self._hosts.isdisjoint((host, "*")):
            return False
        return ipaddress.ip_address(local_address.removeprefix("::ffff:")).is_loopback

    def _is_from_another_site(self, headers: Headers) -> bool:
        """Detects CSRF: any site's page can make a browser POST here, though not read the reply."""
        origin = headers.get("origin")
        if origin is None or origin in self._origins or "*" in self._origins:
            return False
        # Prefer the browser's verdict, since a proxy may rewrite `Host`. No page can set this
        # header.
        if fetch_site := headers.get("sec-fetch-site"):
            return fetch_site != "same-origin"
        address = origin.partition("://")[2]
        return address != headers.get("host") and address.lower() not in self._hosts


def _keys_in(headers: Headers) -> list[bytes]:
    """The bearer token, and then the key as Anthropic's clients send it. They may send both."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [key.strip().encode("latin-1") for key in keys if key]


def _host_name(address: str) -> str:
    """The host in `address`, without its scheme or port."""
    return re.sub(r"^\w+://|\.?(:\d+)?/?$", "", address.lower())
