"""/v1/embeddings, against transformers' hidden states."""

import base64
from dataclasses import replace

import msgspec
import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from baton.config.settings import Settings
from baton.controller.plan.plan import LaunchPlan
from baton.frontend.pooling.embeddings import EmbeddingRequest, Embeddings
from baton.frontend.service import Service
from baton.frontend.tracker import RequestTracker
from baton.models.pooling import read_pooling
from baton.protocol.defaults import Pooling
from baton.server.deployment import Deployment
from tests.support.models import write_pooling
from tests.support.tools import PROSE

TEXTS = [PROSE, "Alice"]
POOLINGS = {
    "lasttoken": lambda states: states[-1],
    "cls": lambda states: states[0],
    "mean": lambda states: states.mean(0),
    "weightedmean": lambda states: np.average(states, 0, np.arange(len(states)) + 1),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "max": lambda states: states.max(0),
}


def hidden_states(folder, texts=TEXTS):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModel.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    with torch.no_grad():
        return [model(torch.tensor([tokenizer.encode(t)]))[0][0].numpy() for t in texts]


def assert_close(ours, theirs):
    """Within a few roundings to bf16, which has 8 bits."""
    assert np.linalg.norm(ours - theirs) < 2**-6 * np.linalg.norm(theirs)


def embed(server, input, **fields):
    reply = server.openai.embeddings.create(model="m", input=input, **fields)
    assert {leg["stage"] for leg in server.legs({"id": reply.id})} == {"prefill"}
    assert {leg["worker"] for leg in server.legs({"id": reply.id})} == {server.workers()[0]["id"]}
    return [item.embedding for item in reply.data]


async def embed_in_process(frontend, model, input):
    service, request = (
        Service(model, frontend.dispatcher, RequestTracker()),
        EmbeddingRequest(input=input),
    )
    output = await service.start(request)
    body = b"".join(request.writer(model, output).parts(await output.whole()))
    service.release(output)
    return msgspec.json.decode(body, type=Embeddings)


def test_the_default_is_the_last_token_normalised_in_either_encoding(server, tiny):
    vectors = embed(server, TEXTS, encoding_format="float")
    for vector, states in zip(vectors, hidden_states(tiny), strict=True):
        assert_close(vector, states[-1] / np.linalg.norm(states[-1]))
    texts = embed(server, TEXTS, encoding_format="base64")
    assert [np.frombuffer(base64.b64decode(text), "<f4").tolist() for text in texts] == vectors
    assert embed(server, server.call("/tokenize", {"prompt": PROSE})["tokens"]) == vectors[:1]


def test_fewer_dimensions_are_normalised_again(server):
    [full], [short] = embed(server, "Hi"), embed(server, "Hi", dimensions=8)
    np.testing.assert_allclose(short, full[:8] / np.linalg.norm(full[:8]), rtol=1e-5)
    assert (
        server.refusal("/v1/embeddings", {"input": "Hi", "dimensions": 65})["param"] == "dimensions"
    )


def test_a_folders_mean_covers_tokens_that_are_cached(llama_server, llama):
    vectors = embed(llama_server, TEXTS)
    assert embed(llama_server, TEXTS) == vectors
    for vector, states in zip(vectors, hidden_states(llama), strict=True):
        assert_close(vector, states.mean(0))


async def test_each_mode_that_a_folder_can_name(llama, tmp_path):
    """The mode is the frontend's to know, so one pair of workers serves them all."""
    expected, settings = (
        hidden_states(llama),
        Settings(str(llama), prefill=1, decode=1, split="always"),
    )
    frontend = Deployment(LaunchPlan(settings), RequestTracker())
    try:
        await frontend.start()
        await frontend.open_service()
        served = frontend.service.model
        await frontend.come_up()
        for mode, pool in POOLINGS.items():
            model = replace(served, pooling=read_pooling(write_pooling(tmp_path, mode)))
            reply = await embed_in_process(frontend, model, TEXTS)
            assert reply.usage.prompt_tokens == sum(map(len, expected))
            for item, states in zip(reply.data, expected, strict=True):
                assert_close(item.embedding, pool(states))

        # "Alice" is the folder's default prompt, so this pools the token after it.
        prompts = {"prompts": {"query": "Alice"}, "default_prompt": "query"}
        pooling = Pooling("first", False, **prompts, include_prompt=False, dimensions=16)
        reply = await embed_in_process(frontend, replace(served, pooling=pooling), " was here")
        [states] = hidden_states(llama, ["Alice was here"])
        assert reply.usage.prompt_tokens == len(states)
        assert_close(reply.data[0].embedding, states[len(expected[1]), :16])
    finally:
        await frontend.close()
