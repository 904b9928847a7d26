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
from baton.controller.plan.plan import Blueprint
from baton.errors import RequestError
from baton.frontend.openai.chat import Chat
from baton.frontend.openai.completions import Completion
from baton.frontend.parsing import convert
from baton.models.hub import find_small_files
from baton.protocol.media import FILE_ROWS, File
from baton.protocol.messages import Token
from baton.protocol.sequence import Tally
from baton.protocol.workers import Limits
from baton.server.frontend import Deployment
from baton.text.tokenizer.tokenizer import Tokenizer
from tests.support.simulation import worker_info

VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
BYTES = b"whatever they are, the frontend does not look inside"
URL = "data:image/png;base64," + base64.b64encode(BYTES).decode()
PICTURE = {"type": "image_url", "image_url": {"url": URL}}
PARTS = "{% for p in messages[0].content %}{{ p.text if p.type == 'text' else 'SIGN' }}{% endfor %}"


@pytest.fixture
async def deploy(monkeypatch):
    deployments = []

    async def deploy(model, **options):
        settings = read_settings({"model": model, "engine": "vllm", "workers": 0, **options})
        deployments.append(deployment := Deployment(Blueprint(settings)))
        monkeypatch.setattr(deployment.crew.members, "send", lambda *_: None)
        await deployment.start()
        deployment.open_service()
        join(deployment, "first", max_length=1000)
        await deployment.come_up()
        return deployment

    yield deploy
    for deployment in deployments:
        deployment.crew.members.ready.clear()
        await deployment.close()


@pytest.fixture
def write(tmp_path, smol):
    def write(**fields):
        shutil.copy(smol / "tokenizer.json", tmp_path)
        config = {"vocab_size": 50000, "n_positions": 512} | fields
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return write


def join(deployment, name, role="both", pages=64, max_length=None):
    info = worker_info(name, role, Limits(pages, 64, 8, max_length=max_length))
    info = replace(info, abilities=frozenset(["reserve", "hand_over", "files"]))
    deployment.crew.members.ready[name] = info
    deployment.dispatcher.joined(info)


async def chat(deployment, *parts, **fields):
    parts = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    request = convert({"messages": [{"role": "user", "content": parts}], **fields}, Chat)
    answer = await deployment.service.start(request)
    deployment.service.release(answer)
    return answer.job


async def test_the_context_follows_the_workers(deploy, write):
    deployment = await deploy(write(), chat_template="{{ messages[0].content }}")
    assert deployment.service.model.max_length == 1000
    join(deployment, "encoder", "encode", pages=0, max_length=10)
    join(deployment, "small", pages=8, max_length=1000)
    [[sequence]] = (await chat(deployment, "Hi")).prompts
    assert len(sequence.prompt) + sequence.sampling.max_tokens == 256
    deployment.dispatcher.left("small")
    assert deployment.service.model.max_length == 1000
    assert (await deploy(write(), max_model_len=600)).service.model.max_length == 600


async def test_a_picture_travels_as_its_file_and_a_typed_placeholder_stays_text(deploy):
    job = await chat(await deploy(VLM), PICTURE, "<image>", PICTURE)
    [[sequence]], [payload] = job.prompts, job.payloads.values()
    assert msgspec.msgpack.decode(payload, type=File) == File("image", 49190, BYTES)
    token = Tokenizer(find_small_files(VLM)).token_id("<image>")
    spanned = [sequence.prompt[span.start : span.end] for span in sequence.media]
    assert spanned == [(token,) * FILE_ROWS] * 2
    assert sequence.prompt.count(token) == 2 * FILE_ROWS


@pytest.mark.parametrize("written", ["<filename>", "<reponame>"])
async def test_the_placeholder_is_the_one_that_the_template_writes(deploy, write, smol, written):
    ids = {text: Tokenizer(smol).token_id(text) for text in ("<filename>", "<reponame>")}
    folder = write(image_token_index=ids["<filename>"], boi_token_index=ids["<reponame>"])
    deployment = await deploy(folder, chat_template=PARTS.replace("SIGN", written))
    [[sequence]] = (await chat(deployment, "".join(ids), PICTURE)).prompts
    assert [token for token in sequence.prompt if token in ids.values()] == [
        ids[written]
    ] * FILE_ROWS


async def test_what_only_vllm_s_own_frontend_takes_is_refused_with_advice(deploy, write):
    deployment = await deploy(write(image_token_id=3), chat_template=PARTS)
    for parts, fields in [
        ([PICTURE], {"mm_processor_kwargs": {"size": 1}}),
        ([{"type": "image_embeds", "image_embeds": "AAAA"}], {}),
        ([{"type": "video_url", "video_url": URL}], {}),
    ]:
        with pytest.raises(RequestError, match="--passthrough"):
            await chat(deployment, *parts, **fields)
    with pytest.raises(RequestError, match="32 media items in all"):
        await chat(deployment, *[PICTURE] * 33)
    with pytest.raises(RequestError, match="--encoder-cache-dir"):
        await deployment.scale({"encode": 1})


@pytest.mark.parametrize(
    "fields", [{}, {"image_token_id": 1000}], ids=["none", "an ordinary token"]
)
async def test_a_model_with_no_placeholder_takes_text_alone(deploy, write, fields):
    deployment = await deploy(write(**fields), chat_template="{{ messages[0].content }}")
    assert (await chat(deployment, "Hi")).script.text == "Hi"
    with pytest.raises(RequestError, match=r"no image.*--passthrough"):
        await chat(deployment, PICTURE)


@pytest.mark.parametrize("expansion", [800, -2])
async def test_usage_is_as_the_workers_counted(deploy, write, expansion):
    deployment = await deploy(write())
    answer = await deployment.service.start(Completion(prompt=[1, 2, 3], max_tokens=2))
    [leg] = answer.stream.relays[0].legs
    unspoken = Token(leg.id, 3, 49999, tally=Tally(cached=1, expansion=expansion))
    word = Token(leg.id, 4, deployment.service.model.tokenizer.token_id("a"), "length")
    deployment.dispatcher.reported("first", [unspoken, word])
    assert [piece.text for piece in (await answer.whole())[0]] == ["", "a"]
    assert (answer.prompt_tokens, answer.cached_tokens) == (3 + expansion, 1)
    counted = deployment.service.metrics.totals().counts["tokens"]
    assert (counted["prompt"], counted["cached"]) == (3 + expansion, 1)


def test_the_way_in_for_files_loads_no_processor():
    heavy = "{'torch', 'transformers', 'PIL', 'av'}"
    code = (
        f"import sys, baton.server.media, baton.server.frontend; print({heavy} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
