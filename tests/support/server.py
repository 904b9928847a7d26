"""A real `baton serve` process."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil

from tests.support.tools import eventually

BATON = [sys.executable, "-m", "baton"]
SPLIT = ["--prefill", 1, "--decode", 1, "--split", "always"]


class Process:
    """On leaving its `with`, it checks that Ctrl-C ends it cleanly."""

    def __init__(self, arguments, **options):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(list(map(str, arguments)), stderr=log, **options)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        try:
            if kind is None and self.process.poll() is None:
                self.wait_idle()
                self.process.send_signal(signal.SIGINT)
                assert self.process.wait(20) == 0
            assert "Traceback" not in self.log, self.log
        finally:
            print(self.log)  # shown if the test fails
            self.process.kill()
            self.process.wait()
            self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    def wait_idle(self):
        """Only a server can be asked."""


class Joiner(Process):
    def __init__(self, model, url, *flags, command=BATON, **options):
        super().__init__([*command, "worker", model, "--join", url, *flags], **options)


class Server(Process):
    """It also checks that nothing is held at the end. One that awaits joiners is not ready yet."""

    def __init__(self, model, *flags, command=BATON, key=None, patience=240, **options):
        self.key = key
        arguments = [*command, "serve", model, "--served-model-name", "m", "--port", 0]
        arguments += ["--api-key", key, *flags] if key else flags
        super().__init__(arguments, **options)
        try:
            self.url = eventually(self._announced_url, patience)
        except BaseException:
            self.process.kill()
            raise
        self.openai = openai.OpenAI(**self.client_options)

    @property
    def client_options(self):
        return {"base_url": f"{self.url}/v1", "api_key": self.key or "none", "max_retries": 0}

    @property
    def headers(self):
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    def _announced_url(self):
        assert self.process.poll() is None, self.log
        said = r'(?:serving .* at|workers to join) (https?://[^\s"]+:\d+)[:"\n]'
        return (found := re.search(said, self.log)) and found[1]

    def open(self, route, body=None, *, method=None, headers=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = self.headers if headers is None else headers
        headers = ({"Content-Type": "application/json"} if isinstance(body, dict) else {}) | headers
        request = urllib.request.Request(self.url + route, data, headers, method=method)
        try:
            return urllib.request.urlopen(request, timeout=120)
        except urllib.error.HTTPError as error:
            return error

    def call(self, route, body=None, **options):
        with self.open(route, body, **options) as response:
            reply = json.load(response)
            assert response.status == 200, reply
            return reply

    def refusal(self, route, body, status=400, **options):
        with self.open(route, body, **options) as response:
            reply = json.load(response)
            assert response.status == status, reply
            assert reply["error"].keys() == {"message", "type", "param", "code"}
            return reply["error"]

    def complete(self, prompt, **fields):
        return self.call("/v1/completions", {"prompt": prompt, "ignore_eos": True} | fields)

    def complete_together(self, requests):
        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(lambda request: self.complete(**request), requests))

    def token(self, text):
        """The last of the text's tokens."""
        return self.call("/tokenize", {"prompt": text})["tokens"][-1]

    def legs(self, reply):
        return self.call(f"/cluster/requests/{reply['id']}")["legs"]

    def workers(self):
        return self.call("/cluster")["workers"]

    def is_ready(self):
        with self.open("/ready") as response:
            return response.status == 200

    def wait_for(self, count, seconds=60):
        """Returns the workers, once just so many are listed and all are ready."""

        def settled():
            workers = self.workers()
            return [w["state"] for w in workers] == ["ready"] * count and workers

        return eventually(settled, seconds)

    def wait_ready(self, *, without=()):
        """Returns the workers, once all are ready and these former ones have gone."""

        def settled():
            workers, gone = self.workers(), {worker["id"] for worker in without}
            return all(w["state"] == "ready" and w["id"] not in gone for w in workers) and workers

        return eventually(settled, 30)

    def wait_idle(self, seconds=10):
        def held(w):
            pinned = w["pages"]["pinned"] + w["embeddings"]["pinned"]
            return w["running"] + w["waiting"] + w["leases"] + pinned

        eventually(lambda: not any(map(held, self.workers())), seconds)


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@contextlib.contextmanager
def paused(worker):
    os.kill(worker["pid"], signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(worker["pid"], signal.SIGCONT)


def events(response):
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line[6:])
