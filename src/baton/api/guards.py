"""Who may call: the API key, and other sites' pages."""

import hmac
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
    app = _SiteCheck(app, allowed_origins)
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

    def __init__(self, app: ASGIApp, allowed: Sequence[str]) -> None:
        self._app = app
        self._allowed = allowed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        is_control = scope["method"] != "GET" and scope["path"].startswith(_CONTROL_PATHS)
        if is_control and not self._is_welcome(Headers(scope=scope)):
            message = "pages of other sites may not control this server; see --allowed-origins"
            app = error_response(RequestError(message, status=403))
        await app(scope, receive, send)

    def _is_welcome(self, headers: Headers) -> bool:
        origin = headers.get("origin")
        is_own = origin is None or origin.partition("://")[2] == headers.get("host")
        # Behind a proxy that rewrites `Host`, only the browser knows. No page can set this header.
        is_own = is_own or headers.get("sec-fetch-site") == "same-origin"
        return is_own or origin in self._allowed or "*" in self._allowed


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
