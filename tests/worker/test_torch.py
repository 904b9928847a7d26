"""Workers on the torch back end, among themselves and beside native ones."""

import asyncio
import re
import threading

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from baton.errors import SetupError
from baton.media.tower.tower import Tower
from baton.protocol.sequence import Scope
from baton.protocol.workers import Limits
from baton.text.tokenizer.tokenizer import Tokenizer
from baton.transfer import staging
from tests.support.media_models import FAMILIES, write_media_model
from tests.support.rig import answer, pace, running, sequence, until
from tests.support.simulation import TEST
from tests.worker.test_features import constrained
from tests.worker.test_media import LOCAL, generate, prepare, reference, torch_threads  # noqa: F401

PAIRS = [("torch", "torch"), ("torch", "native"), ("native", "torch")]
TOLERANCE = 0.1


@pytest.fixture(autouse=True)
def small_slots(monkeypatch):
    """One page each, so that a prompt has more pages than all the slots together."""
    monkeypatch.setattr(staging, "_SLOT_BYTES", 1)


async def start(rig, name, role, backend="torch", transfer="tcp", **changes):
    for frontend in rig.frontends:
        frontend.membership.allows_mixed = True
    worker = rig.build(name, role, transfer, backend=backend, **changes)
    if worker.backend and backend == "torch":
        pool(worker).view(torch.uint8).fill_(255)  # NaN, as memory that was never written may be
    return await rig.start(worker)


def pool(worker):
    return worker.backend._runner.kv_cache.memory


def exact_logprobs(rig, ids):
    """Of each token but the first."""
    model = AutoModelForCausalLM.from_pretrained(rig.folder, dtype=torch.float32, **LOCAL)
    with torch.inference_mode():
        logits = model(torch.tensor([ids])).logits[0, :, :1000]
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].numpy()


def check(rig, item, tokens):
    expected = exact_logprobs(rig, [*item.prompt, *(token for token, *_ in tokens)])
    found = [token[1].chosen for token in tokens]
    np.testing.assert_allclose(found, expected[-len(tokens) :], atol=TOLERANCE)


async def hand_off(folder, holder, taker, transfer, **changes):
    async with running(folder / "rig") as rig:
        await start(rig, "p", "prefill", holder, transfer, limits=Limits(256, 256, 8), **changes)
        await start(rig, "d", "decode", taker, transfer, **changes)
        for length in (333, 10):
            tokens, (_, leg) = await rig.generate(item := sequence(length, 5))
            assert (leg.counts.fetched, leg.counts.computed_prompt) == (length, 0)
            check(rig, item, tokens)


@pytest.mark.parametrize("transfer", ["shm", pytest.param("tcp", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("holder", "taker"), PAIRS)
async def test_a_prefill_is_handed_off_whole(holder, taker, transfer, tmp_path):
    await hand_off(tmp_path, holder, taker, transfer)


@pytest.mark.parametrize(("holder", "taker"), PAIRS[1:])
async def test_int8_pages_are_handed_off_between_the_back_ends(holder, taker, tmp_path):
    await hand_off(tmp_path, holder, taker, "shm", kv_type="int8")


@pytest.mark.slow
@pytest.mark.parametrize(("holder", "taker"), PAIRS)
async def test_a_sequence_changes_hands_while_it_decodes(holder, taker, tmp_path):
    async with running(tmp_path / "rig") as rig:
        gate = pace(await start(rig, "a", "both", holder, "shm"))
        stream = rig.frontend.submit([[item := sequence(70, 120)]])
        [seq] = stream.seqs
        await start(rig, "b", "both", taker, "shm")
        gate.release(20)
        await until(lambda: len(seq.output) == 19)
        assert rig.frontend.move(seq, "b", TEST)
        while len(seq.legs) < 2:
            gate.release()
            await asyncio.sleep(0.02)
        gate.release(10)
        check(rig, item, await answer(rig.frontend, stream))
        first, second = seq.legs
        assert (second.counts.fetched, second.counts.computed_prompt) == (70 + first.tokens - 1, 0)


async def test_an_abandoned_pull_keeps_its_pages_until_it_has_stopped_writing(tmp_path):
    async with running(tmp_path) as rig:
        await start(rig, "p", "prefill")
        taker = await start(rig, "d", "decode")
        absorb, written, woken = taker.backend.write_pages, [], threading.Event()

        def slowly(pages, data):
            written.extend(pages)
            woken.wait(30)
            absorb(pages, data)

        taker.backend.write_pages = slowly
        stream = rig.frontend.submit([[sequence(200, 5)]])
        await until(lambda: written)
        rig.frontend.abort(stream)
        await until(lambda: not taker.engine._seqs)
        assert taker.engine.load().pages.pinned == 7
        woken.set()
        await until(lambda: not taker.engine.load().pages.pinned)
        assert (pool(taker) != -1).flatten(1).any(1).sum() == len(written) == 1


@pytest.mark.parametrize(("loser", "call"), [(0, "read_pages"), (1, "write_pages")])
async def test_a_rank_that_is_lost_in_a_copy_ends_its_worker(loser, call, tmp_path):
    def lost(*_):
        raise SetupError("a rank of its slice was lost")

    async with running(tmp_path) as rig:
        await start(rig, "p", "prefill")
        await start(rig, "d", "decode")
        setattr(rig.workers.pop(loser).backend, call, lost)
        stream = rig.frontend.submit([[sequence(100, 5)]])
        with pytest.raises(SetupError, match="rank"):
            await asyncio.wait_for(rig.runs.pop(loser), 30)
        rig.frontend.abort(stream)


async def test_pooling_scores_choices_and_grammars(tmp_path):
    pooled, scored = sequence(150, 1, reduction="sum"), sequence(150, 1, prompt_logprobs=1)
    async with running(tmp_path / "native") as rig:
        await start(rig, "a", "both", "native")
        [(*_, expected)], _ = await rig.generate(pooled)
    async with running(tmp_path / "rig") as rig:
        await start(rig, "p", "prefill")
        await start(rig, "d", "decode")
        [(*_, found)], _ = await rig.generate(pooled)
        np.testing.assert_allclose(np.frombuffer(found), np.frombuffer(expected), atol=0.01 * 150)
        [(_, _, scores, _)], _ = await rig.generate(scored)
        found, expected = [score.chosen for score in scores], exact_logprobs(rig, scored.prompt)
        np.testing.assert_allclose(found, expected, atol=TOLERANCE)

        choices = [replace(sequence(75, 12, choice=n), scope=Scope(salt=b"new")) for n in range(3)]
        stream, answers = rig.frontend.submit([choices]), [[], [], []]
        while any(len(tokens) < 12 for tokens in answers):
            for choice, token in await stream.next():
                answers[choice].append((token.id, token.logprobs))
        assert len({tuple(seq.output) for seq in stream.seqs}) == 3
        for item, tokens in zip(choices, answers, strict=True):
            check(rig, item, tokens)

        tokens, _ = await rig.generate(constrained(pattern := "[a-z]{5} é[0-9]{3}"))
        assert re.fullmatch(pattern, Tokenizer(rig.folder).decode([token[0] for token in tokens]))


def families(*quick):
    return [pytest.param(f, marks=[] if f in quick else pytest.mark.slow) for f in FAMILIES]


@pytest.mark.parametrize("family", families("qwen3_vl"))
async def test_media_gives_the_answer_of_transformers(family, tmp_path):
    folder = write_media_model(tmp_path / "model", family)
    item, payloads, inputs = prepare(folder, family)
    roles = ["encode", "prefill", "decode"]
    async with running(tmp_path / "rig") as rig:
        for role in roles:
            limits = Limits(64 * (role != "encode"), 23, 8, embedding_blocks=32)
            changes = {"backend": "torch", "folder": str(folder), "limits": limits}
            await rig.start(rig.build(role, role, **changes))
        tokens, legs = await generate(rig, item, payloads)
    output = [token for token, *_ in tokens]
    exact = reference(folder, family, inputs, output, item.sampling.vocab, torch.float32)
    np.testing.assert_allclose([token[1].chosen for token in tokens], exact, atol=0.08)
    assert legs == roles


@pytest.mark.parametrize("family", families("qwen3_vl"))
def test_a_tower_that_is_set_up_for_a_gpu_gives_nearly_the_same_rows(family, tmp_path):
    [payload] = prepare(folder := write_media_model(tmp_path, family), family)[1].values()
    exact, rough = (
        Tower(folder, device).tiles(payload)[0].encode() for device in (None, torch.device("cpu"))
    )
    assert rough.dtype == np.float32
    assert 0 < np.linalg.norm(rough - exact) < 0.05 * np.linalg.norm(exact)
