"""The page at its least convenient: behind a proxy's prefix and a key, on two frontends, and with a
model that has no chat template."""

import re

import pytest
from playwright.sync_api import expect

from tests.dashboard.polls import await_refresh
from tests.support.models import write_llama2_tokenizer, write_model
from tests.support.server import SPLIT, Server
from tests.support.tools import PROSE, eventually

pytestmark = pytest.mark.slow

KEY, GUEST_KEY = "sesame", "barley"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_llama2_tokenizer(tmp_path_factory.mktemp("base"), chat_template=None)
    write_model(folder, eos_token_id=2)
    flags = [*SPLIT, "--api-server-count", 2, "--max-model-len", 512]
    flags += ["--api-key", GUEST_KEY, "--ttft-target", 0.001, "--gap-target", 60_000]
    # The first name is the one that is shown, so it goes before the name that `Server` adds.
    with Server(f"--served-model-name={MARKUP}", *flags, folder, key=KEY) as server:
        yield server


def unlock(page, gateway, fragment=""):
    page.excused.append(401)
    page.goto(gateway.url + fragment)
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#connection")).to_have_text("Live")


def test_the_key_is_asked_for_and_kept_only_in_the_tab(gateway, page):
    page.excused.append(401)
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(gateway.url)
    expect(page.get_by_label("API key")).to_be_focused()
    expect(page.locator("main")).to_be_hidden()
    page.keyboard.type("wrong ключ\n")
    expect(page.locator("#key-error")).to_contain_text("did not accept")
    page.keyboard.type(f"{KEY}\n")
    expect(page.locator(".card")).to_have_count(2)
    page.reload()
    expect(page.locator(".card")).to_have_count(2)
    assert not [url for url in urls if KEY in url or not url.startswith(gateway.url)]
    assert KEY not in str(page.context.storage_state())
    other = page.context.new_page()
    other.goto(gateway.url)
    expect(other.get_by_label("API key")).to_be_visible()


def test_a_key_that_is_not_the_operators_is_named_and_can_be_replaced(gateway, page):
    page.excused += [401, 403]
    error = page.locator("#key-error")
    page.goto(gateway.url)
    page.get_by_label("API key").fill(GUEST_KEY)
    page.keyboard.press("Enter")
    expect(error).to_contain_text("needs the operator's key")
    expect(page.locator("#connection")).to_have_text("Key needed")
    page.keyboard.type(KEY)
    for _ in range(2):  # the refusal was of the former key, and later polls do not bring it back
        page.wait_for_event("response", lambda reply: reply.url.endswith("/cluster"))
    assert error.text_content() == ""
    page.keyboard.press("Enter")
    expect(page.locator(".card")).to_have_count(2)


def test_markup_stays_text(gateway, page):
    def dictate(route):  # so that random weights write it
        body = route.request.post_data_json | {"structured_outputs": {"choice": [MARKUP]}}
        route.continue_(post_data=body)

    page.excused.append(404)
    page.route("**/v1/completions", dictate)
    unlock(page, gateway, f"#request={MARKUP}")
    expect(page.locator("#timeline-id")).to_have_text(MARKUP)
    expect(page.locator("#timeline-note")).to_contain_text("no recent request has this id")
    page.get_by_placeholder("no chat template").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator("#chat-status")).to_contain_text("Finished")
    expect(page.locator("#model")).to_have_text(MARKUP)
    expect(page.locator(".question")).to_have_text(MARKUP)
    assert "".join(page.locator(".answer .run").all_text_contents()) == MARKUP
    assert page.locator("img[src=x], b:text-is('bold')").count() == 0


def test_both_frontends_requests_are_listed_found_and_linked(server, gateway, page):
    ids = [server.complete(PROSE, max_tokens=4)["id"] for _ in range(24)]
    server.refusal("/v1/completions", {"prompt": PROSE * 20})
    unlock(page, gateway)
    rows = page.locator("#request-rows tr")
    expect(rows.first).to_contain_text("invalid 400")
    assert page.locator("#request-rows a").all_text_contents()[1:25] == ids[::-1]
    page.get_by_label("Search requests").fill(ids[3][-12:])
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text(re.compile("completed.*late: "))
    page.get_by_role("link", name=ids[3]).click()
    page.reload()
    expect(page.locator("#timeline-id")).to_have_text(ids[3])
    expect(page.locator("#legs li").first).to_contain_text("--split is always")
    assert "Alice" not in page.content()
    overview = server.call("/cluster/overview")
    assert overview["flows"][0]["count"] >= 24
    assert overview["requests"]["completed"] >= 24


def test_health_is_judged_against_the_targets(server, gateway, page):
    def shows(tile, text):
        server.complete(PROSE, max_tokens=4)
        return re.search(text, page.locator(f"#{tile}").text_content())

    unlock(page, gateway)
    height = page.locator("#health").bounding_box()["height"]
    eventually(lambda: shows("ttft", "p95.*p95 over 0 ms") and shows("gap", "p95.*target 60 s"))
    eventually(lambda: shows("cache", r"[1-9]\d%") and shows("throughput", "second[1-9]"))
    assert shows("drafts", r"\daccepted.*drafted \d")
    assert page.locator("#health").bounding_box()["height"] == height  # so no button moves


def test_the_keyboard_reaches_the_controls_and_keeps_its_place(server, gateway, page):
    def tab_to(control):
        for _ in range(30):
            page.keyboard.press("Tab")
            if control.evaluate("control => control === document.activeElement"):
                break
        expect(control).to_be_focused()
        expect(control).to_have_css("outline-style", "solid")

    page.excused.append(400)
    worker = server.workers()[1]["id"]
    unlock(page, gateway)
    tab_to(page.get_by_role("button", name="Add a worker"))
    page.get_by_label("Role of the worker to add").select_option("encode")
    page.keyboard.press("Enter")
    expect(page.locator("#control-error")).to_contain_text("this model reads only text")

    tab_to(role := page.get_by_label(f"Role of {worker}"))
    for key, pool in [("ArrowDown", "both"), ("ArrowUp", "decode")]:
        page.keyboard.press(key)
        tab_to(page.get_by_role("button", name=f"Apply to {worker}"))
        page.keyboard.press("Enter")
        expect(page.locator(f"[data-role={pool}] .card")).to_have_attribute("data-worker", worker)
        expect(role).to_be_focused()
        assert server.workers()[1]["role"] == pool

    tab_to(drain := page.get_by_role("button", name=f"Drain {worker}"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("the last worker of the decode pool")
    page.keyboard.press("Enter")  # which cancels
    await_refresh(page)
    expect(drain).to_be_focused()
    assert [each["state"] for each in server.workers()] == ["ready"] * 2

    tab_to(page.get_by_label("Prompt"))
    page.keyboard.type("Once\n")
    expect(page.locator("#chat-status")).to_contain_text("Finished")
    tab_to(page.get_by_label("Search requests"))
    tab_to(page.locator("#request-rows a").first)
    name = page.evaluate("document.activeElement.textContent")
    server.complete(["a"] * 2, max_tokens=1)
    await_refresh(page)
    page.keyboard.press("Enter")
    expect(page.locator("#timeline-id")).to_have_text(name)


def test_it_recovers_from_an_outage_and_rests_while_hidden(gateway, page):
    page.excused.append(502)
    unlock(page, gateway)
    gateway.is_cut = True
    expect(page.locator("#outage")).to_contain_text("Disconnected")
    page.get_by_role("button", name="One decode worker more").click()
    expect(page.locator("#control-error")).to_contain_text("Could not scale the decode pool")
    gateway.is_cut = False
    expect(page.locator("#connection")).to_have_text("Live")
    expect(page.locator("#outage")).to_be_hidden()
    assert page.locator("#control-error").text_content() == ""

    # A headless tab is always visible, so it is told otherwise, and its clock is run on.
    hide = """hidden => {
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        window.asked = 0;
        window.real ??= fetch;
        window.fetch = (path, options) => ((asked += path === "cluster"), real(path, options));
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.clock.install()
    await_refresh(page)
    page.evaluate(hide, True)
    for _ in range(5):
        page.clock.run_for(1000)
    assert page.evaluate("asked") == 0
    with page.expect_request("**/cluster/overview"):
        page.evaluate(hide, False)


@pytest.mark.parametrize("width", [1400, 360])
def test_a_hundred_workers_fit_on_any_screen(server, gateway, page, width):
    real = server.workers()
    many = [real[number % 2] | {"id": f"worker-{number}"} for number in range(100)]
    page.route("**/cluster", lambda route: route.fulfill(json={"workers": many}))
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(gateway.origin)
    page.evaluate("key => sessionStorage.setItem('baton-key:/tools/baton/', key)", KEY)
    page.goto(gateway.url)
    expect(page.locator(".card")).to_have_count(100)
    assert page.locator("#workers").bounding_box()["height"] < 1200
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.get_by_label("Filter workers").fill("worker-77")
    expect(page.locator(".card")).to_have_attribute("data-worker", "worker-77")
