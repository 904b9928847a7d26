"""A log line about one request. app/logs.py writes it as text or as JSON."""

import logging

log = logging.getLogger("baton.requests")


def note(event: str, request_id: str, **details: object) -> None:
    """Details that are None are left out. None of them may hold a prompt or an answer."""
    known = {name: value for name, value in details.items() if value is not None}
    text = " ".join(f"{name}={value!r}" for name, value in known.items())
    fields = {"event": event, "request_id": request_id, **known}
    log.info("%s: %s %s", request_id, event, text, extra={"fields": fields})
