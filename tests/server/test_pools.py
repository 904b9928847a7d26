"""Draining, roles and sizes, on worker processes that are in the middle of answers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.tools import eventually


def assert_moved_with_their_kv(legs, reason):
    assert all(reason in leg["reason"] for leg in legs), legs
    assert all(leg["fetched_tokens"] and not leg["computed_prompt_tokens"] for leg in legs), legs


def wait_for_cores(server):
    """Until each worker really runs on the cores listed for it. Returns them."""
    workers = server.wait_ready()
    eventually(lambda: all(psutil.Process(w["pid"]).cpu_affinity() == w["cpus"] for w in workers))
    return sorted(cpu for worker in workers for cpu in worker["cpus"])


def test_a_drained_worker_hands_its_kv_on_and_is_not_replaced(faulty):
    victim, other = faulty.scale(both=2)
    with faulty.midway() as crowd:
        faulty.call(f"/cluster/workers/{victim['id']}/drain", b"")
        assert [w["id"] for w in faulty.wait_ready(without=[victim])] == [other["id"]]
    assert_moved_with_their_kv(crowd.after(victim), "draining")
    assert not psutil.pid_exists(victim["pid"])


def test_sigterm_drains_even_the_only_worker_to_its_successor(faulty):
    [victim] = faulty.scale(both=1)
    with faulty.midway() as crowd:
        os.kill(victim["pid"], signal.SIGTERM)
        assert len(faulty.wait_ready(without=[victim])) == 1
    assert len(crowd.after(victim)) == len(crowd.paths())
    assert_moved_with_their_kv(crowd.after(victim), "draining")


def test_a_joiner_takes_its_share_and_cores_follow_the_size(faulty):
    [first] = faulty.scale(both=1)
    cores = wait_for_cores(faulty)
    with faulty.midway() as crowd:
        _, joiner = faulty.scale(both=2)
        eventually(lambda: crowd.holders().count(joiner["id"]) == 4)
        assert wait_for_cores(faulty) == cores
    assert_moved_with_their_kv(crowd.after(first), "streams")
    assert max(map(len, crowd.paths())) == 2, "none has bounced back"

    os.kill(joiner["pid"], signal.SIGTERM)  # idle, so it is gone before its successor starts
    eventually(lambda: len(faulty.wait_ready(without=[joiner])) == 2)
    assert wait_for_cores(faulty) == cores

    with faulty.midway() as crowd:
        [kept] = faulty.scale(both=1)
        assert set(crowd.holders()) == {kept["id"]}
    assert wait_for_cores(faulty) == cores


def test_a_sequence_moves_and_is_not_preempted_when_another_worker_has_room(faulty):
    [first] = faulty.scale(both=1)
    requests = [
        {"prompt": [40 + number] * length, "max_tokens": 200, "seed": 1}
        for number, length in enumerate([1900, 1900, 5])
    ]
    expected = [faulty.complete(**request)["choices"] for request in requests]

    def running():
        return [worker["running"] for worker in faulty.workers()]

    with ThreadPoolExecutor() as pool:
        with faulty.fault("hold", 2):
            futures = []
            for request in requests:
                futures.append(pool.submit(faulty.complete, **request))
                eventually(lambda: running() == [len(futures)])
            faulty.scale(both=2)
            eventually(lambda: running() == [2, 1])
            with faulty.fault("hold", 140):  # where the two long ones have filled the pool
                eventually(lambda: running() == [1, 2])
        replies = [future.result() for future in futures]
    assert [reply["choices"] for reply in replies] == expected
    moves = [leg for reply in replies[:2] for leg in faulty.legs(reply)[1:]]
    assert len(moves) == 1
    assert_moved_with_their_kv(moves, "running out of pages")
    assert faulty.workers()[0]["preemptions"] == first["preemptions"]
    faulty.wait_idle()


def test_roles_change_with_no_reload_and_sequences_follow(faulty):
    before = sorted(faulty.scale(prefill=1, decode=1), key=lambda worker: worker["role"])
    decode, prefill = before
    with faulty.midway() as crowd:
        faulty.call(f"/cluster/workers/{prefill['id']}/role", {"role": "decode"})
        faulty.call(f"/cluster/workers/{decode['id']}/role", {"role": "prefill"})
        eventually(lambda: set(crowd.holders()) == {prefill["id"]})
    assert not any(leg["computed_prompt_tokens"] for leg in crowd.after(decode))
    assert [leg["worker"] for leg in faulty.legs(faulty.complete([9] * 40))] == [
        worker["id"] for worker in before
    ]
    assert {w["pid"] for w in faulty.scale(both=2)} == {w["pid"] for w in before}


def test_streams_that_never_stop_decoding_move_again_and_again(faulty):
    workers = faulty.scale(both=2)
    requests = [{"prompt": [20 + i] * 40, "max_tokens": 600, "seed": i} for i in range(6)]
    expected = [reply["choices"] for reply in faulty.complete_together(requests)]
    with ThreadPoolExecutor() as pool:
        future = pool.submit(faulty.complete_together, requests)
        while not future.done():
            workers.reverse()
            for worker, role in zip(workers, ["decode", "prefill"], strict=True):
                faulty.call(f"/cluster/workers/{worker['id']}/role", {"role": role})
    assert [reply["choices"] for reply in future.result()] == expected
    assert max(len(faulty.legs(reply)) for reply in future.result()) > 2
    faulty.wait_idle()


@pytest.fixture
def lone(faulty):
    """The only worker, which must be just as it was afterwards."""
    [worker] = faulty.scale(both=1)
    yield f"/cluster/workers/{worker['id']}"
    assert [(w["pid"], w["role"], w["state"]) for w in faulty.workers()] == [
        (worker["pid"], "both", "ready")
    ]


def test_what_cannot_be_done_is_refused(faulty, lone):
    assert "last worker" in faulty.refusal(f"{lone}/drain", b"", 409)["message"]
    assert "no memory" in faulty.refusal("/cluster/scale", {"decode": 14}, 409)["message"]
    faulty.refusal("/cluster/workers/nobody/drain", b"", 404)
    faulty.refusal("/cluster/workers/nobody/role", {"role": "decode"}, 404)
    for body in [b"", b"{", [], {}, {"both": 0}, {"both": 257}, {"both": 2, "workers": 3}]:
        faulty.refusal("/cluster/scale", body)
    assert faulty.refusal("/cluster/scale", {"decoder": 1, "both": 2})["param"] == "decoder"


def test_other_sites_pages_control_nothing(faulty, lone):
    body = {"role": "decode"}
    for route in ["/cluster/scale", f"{lone}/drain", f"{lone}/role", "/reset_prefix_cache"]:
        for origin in ["http://localhost:1", "null"]:
            faulty.refusal(route, body, 403, headers={"Origin": origin})
    faulty.call("/cluster/scale", {"both": 1}, headers={"Origin": faulty.url})


def test_no_bad_value_changes_anything(faulty, lone):
    numbers = st.integers(max_value=-1) | st.integers(min_value=257) | st.floats(0.1, 0.9)
    scalars = numbers | st.text("xé\0 ") | st.booleans() | st.none()
    values = st.recursive(scalars, lambda v: st.lists(v) | st.dictionaries(st.text(), v))

    @settings(max_examples=40)
    @given(st.sampled_from(["prefill", "decode", "both", "workers", "role"]) | st.text(), values)
    def check(name, value):
        for route in ("/cluster/scale", f"{lone}/role"):
            faulty.refusal(route, {name: value})

    check()
