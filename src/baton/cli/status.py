"""`baton status`: a running server's workers."""

import json
from typing import Annotated

import msgspec
import typer

from baton.cli.common import DEFAULT_URL, ServerCa, ServerKey, ServerUrl
from baton.errors import SetupError
from baton.protocol.workers import WorkerStatus

SILENCE = 10.0  # seconds without a reply, after which the server counts as absent
_WORDS = ("WORKER", "ROLE", "STATE", "HOST")
_NUMBERS = ("PID", "THREADS", "RUNNING", "WAITING", "KV TOKENS", "IN USE", "CACHED")


def status(
    url: ServerUrl = DEFAULT_URL,
    api_key: ServerKey = None,
    ca_file: ServerCa = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print GET /cluster's reply.", rich_help_panel="Output")
    ] = False,
) -> None:
    """Show a running server's workers."""
    from baton.cli.client import ask_server

    reply = ask_server(
        url,
        lambda client: client.get("/cluster"),
        api_key=api_key,
        ca_file=ca_file,
        silence=SILENCE,
    )
    try:
        workers = msgspec.convert(reply["workers"], list[WorkerStatus])
    except (msgspec.ValidationError, LookupError, TypeError):
        raise SetupError(f"what answers at {url} lists no workers; is it a Baton server?") from None
    print(json.dumps(reply, indent=2) if as_json else table(workers))


def table(workers: list[WorkerStatus]) -> str:
    rows = [[*_WORDS, *_NUMBERS], *map(_row, workers)]
    if any(worker.embeddings.total for worker in workers):
        for row, cell in zip(rows, ["MEDIA CACHE", *map(_media, workers)], strict=True):
            row.append(cell)
    if any(worker.ranks > 1 for worker in workers):
        for row, cell in zip(rows, ["RANKS", *(str(w.ranks) for w in workers)], strict=True):
            row.append(cell)
    words = len(_WORDS)
    if len({worker.model for worker in workers}) > 1:
        words += 1
        for row, cell in zip(rows, ["MODEL", *(w.model for w in workers)], strict=True):
            row.insert(1, cell)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.ljust] * words + [str.rjust] * (len(widths) - words)
    return "\n".join(
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True))
        for row in rows
    )


def _media(worker: WorkerStatus) -> str:
    blocks = worker.embeddings
    return f"{(blocks.pinned + blocks.cached) / blocks.total:.0%}" if blocks.total else "-"


def _row(worker: WorkerStatus) -> list[str]:
    pages = worker.pages
    counts = (worker.pid, worker.threads, worker.running, worker.waiting, worker.kv_tokens)
    shares = (f"{part / max(pages.total, 1):.0%}" for part in (pages.pinned, pages.cached))
    return [worker.id, worker.role, worker.state, worker.host, *map(str, counts), *shares]
