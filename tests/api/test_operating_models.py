"""Operating a server that has several models, adapters and new weights, on two frontends."""

import json
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton.bench.client import Client
from tests.support.adapters import write_adapter
from tests.support.encoder_models import write_encoder
from tests.support.server import BATON, Server

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
UPDATE = "/update_weights_from_disk"


@pytest.fixture(scope="module")
def app(tiny, tmp_path_factory):
    """The embedder, `m`, comes before the chat model."""
    folder = tmp_path_factory.mktemp("app")
    entry = f"{{model: {tiny}, served-model-name: [chat, alias], max-model-len: 256, workers: 1}}"
    embedder = write_encoder(folder / "embedder")
    (folder / "app.yaml").write_text(f"models: [{{model: {embedder}}}, {entry}]")
    flags = ["--config", folder / "app.yaml", "--workers", 1, "--api-server-count", 2]
    with Server(embedder, *flags, key="sesame") as server:
        yield server


def scrape(server):
    """The samples of `baton:` metrics, by their names and then their labels' values."""
    with server.open("/metrics") as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    assert len({family.name for family in families}) == len(families)
    return {
        (s.name.removeprefix("baton:"), *(s.labels[label] for label in sorted(s.labels))): s.value
        for family in families
        for s in family.samples
    }


def baton(server, *arguments):
    command = [*BATON, *arguments, "--url", server.url, "--api-key", server.key]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_each_model_has_its_own_figures_and_an_embedding_is_no_answer(app):
    before = scrape(app)
    for _ in range(4):  # the kernel picks a frontend for each
        app.complete("a", max_tokens=3)
        app.call("/v1/embeddings", {"input": ["a", "b"]})
        app.call("/v1/embeddings", {"input": "a", "model": "chat"})
    grown = {key: value - before.get(key, 0) for key, value in scrape(app).items()}
    for model, requests, waits, generated in [("chat", 8, 4, 12), ("m", 4, 8, 0)]:
        assert grown["requests_total", model, "completed"] == requests
        assert grown["time_to_first_token_seconds_count", model] == waits
        assert grown["request_queue_time_seconds_count", model] == waits
        assert grown["generation_tokens_total", model] == generated
    assert grown["prompt_tokens_total", "chat"] == 8
    workers = {("worker_running", w["model"], w["role"], w["id"]) for w in app.workers()}
    assert workers == {key for key in grown if key[0] == "worker_running"}
    latest = app.call("/cluster/requests")["requests"][:3]
    assert [each["model"] for each in latest] == ["chat", "m", "chat"]


async def test_bench_picks_the_model_that_generates(app):
    async with Client(app.url, api_key=app.key) as client:
        assert await client.model() == "chat"


def test_scale_resizes_only_the_model_that_it_names(app):
    result = baton(app, "scale", "--model", "alias", "--workers", "2")
    head, *rows = map(str.split, result.stdout.splitlines())
    assert head[:4] == ["WORKER", "MODEL", "ROLE", "STATE"], result.stderr
    assert [(row[1], row[3]) for row in rows] == [("m", "ready"), *[("chat", "ready")] * 2]
    assert app.call("/cluster/scale", {"workers": 1})["model"] == "m"
    assert app.refusal("/cluster/scale", {"workers": 1, "model": "x"}, 404)["param"] == "model"
    app.call("/cluster/scale", {"workers": 1, "model": "chat"})
    app.wait_for(2)
    assert app.call("/cluster/overview")["departures"][0]["model"] == "chat"


def test_the_adapter_routes_have_vllms_shapes(app, tiny, tmp_path):
    def said(route, **fields):
        with app.open(route, fields) as response:
            return response.status, response.read().decode()

    body = {"lora_name": "sql", "lora_path": str(write_adapter(tmp_path, tiny)), "model": "chat"}
    loaded = 200, "Success: LoRA adapter 'sql' added successfully."
    assert said(LOAD, **body) == said(LOAD, **body, load_inplace=True) == loaded
    assert "load_inplace" in app.refusal(LOAD, body)["message"]
    summary = app.call(f"/cluster/requests/{app.complete('a', model='sql')['id']}")["summary"]
    assert (summary["model"], summary["adapter"]) == ("chat", "sql")
    assert [m["adapters"] for m in app.call("/cluster/overview")["models"]] == [[], ["sql"]]
    assert said(UNLOAD, lora_name="sql", lora_int_id=1)[0] == 200
    app.refusal(UNLOAD, {"lora_name": "sql"}, 404)


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        (LOAD, {"lora_name": "a"}, "lora_path"),
        (LOAD, {"lora_name": "a", "lora_path": ""}, "lora_path"),
        (UPDATE, {"model_path": "a\0"}, "model_path"),
        (UPDATE, {"model_path": "a", "abort_all_requests": True}, "abort_all_requests"),
    ],
)
def test_a_bad_field_is_named(app, route, body, param):
    assert app.refusal(route, body)["param"] == param


@pytest.mark.parametrize("route", [LOAD, UNLOAD, UPDATE])
def test_no_other_site_changes_a_model_though_a_proxy_adds_the_key(app, route):
    headers = app.headers | {"Origin": "http://localhost:1"}
    assert app.refusal(route, {}, 403, headers=headers)["code"] == "origin_not_allowed"


def test_new_weights_have_sglangs_shapes_and_the_counters_go_on(app, tmp_path):
    body = {"model_path": str(tmp_path), "flush_cache": True, "abort_all_requests": False}
    with app.open(UPDATE, body) as response:
        failure = json.load(response)
    assert (response.status, failure["success"]) == (400, False)
    assert failure["message"] == failure["error"]["message"]

    app.call("/v1/embeddings", {"input": "a"})
    before = scrape(app)
    write_encoder(tmp_path, seed=1)
    reply = app.call(UPDATE, body)
    assert (reply["success"], reply["num_paused_requests"]) == (True, 0)
    app.call("/v1/embeddings", {"input": "a"})
    workers = app.wait_for(2)
    after, completed = scrape(app), ("requests_total", "m", "completed")
    assert after[completed] == before[completed] + 1
    assert {key[-1] for key in after if key[0] == "worker_running"} == {w["id"] for w in workers}
    for overview in (app.call("/cluster/overview") for _ in range(8)):  # of either frontend
        assert overview["system_fingerprint"] == reply["system_fingerprint"]
        assert [each for each in overview["departures"] if not each["planned"]] == []
