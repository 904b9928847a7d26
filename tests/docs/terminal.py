"""A reader's terminal, on a machine with only loopback, where commands run as they are written.

A server stays up for the commands that follow, until another wants its port. Before it is stopped
it must answer a request, and Ctrl-C must end it cleanly.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import psutil

from tests.docs.pages import split
from tests.support.hosts import Namespace
from tests.support.server import Process
from tests.support.tools import eventually, require

BIN = Path(sys.executable).parent
_PATIENCE = 240


class Job(Process):
    """A command that keeps running."""

    def __init__(self, shell, command, ready, **options):
        super().__init__([*shell, command], start_new_session=True, **options)
        self.command, self._ready = command, ready

    def wait_ready(self):
        def said():
            assert self.process.poll() is None, f"{self.command}\n{self.log}"
            return re.search(self._ready, self.log)

        eventually(said, _PATIENCE)

    def __exit__(self, kind, *rest):
        try:
            if kind is None:
                os.killpg(self.process.pid, signal.SIGINT)
                # make passes the signal on as its own end.
                clean = -signal.SIGINT if self.command.startswith("make") else 0
                assert self.process.wait(60) == clean, self.command
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            super().__exit__(kind, *rest)


class Terminal:
    def __init__(self, folder, variables):
        self._folder, self._variables = folder, variables
        self._stack = contextlib.ExitStack()
        self._servers = {}  # by port: the stack of a frontend and the workers that joined it
        self._keys = {}

    def __enter__(self):
        self._network = self._stack.enter_context(Namespace())
        temporary = self._stack.enter_context(tempfile.TemporaryDirectory())  # short, for sockets
        Path(temporary, ".curlrc").write_text("fail-with-body\nsilent\nshow-error\n")
        dropped = re.compile(r"(BATON|VLLM|RAY|OTEL|MAKE).*|.*_proxy|MODEL|ARGS", re.IGNORECASE)
        inherited = {name: text for name, text in os.environ.items() if not dropped.fullmatch(name)}
        self._variables = {
            **inherited,
            **dict.fromkeys(["TMPDIR", "RAY_TMPDIR", "CURL_HOME"], temporary),
            "PATH": f"{BIN}:{os.environ['PATH']}:/usr/sbin",
            "HF_HUB_OFFLINE": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "UCX_TLS": "tcp,self,sm",
            **self._variables,
        }
        self._shell = [*self._network.command, "env", "-C", self._folder, "bash", "-c"]
        return self

    def __exit__(self, *error):
        with contextlib.ExitStack() as stack:
            stack.push(self._stack)
            for server in self._servers.values():
                stack.push(server)
            if error[0]:
                raise error[1]
            for port in self._servers:
                self._ask(port)

    @property
    def has_server(self):
        return bool(self._servers)

    def enter(self, command):
        """Returns what it printed, if it is one that ends."""
        print("$", command)  # shown if the test fails
        variables, words = split(command)
        match words:
            case ["export", setting]:
                name, _, self._variables[name] = setting.partition("=")
            case ["baton" | "make", "serve", *_]:
                port = _value(words, "--port") or variables.get("BATON_PORT", "8000")
                self._serve(command, port, _value(words, "--api-key"))
            case ["baton", "worker", *_]:
                self._join(command, "8000")
            case ["nats-server", *_]:
                self._start(self._stack, command, "Server is ready")
            case ["curl", *_]:
                require("curl")
                return self._run(command)
            case _:
                return self._run(command)

    def python(self, source):
        print(source)
        return self._run("python -", source)

    def _run(self, command, source=""):
        done = subprocess.run(
            [*self._shell, command],
            input=source,
            env=self._variables,
            capture_output=True,
            text=True,
            timeout=_PATIENCE,
        )
        print(done.stdout, done.stderr)
        assert done.returncode == 0
        assert "Traceback" not in done.stderr
        return done.stdout

    def _start(self, stack, command, ready):
        job = stack.enter_context(Job(self._shell, command, ready, env=self._variables))
        job.wait_ready()
        return job

    def _serve(self, command, port, key):
        if port in self._servers:
            self._ask(port)
            self._servers.pop(port).close()
        self._servers[port], self._keys[port] = contextlib.ExitStack(), key
        self._start(self._servers[port], command, "serving .* at http|workers to join")

    def _join(self, command, port):
        job = self._start(self._servers[port], command, "other workers reach this host")
        own = {child.pid for child in psutil.Process(job.process.pid).children(recursive=True)}

        def has_joined():
            workers = self._call(port, "/cluster")["workers"]
            return any(each["pid"] in own and each["state"] == "ready" for each in workers)

        eventually(has_joined)

    def _ask(self, port):
        body = {"prompt": "One, two, " * 20, "max_tokens": 3, "ignore_eos": True}
        assert self._call(port, "/v1/completions", body)["usage"]["completion_tokens"] == 3

    def _call(self, port, route, body=None):
        headers = {"Authorization": f"Bearer {self._keys[port]}"}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}{route}", data, headers)
        with self._network.entered(), urllib.request.urlopen(request, timeout=_PATIENCE) as reply:
            return json.load(reply)


def _value(words, flag):
    return words[words.index(flag) + 1] if flag in words else None
