"""Launches workers as Ray actors, each in a placement group of its own.

Ray is never imported here. A child process is the driver, since Ray's calls block, cannot be
interrupted, take over signals, and end their process when they lose the cluster.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from baton.cluster.launch.launcher import Handle
from baton.cluster.ray.messages import (
    Connected,
    Ended,
    FromDriver,
    Job,
    Logged,
    Note,
    Refused,
    Reserve,
    Reserved,
    Start,
    Started,
    Stop,
    ToDriver,
)
from baton.errors import SetupError
from baton.protocol.workers import WorkerSpec

log = logging.getLogger(__name__)

_DRIVER = [sys.executable, "-P", "-m", "baton.cluster.ray.driver"]
_OPEN_SECONDS = 90.0
_RESERVE_SECONDS = 40.0
_KILL_SECONDS = 3.0
_CLOSE_SECONDS = 15.0
_LINE_BYTES = 1 << 24


class RayLauncher:
    """It does nothing until `run`. Workers that are started before Ray is there wait for it."""

    is_local = False

    def __init__(self, job: Job, first: list[int], listen: Callable[[str], str]) -> None:
        """The `first` slices must fit at once. `listen` opens a control port on that address."""
        self._job, self._first, self._listen = job, first, listen
        self._keeper: str | None = None  # known once the first workers have their room
        self._backlog: list[Start | Stop] = []  # until then; bounded by the seats
        self._actors: dict[str, _Actor] = {}
        self._answers: deque[asyncio.Future[Reserved | Refused]] = deque()
        self._opened = asyncio.Event()
        self._failure: SetupError | None = None
        self._driver: subprocess.Popen[bytes] | None = None
        self._writer: asyncio.StreamWriter | None = None

    async def run(self) -> None:
        """Raises if Ray cannot be had, is too small for the first workers, or is lost."""
        ours, theirs = socket.socketpair()
        reader, self._writer = await asyncio.open_connection(sock=ours, limit=_LINE_BYTES)
        self._writer.write(self._job.line())
        with tempfile.TemporaryFile() as output:
            with theirs:
                self._driver = subprocess.Popen(  # noqa: ASYNC220 (see processes.py)
                    [*_DRIVER, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs.fileno()],
                    env=(os.environ.copy() if self._job.address else _local_environment()),
                    start_new_session=True,
                )
            try:
                await self._open(reader)
                while True:
                    await self._hear(reader)
            except (EOFError, ConnectionError):
                output.seek(max(0, output.seek(0, os.SEEK_END) - 4096))
                said = output.read().decode(errors="replace").strip().rpartition("\n")[2]
                self._failure = SetupError(f"the link to Ray was lost: {said}")
                raise self._failure from None
            except SetupError as error:
                self._failure = error
                raise
            finally:
                self._abandon()

    async def reserve(self, slices: list[int]) -> None:
        try:
            async with asyncio.timeout(_RESERVE_SECONDS):
                await self._opened.wait()
                if self._failure:
                    raise self._failure
                self._answers.append(coming := asyncio.get_running_loop().create_future())
                self._tell(Reserve(slices))
                answer = await asyncio.shield(coming)
        except TimeoutError:
            raise SetupError(f"Ray did not answer in {_RESERVE_SECONDS:.0f} s") from None
        if isinstance(answer, Refused):
            raise SetupError(answer.reason)

    async def start(self, spec: WorkerSpec) -> Handle:
        actor = _Actor(spec.id, self._order)
        if self._failure:
            actor.finish(str(self._failure))
        else:
            self._actors[spec.id] = actor
            self._order(Start(spec))
        return actor

    async def close(self) -> None:
        if self._writer:
            with contextlib.suppress(OSError, RuntimeError):
                self._writer.write_eof()  # a fork of this process may be holding the socket open
            self._writer.close()
        if self._driver:
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(self._driver.wait, _CLOSE_SECONDS)
            # If it crashed, its group still holds parts of the cluster that it started.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._driver.pid, signal.SIGKILL)
            await asyncio.to_thread(self._driver.wait)

    async def _open(self, reader: asyncio.StreamReader) -> None:
        address = self._job.address
        log.info("%s", f"joining Ray at {address}" if address else "starting a local Ray cluster")
        try:
            async with asyncio.timeout(_OPEN_SECONDS):
                connected = await self._next_answer(reader)
                assert isinstance(connected, Connected)
                self._tell(Reserve(self._first))
                await self._next_answer(reader)
        except TimeoutError:
            advice = "; this host must be one of its nodes (`ray start --address`)" * bool(address)
            raise SetupError(f"Ray did not answer in {_OPEN_SECONDS:.0f} s{advice}") from None
        self._keeper = self._listen(connected.node_address)
        self._opened.set()
        while self._backlog:
            self._order(self._backlog.pop(0))

    async def _next_answer(self, reader: asyncio.StreamReader) -> Connected | Reserved:
        while True:
            match answer := await self._hear(reader):
                case Refused():
                    raise SetupError(answer.reason)
                case Connected() | Reserved():
                    return answer
                case _:
                    pass

    async def _hear(self, reader: asyncio.StreamReader) -> FromDriver:
        message: FromDriver = msgspec.json.decode(await reader.readuntil(), type=FromDriver)
        match message:
            case Reserved() | Refused() if self._answers:
                self._answers.popleft().set_result(message)
            case Started():
                self._actors[message.worker].pid = message.pid
            case Ended():
                self._actors.pop(message.worker).finish(message.how)
            case Note():
                log.log(message.level, "%s", message.text)
            case Logged():
                with contextlib.suppress(OSError, ValueError):
                    print(message.text, end="", file=sys.stderr, flush=True)
            case _:
                pass
        return message

    def _tell(self, order: ToDriver) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(order.line())

    def _order(self, order: Start | Stop) -> None:
        if not self._keeper:
            self._backlog.append(order)
        elif isinstance(order, Start):
            self._tell(Start(replace(order.spec, frontends=(self._keeper,))))
        else:
            self._tell(order)

    def _abandon(self) -> None:
        """Nothing more will be heard. The driver ends the workers when it is closed."""
        self._failure = self._failure or SetupError("the server is shutting down")
        self._opened.set()
        while self._answers:
            self._answers.popleft().set_result(Refused(str(self._failure)))
        while self._actors:
            self._actors.popitem()[1].finish(str(self._failure))


class _Actor:
    def __init__(self, worker: str, order: Callable[[Stop], None]) -> None:
        self._worker = worker
        self.pid = 0  # until it has a node
        self._order = order
        self._ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    async def wait(self) -> str:
        return await asyncio.shield(self._ended)

    def end(self) -> None:
        if not self._ended.done():
            self._order(Stop(self._worker, at_once=False))

    def kill(self) -> None:
        if not self._ended.done():
            self._order(Stop(self._worker, at_once=True))
            self._ended.get_loop().call_later(_KILL_SECONDS, self.finish, "Ray did not answer")

    def finish(self, how: str) -> None:
        if not self._ended.done():
            self._ended.set_result(how)


def _local_environment() -> dict[str, str]:
    """A cluster of its own reports to nobody, stays on loopback, and lets no other user in."""
    private = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    token = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
    guarded = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    # Ray would start an idle Python for every core.
    lean = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
    return lean | os.environ | private | guarded
