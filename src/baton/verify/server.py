"""Starts a private `baton serve` on a free loopback port, and tracks the processes under it."""

import asyncio
import contextlib
import ctypes
import os
import re
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Self

import psutil

from baton.bench.client import Client
from baton.errors import SetupError

# -P keeps the working directory, where any file might shadow a module, off the server's path.
_SERVE = (sys.executable, "-P", "-m", "baton", "serve")
_LOG_LINES = 20
_EXIT_SECONDS = 10.0
_PR_SET_PDEATHSIG = 1


class PrivateServer:
    """Leaving the `with` ends the server, and every process that it has been seen to start."""

    def __init__(self, model: str, flags: Sequence[str], more_models: Sequence[str] = ()) -> None:
        self.log: deque[str] = deque(maxlen=_LOG_LINES)
        self.survivors = 0  # processes that outlived the server, and had to be killed
        self._url: str | None = None
        self._key = secrets.token_hex(16)
        self._seen: set[psutil.Process] = set()
        self._members: set[psutil.Process] = set()
        named = [f"./{each}" if each.startswith("-") else each for each in (model, *more_models)]
        self._child = subprocess.Popen(
            [*_SERVE, *named, "--port=0", *flags],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
            env=_without_flags() | {"BATON_API_KEY": self._key},
            start_new_session=True,
            preexec_fn=_end_with_parent if sys.platform == "linux" else None,
        )
        self.process = psutil.Process(self._child.pid)
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.descendants():
            _send(process, signal.SIGCONT)
        self._child.send_signal(signal.SIGINT)
        deadline = time.monotonic() + _EXIT_SECONDS
        while (left := self._living()) and time.monotonic() < deadline:
            time.sleep(0.02)
        self.survivors = len(left)
        for process in left:
            _send(process, signal.SIGKILL)
        self._child.wait()

    async def connect(self) -> Client:
        """Returns when every worker is ready, however long the download and the packing take."""
        while self._url is None:
            if self._child.poll() is not None:
                self._reader.join(1)
                raise SetupError("the server did not start:\n" + "\n".join(self.log))
            await asyncio.sleep(0.05)
        return Client(self._url, api_key=self._key)

    def descendants(self) -> set[psutil.Process]:
        """Returns the processes under the server, and remembers them while they exist."""
        try:
            family = set(self.process.children(recursive=True))
        except psutil.NoSuchProcess:
            family = set()
        self._seen = {process for process in self._seen if process.is_running()} | family
        self._members &= self._seen
        return family

    def members(self, pids: Sequence[int]) -> list[psutil.Process]:
        """The workers or frontends with these pids, if under the server: a pid may be reused."""
        found = [process for process in self.descendants() if process.pid in pids]
        self._members.update(found)
        return found

    def signal(self, pid: int, number: int) -> None:
        for process in self.members([pid]):
            _send(process, number)

    async def kill(self, process: psutil.Process) -> None:
        """Returns once the process has ended, and so has closed its sockets."""
        _send(process, signal.SIGKILL)
        while _lives(process):  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def strays(self, pids: Sequence[int]) -> int:
        """Counts leaked processes: former members (not in `pids`), zombies and orphans."""
        family = self.descendants()
        former = {process for process in self._members if process.pid not in pids}
        unreaped = {process for process in family if not _lives(process)}
        return len(former | unreaped | set(filter(_lives, self._seen - family)))

    def _living(self) -> list[psutil.Process]:
        self.descendants()
        return list(filter(_lives, [self.process, *self._seen]))

    def _read_log(self) -> None:
        assert self._child.stderr
        with self._child.stderr as lines:
            for line in lines:
                self.log.append(line.rstrip())
                if found := re.search(r" serving .* at (http://127\.0\.0\.1:\d+)$", line):
                    self._url = found[1]


def _without_flags() -> dict[str, str]:
    """The environment without Baton's settings, which might join this server to a real cluster."""
    return {k: v for k, v in os.environ.items() if k == "BATON_ISA" or not k.startswith("BATON_")}


def _end_with_parent() -> None:
    """So that even a SIGKILL of this process leaves no server behind."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGINT))


def _send(process: psutil.Process, number: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process.send_signal(number)


def _lives(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
