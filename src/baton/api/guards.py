"""Who may call: the API key, and other sites' pages."""

import hmac
import ipaddress
import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.api import dashboard
from baton.api.sending import error_response
from baton.protocol.errors import RequestError
from baton.protocol.joining import JOIN_PATH

# Probes carry no key, and these show nothing. A worker that joins shows the cluster token instead.
OPEN_PATHS = ("/health", "/ready", JOIN_PATH)
ID_HEADER = "x-baton-request-id"  # of a reply that is passed through
_CONTROL_PATHS = ("/cluster", "/reset_", "/clear_", "/start_", "/stop_", "/v1/load_", "/v1/unload_")


def guard(app: ASGIApp, api_keys: Sequence[str], allowed_origins: Sequence[str]) -> ASGIApp:
    app = _SiteCheck(app, allowed_origins, has_key=bool(api_keys))
    if api_keys:
        app = _KeyCheck(app, api_keys)
    if allowed_origins:  # outermost, because a browser's preflight has no key
        app = CORSMiddleware(
            app,
            allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[ID_HEADER],
        )
    return app


class _SiteCheck:
    """A page on any site can make a browser POST to loopback, though it cannot read the reply."""

    def __init__(self, app: ASGIApp, allowed: Sequence[str], *, has_key: bool) -> None:
        self._app = app
        self._allowed = allowed
        self._has_key = has_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        is_control = scope["method"] != "GET" and scope["path"].startswith(_CONTROL_PATHS)
        if is_control and not self._is_welcome(scope):
            message = "pages of other sites may not control this server; see --allowed-origins"
            app = error_response(RequestError(message, status=403))
        await app(scope, receive, send)

    def _is_welcome(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        if origin is None or origin in self._allowed or "*" in self._allowed:
            return True
        # Behind a proxy that rewrites `Host`, only the browser knows. No page can set this header,
        # and it is sent only over HTTPS or to loopback's own names.
        if headers.get("sec-fetch-site") == "same-origin":
            return True
        is_own = origin.partition("://")[2] == headers.get("host")
        return is_own and (self._has_key or not _may_be_rebound(origin, scope["server"][0]))


def _may_be_rebound(origin: str, local_address: str) -> bool:
    """Any site can point its own name at loopback, and so pass for this server over plain HTTP."""
    is_named = not re.fullmatch(r"https://.*|http://(localhost|[\d.]+|\[.*\])(:\d+)?", origin)
    return is_named and ipaddress.ip_address(local_address).is_loopback


class _KeyCheck:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._keys = [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        is_open = scope["path"] in OPEN_PATHS or scope["path"] in dashboard.FILES
        if not is_open and not self._has_key(Headers(scope=scope)):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            app = error_response(RequestError(message, status=401, code="invalid_api_key"))
        await app(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        key = given.strip().encode("latin-1")
        return scheme.lower() == "bearer" and any(hmac.compare_digest(key, k) for k in self._keys)
