"""Each API key is a user, who can neither watch nor stop another."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.api.auth import OPEN_PATHS
from tests.support.server import Server, events, paused
from tests.support.tools import PROSE, eventually

TEXT = "/v1/completions"
OPERATOR, ANN, BOB = ({"Authorization": f"Bearer {key}"} for key in ("first", "ann", "bob"))
EVERYONES = re.compile(
    r"/v1/(?!(un)?load_)|/(de)?tokenize|/version|/cluster/requests/{|/(v2/)?rerank|/score|/classify"
)


@pytest.fixture(
    scope="module", params=[1, pytest.param(2, marks=pytest.mark.slow)], ids="{} frontends".format
)
def shared(tiny, request):
    flags = ["ann", "bob", "--api-server-count", request.param, "--worker-timeout", 600]
    with Server(tiny, *flags, key="first") as server:
        yield server


def test_a_guess_at_anothers_prompt_finds_nothing_cached(shared):
    def cached(headers, **fields):
        reply = shared.call(TEXT, {"prompt": PROSE, "max_tokens": 1} | fields, headers=headers)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(headers) for headers in (ANN, BOB, OPERATOR)] == [0, 0, 0]
    assert all(cached(headers) for headers in (ANN, BOB, OPERATOR))
    assert [cached(headers, cache_salt="s") for headers in (ANN, BOB, OPERATOR)] == [0, 0, 0]


def test_only_the_operator_sees_or_changes_the_cluster(shared):
    paths = shared.call("/openapi.json", headers=ANN)["paths"]
    private = [path for path in paths if path not in OPEN_PATHS and not EVERYONES.match(path)]
    assert {"/cluster", "/cluster/requests", "/metrics", "/reset_prefix_cache"} <= set(private)
    for path in private:
        for method in paths[path]:
            error = shared.refusal(path, None, 403, method=method.upper(), headers=ANN)
            assert error["code"] == "operator_only"
    assert shared.call("/v1/models", headers=ANN)["data"][0]["id"] == "m"


def test_a_request_is_seen_by_its_user_and_the_operator(shared):
    route = "/cluster/requests/" + shared.call(TEXT, {"prompt": "a"}, headers=ANN)["id"]
    for _ in range(4):  # so that each frontend is asked
        assert shared.call(route, headers=ANN)["legs"] == shared.call(route)["legs"]
        shared.refusal(route, None, 404, headers=BOB)


def test_sharing_a_request_id_aborts_nobody_elses_request(shared):
    def finish(headers):
        body = {"prompt": "a", "max_tokens": 4, "ignore_eos": True, "request_id": "same"}
        with shared.open(TEXT, body | {"stream": True}, headers=headers) as reply:
            return list(events(reply))[-1]["choices"][0]["finish_reason"]

    def running():
        return [
            r["id"]
            for r in shared.call("/cluster/requests")["requests"]
            if r["outcome"] == "running"
        ]

    with ThreadPoolExecutor() as pool, paused(shared.workers()[0]):
        anns = pool.submit(finish, ANN)
        [anns_id] = eventually(running)
        bobs = pool.submit(finish, BOB)
        eventually(lambda: len(running()) == 2)
        shared.refusal("/cluster/requests/same", None, 404, method="DELETE")
        shared.refusal(f"/cluster/requests/{anns_id}", None, 404, method="DELETE", headers=BOB)
        [aborted] = shared.call("/cluster/requests/same", method="DELETE", headers=BOB)["aborted"]
        assert (bobs.result(), aborted != anns_id) == ("abort", True)
        assert running() == [anns_id]
        shared.call(f"/cluster/requests/{anns_id}", method="DELETE")
        assert anns.result() == "abort"
