"""What one client can make the frontend hold: sockets, bodies and replies."""

import asyncio
import contextlib
import http.client
import json
import socket
from urllib.parse import urlsplit

import psutil
import pytest
import uvicorn
from starlette.responses import Response

from baton.api import connection
from tests.support.clients import user
from tests.support.server import BATON, Server, events
from tests.support.tools import eventually

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.1\r\nHost: a\r\n", b"\r\n"], ids=len)
@pytest.mark.parametrize("served_before", [False, True])
async def test_a_socket_that_sends_no_whole_head_is_closed(monkeypatch, sent, served_before):
    monkeypatch.setattr(connection, "HEAD_SECONDS", 0.2)
    config = uvicorn.Config(Response(), http=connection.Connection, lifespan="off", log_config=None)
    config.timeout_keep_alive = 600 if sent else 0.2
    server, listener = uvicorn.Server(config), socket.create_server(("127.0.0.1", 0))
    serving = asyncio.create_task(server.serve([listener]))
    reader, writer = await asyncio.open_connection(*listener.getsockname())
    if served_before:
        writer.write(b"GET / HTTP/1.1\r\n\r\n")
        assert b" 200 " in await reader.readuntil(b"\r\n\r\n")
    writer.write(sent)
    assert await asyncio.wait_for(reader.read(), 30) == b""
    writer.close()
    server.should_exit = True
    await serving


def connect(server):
    address = urlsplit(server.url)
    return socket.create_connection((address.hostname, address.port), timeout=60)


@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_to_upgrade_is_ignored(server, chunked):
    body = json.dumps({"prompt": "a b c"}).encode()
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMA"}
    client = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60)
    with contextlib.closing(client):
        for headers in (offer, {}, offer, offer | {"Connection": "Upgrade, close"}):
            client.request("POST", "/tokenize", [body] if chunked else body, headers)
            assert json.load(client.getresponse())["count"] == 3
    assert "websockets" not in server.log


def test_a_body_that_arrives_with_its_offer_to_upgrade_is_read(server):
    head = b"POST /detokenize HTTP/1.0\r\nConnection: upgrade\r\nUpgrade: h2c\r\nContent-Length: 13"
    for sent, reply in [
        (head + b'\r\n\r\n{"tokens":[]}', b'{"prompt":""}'),
        (b"CONNECT / HTTP/1.1\r\n\r\n", b"Invalid HTTP request received."),
    ]:
        with connect(server) as client:
            client.sendall(sent)
            assert client.makefile("rb").read().endswith(reply)


def test_endless_headers_are_refused(server):
    with connect(server) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nA: ".ljust(connection.MAX_HEAD_BYTES + 1, b"a"))
        assert b"headers exceed" in client.makefile("rb").read()


@pytest.mark.parametrize(("route", "status"), [(TEXT, 413), ("/nowhere", 404)])
def test_an_early_refusal_can_be_read_after_a_large_body(server, route, status):
    assert server.refusal(route, {"prompt": "a" * 17_000_000}, status)["message"]


def test_commas_in_strings_are_text(server):
    inputs = ['\\",' + "[a," * 60] * 2000
    reply = server.call("/v1/embeddings", {"input": inputs, "truncate_prompt_tokens": 2})
    assert [each["index"] for each in reply["data"]] == list(range(2000))
    assert len({tuple(each["embedding"]) for each in reply["data"]}) == 1


def test_pages_of_other_sites_can_neither_run_nor_read(server):
    body = json.dumps({"prompt": "a"}).encode()
    for site in ({}, {"Sec-Fetch-Site": "cross-site"}, {"Sec-Fetch-Site": "same-site"}):
        page = {"Origin": "http://site.example", "Content-Type": "text/plain"} | site
        assert server.refusal(TEXT, body, 403, headers=page)["code"] == "origin_not_allowed"
    for route in ("/cluster/requests", "/v1/models", "/metrics", "/"):
        error = server.refusal(route, None, 403, headers={"Host": "site.example:8000"})
        assert "--allowed-hosts" in error["message"]
    for host in ("Proxy.Example:443", "localhost", "app.localhost:1", "[::1]:8000"):
        assert "requests" in server.call("/cluster/requests", headers={"Host": host})
    assert server.call("/health", headers={"Host": "probe.example"})
    assert server.call(TEXT, body, headers={"Origin": "https://proxy.example"})["choices"]


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_a_huge_reply_is_never_held_whole(tiny, stream):
    body = {"prompt": list(range(1500)), "n": 128, "prompt_logprobs": 20, "max_tokens": 1}
    with Server(tiny) as server:
        frontend, size = psutil.Process(server.process.pid), 0
        before = peak = frontend.memory_info().rss
        one = server.call(TEXT, body | {"n": 1})["choices"][0]["prompt_logprobs"]
        with server.open(TEXT, body | {"stream": stream}) as reply:
            while part := reply.read(1 << 20):
                size, peak = size + len(part), max(peak, frontend.memory_info().rss)
    assert size > 128 * len(json.dumps(one, separators=",:", ensure_ascii=False))
    assert peak - before < 100e6 < size


@pytest.mark.slow
def test_the_largest_unsent_reply_gives_way(tiny):
    lower = "import baton.frontend.reply_memory as m; m.MAX_BYTES = 8 << 20; import baton.__main__"
    large = {"messages": [user("a")], "n": 64, "max_tokens": 120, "ignore_eos": True}
    large |= {"logprobs": True, "top_logprobs": 20}
    with Server(tiny, command=[BATON[0], "-c", lower]) as server:
        with server.open(CHAT, large | {"stream": True}) as reply:
            assert sum("choices" in event for event in events(reply)) == 64 * 120
        assert "stream it" in server.refusal(CHAT, large, 429)["message"]

        with connect(server) as deaf:
            data = json.dumps(large | {"stream": True, "max_tokens": 4000}).encode()
            deaf.sendall(
                b"POST %b HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (CHAT.encode(), len(data))
            )
            deaf.sendall(data)
            assert server.complete("a", max_tokens=50)["usage"]["completion_tokens"] == 50
            eventually(lambda: server.call("/cluster/overview")["requests"]["overloaded"] == 2, 120)
