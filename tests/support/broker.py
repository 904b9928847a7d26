"""A real nats-server on loopback, and a client of the tests' own."""

import asyncio
import base64
import json
import os
import shutil
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import nats
import nkeys

from baton.addresses import join_address, open_listener
from tests.support.tools import eventually, require


class NatsServer:
    """It is there within its `with`, unless `started` is false. Each start is an empty one."""

    def __init__(self, config="", *, jetstream=True, started=True, host="127.0.0.1"):
        self._program = shutil.which("nats-server", path="/usr/sbin") or require("nats-server")
        self.config, self._jetstream, self._started = config, jetstream, started
        self.process = None
        with open_listener(host, 0) as listener:
            self.port = listener.getsockname()[1]
        self._address = join_address(host, self.port)
        self.url = f"nats://{self._address}"

    def __enter__(self):
        if self._started:
            self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self._folder = tempfile.TemporaryDirectory()
        config, log = Path(self._folder.name, "config"), Path(self._folder.name, "log")
        config.write_text(f'listen: "{self._address}"\n{self.config}\n')
        flags = ["-js", "-sd", self._folder.name] * self._jetstream
        with log.open("wb") as output:
            self.process = subprocess.Popen([self._program, "-c", config, *flags], stderr=output)
        eventually(lambda: "Server is ready" in log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, log.read_text()

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None
            self._folder.cleanup()


class Spy:
    """Its loop has a thread of its own, so that a test may block."""

    def __init__(self, broker):
        self._url = broker.url

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._started = []
        self.client = self.run(nats.connect(self._url, allow_reconnect=False))
        self.js = self.client.jetstream()
        return self

    def __exit__(self, *_):
        for future in self._started:
            future.cancel()
        self.run(self.client.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def start(self, work):
        self._started.append(asyncio.run_coroutine_threadsafe(work, self._loop))
        return self._started[-1]

    def run(self, work):
        return self.start(work).result(30)

    def listen(self, subject):
        """A list that fills with the messages."""
        heard = []

        async def keep(message):
            heard.append(message)

        self.run(self.client.subscribe(subject, cb=keep))
        self.run(self.client.flush())
        return heard

    def records(self, kind, namespace="default"):
        async def read():
            try:
                bucket = await self.js.key_value(f"baton_{namespace}")
                keys = [key for key in await bucket.keys() if key.startswith(kind)]
                return [json.loads((await bucket.get(key)).value)["body"] for key in keys]
            except (nats.js.errors.NotFoundError, nats.js.errors.NoKeysError):
                return []

        return self.run(read())


def certificate(folder, name):
    """One for loopback that is its own authority, and its key."""
    cert, key = str(folder / f"{name}.pem"), str(folder / f"{name}.key")
    command = [require("openssl"), "req", "-x509", "-nodes", "-days", "2", "-subj", f"/CN={name}"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key


def key_pair(prefix=nkeys.PREFIX_BYTE_USER):
    return nkeys.from_seed(bytearray(nkeys.encode_seed(os.urandom(32), prefix)))


def operator_mode():
    """A server's config that trusts a new operator, and the text of a user's creds file."""
    operator, account = key_pair(nkeys.PREFIX_BYTE_OPERATOR), key_pair(nkeys.PREFIX_BYTE_ACCOUNT)
    user, unlimited = key_pair(), {"subs": -1, "data": -1, "payload": -1}
    limits = unlimited | {"conn": -1, "wildcards": True}
    config = (
        f'operator: "{_jwt(operator, operator, type="operator")}"\n'
        "resolver: MEMORY\n"
        f"resolver_preload: {{ {account.public_key.decode()}: "
        f'"{_jwt(operator, account, type="account", limits=limits)}" }}'
    )
    creds = (
        f"-----BEGIN NATS USER JWT-----\n{_jwt(account, user, type='user', **unlimited)}\n"
        "------END NATS USER JWT------\n\n"
        f"-----BEGIN USER NKEY SEED-----\n{user.seed.decode()}\n------END USER NKEY SEED------\n"
    )
    return config, creds


def _jwt(issuer, subject, **fields):
    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    claims = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode()}
    claims |= {"iat": int(time.time()), "nats": fields | {"version": 2}}
    parts = [{"typ": "JWT", "alg": "ed25519-nkey"}, claims]
    signed = b".".join(encode(json.dumps(part).encode()) for part in parts)
    return (signed + b"." + encode(issuer.sign(signed))).decode()
