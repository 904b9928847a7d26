"""The SDKs and `baton chat`, behind a proxy that cuts every connection inside an event."""

import contextlib
import socket
import socketserver
import subprocess
import threading
from urllib.parse import urlsplit

import anthropic
import openai
import pytest

from baton import resumable
from tests.support.server import BATON, Server

pytestmark = pytest.mark.slow

ASK = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 24}
EVENTS_KEPT = 7


class Cutting(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(self.server.target) as server:
            threading.Thread(target=self._send_on, args=[server], daemon=True).start()
            seen = b""
            while data := server.recv(1 << 16):
                whole = b"\n\n".join((seen + data).split(b"\n\n")[:EVENTS_KEPT])
                if len(seen + data) > len(whole) + 20:
                    self.request.sendall((seen + data)[len(seen) : len(whole) + 20])
                    self.server.cuts += 1
                    break
                self.request.sendall(data)
                seen += data
            server.shutdown(socket.SHUT_RDWR)

    def _send_on(self, server):
        with contextlib.suppress(OSError):
            while data := self.request.recv(1 << 16):
                server.sendall(data)
            server.shutdown(socket.SHUT_WR)


@pytest.fixture(scope="module")
def server(tiny):
    with Server(tiny, "--kv-tokens", 1024) as server:
        yield server


@pytest.fixture
def proxy(server):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Cutting) as proxy:
        proxy.daemon_threads, proxy.cuts = True, 0
        proxy.target = ("127.0.0.1", urlsplit(server.url).port)
        proxy.url = f"http://127.0.0.1:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        yield proxy
        proxy.shutdown()
        assert proxy.cuts > 1


def test_openai_gets_each_choice_whole(server, proxy):
    http = resumable(openai.DefaultHttpxClient())
    with openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="none", http_client=http) as client:
        chunks = list(client.chat.completions.create(**ASK, n=2, seed=1, stream=True))
    assert len({chunk.id for chunk in chunks}) == 1
    for choice in server.openai.chat.completions.create(**ASK, n=2, seed=1).choices:
        parts = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content


async def test_anthropic_builds_the_whole_message(server, proxy):
    http = resumable(anthropic.DefaultAsyncHttpxClient())
    client = anthropic.AsyncAnthropic(base_url=proxy.url, api_key="none", http_client=http)
    async with client, client.messages.stream(**ASK, extra_body={"seed": 1}) as stream:
        text = await stream.get_final_text()
    assert text == server.call("/v1/messages", ASK | {"seed": 1})["content"][0]["text"]


def test_baton_chat_prints_the_same_answer_and_says_that_it_resumed(server, proxy):
    command = [*BATON, "chat", "Hi", "--temperature=0", "--max-tokens=24", "--url"]
    direct, cut = (
        subprocess.run([*command, url], input="", capture_output=True, text=True, check=True)
        for url in (server.url, proxy.url)
    )
    assert cut.stdout == direct.stdout != ""
    assert "resuming" in cut.stderr
