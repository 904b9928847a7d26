"""Serves the dashboard's files. They hold no data, so they need no key.

static/uplot/ is uPlot 1.6.32 from npm, unchanged, with its MIT licence.
"""

from functools import partial
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.staticfiles import StaticFiles

_FOLDER = Path(__file__).parent / "static"
_STATIC = StaticFiles(directory=_FOLDER)
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{what} 'none'" for what in ("base-uri", "form-action", "frame-ancestors")),
    "require-trusted-types-for 'script'",  # so the browser refuses to read any text as markup
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}

# By URL path. Each file has a fixed route, so no path from a request reaches the file system.
FILES = {"/": _FOLDER / "index.html"} | {
    f"/static/{file.relative_to(_FOLDER).as_posix()}": file
    for file in _FOLDER.rglob("*")
    if file.suffix in (".js", ".css", ".svg")
}


def routes() -> list[Route]:
    return [Route(path, partial(_send, file)) for path, file in FILES.items()]


def _send(file: Path, http: Request) -> Response:
    response = _STATIC.file_response(file, file.stat(), http.scope)
    response.headers.update(_HEADERS)
    return response
