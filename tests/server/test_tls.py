"""HTTPS: the files are checked before a model is looked for, and Baton's clients verify."""

import asyncio
import ssl
import subprocess
import sys
import urllib.request

import pytest

from baton.cli import conversation, main
from baton.cluster.discovery import Polling
from baton.config.options import read_settings
from baton.errors import SetupError
from baton.server.main import serve
from tests.support.broker import certificate
from tests.support.server import Joiner, Server
from tests.support.tools import eventually


def test_a_bad_file_is_named_before_the_model_is_looked_for(tmp_path):
    (cert, key), (_, other) = certificate(tmp_path, "ours"), certificate(tmp_path, "other")
    locked = tmp_path / "locked.key"
    encrypt = ["openssl", "pkey", "-in", key, "-aes128", "-passout", "pass:word", "-out", locked]
    subprocess.run(encrypt, check=True)
    for certfile, keyfile, cause in [
        (None, key, "need --ssl-certfile"),
        ("", None, "may not be empty"),
        (cert, tmp_path / "absent", "cannot read --ssl-keyfile .*No such file"),
        (tmp_path, key, "--ssl-certfile .* not a regular file"),
        (key, cert, "--ssl-certfile .* no valid PEM certificate"),
        (cert, None, "no PEM private key; give --ssl-keyfile"),
        (cert, locked, "encrypted"),
        (cert, other, "is not that of the first certificate"),
    ]:
        options = {"model": tmp_path / "none", "ssl_certfile": certfile, "ssl_keyfile": keyfile}
        with pytest.raises(SetupError, match=cause):
            serve(read_settings(options))


def test_every_client_works_over_https_and_verifies(tiny, tmp_path, monkeypatch):
    cert, key = certificate(tmp_path, "ours")
    trusting = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=cert))
    monkeypatch.setattr(urllib.request, "_opener", urllib.request.build_opener(trusting))

    monkeypatch.setattr(conversation, "read_piped", lambda: "")  # pytest has no real stdin

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["baton", *words])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code

    flags = ["--ssl-certfile", cert, "--ssl-keyfile", key, "--api-server-count", 2, "--workers", 0]
    with Server(tiny, *flags) as server:
        url = server.url
        assert url.startswith("https://")
        with pytest.raises(SetupError, match="not trusted"):
            asyncio.run(Polling(url, "t" * 16).run(print))
        with Joiner(tiny, url, "--ca-file", cert, "--kv-tokens", 4096):
            eventually(server.is_ready, 60)
            for _ in range(16):  # the kernel picks a frontend for each connection
                with server.open("/") as page:
                    assert b"<html" in page.read()
            for command in (
                ["status", "--url", url],
                ["chat", "Hi", "--max-tokens", "2", "--url", url],
                ["bench", url, "--concurrency", "1", "--rounds", "1", "--output-tokens", "2"],
            ):
                assert run(*command, "--ca-file", cert) == 0
                assert "not trusted" in run(*command)
            scale = ["scale", "--workers", "0", "--no-wait", "--url", url]
            assert "not trusted" in run(*scale)
            status = ["status", "--ca-file", cert, "--url"]
            assert "mismatch" in run(*status, url.replace("127.0.0.1", "localhost"))
            assert "use https://" in run(*status, url.replace("https", "http"))
            assert run(*scale, "--ca-file", cert) == 0
