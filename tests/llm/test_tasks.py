"""Scores, classes and adapters, from Python and in a batch."""

import json
import math

import pytest

from baton import LLM, AsyncLLM, LoRARequest, PoolingParams, RequestError, SamplingParams
from baton.config.options import read_settings
from baton.errors import SetupError
from baton.llm.batch.run import run_batch
from tests.support.adapters import write_adapter
from tests.support.encoder_models import write_encoder

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
THREAD = {"launcher": "thread", "workers": 1}


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("reranker"), labels=1)


def test_a_reranker_scores_and_classifies(reranker):
    with LLM(reranker, **THREAD) as llm:
        one, two = llm.score("a", ["b", "c d"])
        assert llm.score(["a", "a"], ["c d", "b"])[1].outputs == one.outputs != two.outputs
        raw = PoolingParams(use_activation=False)
        cutting = {"truncate_prompt_tokens": 5}
        [cut] = llm.score("a", "b c", pooling_params=raw, tokenization_kwargs=cutting)
        assert cut.prompt_token_ids == one.prompt_token_ids
        assert one.outputs.score == pytest.approx(1 / (1 + math.exp(-cut.outputs.score)))
        assert [each.outputs.num_classes for each in llm.classify(["a", ""])] == [1, 1]
        with pytest.raises(RequestError, match="2 queries and 3 documents"):
            llm.score(["a", "b"], ["c", "d", "e"])
        with pytest.raises(RequestError, match="is a reranker"):
            llm.embed("a")


async def test_an_adapter_is_read_once_for_each_id_or_again_on_request(tiny, tmp_path):
    async def answer(lora):
        [*_, output] = [each async for each in llm.generate("Alice", GREEDY, lora_request=lora)]
        return tuple(output.outputs[0].token_ids), output.system_fingerprint

    async with AsyncLLM(tiny, **THREAD) as llm:
        first = LoRARequest("policy", 1, write_adapter(tmp_path, tiny))
        base, old = await answer(None), await answer(first)
        write_adapter(tmp_path, tiny, seed=1)
        new = await answer(LoRARequest("policy", 2, tmp_path))
        assert [len(set(column)) for column in zip(base, old, new, strict=True)] == [3, 3]
        assert await answer(first) == old
        assert await answer(LoRARequest("policy", 1, tmp_path, load_inplace=True)) == new

        plain, adapted = await llm.embed(["a", "a"], lora_request=[None, first])
        assert (await llm.embed("a"))[0].outputs == plain.outputs != adapted.outputs
        with pytest.raises(RequestError, match="missing"):
            await answer(LoRARequest("other", 3, tmp_path / "missing"))


def test_a_batch_has_several_models_and_resumes_only_with_the_same(tiny, reranker, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    bodies = {
        "/v1/rerank": {"query": "a", "documents": ["b", "c"]},
        "/score": {"queries": "a", "documents": ["b", "c"]},
        "/v1/completions": {"model": "tuned", "prompt": "a", "max_tokens": 1},
    }
    lines = [{"custom_id": url, "url": url, "body": body} for url, body in bodies.items()]
    source.write_text("\n".join(map(json.dumps, lines)))
    options = {"model": tiny, "lora_modules": [f"tuned={write_adapter(tmp_path / 'a', tiny)}"]}
    run_batch(settings := read_settings(options | THREAD, [{"model": reranker}]), source, target)
    results = [json.loads(line)["response"]["body"] for line in target.read_text().splitlines()]
    ranked, scored, completed = results
    by_index = {each["index"]: each["relevance_score"] for each in ranked["results"]}
    assert by_index == {each["index"]: each["score"] for each in scored["data"]}
    assert completed["model"] == "tuned"

    run_batch(settings, source, target)
    with pytest.raises(SetupError, match="model"):
        run_batch(read_settings(options | THREAD), source, target)
    write_adapter(tmp_path / "a", tiny, seed=1)
    with pytest.raises(SetupError, match="model"):
        run_batch(settings, source, target)
