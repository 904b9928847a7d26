"""A newcomer's first minute, on the pools that `make serve` starts."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.faults import HELD_AT
from tests.support.gateway import Gateway
from tests.support.tools import PROSE, eventually

pytestmark = pytest.mark.slow

TOKENS = 128  # of the long answer, in a context of 256


def test_an_answer_carries_on_when_its_worker_is_drained(server, page):
    prefill, decode = (worker["id"] for worker in server.workers())
    runs, legs = page.locator(".answer .run"), page.locator("#legs li")
    page.goto(server.url)
    expect(page.locator("#no-requests")).to_contain_text("No requests yet")

    with server.fault("hold", HELD_AT):  # no worker goes past this token
        with page.expect_request("**/v1/chat/completions") as asked:
            page.get_by_role("button", name="Start a long answer").click()
        expect(runs.nth(1)).to_have_attribute("data-tokens", str(HELD_AT - 1))
        expect(page.locator("#chat-status")).to_have_text(f"{decode} is answering")
        page.get_by_role("button", name="Drain the worker that is answering").click()
        expect(page.locator("#chat-status")).to_have_text(f"{prefill} is answering")
    expect(page.locator("#chat-status")).to_contain_text("Finished")

    shares = [(prefill, 1), (decode, HELD_AT - 1), (prefill, TOKENS - HELD_AT)]
    marks = runs.evaluate_all("runs => runs.map(r => [r.dataset.worker, +r.dataset.tokens])")
    assert list(map(tuple, marks)) == shares
    expect(page.locator(".answer .tag")).to_have_text([prefill, decode, prefill])
    expect(page.locator("#shares li")).to_contain_text([f"{w} {n} token" for w, n in shares])
    expect(page.locator(".answer .pending")).to_be_empty()
    assert asked.value.post_data_json["max_tokens"] == TOKENS

    expect(page.locator("#timeline-summary")).to_contain_text("completed")
    expect(legs.locator(".tag")).to_have_text([prefill, decode, prefill])
    expect(legs.nth(0).locator(".times")).to_contain_text("prefill")
    expect(legs.nth(1).locator(".times")).to_contain_text(re.compile("transfer.*decode"))
    expect(legs.nth(2)).to_contain_text(f"{TOKENS - HELD_AT} tokens written")
    expect(legs.nth(2)).to_contain_text(f"Why here: {decode} is draining")
    track = legs.nth(2).locator(".track").bounding_box()
    before, after = (legs.nth(n).locator(".track i").last.bounding_box() for n in (1, 2))
    assert before["x"] < after["x"] < track["x"] + track["width"]
    assert after["x"] + after["width"] < track["x"] + track["width"] + 4  # a bar is 3 px at least
    expect(page.locator("#flows li").first).to_have_text(
        re.compile(f"{decode} → {prefill}.*drained")
    )
    expect(page.locator("#arrow-list path")).to_have_count(2)
    expect(page.locator(f".card[data-worker={decode}] .state")).to_have_text("gone")

    for name in (f"Drain {prefill}", "One prefill worker fewer"):
        page.get_by_role("button", name=name).click()
        expect(page.get_by_role("dialog")).to_contain_text(f"{prefill} is the last worker")
        page.keyboard.press("Escape")
    page.get_by_role("button", name="Bring back a decode worker").click()
    expect(page.locator("[data-role=decode] .card[data-state=ready]")).to_have_count(1)
    assert [worker["role"] for worker in server.wait_for(2)] == ["prefill", "decode"]


def test_each_token_is_marked_with_its_own_writer_however_late_the_legs_come(server, page):
    page.goto(server.url)
    seen = page.evaluate(
        """async () => {
            const { Answer } = await import("./static/answer.js");
            const answer = new Answer(), seen = [];
            const mark = (...counts) => {
                answer.mark(counts.map((n, i) => ({ worker: `w${i}`, output_tokens: n })), false);
                seen.push([...answer.node.children].map((each) => each.textContent));
            };
            for (const text of ["a", "", "🎻", "b"]) answer.add(text, 1);
            mark(1, 1);
            mark(1, 2, 0, 5);
            answer.add("c", 1);
            answer.add("d", 0);
            mark(1, 2, 0, 5);
            return seen;
        }"""
    )
    assert seen == [
        ["w0", "a", "w1", "", "🎻b"],
        ["w0", "a", "w1", "🎻", "w3", "b", ""],
        ["w0", "a", "w1", "🎻", "w3", "bcd", ""],
    ]


def test_arrows_stay_between_their_cards_when_the_window_changes(server, page):
    joins = """() => {
        const [from, to, arrow] = [".pool .card", ".pool + .pool .card", "#arrow-list path"]
            .map((each) => document.querySelector(each)?.getBoundingClientRect());
        return arrow && Math.abs(arrow.left - from.right) + Math.abs(arrow.right - to.left) < 8;
    }"""
    server.wait_for(2)
    page.goto(server.url)
    for width in (1400, 1100):
        page.set_viewport_size({"width": width, "height": 1000})
        eventually(lambda: server.complete(PROSE[:200], max_tokens=4) and page.evaluate(joins))


def test_the_chat_follows_its_end_unless_the_reader_has_scrolled_away(server, page):
    log, hidden = (
        page.locator("#conversation"),
        "e => e.scrollHeight - e.scrollTop - e.clientHeight",
    )
    server.wait_for(2)
    for disturb, follows in [("e.style.flex = '0 0 40px'", True), ("e.scrollTop = 0", False)]:
        page.goto(server.url)
        log.evaluate("e => Object.assign(e.style, { flex: '0 0 150px', fontSize: '60px' })")
        with server.fault("hold", HELD_AT):
            page.get_by_role("button", name="Start a long answer").click()
            expect(page.locator(".run").nth(1)).to_have_attribute("data-tokens", str(HELD_AT - 1))
            log.evaluate(f"e => {disturb}")
        expect(page.locator("#chat-status")).to_contain_text("Finished")
        assert (log.evaluate(hidden) < 2) == follows


def test_a_page_of_another_origin_can_neither_control_nor_frame_it(server, browser):
    before = [(worker["id"], worker["role"], "ready") for worker in server.wait_for(2)]
    worker = f"{server.url}/cluster/workers/{before[0][0]}"
    post = "([url, body]) => fetch(url, { method: 'POST', mode: 'no-cors', body }).then(() => {})"
    frame = """url => new Promise((onload) => document.body.append(
        Object.assign(document.createElement("iframe"), { src: url, onload: () => onload() })))"""
    with Gateway(server.url) as other, browser.new_context() as context:
        page = context.new_page()
        page.goto(other.origin)
        for url, body in [
            (f"{worker}/drain", ""),
            (f"{worker}/role", '{"role": "both"}'),
            (f"{server.url}/cluster/scale", '{"decode": 0}'),
        ]:
            with page.expect_response(url) as reply:
                page.evaluate(post, [url, body])
            assert reply.value.status == 403
        page.evaluate(frame, server.url)
        assert page.frames[1].locator("#workers").count() == 0
    assert [(each["id"], each["role"], each["state"]) for each in server.workers()] == before
