"""Each SDK, sync and async, against a server that follows a script."""

import asyncio
import gzip
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import anthropic
import openai
import pytest

from baton import resumable
from baton.client.resumption import Resumption

OFFER = {"Baton-Resumable": "true"}
SHUTDOWN = b'retry: 1000\nevent: error\ndata: {"error": {"message": "shutting down"}}\n\n'
END = b'id: end\nevent: message_stop\ndata: {"type": "message_stop"}\n\n'
DONE = b"id: end\ndata: [DONE]\n\n"


def event(number):
    return b'id: %d\nevent: content_block_stop\ndata: {"index": %d}\n\n' % (number, number)


def after(number):
    return OFFER | {"Baton-Resumed-From": str(number)}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.asked.append((self.headers["Last-Event-ID"], self.headers["X-Mine"], body))
        script = self.server.script
        if (reply := script.pop(0) if len(script) > 1 else script[0]) is None:
            return
        status, headers, body = reply
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Caller:
    def __init__(self, server, sdk, is_async):
        self.server, self.sdk, self.is_async, self.seen = server, sdk, is_async, []
        self.end = DONE if sdk is openai else END

    def read(self, *script, patience=5):
        """Each reply is a status, headers and a body, or None to hang up. The last one repeats."""
        self.server.script = list(script)
        prefix, sdk = "Async" * self.is_async, self.sdk
        http = resumable(getattr(sdk, f"Default{prefix}HttpxClient")(), patience=patience)
        client = getattr(sdk, prefix + ("OpenAI" if sdk is openai else "Anthropic"))(
            base_url=f"http://127.0.0.1:{self.server.server_port}", api_key="k", http_client=http
        )
        assert client.timeout == sdk.DEFAULT_TIMEOUT
        create = (client.chat.completions if sdk is openai else client.messages).create
        stream = create(
            model="m", messages=[], max_tokens=9, stream=True, extra_headers={"X-Mine": "1"}
        )

        async def read():
            async with client:
                async for each in await stream:
                    self.seen.append(getattr(each, "index", None))

        if self.is_async:
            return asyncio.run(read())
        with client:
            for each in stream:
                self.seen.append(getattr(each, "index", None))


@pytest.fixture(params=["openai", "openai async", "anthropic", "anthropic async"])
def caller(request):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        sdk = openai if "openai" in request.param else anthropic
        yield Caller(server, sdk, "async" in request.param)
        server.shutdown()


def test_it_goes_on_through_cuts_outages_and_a_shutdown(caller):
    caller.read(
        (200, OFFER, event(0)[:9]),
        (200, OFFER | {"Content-Length": "999"}, event(0) + event(1) + event(2)[:-1]),
        None,
        (503, {}, b"starting"),
        (200, after(1), b": keep-alive\n" + event(2) + SHUTDOWN + b"data: [DONE]\n\n"),
        (200, after(2), event(3) + caller.end),
    )
    assert [each for each in caller.seen if each is not None] == [0, 1, 2, 3]
    ids, mine, bodies = zip(*caller.server.asked, strict=True)
    assert (ids, set(mine), len(set(bodies))) == ((None, None, "1", "1", "1", "2"), {"1"}, 1)


def test_each_connection_may_be_compressed_or_not(caller):
    zipped = OFFER | {"Content-Encoding": "gzip"}
    caller.read((200, zipped, gzip.compress(event(0))), (200, after(0), event(1) + caller.end))
    assert caller.seen[:2] == [0, 1]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((409, {}, json.dumps({"error": {"message": "new weights"}}).encode()), "409: new weights"),
        ((200, OFFER, event(0) + event(1)), "ignores Last-Event-ID"),
        ((200, after(0), b'event: error\ndata: {"error": {"message": "differs"}}\n\n'), "differs"),
    ],
)
def test_it_raises_and_does_not_splice(caller, reply, message):
    with pytest.raises(caller.sdk.APIError, match=message):
        caller.read((200, OFFER, event(0)), reply)
    assert (caller.seen, len(caller.server.asked)) == ([0], 2)


def test_another_server_gets_no_second_request(caller):
    with pytest.raises(caller.sdk.APIConnectionError):
        caller.read((200, {"Content-Length": "999"}, event(0)))
    assert (caller.seen, len(caller.server.asked)) == ([0], 1)


def test_it_gives_up_on_a_server_that_stays_away(caller):
    with pytest.raises(caller.sdk.APIConnectionError) as raised:
        caller.read((200, OFFER, event(0)), (503, {}, b"starting"), patience=0.05)
    assert "HTTP 503: starting" in str(raised.value.__cause__)


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_events_are_whole_wherever_the_bytes_are_split(line_end):
    events = [each.replace(b"\n", line_end) for each in (event(0), event(1))]
    data = b"".join(events)
    for at in range(len(data)):
        resumption = Resumption()
        assert [*resumption.feed(data[:at]), *resumption.feed(data[at:])] == events
        assert resumption.headers == {"Last-Event-ID": "1"}


def test_importing_it_loads_no_server():
    code = "import sys; from baton import resumable; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name.split(".")[1] for name in loaded if name.startswith("baton.")} == {"client"}
    assert not {"numpy", "aiohttp", "openai", "anthropic"} & set(loaded)
