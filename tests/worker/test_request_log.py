"""What a worker logs of loans. tests/api/test_operating.py follows a request's legs."""

import logging
from types import SimpleNamespace

from baton.protocol.messages import Cancel, Lend
from baton.protocol.sequence import LegId, Scope
from baton.worker.request_log import RequestLogger


def test_a_loan_ends_once_by_a_cancel_or_with_its_frontend(caplog):
    caplog.set_level(logging.INFO, "baton")
    logger = RequestLogger(SimpleNamespace(id="w", log_requests=True))
    for frontend in ("living", "silent"):
        logger.received(Lend(LegId(frontend, 0, 1), (1, 2), Scope(), f"of-{frontend}"))
    for _ in range(2):
        logger.drop_frontend("silent")
        logger.received(Cancel(LegId("living", 0, 1)))
    lines = [record.fields for record in caplog.records]
    assert [(line["event"], line["request_id"], line.get("outcome")) for line in lines] == [
        ("loan_received", "of-living", None),
        ("loan_received", "of-silent", None),
        ("loan_ended", "of-silent", "dropped"),
        ("loan_ended", "of-living", "cancelled"),
    ]
