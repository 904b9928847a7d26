"""Runs a vLLM server, and makes its processes end with the worker, however the worker ends.

vLLM does not watch its standard input as an `ipc.Child` does, so a small shell watches for it.
"""

import contextlib
import logging
import os
import re
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Mapping, Sequence

import psutil

from baton.errors import SetupError
from baton.ipc import describe_exit

log = logging.getLogger("baton.vllm")

# This shell leads the server's process group, and kills the group when the worker's pipe closes.
_GUARD = "trap '' TERM; read -r _; kill -TERM 0; sleep 2; kill -KILL 0"
_ERROR = re.compile(r"(?:\b[A-Z]\w*(?:Error|Exception)|\berror): \S.*")
_STOP_SECONDS = 1.0
_TIDY_SECONDS = 0.3


class Process:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        nowhere, pipe = subprocess.DEVNULL, subprocess.PIPE
        self._guard = subprocess.Popen(
            ["sh", "-c", _GUARD], stdin=pipe, stdout=nowhere, stderr=nowhere, process_group=0
        )
        try:
            self._server = subprocess.Popen(
                command,
                stdin=nowhere,
                stdout=pipe,
                stderr=subprocess.STDOUT,
                env=environment,
                process_group=self._guard.pid,
            )
        except OSError as error:
            self._guard.kill()
            raise SetupError(f"cannot run {command[0]}: {error.strerror}") from error
        self.pid = self._server.pid
        self._forwards_log = True
        self._errors: list[str] = []
        self._last: deque[str] = deque(maxlen=3)
        self._log_thread = threading.Thread(
            target=self._read_log, name="baton-vllm-log", daemon=True
        )
        self._log_thread.start()

    def ending(self) -> str | None:
        """How the server ended, with the errors that it logged. None while it runs."""
        if (code := self._server.poll()) is None:
            return None
        how = f"vLLM ended with {describe_exit(code)}"
        if code <= 0:
            return how
        self._log_thread.join(_TIDY_SECONDS)
        return f"{how}: {' ... '.join(self._errors or self._last)}"

    def forget_errors(self) -> None:
        self._errors.clear()

    def engine_seconds(self) -> float:
        """The CPU time of vLLM's processes, less the HTTP server, which health checks keep busy."""
        seconds = 0.0
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(self.pid).children(recursive=True):
                seconds += sum(child.cpu_times()[:2])
        return seconds

    def end(self, *, at_once: bool) -> None:
        group = self._guard.pid
        if not at_once and self._server.poll() is None:
            self._forwards_log = False  # vLLM logs an orderly shutdown as errors
            self._server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._server.wait(_STOP_SECONDS)
        # Python's resource trackers go last, since they remove the others' shared memory.
        workers = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if process.pid != group and os.getpgid(process.pid) == group:
                    workers.append(process)
                    if "resource_tracker" not in " ".join(process.cmdline()):
                        process.kill()
        psutil.wait_procs(workers, _TIDY_SECONDS)
        os.killpg(group, signal.SIGKILL)

    def _read_log(self) -> None:
        assert self._server.stdout
        for raw in self._server.stdout:
            # A progress bar writes over itself.
            if self._forwards_log and (
                line := raw.decode(errors="replace").split("\r")[-1].rstrip()
            ):
                log.info("%s", line)
                self._last.append(line[:500])
                if (found := _ERROR.search(line)) and found[0][:500] not in self._errors:
                    # Keep the first error, which is the cause, and the latest.
                    self._errors[1:] = [found[0][:500]]
