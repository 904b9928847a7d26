"""`Keeper`: holds the pid that users signal, and replaces one generation with the next.

- Exactly one generation is current. The server ends when that one does.
- Nothing changes until a successor is ready, so an upgrade can be given up at any earlier point.
- Every generation is the keeper's own child, and ends when its link closes.
- This code runs long after its files may have been replaced, so it imports nothing late.
"""

import asyncio
import contextlib
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from msgspec import Raw

from baton.cluster.launch.supervisor import START_SECONDS
from baton.errors import SetupError
from baton.ipc import describe_exit
from baton.server.signals import Signals
from baton.server.tasks import in_thread, race, until
from baton.server.upgrade import link as m
from baton.server.upgrade.hangups import Hangups
from baton.server.upgrade.link import Link

log = logging.getLogger(__name__)

MAX_RETIRING = 4  # each has a set of workers; a further upgrade waits for one to end
_PREPARE_SECONDS = 60.0
_EXIT_SECONDS = 20.0


class _Generation:
    """The keeper's view of one. `running` ends with it, and raises if it has failed."""

    def __init__(self, link: Link, running: Awaitable[None], pid: int) -> None:
        self.link, self.pid = link, pid
        self.running = asyncio.ensure_future(running)
        self.reply: m.Message | None = None  # the latest
        self.on_offer: Callable[[m.Offer], None] = lambda _: None
        self._reading = asyncio.create_task(self._read())

    @property
    def failure(self) -> BaseException | None:
        return self.running.exception() if self.running.done() else None

    def ask(self, question: m.Message) -> None:
        self.reply = None
        self.link.send(question)

    async def stop(self) -> None:
        self.link.hang_up()
        await asyncio.wait([self.running, self._reading])
        self.link.close()

    async def _read(self) -> None:
        while message := await in_thread(self.link.receive):
            if isinstance(message, m.Offer):
                self.on_offer(message)
            else:
                self.reply = message


class _Successor(_Generation):
    def __init__(self, listeners: list[int]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                _own_command(),
                stdin=subprocess.DEVNULL,
                env=os.environ | {m.VARIABLE: str(theirs.fileno())},
                pass_fds=[theirs.fileno(), *listeners],
                start_new_session=True,  # signals from a terminal reach only the keeper
            )
        super().__init__(Link(ours), self._wait(), self._process.pid)

    async def stop(self) -> None:
        asyncio.get_running_loop().call_later(_EXIT_SECONDS, self._process.kill)
        await super().stop()

    async def _wait(self) -> None:
        if code := await in_thread(self._process.wait):
            raise SetupError(f"pid {self.pid} has ended with {describe_exit(code)}")


class Keeper:
    _current: _Generation

    def __init__(self, listeners: Sequence[socket.socket], hangups: Hangups) -> None:
        self._listeners = [listener.fileno() for listener in listeners]
        self._others: dict[_Generation, asyncio.Task[None]] = {}  # each task sees one out
        self._starting: _Successor | None = None
        self._requested = asyncio.Event()
        self._replaced = asyncio.Event()
        loop = asyncio.get_running_loop()

        def request() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._requested.set)

        hangups.on_request = request
        if hangups.has_received:
            request()

    async def run(self, serve: Callable[[Link], Awaitable[None]], signals: Signals) -> None:
        """`serve` runs the first generation. Returns when every generation has ended."""
        ours, theirs = map(Link, socket.socketpair())
        self._current = _Generation(ours, serve(theirs), os.getpid())
        ours.send(m.Listen())  # before it is ready, since workers may join it over HTTP
        try:
            await race(self._upgrade_on_request(), self._watch_current(), signals.received.wait())
            self._give_up_successor()
            everyone = [self._current, *self._others]
            for generation in everyone:
                generation.link.send(m.Finish())
            await race(asyncio.wait([each.running for each in everyone]), signals.at_once.wait())
        finally:
            self._give_up_successor()
            for task in self._others.values():
                task.cancel()
            await asyncio.gather(*(each.stop() for each in [self._current, *self._others]))
        self._current.running.result()

    async def _watch_current(self) -> None:
        while not self._current.running.done():
            self._replaced.clear()
            await race(asyncio.wait([self._current.running]), self._replaced.wait())

    async def _upgrade_on_request(self) -> None:
        while True:
            await self._requested.wait()
            try:
                await self._upgrade()
            except (SetupError, OSError) as error:
                self._give_up_successor()
                self._current.link.send(m.Resume())
                log.error("not upgraded, and nothing has changed: %s", error)

    async def _upgrade(self) -> None:
        if len(self._others) >= MAX_RETIRING:
            log.info("the upgrade waits, since %d earlier servers are finishing", MAX_RETIRING)
            await until(lambda: len(self._others) < MAX_RETIRING)
        self._requested.clear()
        start = m.Start(m.VERSION, self._listeners, await self._prepare())
        self._starting = successor = _Successor(self._listeners)
        successor.on_offer = self._current.link.send
        log.info("upgrading: a successor is starting, with pid %d", successor.pid)
        await race(
            self._start(successor, start), self._requested.wait(), asyncio.sleep(START_SECONDS)
        )
        if successor.running.done():
            how = successor.failure or "it has been stopped"
            raise SetupError(f"the successor could not start: {how}; any error of its own is above")
        if self._requested.is_set() and not successor.reply:
            log.info("another SIGHUP has come, so the upgrade starts again")
            return self._give_up_successor()
        if not successor.reply:
            raise SetupError(f"the successor was not ready within {START_SECONDS:.0f} s")
        old, self._current, self._starting = self._current, successor, None
        self._replaced.set()
        successor.link.send(m.Listen())
        old.link.send(m.Retire())
        log.info(
            "upgraded: pid %d serves, and pid %d finishes its requests", successor.pid, old.pid
        )
        self._others[old] = asyncio.create_task(self._see_out(old, is_retiring=True))

    async def _prepare(self) -> Raw:
        current = self._current
        current.ask(m.Prepare())
        await race(until(lambda: current.reply), asyncio.sleep(_PREPARE_SECONDS))
        match current.reply:
            case m.Prepared(state):
                return state
            case m.Refused(reason):
                raise SetupError(reason)
            case _:
                raise SetupError(f"the server, with pid {current.pid}, does not answer")

    async def _start(self, successor: _Successor, start: m.Start) -> None:
        await in_thread(lambda: successor.link.send(start))
        await until(lambda: successor.reply or successor.running.done())

    def _give_up_successor(self) -> None:
        if successor := self._starting:
            self._starting = None
            successor.on_offer = lambda _: None
            self._others[successor] = asyncio.create_task(
                self._see_out(successor, is_retiring=False)
            )

    async def _see_out(self, generation: _Generation, *, is_retiring: bool) -> None:
        if is_retiring:
            await asyncio.wait([generation.running])
        await generation.stop()
        if (failure := generation.failure) and is_retiring:
            log.error("an earlier server has failed: %s", failure)
        elif is_retiring:
            log.info("pid %d has finished its requests", generation.pid)
        del self._others[generation]


def _own_command() -> list[str]:
    """The `baton` script is run by its path, so a link that now points elsewhere is followed."""
    is_script = sys.orig_argv[1:] == sys.argv and os.access(sys.argv[0], os.X_OK)
    if is_script:
        return [str(Path(sys.argv[0]).absolute()), *sys.argv[1:]]
    return [sys.executable, *sys.orig_argv[1:]]
