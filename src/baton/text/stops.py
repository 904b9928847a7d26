"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    def __init__(self, stops: Sequence[str], *, keep: bool = False) -> None:
        """With `keep`, the text ends after the stop string, and not before it."""
        self.found: str | None = None
        self._keep = keep
        self._stops = stops
        self._held = ""
        # Where in `_held` each stop string may have begun. No place is tried again once it fails.
        self._starts = [0] * len(stops)

    def add(self, part: str) -> str:
        """The text that is now known to come before any stop string."""
        if not self._stops:
            return part
        text, begun = self._held + part, list(zip(self._stops, self._starts, strict=True))
        # The first to be completed wins, however the text was cut into pieces.
        found = [
            (at + len(stop), at) for stop, start in begun if (at := text.find(stop, start)) >= 0
        ]
        if found:
            end, start = min(found)
            self.found, self._held = text[start:end], ""
            return text[: end if self._keep else start]
        starts = [_start_of_overlap(text, stop, start) for stop, start in begun]
        cut = min(starts)
        self._held, self._starts = text[cut:], [start - cut for start in starts]
        return text[:cut]

    def flush(self) -> str:
        return self._held


def _start_of_overlap(text: str, stop: str, earliest: int) -> int:
    """Where the longest end of `text` begins that could still grow into `stop`."""
    at = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
