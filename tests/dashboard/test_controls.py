"""A control does what the person meant, once, to the cluster as it is now."""

import pytest
from playwright.sync_api import expect

from tests.dashboard.polls import await_refresh
from tests.support.faults import HELD_AT

pytestmark = pytest.mark.slow


def record_posts(page):
    """Returns a list that gains the last part of each control's path, and its body."""
    posts = []

    def record(sent):
        if sent.method == "POST" and "/cluster/" in sent.url:
            posts.append((sent.url.rpartition("/")[2], sent.post_data_json))

    page.on("request", record)
    return posts


def test_a_role_changes_only_when_it_is_applied(server, pools, page):
    posts, worker = record_posts(page), pools[1]["id"]
    role, apply = page.get_by_label(f"Role of {worker}"), page.get_by_label(f"Apply to {worker}")
    page.goto(server.url)
    for key in ("ArrowUp", "End", "p"):
        role.press(key)
        expect(apply).to_be_visible()
        role.press("Escape")
        expect(role).to_have_value("decode")
        expect(apply).to_be_hidden()
    role.press("ArrowDown")
    await_refresh(page)
    assert (posts, role.input_value()) == ([], "both")
    apply.dblclick()
    expect(page.locator("[data-role=both] .card")).to_have_attribute("data-worker", worker)
    assert posts == [("role", {"role": "both"})]


def test_a_repeated_press_acts_once_and_reports_no_failure(server, pools, page):
    posts = record_posts(page)
    page.goto(server.url)
    page.get_by_role("button", name="One decode worker more").focus()
    for _ in range(3):  # a key that is held
        page.keyboard.down("Enter")
        await_refresh(page)
    page.keyboard.up("Enter")
    worker = server.wait_for(3)[2]["id"]
    page.get_by_role("button", name=f"Drain {worker}").dblclick(delay=100)
    expect(page.locator(f".card[data-worker={worker}] .state")).to_have_text("gone")
    assert posts == [("scale", {"decode": 2}), ("drain", {})]
    assert page.locator("#control-error").text_content() == ""


def test_a_dialog_acts_on_the_pool_as_it_is_when_it_is_answered(server, pools, page):
    posts = record_posts(page)
    page.goto(server.url)
    page.get_by_role("button", name="One decode worker fewer").click()
    expect(page.get_by_role("dialog")).to_contain_text("the last decode worker")
    server.call("/cluster/scale", {"decode": 2})
    with page.expect_response("**/scale"):
        page.get_by_role("button", name="Drain it").click()
    assert posts == [("scale", {"decode": 1})]

    worker = server.wait_for(2)[1]["id"]
    page.get_by_role("button", name=f"Drain {worker}").click()
    expect(page.get_by_role("dialog")).to_contain_text("the last worker of the decode pool")
    server.call(f"/cluster/workers/{worker}/drain", {})
    server.wait_for(1)
    page.get_by_role("button", name="Drain it").click()
    await_refresh(page)
    assert (len(posts), page.locator("#control-error").text_content()) == (1, "")


def test_a_page_that_is_out_of_date_does_not_undo_anothers_change(server, pools, page):
    posts, more = record_posts(page), page.get_by_role("button", name="One decode worker more")
    page.goto(server.url)
    expect(more).to_be_visible()
    page.evaluate("Object.defineProperty(document, 'hidden', { value: true })")  # it stops polling
    server.call("/cluster/scale", {"prefill": 0, "decode": 2})
    with page.expect_response("**/scale"):
        more.click()
    assert posts == [("scale", {"decode": 3})]


def test_a_slow_double_click_does_not_drain_the_answers_next_worker_too(server, pools, page):
    server.call("/cluster/scale", {"decode": 2})
    server.wait_for(3)
    posts, drain = record_posts(page), page.locator("#drain-writer")
    page.goto(server.url)
    with server.fault("hold", HELD_AT):
        page.get_by_role("button", name="Start a long answer").click()
        expect(page.locator(".run").nth(1)).to_have_attribute("data-tokens", str(HELD_AT - 1))
        status = page.locator("#chat-status").text_content()
        drain.click()
        expect(page.locator("#chat-status")).not_to_have_text(status)
        expect(drain).to_be_enabled()
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
        await_refresh(page)
    assert posts == [("drain", {})]


def test_an_error_line_goes_with_its_cause(server, pools, gateway, page):
    page.excused += [400, 502]
    error, role = page.locator("#control-error"), page.get_by_label("Role of the worker to add")
    page.clock.install()
    page.goto(gateway.url)
    role.select_option("encode")
    page.get_by_role("button", name="Add a worker").click()
    expect(error).to_have_text("Could not scale the encode pool: this model reads only text.")
    page.clock.fast_forward(20_000)
    await_refresh(page)
    assert "only text" in error.text_content()  # which is still so
    role.select_option("decode")
    assert error.text_content() == ""

    # One request is lost, and no poll notices.
    page.route("**/scale", lambda route: route.fulfill(status=502))
    page.get_by_role("button", name="Add a worker").click()
    expect(error).to_contain_text("HTTP 502")
    page.clock.fast_forward(20_000)
    await_refresh(page)
    assert error.text_content() == ""


def test_a_tap_does_not_hold_the_requests_still_but_a_mouse_does(server, pools, page, phone):
    first = server.complete("a", max_tokens=1)["id"]
    for each in (page, phone):
        each.goto(server.url)
    page.locator("#request-rows td").nth(1).hover()
    # A panel above can change its height at any time, as when a departed worker's card expires.
    page.locator("#health").evaluate("e => e.style.height = `${e.offsetHeight + 400}px`")
    page.wait_for_function("() => !document.querySelector('#request-rows:hover')")
    phone.locator("#request-rows td").nth(1).tap()
    second = server.complete("a", max_tokens=1)["id"]
    expect(phone.locator("#request-rows a").first).to_have_text(second)
    expect(phone.locator("#requests-held")).to_be_hidden()
    await_refresh(page)
    expect(page.locator("#request-rows a").first).to_have_text(first)
    page.locator("h1").hover()
    expect(page.locator("#request-rows a").first).to_have_text(second)
