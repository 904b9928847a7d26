"""A picture through vLLM's encoder, a prefill server and a decode server."""

import base64
import io

import pytest
from PIL import Image

from baton.models.hub import find_folder
from tests.support.server import SPLIT
from tests.support.tools import eventually

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = '{"do_image_splitting": false}'


@pytest.fixture(scope="module")
def three(vllm):
    find_folder(MODEL)
    limits = ["--mm-processor-kwargs", ONE_TILE, "--limit-mm-per-prompt", '{"image": 2}']
    with vllm.serve(MODEL, "--encode", 1, *SPLIT, *limits) as server:
        yield server


def picture(colour):
    Image.new("RGB", (32, 32), colour).save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def asking(data, question="What colour is this picture?"):
    url = "data:image/bmp;base64," + base64.b64encode(data).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return {"messages": [{"role": "user", "content": parts}], "max_tokens": 12, "temperature": 0}


@pytest.mark.parametrize("colour", ["red", "blue"])
def test_a_picture_crosses_three_workers(three, vllm, colour):
    scored = {"logprobs": True, "top_logprobs": 2}
    reply = three.call("/v1/chat/completions", asking(picture(colour)) | scored)
    assert {len(each["top_logprobs"]) for each in reply["choices"][0]["logprobs"]["content"]} == {2}
    assert colour in reply["choices"][0]["message"]["content"].lower()
    legs, workers = three.legs(reply), three.workers()
    assert [(leg["stage"], leg["worker"]) for leg in legs] == [
        (w["role"], w["id"]) for w in workers
    ]
    length = reply["usage"]["prompt_tokens"]
    assert legs[1]["computed_prompt_tokens"] == legs[2]["fetched_tokens"] == length
    if vllm.is_real:
        assert vllm.metric(workers[2], "nixl_bytes_transferred_sum") > 0


def test_a_second_question_needs_no_encoder(three):
    body = asking(picture("green"), "Look closely. " * 30 + "What colour is this picture?")
    three.call("/v1/chat/completions", body)
    eventually(lambda: three.workers()[1]["pages"]["cached"])
    body["messages"][0]["content"][1]["text"] += " Use one word."
    reply = three.call("/v1/chat/completions", body)
    assert "green" in reply["choices"][0]["message"]["content"].lower()
    assert [leg["stage"] for leg in three.legs(reply)] == ["prefill", "decode"]
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 128


def test_a_damaged_picture_is_refused(three):
    error = three.refusal("/v1/chat/completions", asking(b"not a picture"))
    assert "Failed to load image" in error["message"]


def test_prefill_encodes_by_itself_when_the_encoder_has_gone(three):
    three.call("/cluster/scale", {"encode": 0})
    three.wait_for(2)
    reply = three.call("/v1/chat/completions", asking(picture("yellow")))
    assert "yellow" in reply["choices"][0]["message"]["content"].lower()
    assert [leg["stage"] for leg in three.legs(reply)] == ["prefill", "decode"]
