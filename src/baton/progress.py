"""Logs how far a long job on a model's files has come. A quick job logs nothing."""

import logging
import time

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 5.0


class Progress:
    def __init__(self, job: str, total_bytes: int) -> None:
        self.total_bytes = total_bytes
        self._job = job
        self._done = 0
        self._last_logged: float | None = None  # or when the first bytes were done

    def add(self, count: int) -> None:
        self._done += count
        now = time.monotonic()
        if self._last_logged is None:
            self._last_logged = now
        if now - self._last_logged >= INTERVAL_SECONDS:
            self._last_logged = now
            log.info("%s: %.2f of %.2f GB", self._job, self._done / 1e9, self.total_bytes / 1e9)
