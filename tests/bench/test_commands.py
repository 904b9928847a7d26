"""What `chat`, `bench`, `status` and `scale` send to a server, and what they make of a refusal."""

import asyncio
import os
import shlex
import socket
import subprocess

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.server import BATON

NOT_OPERATOR = "only the first API key may see the cluster"


@pytest.fixture
async def run():
    """Runs a shell line in which `baton` talks to a server that says each question back."""

    async def serve(request):
        if request.headers.get("Authorization") != "Bearer user":
            return web.json_response({"error": {"message": "send a key"}}, status=401)
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "m"}]})
        if request.path == "/v1/completions":
            return web.json_response({"error": {"message": "the key was right"}}, status=429)
        if request.path != "/v1/chat/completions":
            return web.json_response({"error": {"message": NOT_OPERATOR}}, status=403)
        [question] = (await request.json())["messages"]
        event = web.json_response({"choices": [{"delta": question}]}).text
        return web.Response(text=f"data: {event}\n\ndata: [DONE]\n\n")

    async def run(line, key="user", stdin=subprocess.DEVNULL):
        url = str(server.make_url(""))
        urls = {f"BATON_{name}_URL": url for name in ("CHAT", "STATUS", "SCALE")}
        process = await asyncio.create_subprocess_shell(
            line.replace("baton", shlex.join(map(str, BATON))),
            env=os.environ | urls | {"URL": url, "BATON_API_KEY": key},
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        return [text.decode() for text in await asyncio.wait_for(process.communicate(), 60)]

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", serve)
    async with TestServer(app) as server:
        yield run


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("baton chat Why?", ["Why?\n", ""]),
        ("printf 'a\\né\\n' | baton chat Why?", ["a\né\n\nWhy?\n", ""]),
        ("baton chat Why? 0> /dev/null", ["Why?\n", ""]),
        ("yes | baton chat Why?", ["", "baton: the piped input is larger than 16 MiB\n"]),
        pytest.param(
            "(sleep 7; echo late) | baton chat Why?", ["late\n\nWhy?\n", ""], marks=pytest.mark.slow
        ),
    ],
)
async def test_chat_puts_piped_input_before_its_message(run, line, said):
    assert await run(line) == said


@pytest.mark.slow
async def test_chat_goes_on_without_a_pipe_or_socket_that_nobody_writes_to(run):
    ends = [*os.pipe(), *(end.detach() for end in socket.socketpair())]
    lines = ("baton chat Why?; true", "exec baton chat Why?")
    runs = [run(line, stdin=end) for line in lines for end in ends[::2]]
    for answer, note in await asyncio.gather(*runs):
        assert (answer, "nothing came on stdin" in note) == ("Why?\n", True)
    for end in ends:
        os.close(end)


async def test_bench_takes_its_key_from_the_servers_variable(run):
    assert "the key was right" in (await run("baton bench $URL"))[1]


@pytest.mark.parametrize(("key", "fault"), [("", "needs a key"), ("wrong", "refuses this key")])
async def test_a_missing_or_wrong_key_is_explained_once(run, key, fault):
    _, error = await run("baton status", key)
    assert error.endswith(f" {fault}; give --api-key, or set BATON_API_KEY\n")
    assert error.count("--api-key") == 1


@pytest.mark.parametrize("line", ["baton status", "baton scale --decode 1"])
async def test_a_key_that_is_not_the_operators_gets_the_servers_reason(run, line):
    assert await run(line) == ["", f"baton: HTTP 403: {NOT_OPERATOR}\n"]
