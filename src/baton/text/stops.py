"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    def __init__(self, stops: Sequence[str], *, keep: bool = False) -> None:
        """With `keep`, the text ends after the stop string, and not before it."""
        self.found: str | None = None
        self._keep = keep
        self._stops = stops
        self._held = ""

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def add(self, piece: str) -> str:
        """The text that is now known to come before any stop string."""
        if not self._stops:
            return piece
        text = self._held + piece
        # The first to be completed wins, however the text was cut into pieces.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.found, self._held = text[start:end], ""
            return text[: end if self._keep else start]
        cut = min(_start_of_overlap(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        return self._held


def _start_of_overlap(text: str, stop: str) -> int:
    """Where the longest end of `text` begins that could still grow into `stop`."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
