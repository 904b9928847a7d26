"""When something goes wrong, the page says what, where it can be seen, and loses nothing."""

import os
import re
import signal
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.dashboard.polls import await_refresh
from tests.support.faults import HELD_AT, SabotagedServer
from tests.support.server import events, paused
from tests.support.tools import PROSE, eventually

pytestmark = pytest.mark.slow


def test_a_refused_prompt_stays_in_the_box_and_its_reason_is_listed(server, pools, phone):
    phone.excused.append(400)
    box, error, prompt = phone.get_by_label("Prompt"), phone.locator("#chat-error"), PROSE * 20
    phone.goto(server.url)
    box.fill(prompt)
    phone.get_by_role("button", name="Send").tap()
    expect(error).to_contain_text("256")
    expect(error).to_be_in_viewport(ratio=1)
    expect(box).to_have_value(prompt)
    expect(phone.locator(".question")).to_have_count(0)
    box.fill("Shorter")
    assert error.text_content() == ""

    reason = server.call("/cluster/requests")["requests"][0]["reason"]
    listed = phone.locator("#request-rows .reason").first
    expect(listed).to_have_text(reason)
    listed.scroll_into_view_if_needed()
    expect(listed).to_be_in_viewport(ratio=0.99)
    phone.locator("#request-rows a").first.tap()
    expect(phone.locator("#timeline-note")).to_have_text(f"It was refused: {reason}")
    expect(phone.locator("#timeline-note")).to_be_in_viewport()
    assert phone.evaluate("document.documentElement.scrollWidth") <= phone.viewport_size["width"]


def test_an_outage_is_in_view_on_a_phone_and_costs_no_text(server, pools, gateway, phone):
    phone.excused.append(502)
    box, error = phone.get_by_label("Prompt"), phone.locator("#chat-error")
    phone.goto(gateway.url)
    box.fill("First")
    box.press("Enter")
    expect(phone.locator("#chat-status")).to_have_text("Finished")
    gateway.is_cut = True
    expect(phone.locator("#outage")).to_contain_text("Disconnected")
    expect(phone.locator("h1")).not_to_be_in_viewport()
    expect(phone.locator("#outage")).to_be_in_viewport(ratio=1)

    box.fill("Second")
    for name in ("Send", "Start a long answer"):
        phone.get_by_role("button", name=name).tap()
        expect(error).to_contain_text("Could not get an answer")
        expect(box).to_have_value("Second")
        expect(phone.locator(".question")).to_have_text(["First"])
    await_refresh(phone)
    assert error.text_content()
    gateway.is_cut = False
    expect(phone.locator("#outage")).to_be_hidden()
    assert error.text_content() == ""


def test_a_crash_is_told_from_a_planned_exit_even_on_a_page_opened_later(server, pools, page):
    crashed, restarted = (page.locator(f".card[data-worker={each['id']}]") for each in pools)
    os.kill(pools[0]["pid"], signal.SIGKILL)
    os.kill(pools[1]["pid"], signal.SIGTERM)
    server.wait_ready(without=pools)
    page.goto(server.url)
    expect(crashed.locator(".state")).to_have_text("lost")
    expect(crashed).to_contain_text("It crashed")
    expect(restarted.locator(".state")).to_have_text("gone")
    expect(restarted).to_contain_text("as planned")
    expect(page.locator("#worker-count")).to_contain_text("2 of 2 workers ready, 1 lost")


def test_a_worker_that_dies_while_it_starts_does_not_just_vanish(server, pools, page):
    page.goto(server.url)
    worker = server.call("/cluster/scale", {"decode": 2})["workers"][-1]
    os.kill(worker["pid"], signal.SIGSTOP)
    card = page.locator(f".card[data-worker={worker['id']}]")
    expect(card.locator(".state")).to_have_text("starting")
    os.kill(worker["pid"], signal.SIGKILL)
    expect(card).to_contain_text("It ended before it was ready")


def test_a_frozen_server_is_not_called_live(server, page):
    page.goto(server.url)
    expect(page.locator("#connection")).to_have_text("Live")
    with paused({"pid": server.process.pid}):
        expect(page.locator("#connection")).to_have_text("Not answering")
    expect(page.locator("#connection")).to_have_text("Live")


def test_a_restart_is_shown_at_each_stage_and_the_answer_resumes(tiny, tmp_path, page):
    page.excused += [404, 503, "net::ERR_"]
    flags = ["--workers", 1, "--max-model-len", 256]
    state, banner = page.locator("#connection"), page.locator("#outage")
    with SabotagedServer(tiny, tmp_path, *flags) as server:
        page.goto(server.url)
        [worker] = server.workers()
        os.kill(worker["pid"], signal.SIGKILL)
        [successor] = eventually(lambda: [w for w in server.workers() if w["id"] != worker["id"]])
        with paused(successor):
            expect(state).to_have_text("Not ready")
            expect(banner).to_contain_text("workers are still starting")
        expect(state).to_have_text("Live")

        with server.fault("hold", HELD_AT):
            with page.expect_response("**/v1/chat/completions") as first:
                page.get_by_role("button", name="Start a long answer").click()
            expect(page.locator(".run")).to_have_attribute("data-tokens", str(HELD_AT))
            server.process.terminate()
            expect(state).to_have_text("Shutting down")
            expect(banner).to_contain_text("refuses new requests")
            assert page.title().startswith("Shutting down")
            server.process.terminate()  # a second signal ends the answer too
            assert server.process.wait(20) == 0
        expect(banner).to_contain_text("the server has shut down")
        expect(page.locator("#chat-status")).to_have_text("Connection lost; resuming")

    with SabotagedServer(tiny, tmp_path, *flags, "--port", urlsplit(server.url).port) as server:
        expect(page.locator("#chat-status")).to_have_text("Finished, after resuming")
        expect(page.locator(".answer .resumed")).to_have_count(1)
        # The answer has no seed, so the rest of it is found from the id of its first event.
        sent, body = first.value.text(), first.value.request.post_data_json
        headers = {"Last-Event-ID": re.search(r"^id: (.*)", sent, re.M)[1]}
        with server.open("/v1/chat/completions", body, headers=headers) as rest:
            chunks = [next(events(sent.encode().splitlines())), *events(rest)]
    text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    page.locator(".answer .tag").evaluate_all("tags => tags.forEach((tag) => tag.remove())")
    assert page.locator(".answer").text_content() == text


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        ({"status": 409, "json": {"error": {"message": "new weights"}}}, "new weights"),
        ({"body": 'data: {"choices": [{"text": "Spliced"}]}\n\n'}, "ignores Last-Event-ID"),
    ],
)
def test_an_answer_that_cannot_be_resumed_breaks_off(server, page, second, reason):
    page.excused += [404, 409]
    cut = 'data: {"id": "a", "choices": [{"text": "Once"}]}\nid: 0\n\ndata: {"id": "a", "cho'
    replies = [{"headers": {"Baton-Resumable": "true"}, "body": cut}, second]
    page.route("**/v1/chat/completions", lambda route: route.fulfill(**replies.pop(0)))
    page.goto(server.url)
    page.get_by_role("button", name="Start a long answer").click()
    expect(page.locator("#conversation .problem")).to_contain_text(reason)
    expect(page.locator("#chat-status")).to_have_text("Failed")
    expect(page.locator(".answer")).to_have_text("Once")
