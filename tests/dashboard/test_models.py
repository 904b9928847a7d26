"""The page of a server that has a chat model, an adapter, an embedder and two classifiers."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.support.adapters import write_adapter
from tests.support.encoder_models import write_encoder
from tests.support.faults import HELD_AT, SabotagedServer
from tests.support.models import write_model

pytestmark = pytest.mark.slow

NAMES = ["embedder", "reranker", "classifier"]  # with 0, 1 and 2 labels


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("app")
    others = [write_encoder(folder / name, labels=n) for n, name in enumerate(NAMES)]
    flags = [*others, "--workers", 1, "--max-model-len", 256]
    flags += ["--lora-modules", f"sql={write_adapter(folder / 'sql', tiny)}"]
    with SabotagedServer(tiny, tmp_path_factory.mktemp("faults"), *flags) as server:
        yield server


def test_each_model_and_adapter_can_be_tried_on_a_phone(server, phone):
    phone.goto(server.url)
    answers = [
        r"^\d+ dimensions: .*\ncosine 1.000: a b\ncosine .*: c$",
        r"^[\d.]+: (a b|c)\n[\d.]+: (a b|c)$",
        r"^(class \d [\d.]+: (a b|c)\n?){3}$",
    ]
    for name, answer in zip(NAMES, answers, strict=True):
        phone.get_by_label("Model or adapter").select_option(label=name)
        expect(phone.locator("#story")).to_be_hidden()
        phone.get_by_label("Prompt").fill("a b\na b\n\nc")
        phone.get_by_label("Prompt").press("Enter")
        expect(phone.locator(".answer").last).to_have_text(re.compile(answer))
        expect(phone.locator("#timeline-summary")).to_contain_text(f"{name}, completed, first res")
    phone.get_by_label("Model or adapter").select_option(label="sql (adapter)")
    phone.get_by_role("button", name="Start a long answer").tap()
    expect(phone.locator("#timeline-summary")).to_contain_text("sql, completed, first token")
    expect(phone.locator("td.model")).to_have_text(["sql", *NAMES[::-1]])
    assert phone.evaluate("document.documentElement.scrollWidth") <= phone.viewport_size["width"]


def test_health_and_controls_belong_to_one_model(server, page):
    [(worker, embedder)] = [
        (w["id"], w["model"]) for w in server.workers() if "embed" in w["model"]
    ]
    cards = page.locator(f"[data-model='{embedder}'] .card")
    page.goto(server.url)
    page.get_by_role("button", name="embedder", exact=True).click()
    expect(page.locator("#texts")).to_be_visible()
    expect(page.locator("#gap")).to_be_hidden()

    page.get_by_role("button", name=f"Drain {worker}").click()
    expect(page.get_by_role("dialog")).to_contain_text(f"the last worker of {embedder}")
    with page.expect_request("**/scale") as sent:
        page.get_by_role("dialog").get_by_role("button", name="Add a worker").click()
    assert sent.value.post_data_json == {"both": 2, "model": embedder}
    expect(cards).to_have_count(2)


def test_a_swap_shows_which_workers_have_the_old_weights(server, tiny, tmp_path, page):
    model = page.locator("[data-model=m]")
    new = write_model(shutil.copytree(tiny, tmp_path / "new"), seed=1)
    page.goto(server.url)
    with ThreadPoolExecutor() as pool, server.fault("hold", HELD_AT):
        page.get_by_role("button", name="Start a long answer").click()
        expect(page.locator(".run")).to_have_attribute("data-tokens", str(HELD_AT))
        swap = pool.submit(server.call, "/update_weights_from_disk", {"model_path": str(new)})
        expect(model.locator(".swap")).to_contain_text("Running answers finish on the old ones")
        expect(model.locator(".where")).to_have_text(["old weights", "new weights"])
    expect(page.locator("#chat-status")).to_have_text("Finished")
    expect(model.locator(".swap")).to_be_hidden()
    expect(model.locator("header").first).to_contain_text(swap.result()["system_fingerprint"])
    expect(model.locator(".state")).to_have_text(["ready"])
