"""Finds stop strings in streamed text, holding back text that may be the start of one."""

from collections.abc import Sequence


class StopScanner:
    def __init__(self, stops: Sequence[str], *, keep: bool = False) -> None:
        """With `keep`, the text ends after the stop string, and not before it."""
        self.found: str | None = None
        self._keep = keep
        self._stops = stops
        self._held = ""
        # For each stop string, the earliest place in `_held` where it could start. A place that has
        # been ruled out is never searched again.
        self._starts = [0] * len(stops)

    def add(self, part: str) -> str:
        """The text that is now known to come before any stop string."""
        if not self._stops:
            return part
        text, begun = self._held + part, list(zip(self._stops, self._starts, strict=True))
        # The stop string that ends first wins, however the text was split into parts.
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
    """The start of the longest suffix of `text` that is a prefix of `stop`."""
    at = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
