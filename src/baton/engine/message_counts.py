"""A worker's count of the messages between it and each frontend. See `Count`."""

from collections import Counter
from collections.abc import Iterable

from baton.protocol.messages import Command, Count, Counted, Report


class MessageCounts:
    def __init__(self) -> None:
        self._commands: Counter[str] = Counter()
        self._reports: Counter[str] = Counter()
        self._owed: dict[str, bool] = {}

    def heard(self, command: Command) -> None:
        self._commands[command.leg.frontend] += 1

    def check(self, count: Count) -> bool:
        """False if a command was missed. That frontend's legs must then be dropped."""
        frontend = count.frontend
        whole, self._commands[frontend] = self._commands[frontend] == count.commands, count.commands
        self._owed[frontend] = whole and self._owed.get(frontend, True)
        # As if a report had been lost, so that a later answer tells if this one is.
        self._reports[frontend] += not whole
        return whole

    def said(self, said: Iterable[object]) -> list[Counted]:
        """Gives the answers that are to follow these messages."""
        for each in said:
            if isinstance(each, Report):
                self._reports[each.leg.frontend] += 1
        owed, self._owed = self._owed, {}
        return [Counted(name, self._reports[name], whole) for name, whole in owed.items()]

    def forget(self, frontend: str) -> None:
        del self._commands[frontend], self._reports[frontend]
        self._owed.pop(frontend, None)
