"""Media parts on a real server, with a tiny model."""

import base64
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
import safetensors.numpy

from baton.api.body import MAX_BODY_BYTES
from baton.cli.status import status
from tests.support.media_files import cat, clip, data_url, photograph, saved, wav
from tests.support.media_models import write_media_model
from tests.support.server import Server
from tests.support.streams import assert_resumes, refused, stream
from tests.support.tools import eventually

CHAT = "/v1/chat/completions"
ASK = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
CAT, OTHER = photograph(), saved(255 - cat())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.fixture(scope="module")
def seer(tmp_path_factory, files):
    folder = write_media_model(tmp_path_factory.mktemp("seer"), "smolvlm")
    flags = ["--encode", 1, "--max-model-len", 1024, "--worker-timeout", 600]
    flags += ["--allowed-media-domains", "127.0.0.1", "--allowed-local-media-path", files]
    flags += ["--limit-mm-per-prompt.image", 4, "--media-limits", '{"fetch_seconds": 2}']
    with Server(folder, *flags) as server:
        yield server
        # Not even a frontend that is killed leaves its processor behind.
        server.wait_idle()
        children = psutil.Process(server.process.pid).children()
        assert any("baton.media.processor.main" in child.cmdline() for child in children)
        server.process.kill()
        server.process.wait()
        eventually(lambda: not any(map(lives, children)), 10)


def lives(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def site():
    """Serves `content`, and at /silent nothing until its client hangs up."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            site.asked.append(self.path)
            if self.path == "/silent":
                self.rfile.read(1)
                site.hung_up.set()
                return
            self.send_response(200)
            self.end_headers()
            self.wfile.write(site.content)

        def log_message(self, *_):
            """The tests read `asked`."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.content, site.asked, site.hung_up = CAT, [], threading.Event()
        site.url = f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        yield site
        site.shutdown()


def image(source, **more):
    url = source if isinstance(source, str) else data_url(source)
    return {"type": "image_url", "image_url": {"url": url, **more}}


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": "user", "content": content}


def ask(server, *messages, **fields):
    body = ASK | {"messages": messages, "logprobs": True, "return_token_ids": True}
    return server.call(CHAT, body | fields)


def scores(reply):
    return [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]


def rows(server, ids):
    return server.call("/detokenize", {"tokens": ids})["prompt"].count("<image>")


def test_a_picture_is_the_same_by_any_road(seer, site, files):
    (files / "cat.jpg").write_bytes(CAT)
    sources = [CAT, site.url, (files / "cat.jpg").as_uri(), CAT.ljust(MAX_BODY_BYTES, b"\0")]
    first, *others = (ask(seer, user(image(source), "What?")) for source in sources)
    assert all(scores(other) == scores(first) for other in others)
    assert seer.legs(first)[0]["stage"] == "encode"

    tokens = seer.call("/tokenize", {"messages": [user(image(CAT), "What?")]})["tokens"]
    assert tokens == first["prompt_token_ids"]
    parts = [
        {"type": "input_image", "image_url": data_url(CAT), "detail": "auto"},
        {"type": "input_text", "text": "What?"},
    ]
    body = {"input": [user(*parts)], "include": ["message.output_text.logprobs"]}
    reply = seer.call("/v1/responses", ASK | body)
    assert [t["logprob"] for t in reply["output"][0]["content"][0]["logprobs"]] == scores(first)
    more = ASK | {"include": body["include"], "input": "So?"}
    chained = seer.call("/v1/responses", more | {"previous_response_id": reply["id"]})
    whole = [*body["input"], *reply["output"], user("So?")]
    resent = seer.call("/v1/responses", more | {"input": whole})
    assert chained["output"][0]["content"] == resent["output"][0]["content"]


def test_a_stream_resumes_unless_its_picture_has_changed(seer, site):
    body = ASK | {"messages": [user(image(site.url), "What?")], "temperature": 1}
    whole = stream(seer, CHAT, body)
    assert_resumes(seer, CHAT, body, whole, 2)
    seer.open("/reset_prefix_cache", b"").close()
    assert_resumes(seer, CHAT, body, whole, 2)
    site.content = OTHER
    assert "a linked file" in refused(seer, CHAT, body, whole[1].id)


def test_a_picture_in_anthropics_blocks_is_the_one_in_chat(seer, site):
    data = base64.b64encode(CAT).decode()
    inline = {"type": "image", "source": {"type": "base64", "data": data}}
    linked = {"type": "image", "source": {"type": "url", "url": site.url}}
    use = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [linked]}
    blocks = [user(inline, "What?"), {"role": "assistant", "content": [use]}, user(result)]
    said = ask(
        seer,
        user(image(CAT), "What?"),
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look"}}]},
        {"role": "tool", "tool_call_id": "1", "content": [image(CAT)]},
    )
    reply = seer.call("/v1/messages", ASK | {"messages": blocks})
    assert reply["content"][0]["text"] == said["choices"][0]["message"]["content"]
    counted = seer.call("/v1/messages/count_tokens", {"messages": blocks})
    assert counted["input_tokens"] == said["usage"]["prompt_tokens"]


def test_a_url_whose_content_has_changed_is_another_picture(seer, site):
    question = user(image(site.url), image(site.url), "What? " * 20)
    before = ask(seer, question)
    site.content = OTHER
    after = ask(seer, question)
    assert len(site.asked) == 2
    assert after["prompt_token_ids"] == before["prompt_token_ids"]
    assert scores(after) != scores(before)
    assert scores(after) == scores(ask(seer, user(image(OTHER), image(OTHER), "What? " * 20)))


def test_media_come_across_turns_and_in_tool_results(seer):
    def count(*messages, **fields):
        return rows(seer, ask(seer, *messages, **fields)["prompt_token_ids"])

    frames = [np.full((48, 64, 3), 10 * n, np.uint8) for n in range(20)]
    video = {"type": "video_url", "video_url": {"url": data_url(clip(frames), "video/mp4")}}
    call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
    conversation = [
        user("First", image(CAT), video),
        {"role": "assistant", "tool_calls": [call]},
        user(image(OTHER, detail="low")) | {"role": "tool", "tool_call_id": "1"},
        user(image(CAT), "Last"),
    ]
    assert count(user(image(CAT))) == 20
    assert count(user(image(CAT)), mm_processor_kwargs={"do_image_splitting": False}) == 4
    assert count(*conversation, n=2) == 20 + count(user(video)) + 4 + 20


def test_embeddings_stand_in_for_a_picture(seer):
    def answer(seed):
        embeds = np.random.default_rng(seed).normal(size=(4, 64)).astype(np.float32)
        data = base64.b64encode(safetensors.numpy.save({"image_embeds": embeds})).decode()
        return ask(seer, user({"type": "image_embeds", "image_embeds": data}, "What?"))

    low = ask(seer, user(image(CAT, detail="low"), "What?"))
    assert answer(0)["prompt_token_ids"] == low["prompt_token_ids"]
    assert scores(answer(0)) != scores(answer(1))


def test_a_typed_placeholder_is_text(seer):
    reply = ask(seer, user("<image> <ima", "ge>", image(CAT, detail="low")))
    token = max(set(ids := reply["prompt_token_ids"][-25:]), key=ids.count)
    assert rows(seer, [token]) == 1
    assert reply["prompt_token_ids"].count(token) == 4
    assert rows(seer, reply["prompt_token_ids"]) == 6
    assert token not in seer.call("/tokenize", {"prompt": "<image>"})["tokens"]


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (image(CAT[:200]), ""),
        (image(b"%PDF-1.4\n"), "PDF"),
        (image("data:image/png;base64,*"), "base64"),
        (image("cat.jpg"), "a data URL"),
        ({"type": "file", "file": {"file_data": "x"}}, "render each page"),
        ({"type": "audio_url", "audio_url": {"url": data_url(wav())}}, "takes no audio"),
        ({"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}, "takes no audio"),
        ({"type": "image_embeds", "image_embeds": "AAAA"}, "safetensors"),
    ],
    ids=range(8),
)
def test_an_error_names_its_item(seer, part, message):
    messages = [user(image(CAT)), {"role": "assistant", "content": "Yes."}, user("And", part)]
    error = seer.refusal(CHAT, {"messages": messages})
    assert error["param"] == "messages[2].content[1]"
    assert error["message"].startswith("messages[2].content[1]: ")
    assert message in error["message"]


def test_what_can_be_refused_unseen_is_not_fetched(seer, server, site):
    one, five = [user(image(site.url))], [user(*[image(site.url)] * 5)]
    assert "only text" in server.refusal(CHAT, {"messages": one})["message"]
    assert seer.refusal(CHAT, {"messages": five})["param"] == "messages[0].content[4]"
    body = {"messages": one, "truncate_prompt_tokens": 9}
    assert seer.refusal(CHAT, body)["param"] == "truncate_prompt_tokens"
    assert not site.asked


def test_options_and_lengths_are_refused_with_advice(seer):
    body = {"messages": [user(image(CAT))]}
    error = seer.refusal(CHAT, body | {"mm_processor_kwargs": {"zoom": 2}})
    assert (error["param"], "zoom" in error["message"]) == ("mm_processor_kwargs", True)
    reply = seer.call(CHAT, body | {"max_tokens": 32000, "ignore_eos": True})
    assert reply["usage"]["total_tokens"] == 1024
    assert reply["choices"][0]["finish_reason"] == "length"
    error = seer.refusal(CHAT, body | {"min_tokens": 1025 - seer.call("/tokenize", body)["count"]})
    assert error["code"] == "context_length_exceeded"
    assert '"detail": "low"' in error["message"]


def test_a_url_that_never_answers_holds_up_nobody(seer, site):
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(seer.refusal, CHAT, {"messages": [user(image(f"{site.url}/silent"))]})
        eventually(lambda: site.asked)
        ask(seer, user(image(site.url, detail="low")))
        assert not stuck.done()
        assert stuck.result()["message"].startswith("messages[0].content[0]: it was not fetched")


def test_a_client_that_leaves_stops_the_fetching(seer, site):
    body = json.dumps({"messages": [user(image(f"{site.url}/silent"))]})
    request = f"POST {CHAT} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    with socket.create_connection(("127.0.0.1", urlsplit(seer.url).port)) as connection:
        connection.sendall(request.encode())
        eventually(lambda: site.asked)
    assert site.hung_up.wait(1.5)


def test_the_embedding_cache_is_shown_and_can_be_reset(seer, capsys):
    def metric(name):
        lines = seer.open("/metrics").read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"baton:{name}{{"))

    names = ["encoded_media_tokens_total", "computed_prompt_tokens_total", "hand_offs_total"]
    before = list(map(metric, names))
    reply = ask(seer, user(image(saved(cat()[::-1]))), cache_salt="fresh")
    added = [metric(name) - value for name, value in zip(names, before, strict=True)]
    assert added == [20, reply["usage"]["prompt_tokens"], 0]
    eventually(lambda: metric("worker_cached_embedding_blocks"))
    status(seer.url)
    assert "MEDIA CACHE" in capsys.readouterr().out
    assert seer.call("/reset_mm_cache", b"") == {"success": True}
    assert not any(worker["embeddings"]["cached"] for worker in seer.workers())


def test_the_frontend_loads_no_decoder(seer):
    mapped = Path(f"/proc/{seer.process.pid}/maps").read_text()
    assert not any(name in mapped for name in ("/torch/", "/PIL/", "/av/"))
