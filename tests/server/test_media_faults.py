"""Pictures on real processes, with each of the three workers ended in the middle of a request."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.faults import SabotagedServer
from tests.support.media_files import cat, data_url, saved
from tests.support.media_models import write_media_model
from tests.support.server import SPLIT, events
from tests.support.tools import eventually

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
CAT, NEGATIVE = saved(cat()), saved(255 - cat())


def body(picture=CAT, question="What is this? Answer in detail.", **fields):
    parts = [
        {"type": "image_url", "image_url": {"url": data_url(picture, "image/png")}},
        {"type": "text", "text": question},
    ]
    usual = {"max_tokens": 30, "ignore_eos": True, "seed": 1, "logprobs": True}
    return {"messages": [{"role": "user", "content": parts}]} | usual | fields


def said(*replies):
    choices = [choice for reply in replies for choice in reply["choices"]]
    return [token for c in choices for token in (c.get("logprobs") or {}).get("content") or []]


def stages(server, reply):
    return [leg["stage"] for leg in server.legs(reply)]


def worker(server, role):
    return next(each for each in server.wait_ready() if each["role"] == role)


def forget(server):
    server.call("/reset_prefix_cache", b"")
    server.call("/reset_mm_cache", b"")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_media_model(tmp_path_factory.mktemp("model"), "smolvlm")
    with SabotagedServer(
        folder, tmp_path_factory.mktemp("faults"), "--encode", 1, *SPLIT
    ) as server:
        server.expected = said(server.call(CHAT, body()))
        assert len(server.expected) == 30
        server.drafts.use("random")
        yield server


@pytest.fixture(autouse=True)
def afresh(server):
    forget(server)
    yield
    server.wait_idle()


def test_only_the_encoder_loads_torch_and_it_has_no_language_model(server):
    server.call(CHAT, body())
    maps = {w["role"]: Path(f"/proc/{w['pid']}/maps").read_text() for w in server.workers()}
    assert [role for role, text in maps.items() if "libtorch" in text] == ["encode"]
    packed = os.environ["XDG_CACHE_HOME"]
    assert {role for role, text in maps.items() if packed in text} == {"prefill", "decode"}


@pytest.mark.parametrize("kind", ["right", "wrong", "random"])
def test_drafts_change_nothing(server, kind):
    with server.drafts.checking(kind):
        assert said(server.call(CHAT, body())) == server.expected


def test_two_pictures_of_one_size_share_nothing(server):
    first, second = (server.call(CHAT, body(picture)) for picture in (CAT, NEGATIVE))
    assert said(first) == server.expected != said(second)
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert server.legs(second)[0]["computed_prompt_tokens"] > 0


def test_another_salt_shares_no_embeddings(server):
    server.call(CHAT, body())
    salted = server.call(CHAT, body(cache_salt="mine"))
    assert (server.legs(salted)[0]["cached_tokens"], said(salted)) == (0, server.expected)


def test_each_cache_saves_its_part_and_changes_nothing(server):
    other = body(question="Why?")
    cold = server.call(CHAT, other)
    forget(server)
    server.call(CHAT, body())
    server.call("/reset_mm_cache", b"")
    from_pages = server.call(CHAT, other)
    assert stages(server, from_pages) == ["prefill", "decode"]

    forget(server)
    server.call(CHAT, body())
    server.call("/reset_prefix_cache", b"")
    from_embeddings = server.call(CHAT, other)
    encode = server.legs(from_embeddings)[0]
    assert encode["cached_tokens"] > encode["computed_prompt_tokens"] == 0
    assert said(cold) == said(from_pages) == said(from_embeddings)


@pytest.mark.parametrize("role", ["encode", "prefill"])
def test_a_worker_dies_while_the_picture_is_half_encoded(server, role):
    victim = worker(server, role)
    with ThreadPoolExecutor() as pool:
        with server.fault("hold-tiles"):
            reply = pool.submit(server.call, CHAT, body())
            eventually((server.faults / "encoding").exists)
            os.kill(victim["pid"], signal.SIGKILL)
            eventually(lambda: victim["id"] not in [w["id"] for w in server.workers()])
        assert said(reply.result()) == server.expected
    (server.faults / "encoding").unlink()
    assert stages(server, reply.result()).count("encode") == 1 + (role == "encode")
    server.wait_ready()


def test_the_decode_worker_dies_and_the_picture_is_encoded_again(server):
    victim = worker(server, "decode")
    with server.fault("hold", 12), server.open(CHAT, body(stream=True)) as response:
        stream = events(response)
        first = next(stream)
        eventually(lambda: sum(leg["output_tokens"] for leg in server.legs(first)) == 12)
        forget(server)
        os.kill(victim["pid"], signal.SIGKILL)
        eventually(lambda: victim["id"] not in [w["id"] for w in server.workers()])
        (server.faults / "hold").unlink()
        assert said(first, *stream) == server.expected
    assert stages(server, first).count("encode") == 2
    server.wait_ready()


def test_a_client_that_leaves_stops_the_encoding(server):
    with server.fault("hold-tiles"):
        with server.open(CHAT, body(stream=True)):
            eventually(lambda: worker(server, "encode")["running"])
        server.wait_idle()
    assert worker(server, "encode")["embeddings"]["cached"] == 0
    (server.faults / "encoding").unlink(missing_ok=True)


def test_an_encode_worker_keeps_its_role_and_its_pool_can_be_emptied(server):
    route = f"/cluster/workers/{worker(server, 'encode')['id']}/role"
    assert "/cluster/scale" in server.refusal(route, {"role": "decode"}, 409)["message"]
    server.refusal("/cluster/scale", {"prefill": 0, "decode": 0})
    server.call("/cluster/scale", {"encode": 0})
    eventually(lambda: len(server.workers()) == 2)
    reply = server.call(CHAT, body())
    encode, prefill, _ = server.legs(reply)
    assert (encode["worker"], said(reply)) == (prefill["worker"], server.expected)
