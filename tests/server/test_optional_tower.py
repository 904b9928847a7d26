"""Gemma 3 and Qwen3.5 serve text with or without their towers, and load one only when asked."""

import shutil
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch

from baton import extras
from baton.config.options import read_settings
from baton.controller.plan.plan import LaunchPlan
from baton.errors import RequestError, SetupError
from baton.frontend.context import RequestContext
from baton.frontend.openai.chat import ChatRequest
from baton.frontend.parsing import convert
from baton.frontend.tracker import RequestTracker
from baton.server.deployment import Deployment
from baton.server.model import read_model
from baton.text.conversation import Conversation, Turn
from tests.server.test_media_faults import CHAT, body, said
from tests.support.media_models import write_media_model
from tests.support.server import Server
from tests.support.windowed_models import GEMMA, convert_to_gguf, write_windowed


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return write_media_model(tmp_path_factory.mktemp("gemma"), "gemma3")


@pytest.fixture
def without_torch(monkeypatch):
    monkeypatch.setattr(extras, "_is_installed", lambda module: module != "torch")


def plan_for(model, **options):
    return LaunchPlan(read_settings({"model": str(model), "kv_tokens": 1024, **options}))


async def refusal(plan):
    assert plan.limits.embedding_blocks == 0
    deployment = Deployment(plan, RequestTracker())
    await deployment.open_service()
    with pytest.raises(RequestError, match="takes only text, and no image") as refused:
        await deployment.service.read_media(convert(body(), ChatRequest), RequestContext())
    await deployment.close()
    return str(refused.value)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
async def test_without_the_extra_a_picture_is_told_what_to_install(family, tmp_path, request):
    folder = write_media_model(tmp_path, family)
    usual = plan_for(folder).engine.fingerprint
    request.getfixturevalue("without_torch")
    plan = plan_for(folder)
    assert plan.engine.fingerprint == usual  # so hosts with and without the extra serve together
    assert not list(plan.folder.glob("*.safetensors"))  # the tower was not copied
    assert (await refusal(plan)).endswith("multimodal extra: run `pip install torch`")
    with pytest.raises(SetupError, match="multimodal extra"):
        plan_for(folder, encode=1)


async def test_the_tower_can_be_turned_off(gemma):
    assert "--language-model-only" in await refusal(plan_for(gemma, language_model_only=True))
    with pytest.raises(SetupError, match="--encode cannot be used: --language-model-only"):
        plan_for(gemma, language_model_only=True, encode=1)


@pytest.mark.parametrize("fault", ["missing", "quantized", "preprocessor_config.json"])
async def test_a_folder_whose_tower_cannot_run_serves_text(fault, gemma, tmp_path):
    folder = shutil.copytree(gemma, tmp_path / "model")
    tensors = safetensors.torch.load_file(gemma / "model.safetensors")
    if fault == "missing":
        tensors = {n: t for n, t in tensors.items() if n.startswith("language_model")}
    elif fault == "quantized":
        tensors["vision_tower.qweight"] = torch.zeros(4, dtype=torch.int32)
    else:
        (folder / "processor_config.json").unlink()
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    assert fault in await refusal(plan_for(folder))


async def test_a_gguf_says_that_it_has_no_tower(tmp_path):
    file = convert_to_gguf(write_windowed(tmp_path / "plain", GEMMA), tmp_path / "model.gguf")
    assert "a GGUF has no tower" in await refusal(plan_for(file))


def test_a_message_without_media_reaches_the_template_whole(gemma):
    turns = [Turn("system", ["First.", "Second."]), Turn("user", "Hello")]
    prompt = read_model(plan_for(gemma)).chat_format.prepare(Conversation(turns=turns))
    assert "First.\nSecond." in prompt.text


@pytest.mark.slow
def test_torch_is_loaded_by_the_first_picture(gemma):
    def with_torch():
        frontend = psutil.Process(server.process.pid)
        every = [frontend, *frontend.children(recursive=True)]
        return sum("libtorch" in Path(f"/proc/{each.pid}/maps").read_text() for each in every)

    text = body() | {"messages": [{"role": "user", "content": "Is <start_of_image> a token?"}]}
    with Server(gemma, "--max-model-len", 1024) as server:
        before = said(server.call(CHAT, text))
        assert with_torch() == 0
        assert len(said(server.call(CHAT, body()))) == 30
        assert with_torch() == 2  # the media processor and the worker
        assert said(server.call(CHAT, text)) == before
