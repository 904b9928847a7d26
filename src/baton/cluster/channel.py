"""The control channel between frontends and workers: ordered batches of messages over ZeroMQ.

ZeroMQ's queues are unbounded here, because a full one would drop messages or block a step. The
frontend's admission limits bound what they can hold.

A batch is one frame. From the Welcome on, a frame with its number comes before it (ordering.py).

Over TCP the channel is encrypted with CURVE. The frontend's key pair is derived from the cluster
token, so only a process that has the token can take either side.
"""

import asyncio
import itertools
import logging
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import msgspec
import zmq
from zmq.utils import z85

from baton.addresses import zmq_endpoint
from baton.cluster.ordering import BatchOrder
from baton.errors import SetupError
from baton.protocol.credentials import derive
from baton.protocol.messages import Hello, ToFrontend, ToWorker

log = logging.getLogger(__name__)

Socket = zmq.Socket[bytes]
_encode = msgspec.msgpack.Encoder().encode
_for_worker = msgspec.msgpack.Decoder(list[ToWorker])
_for_frontend = msgspec.msgpack.Decoder(list[ToFrontend])
_OUTBOX = b"/out"
_READABLE, _MORE = int(zmq.POLLIN), int(zmq.SNDMORE)
_CONNECT_MILLISECONDS = 2000
_FAREWELL_MILLISECONDS = 200


def _socket(kind: int) -> Socket:
    socket: Socket = zmq.Context.instance().socket(kind)
    socket.linger = socket.sndhwm = socket.rcvhwm = 0
    return socket


def _secret_key(token: str) -> bytes:
    return bytes(z85.encode(derive(token, b"control")))


class ControlClient:
    """A worker's end. It has two sockets, so that one thread can receive while another sends."""

    def __init__(self, address: str, hello: Hello) -> None:
        self.inbox, self._outbox = _socket(zmq.DEALER), _socket(zmq.DEALER)
        self._numbers, self._order = itertools.count(1), BatchOrder()
        name = secrets.token_hex(8).encode()
        self.inbox.routing_id, self._outbox.routing_id = name, name + _OUTBOX
        try:
            for socket in (self.inbox, self._outbox):
                if address.startswith("tcp:"):
                    socket.curve_serverkey = zmq.curve_public(_secret_key(hello.token))
                    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
                    socket.connect_timeout = _CONNECT_MILLISECONDS
                    socket.ipv6 = address.startswith("tcp://[")
                socket.connect(address)
        except zmq.ZMQError:
            self.close()
            raise
        # Hello goes through the inbox, so that the frontend knows that socket before it answers.
        self.inbox.send(_encode([hello]))

    def send(self, messages: Sequence[ToFrontend]) -> None:
        body = _encode(messages)
        self._outbox.send(next(self._numbers).to_bytes(8), _MORE)
        self._outbox.send(body)

    def receive(self) -> list[ToWorker]:
        *number, body = self.inbox.recv_multipart()
        if number and not self._order.accepts(int.from_bytes(number[0])):
            return []
        return _for_worker.decode(body)

    def close(self) -> None:
        self.inbox.close()
        self._outbox.close()


class ControlServer:
    """A frontend's end, on the running event loop. A "link" is the name of one ControlClient."""

    def __init__(self, receive: Callable[[str, list[ToFrontend]], None], token: str) -> None:
        self._receive = receive
        self._token = token
        self._ports: dict[str, int] = {}  # by host
        self._numbers = itertools.count(1)
        self._orders: dict[str, BatchOrder] = {}  # by link
        self._socket = _socket(zmq.ROUTER)
        self._socket.router_handover = True  # a link that reconnects keeps its name
        if sys.platform == "linux":
            self.address = f"ipc://@baton-{secrets.token_hex(8)}"  # abstract, so it leaves no file
            self._socket.bind(self.address)
        else:
            self.address = f"tcp://127.0.0.1:{self._bind('127.0.0.1', 0)}"
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._drain)

    def listen(self, host: str, port: int) -> int:
        """Also accepts workers over TCP at this host, from the first call on. Returns the port."""
        if host not in self._ports:
            self._ports[host] = self._bind(host, port)
            self._loop.call_soon(self._drain)
        return self._ports[host]

    def keep_order(self, link: str) -> None:
        """Numbers and checks the link's batches, until `forget`."""
        self._orders[link] = BatchOrder()

    def forget(self, link: str) -> None:
        del self._orders[link]

    def send(self, link: str, messages: Sequence[ToWorker]) -> None:
        if self._socket.closed:
            return
        number = [next(self._numbers).to_bytes(8)] if link in self._orders else []
        self._socket.send_multipart([link.encode(), *number, _encode(messages)])
        # ZeroMQ's descriptor is edge-triggered, and a send can consume the edge of a new message.
        self._loop.call_soon(self._drain)

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close(linger=_FAREWELL_MILLISECONDS)

    def _bind(self, host: str, port: int) -> int:
        # These options apply only to the endpoints that are bound after this.
        self._socket.curve_secretkey, self._socket.curve_server = _secret_key(self._token), True
        self._socket.ipv6 = ":" in host
        try:
            self._socket.bind(zmq_endpoint(host, port))
        except zmq.ZMQError as error:
            cause = zmq.strerror(error.errno or 0)
            raise SetupError(f"cannot listen for workers on {host} port {port}: {cause}") from None
        return int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def _drain(self) -> None:
        for name, number, body in self._frames():
            try:
                link, messages = name.removesuffix(_OUTBOX).decode(), _for_frontend.decode(body)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                log.warning("ignoring a malformed control message: %s", error)
                continue
            order = self._orders.get(link)
            if not (order and number) or order.accepts(number):
                self._receive(link, messages)

    def _frames(self) -> Iterator[tuple[bytes, int, bytes]]:
        """Each batch's sender, number and body. A Hello has the number 0."""
        # This runs for every token, and takes half the time of `recv_multipart` until `Again`.
        socket = self._socket
        while not socket.closed and cast(int, socket.get(zmq.EVENTS)) & _READABLE:
            name, body, number = socket.recv(), socket.recv(copy=False), b""
            while body.more:
                number, body = body.bytes, socket.recv(copy=False)
            yield name, int.from_bytes(number[:8]), body.bytes
