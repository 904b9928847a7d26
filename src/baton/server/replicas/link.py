"""What the first frontend and a sibling ask each other, and the link that carries it.

The link is a socket pair. It has no address, so nobody else can reach it, and it closes when
either process ends.
"""

import asyncio
import contextlib
import itertools
import logging
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct

from baton.config.network import Network
from baton.config.settings import Settings
from baton.errors import RequestError
from baton.protocol.joining import FrontendAddress, JoinRequest
from baton.protocol.messages import AdminAction
from baton.protocol.workers import Role
from baton.telemetry.metrics import Totals

log = logging.getLogger(__name__)

_MAX_LINE_BYTES = 1 << 28


class ReplicaConfig(Struct, frozen=True):
    name: str
    settings: Settings
    network: Network
    created: int


class _Question(Struct, frozen=True, tag=True): ...


class Brief(_Question, frozen=True): ...


class Started(_Question, frozen=True):
    frontend: FrontendAddress


class Expected(_Question, frozen=True):
    """The workers that a sibling should know before it listens, once the first has them all."""


class Listening(_Question, frozen=True): ...


class Ending(_Question, frozen=True):
    totals: Totals
    error: str | None


class Unready(_Question, frozen=True): ...


class ListWorkers(_Question, frozen=True): ...


class Invite(_Question, frozen=True):
    request: JoinRequest


class Drain(_Question, frozen=True):
    worker: str


class SetRole(_Question, frozen=True):
    worker: str
    role: Role


class Scale(_Question, frozen=True):
    sizes: dict[Role, int]


class ClearCaches(_Question, frozen=True): ...


class RunAdminAction(_Question, frozen=True):
    name: AdminAction
    body: bytes


class Scrape(_Question, frozen=True): ...


class Describe(_Question, frozen=True):
    response_id: str
    user: str


class Search(_Question, frozen=True):
    text: str


class GetStats(_Question, frozen=True): ...


class Abort(_Question, frozen=True):
    name: str
    user: str


class ClearMedia(_Question, frozen=True): ...


class Count(_Question, frozen=True): ...


class Finish(_Question, frozen=True): ...


_Life = Brief | Started | Expected | Listening | Ending
_Control = Unready | ListWorkers | Invite | Drain | SetRole | Scale | ClearCaches | Scrape
# A sibling answers these for itself, and the first for all.
_Spread = Describe | Search | GetStats | Abort | ClearMedia
ToFirst = _Life | _Control | _Spread | RunAdminAction
ToSibling = _Spread | Count | Finish


class _Asked(Struct, tag=True):
    number: int
    question: Raw


class _Answered(Struct, tag=True):
    number: int
    answer: Raw


class _Refused(Struct, tag=True):
    number: int
    message: str
    status: int
    param: str | None = None
    code: str | None = None


_encode = msgspec.json.Encoder(enc_hook=str).encode  # for paths
_frames = msgspec.json.Decoder(_Asked | _Answered | _Refused)


class GoneError(RequestError):
    def __init__(self) -> None:
        super().__init__("the server is shutting down", status=503)


class Link:
    """Questions under way are bounded by the HTTP requests that wait for their answers."""

    def __init__(self, heard: Any, answer: Callable[[Any], Awaitable[object]]) -> None:
        """`answer` is given questions of the type `heard`."""
        self.silent = 0  # for its owner to count up; whatever arrives resets it
        self._decode, self._answer = msgspec.json.Decoder(heard).decode, answer
        self._numbers = itertools.count()
        self._awaited: dict[int, asyncio.Future[Raw]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    async def open(self, connection: socket.socket) -> None:
        reader, self._writer = await asyncio.open_unix_connection(
            sock=connection, limit=_MAX_LINE_BYTES
        )
        self.reading = asyncio.create_task(self._read(reader))  # until either end closes

    def close(self) -> None:
        self._writer.transport.abort()

    async def ask(self, question: ToFirst | ToSibling, kind: Any = None) -> Any:
        """Returns a `kind`, or raises the other side's RequestError."""
        if self._writer.is_closing():
            raise GoneError
        number = next(self._numbers)
        answer = self._awaited[number] = asyncio.get_running_loop().create_future()
        try:
            self._send(_Asked(number, Raw(_encode(question))))
            return msgspec.json.decode(await answer, type=kind, dec_hook=lambda _, p: Path(p))
        finally:
            del self._awaited[number]

    def _send(self, frame: _Asked | _Answered | _Refused) -> None:
        if not self._writer.is_closing():
            self._writer.write(_encode(frame) + b"\n")

    async def _read(self, reader: asyncio.StreamReader) -> None:
        try:
            with contextlib.suppress(OSError, asyncio.IncompleteReadError):
                while True:
                    self._take(_frames.decode(await reader.readuntil()))
        finally:
            self.close()
            for answer in self._awaited.values():
                if not answer.done():
                    answer.set_exception(GoneError())

    def _take(self, frame: _Asked | _Answered | _Refused) -> None:
        self.silent = 0
        if isinstance(frame, _Asked):
            self._answering.add(task := asyncio.create_task(self._reply(frame)))
            task.add_done_callback(self._answering.discard)
        elif (answer := self._awaited.get(frame.number)) and not answer.done():
            if isinstance(frame, _Answered):
                answer.set_result(frame.answer)
            else:
                answer.set_exception(
                    RequestError(
                        frame.message, status=frame.status, param=frame.param, code=frame.code
                    )
                )

    async def _reply(self, asked: _Asked) -> None:
        try:
            answer = await self._answer(self._decode(asked.question))
            self._send(_Answered(asked.number, Raw(_encode(answer))))
        except RequestError as error:
            self._send(_Refused(asked.number, str(error), error.status, error.param, error.code))
        except Exception:
            log.exception("could not answer another frontend")
            message = "internal error; the server's log has the details"
            self._send(_Refused(asked.number, message, 500))
