"""Forces drafts of a known kind into a real server's steps, whatever they would cost.

While the kind is "none", workers draft nothing, and record their answers. A later request for a
recorded answer, to any server with the same `env`, gets drafts that are made from it. With the kind
"model", it gets those of the server's draft model or head instead.
"""

from contextlib import contextmanager
from pathlib import Path

# What must become of the drafts that are checked: "+" is accepted, and "-" is rejected.
_FATES = {"none": set(), "right": {"+"}, "wrong": {"-"}, "random": {"+", "-"}}
_FATES["model"] = _FATES["random"]


class DraftForcer:
    def __init__(self, folder):
        self._kind, self._checked = folder / "kind", folder / "checked"
        self.env = {"PYTHONPATH": str(Path(__file__).parent / "sabotage"), "DRAFTS": str(folder)}
        self.use("none")

    def use(self, kind):
        """For sequences that reach a worker from now on."""
        (part := self._kind.with_suffix(".new")).write_text(kind)
        part.rename(self._kind)

    @contextmanager
    def checking(self, kind):
        """Afterwards, steps must have checked such drafts."""
        former = self._kind.read_text()
        self.use(kind)
        self._checked.touch()
        start = len(self._checked.read_text())
        try:
            yield
        finally:
            self.use(former)
        fates = self._checked.read_text()[start:]
        assert set(fates) == _FATES[kind], f"{kind} drafts fared so: {fates!r}"
