"""Every family from file to logprobs, on real workers."""

import asyncio

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers import AutoProcessor

from baton.errors import RequestError
from baton.media.limits import Limits as MediaLimits
from baton.media.processor.processor import Processor
from baton.protocol.sequence import Sampling, Scope, Sequence
from baton.protocol.workers import Limits, Placement
from baton.text.template.placeholders import find_spans
from tests.support.media_files import cat, saved, tone, wav
from tests.support.media_models import FAMILIES, model_class, write_media_model
from tests.support.rig import answer, running

LOCAL = {"use_kernels": False, "local_files_only": True}
TEXT = "Look at this: {} and then say what it is, in a few plain words."


@pytest.fixture(autouse=True)
def torch_threads():
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


def prepare(folder, family, text=TEXT):
    """A sequence, its payloads, and transformers' inputs for the same."""
    hears = family == "qwen2_audio"
    kind, data = ("audio", wav(tone(3))) if hears else ("image", saved(cat()))
    ours, theirs = (
        Processor(folder, MediaLimits(), {}),
        AutoProcessor.from_pretrained(folder, **LOCAL),
    )
    item = ours.prepare(kind, data, b"k" * 32, None, {})
    media = (
        {"audio": [tone(3).astype("f4")], "sampling_rate": 16000} if hears else {"images": [cat()]}
    )
    inputs = theirs(text=text.format(ours.placeholders[kind]), return_tensors="pt", **media)
    ids = tuple(theirs.tokenizer(text.format(item.text)).input_ids)
    sampling = Sampling(6, len(theirs.tokenizer), logprobs=0)
    return Sequence(ids, sampling, media=find_spans(ids, [item])), {item.key: item.payload}, inputs


async def start(rig, folder, role, transfer="tcp", step_tokens=64, threads=1):
    limits = Limits(128 * (role != "encode"), step_tokens, 8, embedding_blocks=32)
    changes = {"folder": str(folder), "limits": limits, "placement": Placement(threads)}
    return await rig.start(rig.build(role, role, transfer, **changes))


async def generate(rig, sequence, payloads):
    stream = rig.frontend.submit([[sequence]], payloads)
    return await answer(rig.frontend, stream), [leg.worker.info.id for leg in stream.seqs[0].legs]


def reference(folder, family, inputs, output, vocab, dtype):
    """The logprob of each token of `output`."""
    model = model_class(family).from_pretrained(folder, dtype=dtype, **LOCAL)
    start, forced = inputs["input_ids"].shape[1], output
    result = model.generate(
        **{k: v.to(dtype) if v.is_floating_point() else v for k, v in inputs.items()},
        max_new_tokens=len(forced),
        eos_token_id=None,
        do_sample=False,
        prefix_allowed_tokens_fn=lambda _, ids: [forced[len(ids) - start]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    logprobs = torch.cat(result.logits)[:, :vocab].float().log_softmax(-1)
    return logprobs[range(len(forced)), forced].numpy()


@pytest.mark.parametrize("family", FAMILIES)
async def test_split_or_not_the_answer_is_that_of_transformers(family, tmp_path):
    folder = write_media_model(tmp_path / "model", family)
    sequence, payloads, inputs = prepare(folder, family)
    async with running(tmp_path / "whole") as rig:
        await start(rig, folder, "both")
        whole, legs = await generate(rig, sequence, payloads)
        assert legs == ["both", "both"]
    async with running(tmp_path / "split") as rig:
        await start(rig, folder, "encode", "shm", threads=2)
        await start(rig, folder, "prefill", step_tokens=7)
        await start(rig, folder, "decode")
        assert await generate(rig, sequence, payloads) == (whole, ["encode", "prefill", "decode"])

    output, vocab = [token for token, *_ in whole], sequence.sampling.vocab
    exact = reference(folder, family, inputs, output, vocab, torch.float32)
    ours = np.array([logprobs.chosen for _, logprobs, *_ in whole])
    np.testing.assert_allclose(ours, exact, atol=0.08)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
async def test_a_second_question_about_a_picture_gets_the_cold_answer(family, tmp_path):
    """It resumes from the pages of a window, or from a snapshot of the recurrent state."""
    folder = write_media_model(tmp_path / "model", family)
    first, payloads, _ = prepare(folder, family)
    followed, *_ = prepare(folder, family, TEXT + " And what colour is it?")
    changed, *_ = prepare(folder, family, "Look at this: {} Is it a cat?")
    async with running(tmp_path / "rig") as rig:
        await start(rig, folder, "encode")
        await start(rig, folder, "both", step_tokens=23)
        await generate(rig, first, payloads)
        for number, second in enumerate([followed, changed]):
            stream = rig.frontend.submit([[second]], payloads)
            warm = await answer(rig.frontend, stream)
            if second is followed:
                assert stream.seqs[0].legs[0].counts.cached > second.media[0].start
            cold = replace(second, scope=Scope(salt=bytes([number])))
            assert (await generate(rig, cold, payloads))[0] == warm


async def test_an_item_that_its_tower_cannot_read_fails_alone(tmp_path):
    folder = write_media_model(tmp_path / "model", "llava")
    sequence, payloads, _ = prepare(folder, "llava")
    async with running(tmp_path / "rig") as rig:
        await start(rig, folder, "both")
        with pytest.raises(RequestError, match="could not be encoded"):
            await asyncio.wait_for(generate(rig, sequence, dict.fromkeys(payloads, b"?")), 30)
        tokens, _ = await generate(rig, sequence, payloads)
        assert len(tokens) == 6
