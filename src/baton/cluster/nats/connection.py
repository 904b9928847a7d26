"""The connection to a NATS broker, with its credentials and TLS.

Each connection runs one session, which sets up all its streams and buckets, since the broker may
have restarted empty. A refusal, such as of the credentials, is fatal until a session has worked.
After that it is only logged, because running requests do not need the broker.
"""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import Callable, Coroutine, Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
import nkeys  # type: ignore[import-untyped]
from msgspec import Struct
from nats import errors
from nats.aio.client import Client
from nats.js.errors import APIError, ServiceUnavailableError

from baton.errors import SetupError

log = logging.getLogger(__name__)

_Coroutine = Coroutine[Any, Any, None]
FAULTS = (errors.Error, OSError)  # a timeout is one too
REPLY_SECONDS = 3.0
_RETRY_SECONDS = 0.5
_PING_SECONDS = 2
_CLOSE_SECONDS = 0.5
# The error codes for JetStream being off: no answer at all, off in the server, off in the account.
_NO_JETSTREAM = (None, 10076, 10039)


class NatsOptions(Struct, frozen=True):
    """`--nats-options`."""

    creds: str | None = None  # a file, as are the next four
    nkey: str | None = None
    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    user: str | None = None
    password: str | None = None
    token: str | None = None
    publish_token_ids: bool = False  # in KV events


def read_options(given: Mapping[str, Any]) -> NatsOptions:
    names = NatsOptions.__struct_fields__
    if unknown := given.keys() - names:
        raise SetupError(f"--nats-options takes {', '.join(names)}, not {min(unknown)}")
    try:
        return msgspec.convert(given, NatsOptions)
    except msgspec.ValidationError as error:
        raise SetupError(f"--nats-options: {error}") from None


class NatsConnection:
    def __init__(self, url: str, options: NatsOptions) -> None:
        parts = urlsplit(url)
        self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"  # with no secret
        self._arguments = _credentials(url, options)
        if parts.scheme == "tls" or options.ca or options.cert or options.key:
            self._arguments["tls"] = _tls(options)
        self._has_worked = False
        self._trouble: str | None = None  # as last logged
        self._errors: list[Exception] = []  # the last error that nats-py reported by callback

    async def run(self, session: Callable[[Client], _Coroutine]) -> None:
        """Runs one session after another. Each calls `working` once it is set up."""
        while True:
            try:
                await self._connect(session)
            except FAULTS as error:
                self._report(error)
            await asyncio.sleep(_RETRY_SECONDS)

    def working(self) -> None:
        if self._trouble or not self._has_worked:
            log.info("connected to the broker at %s", self.address)
        self._has_worked, self._trouble = True, None

    async def _connect(self, session: Callable[[Client], _Coroutine]) -> None:
        client, ended = Client(), asyncio.Event()
        self._errors.clear()

        async def note(error: Exception) -> None:
            self._errors[:] = [error]
            if "permissions violation" in str(error).lower():
                ended.set()

        async def closed() -> None:
            ended.set()

        async def until_ended() -> None:
            await ended.wait()
            raise client.last_error or errors.ConnectionClosedError

        try:
            await client.connect(
                self.address,
                name="baton",
                error_cb=note,
                closed_cb=closed,
                allow_reconnect=False,
                max_reconnect_attempts=1,  # 0 would be for ever
                reconnect_time_wait=0,
                connect_timeout=int(REPLY_SECONDS),
                ping_interval=_PING_SECONDS,
                **self._arguments,
            )
            await together([until_ended(), session(client)])
        finally:
            with contextlib.suppress(*FAULTS):
                await asyncio.wait_for(client.close(), _CLOSE_SECONDS)

    def _report(self, error: Exception) -> None:
        if isinstance(error, errors.NoServersError) and self._errors:
            error = self._errors[0]
        if refusal := _refusal(error):
            trouble = f"the broker at {self.address} {refusal}"
            if not self._has_worked:
                raise SetupError(trouble) from None
            if trouble != self._trouble:
                log.warning("%s", trouble)
                self._trouble = trouble
        elif self._trouble is None:
            self._trouble = str(error) or "it does not answer"
            level = logging.WARNING if self._has_worked else logging.INFO
            log.log(level, "waiting for the broker at %s: %s", self.address, self._trouble)


async def together(coroutines: Iterable[_Coroutine]) -> None:
    """Runs the coroutines until one ends. Cancels the rest, and raises that one's error, if any."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(tasks)
    next(task for task in tasks if task in done).result()


async def cancel(tasks: Iterable[asyncio.Task[None]]) -> None:
    """Cancels the tasks until they end: nats-py swallows a cancellation during a flush."""
    everyone = list(tasks)
    while running := [task for task in everyone if task.cancel()]:
        await asyncio.wait(running, timeout=2 * _CLOSE_SECONDS)
    await asyncio.gather(*everyone, return_exceptions=True)


def _refusal(error: Exception) -> str | None:
    """Describes an error that retrying would not cure. None for any other."""
    text = str(error).removeprefix("nats: ").strip("'")
    if "authorization" in text.lower() or "authentication expired" in text.lower():
        return "refused the credentials; give the right ones in its URL or in --nats-options"
    if "permissions violation" in text.lower():
        return f"does not allow this user enough: {text}"
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"is not trusted: {error.verify_message}; --nats-options takes its ca"
    if isinstance(error, ssl.SSLError) and "ALERT" in (error.reason or ""):
        return f"refused TLS ({error.reason}); --nats-options takes a cert and a key"
    if isinstance(error, errors.SecureConnWantedError):
        return "does not offer TLS"
    if isinstance(error, ServiceUnavailableError):
        is_off = error.err_code in _NO_JETSTREAM
        return "has no JetStream for this account; start it with `nats-server -js`" * is_off or None
    if isinstance(error, APIError) and error.code in (400, 500):
        return f"refused a stream: {error.description}"
    return None


def _credentials(url: str, options: NatsOptions) -> dict[str, Any]:
    parts = urlsplit(url)
    if (options.user is None) != (options.password is None):
        raise SetupError("--nats-options needs both a user and a password, or neither")
    ways: list[dict[str, Any]] = []
    if parts.password is not None:
        ways.append({"user": unquote(parts.username or ""), "password": unquote(parts.password)})
    elif parts.username:
        ways.append({"token": unquote(parts.username)})
    if options.user is not None:
        ways.append({"user": options.user, "password": options.password})
    if options.token:
        ways.append({"token": options.token})
    if options.nkey:
        seed = _read("nkey", options.nkey).strip()
        _check_seed("nkey", seed)
        ways.append({"nkeys_seed_str": seed})
    if options.creds:
        # nats-py would search a file that lacks these lines for ever.
        text = _read("creds", options.creds)
        after = text.partition("BEGIN USER NKEY SEED")[2].splitlines()
        _check_seed("creds", after[1] if after[1:] and "BEGIN NATS USER JWT" in text else "")
        ways.append({"user_credentials": str(Path(options.creds).expanduser())})
    if len(ways) > 1:
        raise SetupError("give the broker's credentials one way, in its URL or in --nats-options")
    return ways[0] if ways else {}


def _read(name: str, path: str) -> str:
    try:
        return Path(path).expanduser().read_text(errors="replace")
    except OSError as error:  # the path is left out, since it may be the secret itself
        raise SetupError(f"--nats-options: cannot read the {name} file: {error.strerror}") from None


def _check_seed(name: str, seed: str) -> None:
    try:
        nkeys.from_seed(bytearray(seed.encode())).sign(b"")
    except (nkeys.NkeysError, ValueError, LookupError):
        raise SetupError(f"--nats-options: the {name} file is not one that nsc writes") from None


def _tls(options: NatsOptions) -> ssl.SSLContext:
    if options.key and not options.cert:
        raise SetupError("--nats-options has a key, and needs its cert too")
    ca, cert, key = (p and Path(p).expanduser() for p in (options.ca, options.cert, options.key))
    what = "ca"
    try:
        context = ssl.create_default_context(cafile=ca or None)
        what = "cert and key"
        if cert:
            context.load_cert_chain(cert, key or None, password="")  # and never a prompt
    except OSError as error:
        raise SetupError(f"--nats-options: cannot load the {what}: {error.strerror}") from None
    return context
