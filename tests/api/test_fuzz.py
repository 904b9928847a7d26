"""Requests that schemathesis makes from /openapi.json. BATON_FUZZ=N makes N for each route."""

import os
import re

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.support.clients import user

EXAMPLES = int(os.environ.get("BATON_FUZZ", 12))
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
VALID = {"prompt": "Alice", "input": "Alice", "messages": [user("Alice")]}
WORK = ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/embeddings"]
# These would change the workers that other tests share. tests/server/test_pools.py fuzzes them.
CONTROL = ("/cluster/scale", "/cluster/workers/")


@pytest.fixture(scope="module")
def schema(llama_server):
    return schemathesis.openapi.from_dict(llama_server.call("/openapi.json"))


def run(operation, modes, examples, check):
    @seed(1)
    @settings(
        max_examples=examples, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]))
    def each(case):
        check(case)

    each()


def send(server, case):
    return case.call_and_validate(server.url, headers=server.headers, checks=CHECKS, timeout=120)


@pytest.mark.parametrize("route", WORK)
def test_what_fits_the_description_is_served_once_refused_fields_are_mended(
    llama_server, schema, route
):
    def check(case):
        # Few made-up bodies are valid as a whole, so each field that is refused gives way.
        while (response := send(llama_server, case)).status_code != 200:
            param = response.json()["error"]["param"]
            assert param, f"{response.text} {case.body}"
            field = re.match(r"\w+", param)[0]
            if field in VALID and case.body.get(field) != VALID[field]:
                case.body[field] = VALID[field]
            else:
                del case.body[field]
        served.append(len(case.body))

    served = []
    run(schema[route]["POST"], [GenerationMode.POSITIVE], EXAMPLES, check)
    assert len(served) == EXAMPLES
    assert max(served) > 3


def test_no_route_fails_on_what_fits_or_breaks_the_description(llama_server, schema):
    pids = [worker["pid"] for worker in llama_server.workers()]
    for result in schema.get_all_operations():
        if (operation := result.ok()).path.startswith(CONTROL):
            continue
        modes = [GenerationMode.POSITIVE] * (operation.path not in WORK)
        modes += [GenerationMode.NEGATIVE] * (operation.method == "post")
        run(operation, modes, EXAMPLES, lambda case: send(llama_server, case))
    assert [worker["pid"] for worker in llama_server.workers()] == pids
