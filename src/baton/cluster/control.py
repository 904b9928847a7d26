"""The control channel: batches of messages over ZeroMQ, in order and without loss.

ZeroMQ's own queues are unbounded here, because it would otherwise drop messages or block a step.
What is in them is bounded by the sequences that a frontend has admitted.
"""

import asyncio
import logging
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence

import msgspec
import zmq

from baton.protocol.messages import Hello, ToFrontend, ToWorker

log = logging.getLogger(__name__)

Socket = zmq.Socket[bytes]
_encode = msgspec.msgpack.Encoder().encode
_for_worker = msgspec.msgpack.Decoder(list[ToWorker])
_for_frontend = msgspec.msgpack.Decoder(list[ToFrontend])
_OUTBOX = b"/out"


def _socket(kind: int) -> Socket:
    socket: Socket = zmq.Context.instance().socket(kind)
    socket.linger = socket.sndhwm = socket.rcvhwm = 0
    return socket


class Link:
    """A worker's end. One thread may receive while another sends, so each has its own socket."""

    def __init__(self, address: str, hello: Hello) -> None:
        self.inbox, self._outbox = _socket(zmq.DEALER), _socket(zmq.DEALER)
        name = hello.info.endpoint.incarnation.encode()
        self.inbox.routing_id, self._outbox.routing_id = name, name + _OUTBOX
        self.inbox.connect(address)
        self._outbox.connect(address)
        # Said through the inbox, so that the frontend can reach it by the time it answers.
        self.inbox.send(_encode([hello]))

    def send(self, messages: Sequence[ToFrontend]) -> None:
        self._outbox.send(_encode(messages))

    def receive(self) -> list[ToWorker]:
        return _for_worker.decode(self.inbox.recv())

    def close(self) -> None:
        self.inbox.close()
        self._outbox.close()


class Port:
    """A frontend's end, on the running event loop. Workers are named by their incarnation."""

    def __init__(self, receive: Callable[[str, list[ToFrontend]], None]) -> None:
        self._receive = receive
        self._socket = _socket(zmq.ROUTER)
        local = f"ipc://@baton-{secrets.token_hex(8)}"  # abstract, so it leaves no file behind
        self._socket.bind(local if sys.platform == "linux" else "tcp://127.0.0.1:*")
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._drain)

    def send(self, worker: str, messages: Sequence[ToWorker]) -> None:
        if self._socket.closed:
            return
        self._socket.send_multipart([worker.encode(), _encode(messages)])
        # The descriptor signals edges, and a send can swallow one.
        self._loop.call_soon(self._drain)

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()

    def _drain(self) -> None:
        for name, body in self._frames():
            try:
                worker, messages = name.removesuffix(_OUTBOX).decode(), _for_frontend.decode(body)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                log.warning("ignoring a malformed control message: %s", error)
                continue
            self._receive(worker, messages)

    def _frames(self) -> Iterator[tuple[bytes, bytes]]:
        while not self._socket.closed:
            try:
                name, *_, body = self._socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return
            yield name, body
