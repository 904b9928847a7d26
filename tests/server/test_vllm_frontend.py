"""A frontend under --engine vllm, whose workers' messages are written by hand."""

import base64
import json
import shutil
import subprocess
import sys

import msgspec
import pytest
from msgspec.structs import replace

from baton.config.options import read_settings
from baton.controller.plan.plan import LaunchPlan
from baton.errors import RequestError
from baton.frontend.openai.chat import ChatRequest
from baton.frontend.openai.completions import CompletionRequest
from baton.frontend.parsing import convert
from baton.frontend.tracker import RequestTracker
from baton.models.hub import find_small_files
from baton.protocol.media import FILE_ROWS, File
from baton.protocol.messages import Token
from baton.protocol.sequence import TokenCounts
from baton.protocol.workers import Limits
from baton.server.deployment import Deployment
from baton.text.tokenizer.tokenizer import Tokenizer
from tests.support.simulation import worker_info

VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
BYTES = b"whatever they are, the frontend does not look inside"
URL = "data:image/png;base64," + base64.b64encode(BYTES).decode()
PICTURE = {"type": "image_url", "image_url": {"url": URL}}
PARTS = "{% for p in messages[0].content %}{{ p.text if p.type == 'text' else 'SIGN' }}{% endfor %}"


@pytest.fixture
async def deploy(monkeypatch):
    frontends = []

    async def deploy(model, **options):
        settings = read_settings({"model": model, "engine": "vllm", "workers": 0, **options})
        frontends.append(frontend := Deployment(LaunchPlan(settings), RequestTracker()))
        monkeypatch.setattr(frontend.controller.membership, "send", lambda *_: None)
        await frontend.start()
        await frontend.open_service()
        join(frontend, "first", max_length=1000)
        await frontend.come_up()
        return frontend

    yield deploy
    for frontend in frontends:
        frontend.controller.membership.ready.clear()
        await frontend.close()


@pytest.fixture
def write(tmp_path, smol):
    def write(**fields):
        shutil.copy(smol / "tokenizer.json", tmp_path)
        config = {"vocab_size": 50000, "n_positions": 512} | fields
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return write


def join(frontend, name, role="both", pages=64, max_length=None):
    info = worker_info(name, role, Limits(pages, 64, 8, max_length=max_length))
    info = replace(info, abilities=frozenset(["reserve", "hand_over", "files"]))
    frontend.controller.membership.ready[name] = info
    frontend.dispatcher.joined(info)


async def chat(frontend, *parts, **fields):
    parts = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    request = convert({"messages": [{"role": "user", "content": parts}], **fields}, ChatRequest)
    answer = await frontend.service.start(request)
    frontend.service.release(answer)
    return answer.admitted


async def test_the_context_follows_the_workers(deploy, write):
    frontend = await deploy(write(), chat_template="{{ messages[0].content }}")
    assert frontend.service.model.max_length == 1000
    join(frontend, "encoder", "encode", pages=0, max_length=10)
    join(frontend, "small", pages=8, max_length=1000)
    [[sequence]] = (await chat(frontend, "Hi")).prompts
    assert len(sequence.prompt) + sequence.sampling.max_tokens == 256
    frontend.dispatcher.left("small")
    assert frontend.service.model.max_length == 1000
    assert (await deploy(write(), max_model_len=600)).service.model.max_length == 600


async def test_a_picture_travels_as_its_file_and_a_typed_placeholder_stays_text(deploy):
    admitted = await chat(await deploy(VLM), PICTURE, "<image>", PICTURE)
    [[sequence]], [payload] = admitted.prompts, admitted.payloads.values()
    assert msgspec.msgpack.decode(payload, type=File) == File("image", 49190, BYTES)
    token = Tokenizer(find_small_files(VLM)).token_id("<image>")
    spanned = [sequence.prompt[span.start : span.end] for span in sequence.media]
    assert spanned == [(token,) * FILE_ROWS] * 2
    assert sequence.prompt.count(token) == 2 * FILE_ROWS


@pytest.mark.parametrize("written", ["<filename>", "<reponame>"])
async def test_the_placeholder_is_the_one_that_the_template_writes(deploy, write, smol, written):
    ids = {text: Tokenizer(smol).token_id(text) for text in ("<filename>", "<reponame>")}
    folder = write(image_token_index=ids["<filename>"], boi_token_index=ids["<reponame>"])
    frontend = await deploy(folder, chat_template=PARTS.replace("SIGN", written))
    [[sequence]] = (await chat(frontend, "".join(ids), PICTURE)).prompts
    assert [token for token in sequence.prompt if token in ids.values()] == [
        ids[written]
    ] * FILE_ROWS


async def test_what_only_vllm_s_own_frontend_takes_is_refused_with_advice(deploy, write):
    frontend = await deploy(write(image_token_id=3), chat_template=PARTS)
    for parts, fields in [
        ([PICTURE], {"mm_processor_kwargs": {"size": 1}}),
        ([{"type": "image_embeds", "image_embeds": "AAAA"}], {}),
        ([{"type": "video_url", "video_url": URL}], {}),
    ]:
        with pytest.raises(RequestError, match="--passthrough"):
            await chat(frontend, *parts, **fields)
    with pytest.raises(RequestError, match="32 media items in all"):
        await chat(frontend, *[PICTURE] * 33)
    with pytest.raises(RequestError, match="--encoder-cache-dir"):
        await frontend.controller.scale({"encode": 1})


@pytest.mark.parametrize(
    "fields", [{}, {"image_token_id": 1000}], ids=["none", "an ordinary token"]
)
async def test_a_model_with_no_placeholder_takes_text_alone(deploy, write, fields):
    frontend = await deploy(write(**fields), chat_template="{{ messages[0].content }}")
    assert (await chat(frontend, "Hi")).rendered.text == "Hi"
    with pytest.raises(RequestError, match=r"no image.*--passthrough"):
        await chat(frontend, PICTURE)


@pytest.mark.parametrize("expansion", [800, -2])
async def test_usage_is_as_the_workers_counted(deploy, write, expansion):
    frontend = await deploy(write())
    answer = await frontend.service.start(CompletionRequest(prompt=[1, 2, 3], max_tokens=2))
    [leg] = answer.stream.seqs[0].legs
    unspoken = Token(leg.id, 3, 49999, counts=TokenCounts(cached=1, expansion=expansion))
    word = Token(leg.id, 4, frontend.service.model.tokenizer.token_id("a"), "length")
    frontend.dispatcher.reported("first", [unspoken, word])
    assert [piece.text for piece in (await answer.whole())[0]] == ["", "a"]
    assert (answer.prompt_tokens, answer.cached_tokens) == (3 + expansion, 1)
    counted = frontend.service.metrics.counts()["tokens"]
    assert (counted["prompt"], counted["cached"]) == (3 + expansion, 1)


def test_the_way_in_for_files_loads_no_processor():
    heavy = "{'torch', 'transformers', 'PIL', 'av'}"
    code = (
        f"import sys, baton.server.media, baton.server.frontend; print({heavy} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
