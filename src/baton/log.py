"""Sets up the log, which goes to standard error as text or JSON."""

import json
import logging
from datetime import UTC, datetime

from baton.protocol.workers import LogFormat

_requests = logging.getLogger("baton.requests")


class _Json(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="microseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            **(getattr(record, "fields", None) or {"message": record.getMessage()}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def configure(process: str, form: LogFormat = "text") -> None:
    handler = logging.StreamHandler()
    if form == "json":
        handler.setFormatter(_Json(process))
        logging.captureWarnings(True)
    logging.basicConfig(
        format=f"%(asctime)s {process}: %(message)s", datefmt="%H:%M:%S", handlers=[handler]
    )
    logging.getLogger("baton").setLevel(logging.INFO)


def note(event: str, request_id: str, **details: object) -> None:
    """Logs an event of one request. No detail may hold a prompt or an answer; None is left out."""
    known = {name: value for name, value in details.items() if value is not None}
    text = " ".join(f"{name}={value!r}" for name, value in known.items())
    fields = {"event": event, "request_id": request_id, **known}
    _requests.info("%s: %s %s", request_id, event, text, extra={"fields": fields})
