"""Who may call: the API key, and other sites' pages."""

import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.api.sending import error_response
from baton.protocol.errors import RequestError

# Probes carry no key, and these show nothing.
OPEN_PATHS = ("/health", "/ready")


def guard(app: ASGIApp, api_keys: Sequence[str], allowed_origins: Sequence[str]) -> ASGIApp:
    if api_keys:
        app = _KeyCheck(app, api_keys)
    if allowed_origins:  # outermost, because a browser's preflight has no key
        app = CORSMiddleware(app, allowed_origins, allow_methods=["*"], allow_headers=["*"])
    return app


class _KeyCheck:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._keys = [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["path"] not in OPEN_PATHS and not self._has_key(Headers(scope=scope)):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            app = error_response(RequestError(message, status=401, code="invalid_api_key"))
        await app(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        key = given.strip().encode("latin-1")
        return scheme.lower() == "bearer" and any(hmac.compare_digest(key, k) for k in self._keys)
