"""Child processes: their messages, their calls, and how they end."""

import asyncio
import os
import socket
import sys
from pathlib import Path

import psutil
import pytest

from baton.errors import RequestError, SetupError
from baton.ipc import Channel, Child, DisconnectedError, Payload, Rpc, RpcMessage, encode_frame
from tests.support.server import is_gone
from tests.support.tools import eventually


def python(code):
    return [sys.executable, "-c", f"import os, sys; from baton.ipc import *; {code}"]


@pytest.mark.parametrize(
    ("code", "how"),
    [
        ("print('noise')", "exit code 0"),
        ("sys.exit(3)", "exit code 3"),
        ("os.kill(os.getpid(), 9)", "signal 9 (Killed)"),
        ("connect_to_parent(int).send('no model'); sys.exit(1)", "no model"),
    ],
)
def test_a_child_says_how_it_ended(code, how):
    child = Child(python(code))
    child.send(1)  # which it never reads
    child.listen()
    assert child.ended.result() == how


def test_a_child_exits_when_its_parent_is_killed():
    waiting = python("connect_to_parent(int).listen()")
    code = f"child = Child({waiting}); connect_to_parent(int).send(child.pid); child.listen()"
    parent = Child(python(code), int)
    grandchild = psutil.Process(parent.receive()[0])
    parent.kill()
    parent.listen()
    eventually(lambda: is_gone(grandchild))


def test_posting_does_not_wait_for_the_reader_and_keeps_the_order():
    sender, receiver = (Channel(each, int) for each in socket.socketpair())
    frames = [(number, os.urandom(number << 20)) for number in range(4)]
    for frame in frames:
        sender.post(*frame)
    assert [receiver.receive() for _ in frames] == frames
    receiver.end()
    sender.listen()
    assert receiver.receive() is None


def test_a_message_that_is_cut_short_is_not_delivered():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(encode_frame([1, 2, 3])[:-1])
        theirs.shutdown(socket.SHUT_WR)
        assert Channel(ours, list[int]).receive() is None


class Handler:
    async def echo(self, path: Path, number: int, file: Payload) -> tuple[Path, int, Payload]:
        return path / "child", number + 1, Payload(file.data[::-1])

    async def fail(self, kind: str) -> None:
        request = RequestError("too many", status=429, param="n", code="busy", retry_after=7)
        raise {"request": request, "setup": SetupError("no room")}[kind]

    async def hang(self) -> None:
        await asyncio.Event().wait()


@pytest.fixture
async def ends():
    ours, theirs = (Rpc(Channel(each, RpcMessage), Handler()) for each in socket.socketpair())
    yield ours, theirs
    ours.close()
    await theirs.closed.wait()


async def test_both_ends_call_with_typed_values(ends):
    for end in ends:
        path, number, file = await end.call(Handler.echo, Path("/a"), 10**30, Payload(b"abc"))
        assert (path, number, file.data) == (Path("/a/child"), 10**30 + 1, b"cba")


async def test_errors_reach_the_caller(ends):
    with pytest.raises(RequestError, match="too many") as caught:
        await ends[0].call(Handler.fail, "request")
    assert vars(caught.value) == {"status": 429, "param": "n", "code": "busy", "retry_after": 7}
    with pytest.raises(SetupError, match="no room"):
        await ends[0].call(Handler.fail, "setup")
    with pytest.raises(RequestError, match="internal error") as caught:
        await ends[0].call(Handler.fail, "a bug")
    assert caught.value.status == 500


async def test_a_call_that_hangs_delays_no_other_and_fails_when_the_other_end_goes(ends):
    ours, theirs = ends
    hanging = asyncio.create_task(ours.call(Handler.hang))
    await asyncio.sleep(0)
    assert await ours.call(Handler.echo, Path(), 0, Payload(b""))
    theirs.close()
    for call in (hanging, ours.call(Handler.hang)):
        with pytest.raises(DisconnectedError):
            await call
