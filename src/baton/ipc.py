"""Starts child processes and exchanges messages with them.

- A parent and its `Child` share a socket pair, which is the child's standard input. The pair has no
  address, so no other process can reach it.
- The socket closes however the parent ends, and a child must exit when it does.
- A child that fails sends the reason as a string, and the parent reports that as how it ended.
- A `Channel` carries typed messages between threads. `Rpc` adds method calls between event loops.

asyncio's subprocesses are not used, since they may take over SIGCHLD in a library user's process.
"""

import asyncio
import contextlib
import fcntl
import inspect
import itertools
import logging
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, get_type_hints

import msgspec
from msgspec import Struct

from baton.errors import SHUTTING_DOWN, RequestError, SetupError

log = logging.getLogger(__name__)

T = TypeVar("T")
P = ParamSpec("P")
_HEADER = struct.Struct("<QQ")  # the sizes of a message and of its payload


def python_module(name: str) -> list[str]:
    """The command that runs a module. -P stops files in the working directory from shadowing it."""
    return [sys.executable, "-P", "-m", name]


def describe_exit(code: int) -> str:
    return f"exit code {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"


def encode_frame(message: object, payload_size: int = 0) -> bytes:
    """The bytes that a `Channel` reads as one message, without the payload that follows them."""
    body = msgspec.msgpack.encode(message)
    return _HEADER.pack(len(body), payload_size) + body


class Channel(Generic[T]):
    """Sends and receives msgpack messages over a stream socket. Any thread may send.

    A message may have a payload of raw bytes. Python never copies a payload, and the GIL is
    released while it moves, so a large file stalls no other thread.
    """

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        """`incoming` is the type of the messages to be received."""
        connection.setblocking(True)  # whatever default timeout a library user has set
        self._socket = connection
        self._decode = msgspec.msgpack.Decoder(incoming).decode
        self._sending = threading.Lock()
        self._outbox: SimpleQueue[tuple[bytes, bytes] | None] = SimpleQueue()
        self._writer = threading.Thread(target=self._write_outbox, name="baton-ipc", daemon=True)
        self.ended: Future[str] = Future()  # how the other end went, once `listen` has seen it go
        self.ended.set_running_or_notify_cancel()  # so that no waiter can cancel it

    def send(self, message: object) -> None:
        """Blocks while the socket is full. If the other end has gone, only `receive` says so."""
        self._write(encode_frame(message), b"")

    def post(self, message: object, payload: bytes = b"") -> None:
        """Queues a message for a writer thread. The caller bounds the queue, and posts serially."""
        if not self.ended.done():
            self._outbox.put((encode_frame(message, len(payload)), payload))
            if self._writer.ident is None:
                self._writer.start()

    def receive(self) -> tuple[T, bytes] | None:
        """The next message and its payload, or None if the other end has gone."""
        try:
            size, payload_size = _HEADER.unpack(self._read(_HEADER.size))
            return self._decode(self._read(size)), self._read(payload_size)
        except OSError:
            return None

    def listen(self, on_message: Callable[[T, bytes], object] = lambda *_: None) -> None:
        """Passes on each message until the other end has gone, and then sets `ended`."""
        reason = ""
        while frame := self.receive():
            if isinstance(frame[0], str):
                reason = frame[0]
            else:
                on_message(*frame)
            del frame  # or its payload would stay in memory until the next message
        self._outbox.put(None)
        with self._sending:
            self._socket.close()
        self.ended.set_result(self._finish(reason))

    def end(self) -> None:
        """Shows the other end a closed socket, even if a fork of this process holds it open."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def _finish(self, reason: str) -> str:
        return reason

    def _read(self, count: int) -> bytes:
        pieces = []
        while count:  # one round, unless a signal interrupts it
            if not (piece := self._socket.recv(count, socket.MSG_WAITALL)):
                raise ConnectionResetError
            pieces.append(piece)
            count -= len(piece)
        return b"".join(pieces)

    def _write(self, frame: bytes, payload: bytes) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(frame)
            if payload:
                self._socket.sendall(payload)

    def _write_outbox(self) -> None:
        while item := self._outbox.get():
            self._write(*item)
            del item


class Child(Channel[T]):
    """A child process, and the parent's end of their channel. Some thread must `listen`."""

    def __init__(
        self,
        command: Sequence[str],
        incoming: Any = str,
        env: Mapping[str, str] | None = None,
        output: int | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        """`output` is a descriptor for all that the child prints. Without it, stdout is dropped."""
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL if output is None else output,
                stderr=output,
                env=env,
                pass_fds=pass_fds,
                start_new_session=True,  # Ctrl-C reaches only the parent, which ends the child
            )
        super().__init__(ours, incoming | str)
        self.pid = self._process.pid

    async def wait(self) -> str:
        """Returns how the child ended, once it has."""
        return await asyncio.wrap_future(self.ended)

    def kill(self) -> None:
        self._process.kill()

    def _finish(self, reason: str) -> str:
        code = self._process.wait()
        return reason or describe_exit(code)


def connect_to_parent(incoming: Any) -> Channel[Any]:
    """The child's end. It is moved off standard input, where grandchildren would hold it open."""
    connection = socket.socket(fileno=fcntl.fcntl(0, fcntl.F_DUPFD_CLOEXEC, 3))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return Channel(connection, incoming)


class Payload:
    """Bytes that `Rpc` sends without a copy. A call's arguments or its result may hold one."""

    def __init__(self, data: bytes) -> None:
        self.data = data


class DisconnectedError(RequestError):
    def __init__(self) -> None:
        super().__init__(SHUTTING_DOWN, status=503)


class _Call(Struct, tag=True):
    number: int
    method: str
    arguments: bytes


class _Result(Struct, tag=True):
    number: int
    value: bytes


class _Failure(Struct, tag=True):
    number: int
    message: str
    request_error: dict[str, Any] | None = None  # its keywords; None for a SetupError


RpcMessage = _Call | _Result | _Failure


class Rpc:
    """Lets both ends of a channel call each other's async methods.

    The methods' type hints say how to decode arguments and results. Those travel as JSON, because a
    user's settings and requests may hold integers that are too large for msgpack.
    """

    def __init__(self, channel: Channel[RpcMessage], *handlers: object) -> None:
        """An incoming call runs on the first of the `handlers` that has a method of its name."""
        self.handlers = list(handlers)
        self.closed = asyncio.Event()
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        # Both are bounded by the callers that wait.
        self._pending: dict[int, asyncio.Future[tuple[bytes, bytes]]] = {}
        self._running: set[asyncio.Task[None]] = set()
        channel.ended.add_done_callback(lambda _: self._on_loop(self.close))
        threading.Thread(
            target=channel.listen,
            args=[lambda *frame: self._on_loop(self._dispatch, *frame)],
            name="baton-rpc",
            daemon=True,
        ).start()

    async def call(
        self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **_: P.kwargs
    ) -> T:
        """Runs `method` at the other end, and raises any RequestError or SetupError that it does.

        `method` is usually a protocol's, as in `call(Cluster.drain, worker)`.
        """
        if self.closed.is_set():
            raise DisconnectedError
        number = self._post_call(method, args)
        self._pending[number] = reply = self._loop.create_future()
        try:
            result: T = _decode(_signature(method)[1], *await reply)
            return result
        finally:
            del self._pending[number]

    def notify(
        self, method: Callable[Concatenate[Any, P], Awaitable[None]], *args: P.args, **_: P.kwargs
    ) -> None:
        """As `call`, but does not wait for the outcome."""
        self._post_call(method, args)

    def close(self) -> None:
        """Ends the channel. Calls that are under way, and later ones, raise DisconnectedError."""
        self.closed.set()
        self._channel.end()
        for reply in self._pending.values():
            if not reply.done():
                reply.set_exception(DisconnectedError())

    def _post_call(self, method: Callable[..., Any], arguments: tuple[object, ...]) -> int:
        (bound := inspect.signature(method).bind(None, *arguments)).apply_defaults()
        encoded, payload = _encode(bound.args[1:])
        self._channel.post(_Call(number := next(self._numbers), method.__name__, encoded), payload)
        return number

    def _on_loop(self, callback: Callable[..., None], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _dispatch(self, message: RpcMessage, payload: bytes) -> None:
        if isinstance(message, _Call):
            self._running.add(task := asyncio.create_task(self._answer(message, payload)))
            task.add_done_callback(self._running.discard)
        elif (reply := self._pending.get(message.number)) and not reply.done():
            if isinstance(message, _Result):
                reply.set_result((message.value, payload))
            elif message.request_error:
                reply.set_exception(RequestError(message.message, **message.request_error))
            else:
                reply.set_exception(SetupError(message.message))

    async def _answer(self, call: _Call, payload: bytes) -> None:
        try:
            method = next(getattr(h, call.method) for h in self.handlers if hasattr(h, call.method))
            arguments = _decode(_signature(method.__func__)[0], call.arguments, payload)
            value, payload = _encode(await method(*arguments))
            self._channel.post(_Result(call.number, value), payload)
        except RequestError as error:
            self._channel.post(_Failure(call.number, str(error), vars(error)))
        except SetupError as error:
            self._channel.post(_Failure(call.number, str(error)))
        except Exception:
            log.exception("could not answer another process's call of %s", call.method)
            message = "internal error; the server's log has the details"
            self._channel.post(_Failure(call.number, message, {"status": 500}))


@cache
def _signature(function: Callable[..., Any]) -> tuple[Any, Any]:
    """The type of a method's arguments, as one tuple, and the type of its result."""
    *arguments, result = get_type_hints(function).values()
    return tuple.__class_getitem__(tuple(arguments)), result


def _encode(value: object) -> tuple[bytes, bytes]:
    """The value as JSON, and the bytes of its `Payload` if it has one."""
    payloads: list[bytes] = []

    def convert(item: Payload | Path) -> str | None:
        if not isinstance(item, Payload):
            return os.fspath(item)
        payloads.append(item.data)
        return None

    return msgspec.json.encode(value, enc_hook=convert), b"".join(payloads)


def _decode(kind: Any, encoded: bytes, payload: bytes) -> Any:
    def convert(wanted: type, item: Any) -> Payload | Path:
        return Payload(payload) if wanted is Payload else Path(item)

    return msgspec.json.decode(encoded, type=kind, dec_hook=convert)
