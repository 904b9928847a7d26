"""Counts the messages between a worker and each frontend, to notice a lost one. See `Count`."""

from collections import Counter
from collections.abc import Iterable

from baton.protocol.messages import Command, Count, Counted, Report


class MessageCounts:
    def __init__(self) -> None:
        self._commands: Counter[str] = Counter()
        self._reports: Counter[str] = Counter()
        self._owed: dict[str, bool] = {}  # replies to send, and whether no command was missed

    def received(self, command: Command) -> None:
        self._commands[command.leg.frontend] += 1

    def check(self, count: Count) -> bool:
        """False if a command was missed. That frontend's legs must then be dropped."""
        frontend = count.frontend
        whole, self._commands[frontend] = self._commands[frontend] == count.commands, count.commands
        self._owed[frontend] = whole and self._owed.get(frontend, True)
        # Counted as a lost report, so that a later reply shows the fault even if this one is lost.
        self._reports[frontend] += not whole
        return whole

    def sent(self, messages: Iterable[object]) -> list[Counted]:
        """Counts outgoing messages, and gives the replies to `Count` that must follow them."""
        for each in messages:
            if isinstance(each, Report):
                self._reports[each.leg.frontend] += 1
        owed, self._owed = self._owed, {}
        return [Counted(name, self._reports[name], whole) for name, whole in owed.items()]

    def forget(self, frontend: str) -> None:
        del self._commands[frontend], self._reports[frontend]
        self._owed.pop(frontend, None)
