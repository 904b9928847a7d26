"""Keeps a control connection in order. A batch that a later one has overtaken counts as lost.

Engines and routers recover from a lost message (see `Count`), but not from a stale one. A `Reserve`
that came after its `Cancel` would hold pages for ever.
"""


class BatchOrder:
    """One direction of one connection. The sender numbers its batches upwards from 1."""

    def __init__(self) -> None:
        self._newest = 0

    def accepts(self, number: int) -> bool:
        if number <= self._newest:
            return False
        self._newest = number
        return True
