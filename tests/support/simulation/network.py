"""Frontends, and their connections to the workers."""

from collections import defaultdict, deque

from baton.cluster.ordering import BatchOrder
from baton.router.router import Router


class Channel(deque):
    """The messages on their way in one direction. Each is a batch of its own."""

    def __init__(self):
        super().__init__()
        self.strays = []  # numbered messages that have left the line, and arrive in any order
        self.is_stalled = False
        self.missed = False  # a message never reached the receiver
        self._taken = 0
        self._order = BatchOrder()

    def lose(self):
        self.missed = True
        self.popleft()

    def stray(self):
        """Takes the first message out of the line, so that any later one may overtake it."""
        self._taken += 1
        self.strays.append((self._taken, self.popleft()))

    def receive(self):
        self._taken += 1
        assert self._order.accepts(self._taken)
        return self.popleft()

    def receive_stray(self, index):
        """None if the receiver drops it."""
        number, message = self.strays.pop(index)
        if self._order.accepts(number):
            return message
        self.missed = True
        return None


class Link:
    """A connection. Each end lists it for as long as that end believes in it."""

    def __init__(self, frontend, worker, commands, reports):
        self.frontend, self.worker = frontend, worker
        self.commands, self.reports = commands, reports

    @property
    def is_cut(self):
        """The worker has closed its end."""
        return self.worker.links.get(self.frontend.name) is not self


class FakeFrontend:
    def __init__(self, name, options):
        self.name = name
        self.router = Router(name, options)
        self.links = {}  # by worker
        self.asleep = False  # frozen or dead
        # By the number of the sequence.
        self.output = defaultdict(list)
        self.endings = defaultdict(list)
        self.scores = {}
