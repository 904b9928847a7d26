"""Trained models, asked through the openai client."""

import pytest

from tests.support.media_files import cat, clip, data_url, page, photograph
from tests.support.server import Server

pytestmark = pytest.mark.slow
THREE = ["--encode", 1, "--prefill", 1, "--decode", 1, "--max-model-len", 2048]


def ask(server, part, question, **options):
    messages = [{"role": "user", "content": [part, {"type": "text", "text": question}]}]
    reply = server.openai.chat.completions.create(
        model="m",
        messages=messages,
        temperature=0,
        max_tokens=24,
        extra_body={"mm_processor_kwargs": options},
    )
    legs = server.legs({"id": reply.id})
    assert [leg["stage"] for leg in legs] == ["encode", "prefill", "decode"]
    assert len({leg["worker"] for leg in legs}) == 3
    return reply.choices[0].message.content.lower()


def picture(data, **more):
    return {"type": "image_url", "image_url": {"url": data_url(data), **more}}


def test_smolvlm_describes_a_photograph_and_reads_a_page():
    with Server("HuggingFaceTB/SmolVLM-256M-Instruct", *THREE, "--split", "always") as server:
        assert "cat" in ask(server, picture(photograph(), detail="low"), "Describe this image.")
        scan = picture(page("The ferry leaves at noon", dpi=300))
        read = ask(server, scan, "What does the text say?", size={"longest_edge": 1024})
        assert "the ferry leaves at noon" in read


def test_smolvlm2_describes_a_clip():
    video = clip([cat()[:280, 4 * i : 4 * i + 360] for i in range(20)])
    part = {"type": "video_url", "video_url": {"url": data_url(video, "video/mp4")}}
    with Server(
        "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", *THREE, "--split", "always"
    ) as server:
        assert "cat" in ask(server, part, "Describe this video.")
