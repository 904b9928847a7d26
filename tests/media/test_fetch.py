"""Every URL and every stubbed look-up here leads to this file's own server, guard or no guard."""

import asyncio
import base64
import gzip
import os
import socket
import subprocess
import sys
from urllib.parse import quote

import pytest
from aiohttp import web
from aiohttp.abc import AbstractResolver

from baton.errors import RequestError
from baton.media.fetch import Fetcher, is_public
from baton.media.limits import Limits
from tests.support.media_files import data_url

CONTENT = bytes(range(256)) * 1201


class Site(AbstractResolver):
    """A server on loopback, and a resolver that gives its address for any name."""

    def __init__(self):
        self.lookups, self.requests, self.connections, self.port = [], [], 0, 0

    async def resolve(self, host, port=0, family=socket.AF_INET):
        self.lookups.append(host)
        address = {"host": "127.0.0.1", "port": self.port, "family": socket.AF_INET}
        return [address | {"hostname": host, "proto": 0, "flags": socket.AI_NUMERICHOST}]

    async def close(self):
        pass

    def url(self, path="file", host="media.test"):
        return f"http://{host}:{self.port}/{path}"

    async def fetch(self, *urls, allowed=("media.test",), folder=None, **limits):
        fetcher = Fetcher(Limits(**limits), allowed, folder, self)
        try:
            return [await fetcher.fetch(url) for url in urls][-1]
        finally:
            await fetcher.close()

    async def answer(self, request):
        self.requests.append(request)
        match request.path:
            case "/file":
                return web.Response(body=CONTENT, headers={"Set-Cookie": "who=you"})
            case "/redirect":
                return web.Response(status=302, headers={"Location": request.query["to"]})
            case "/loop":
                return web.Response(status=307, headers={"Location": "loop"})
            case "/squeezed":
                body = gzip.compress(bytes(1 << 22))
                return web.Response(body=body, headers={"Content-Encoding": "gzip"})
            case "/silent":
                await asyncio.Event().wait()
            case "/cut":
                response = web.StreamResponse(headers={"Content-Length": "100"})
                await response.prepare(request)
                request.transport.close()
                return response
            case "/endless" | "/drip":
                await (response := web.StreamResponse()).prepare(request)
                while True:
                    await response.write(CONTENT if request.path == "/endless" else b".")
                    await asyncio.sleep(0.005)
        return web.Response(status=404)


@pytest.fixture
async def site():
    site = Site()
    server = web.Server(site.answer, handler_cancellation=True)

    def connected():
        site.connections += 1
        return server()

    async with await asyncio.get_running_loop().create_server(connected, "127.0.0.1") as listener:
        site.port = listener.sockets[0].getsockname()[1]
        yield site
        await server.shutdown(0.1)


@pytest.mark.parametrize(
    "addresses",
    [
        "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 198.18.0.1",
        "192.0.0.8 192.0.2.1 224.0.0.1 240.0.0.1 255.255.255.255",
        ":: ::1 fe80::1 fe80::1%eth0 fc00::1 fec0::1 ff0e::1 2001:db8::1",
        "::ffff:10.0.0.1 ::ffff:100.64.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1",
        "2002:a00:1::1 2001:0:a00:1::1 2130706433 127.1 0177.0.0.1 0x7f.0.0.1",
    ],
)
def test_addresses_that_are_not_public(addresses):
    assert list(filter(is_public, addresses.split())) == []


def test_addresses_that_are_public():
    assert all(map(is_public, ["11.2.3.4", "2a00::1", "::ffff:11.2.3.4", "64:ff9b::11.2.3.4"]))


async def test_an_allowed_host_is_looked_up_once(site):
    assert await site.fetch(site.url(), allowed=["Media.Test."]) == CONTENT
    assert site.lookups == ["media.test"]
    assert await site.fetch(site.url(host="127.0.0.1"), allowed=["127.0.0.1"]) == CONTENT


@pytest.mark.parametrize(
    "host",
    [
        "other.test",
        "sub.media.test",
        "media.test@other.test",
        "127.0.0.1",
        "[::ffff:127.0.0.1]",
        "2130706433",
        "127.1",
        "0x7f.0.0.1",
    ],
)
@pytest.mark.parametrize("allowed", [["media.test"], ["media.test", "*"]], ids=str)
async def test_another_host_is_refused_before_any_connection_also_after_a_redirect(
    site, host, allowed
):
    with pytest.raises(RequestError, match="--allowed-media-domains"):
        await site.fetch(site.url(host=host), allowed=allowed)
    assert site.connections == 0
    with pytest.raises(RequestError, match="--allowed-media-domains"):
        await site.fetch(site.url(f"redirect?to={quote(site.url(host=host))}"), allowed=allowed)
    assert (site.connections, len(site.requests)) == (1, 1)


async def test_a_list_shuts_out_public_hosts_unless_it_has_a_star(site, monkeypatch):
    monkeypatch.setattr("baton.media.fetch.is_public", lambda _: True)  # this file's server too
    for host in ("public.test", "127.0.0.1"):
        for url in (site.url(host=host), site.url(f"redirect?to={site.url(host=host)}")):
            site.lookups.clear()
            with pytest.raises(RequestError, match=f"{host} is not among"):
                await site.fetch(url)
            assert host not in site.lookups
            assert await site.fetch(url, allowed=["media.test", "*"]) == CONTENT
            assert await site.fetch(url, allowed=[]) == CONTENT


async def test_every_kind_of_url_is_counted_and_users_share_no_connection(site, tmp_path):
    (file := tmp_path / "a").write_bytes(CONTENT)
    fetcher = Fetcher(Limits(), ["media.test"], tmp_path, site)
    for url in (site.url(), data_url(CONTENT), file.as_uri()):
        pieces = []
        assert await fetcher.fetch(url, pieces.append, "ann") == CONTENT
        assert sum(pieces) == len(CONTENT)
    for user, connections in [("ann", 1), ("bob", 2)]:
        await fetcher.fetch(site.url(), user=user)
        assert site.connections == connections
    await fetcher.close()


async def test_a_redirect_is_followed_without_the_first_hosts_password(site):
    url = site.url(f"redirect?to={site.url(host='cdn.test')}", "me:secret@media.test")
    assert await site.fetch(url, allowed=["media.test", "cdn.test"]) == CONTENT
    assert ["Authorization" in request.headers for request in site.requests] == [True, False]


async def test_a_redirect_cannot_reach_a_file(site, tmp_path):
    (tmp_path / "a").write_bytes(b"a")
    with pytest.raises(RequestError, match="must be http"):
        await site.fetch(site.url(f"redirect?to={(tmp_path / 'a').as_uri()}"), folder=tmp_path)


async def test_no_cookie_is_kept_and_no_proxy_is_used(site, monkeypatch):
    monkeypatch.setenv("http_proxy", site.url("", "proxy.test"))
    assert await site.fetch(site.url(), site.url()) == CONTENT
    assert set(site.lookups) == {"media.test"}
    assert "Cookie" not in site.requests[1].headers


@pytest.mark.parametrize(
    ("path", "limits", "cause"),
    [
        ("file", {"bytes": 1000}, "1,000 bytes"),
        ("endless", {"bytes": 10**6}, "1,000,000 bytes"),
        ("squeezed", {"bytes": 10**6}, "1,000,000 bytes"),
        ("silent", {"fetch_seconds": 0.1}, "within 0.1 seconds"),
        ("drip", {"fetch_seconds": 0.1}, "within 0.1 seconds"),
        ("loop", {}, "more than 5 times"),
        ("cut", {}, "incomplete"),
        ("missing", {}, "HTTP 404"),
    ],
)
async def test_a_bad_answer_is_refused_and_no_secret_is_echoed(site, path, limits, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        await site.fetch(site.url(f"{path}?key=secret", "me:secret@media.test"), **limits)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        base64.b64encode(CONTENT).decode(),
        base64.encodebytes(CONTENT).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(CONTENT).decode().rstrip("="),
        quote(base64.encodebytes(CONTENT), safe=""),
    ],
    ids=["plain", "wrapped", "url-safe and unpadded", "escaped"],
)
async def test_base64_as_clients_write_it(site, text):
    assert await site.fetch(f"data:audio/webm;codecs=vp8,opus;base64,{text}") == CONTENT


async def test_a_large_data_url_lets_the_loop_turn_and_is_limited_exactly(site):
    url, turns = data_url(bytes(1 << 22)), 0
    task = asyncio.create_task(site.fetch(url, bytes=1 << 22))
    while not task.done():
        turns += 1
        await asyncio.sleep(0)
    assert (len(task.result()), turns > 30) == (1 << 22, True)
    with pytest.raises(RequestError, match="larger"):
        await site.fetch(url, bytes=(1 << 22) - 1)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (f"data:image/png;base64,{base64.b64encode(CONTENT)}", "not valid base64"),
        ("data:image/png;base64,AAAAA", "not valid base64"),
        ("data:image/png;base64,AAA\ud800", "not valid base64"),
        ("data:image/png,AAAA", "must be base64"),
        ("AAAA" * 1000, "data URL such as"),
        ("ftp://media.test/a", "must be http"),
        ("http://", "name a host"),
        ("http://[", "malformed"),
    ],
    ids=range(8),
)
async def test_a_malformed_url_gets_a_short_message(site, url, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        await site.fetch(url)
    assert len(str(refusal.value)) < 120


async def test_files_are_read_only_inside_the_folder(site, tmp_path):
    folder, outside = tmp_path / "media", tmp_path / "media-private"
    folder.mkdir()
    outside.write_bytes(b"no")
    (inside := folder / "a cat").write_bytes(b"yes")
    (folder / "in").symlink_to(inside)
    (folder / "out").symlink_to(outside)
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "pipe")
    assert await site.fetch(inside.as_uri(), f"{folder.as_uri()}/in", folder=folder) == b"yes"
    for name in ["out", "loop", "pipe", "", "none", "../media-private", "%2e%2e/media-private"]:
        with pytest.raises(RequestError, match="not a readable file inside"):
            await site.fetch(f"{folder.as_uri()}/{name}", folder=folder)
    with pytest.raises(RequestError, match="2 bytes"):
        await site.fetch(inside.as_uri(), folder=folder, bytes=2)
    with pytest.raises(RequestError, match="--allowed-local-media-path"):
        await site.fetch(inside.as_uri())


def test_fetching_needs_no_extra():
    code = "import sys, baton.media.fetch; assert not {'PIL', 'av', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
