"""Real Chromium, whose pages may log no error and may ask no other host for anything."""

from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.faults import SabotagedServer
from tests.support.gateway import Gateway
from tests.support.server import SPLIT
from tests.support.tools import require

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_MS = 60_000


@pytest.fixture(scope="module")  # its event loop must have ended before any async test starts
def browser():
    chromium = require("chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    """The pools that `make serve` starts."""
    faults = tmp_path_factory.mktemp("faults")
    with SabotagedServer(tiny, faults, *SPLIT, "--max-model-len", 256) as server:
        yield server


@pytest.fixture
def pools(server):
    """The prefill worker and the decode worker, whatever an earlier test did to the pools."""
    server.call("/cluster/scale", {"prefill": 1, "decode": 1, "both": 0})
    return sorted(server.wait_for(2), key=lambda worker: worker["role"], reverse=True)


@pytest.fixture
def gateway(server):
    with Gateway(server.url) as gateway:
        yield gateway


@pytest.fixture
def page(browser):
    with checked_page(browser, viewport={"width": 1400, "height": 1000}) as page:
        yield page


@pytest.fixture
def phone(browser):
    size = {"width": 375, "height": 667}
    with checked_page(browser, viewport=size, is_mobile=True, has_touch=True) as page:
        yield page


@contextmanager
def checked_page(browser, **device):
    """A test that provokes HTTP errors lists their statuses or names in `page.excused`."""
    with browser.new_context(**device) as context:
        page, errors, hosts = context.new_page(), [], set()
        page.set_default_timeout(PATIENCE_MS)
        page.excused = []
        page.on("console", lambda said: said.type == "error" and errors.append(said.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
        yield page
        excuses = [f"status of {each}" if isinstance(each, int) else each for each in page.excused]
        assert [error for error in errors if not any(each in error for each in excuses)] == []
        assert hosts == {urlsplit(page.url).netloc}
