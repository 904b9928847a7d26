"""A draft model changes no answer. One that is a copy of the target is always right."""

import json

import pytest
from msgspec.structs import replace

from baton.config.options import read_settings
from baton.controller.plan.drafts import open_draft_model
from baton.engine.speculator import Speculator
from baton.errors import SetupError
from baton.protocol.costs import Costs
from baton.protocol.sequence import Scope
from baton.protocol.workers import Limits
from baton.worker import load
from baton.worker.drafting import drafter, payoff
from tests.support.drafting import Recorder, make_drafting_pay
from tests.support.hybrid_models import write_hybrid
from tests.support.models import write_llama2_tokenizer, write_model
from tests.support.rig import answer, running, sequence
from tests.support.windowed_models import GEMMA, write_windowed

LIMITS = Limits(256, 64, 8, speculate=True)
ITEMS = [
    sequence(70, 50, repetition_penalty=1.3, frequency_penalty=0.7),
    sequence(150, 50, temperature=0, choice=1),
    sequence(3, 50, seed=9, choice=2),
]
WRITERS = {
    "plain": write_model,
    "windowed": lambda folder, **more: write_windowed(folder, GEMMA, **more),
    "recurrent": write_hybrid,
}


async def start_drafting(rig, monkeypatch, draft, **changes):
    changes = {"limits": LIMITS, "draft_folder": str(draft)} | changes
    worker = rig.build(f"drafting{len(rig.workers)}", "both", **changes)
    make_drafting_pay(worker, monkeypatch)
    await rig.start(worker)
    for each in rig.workers[:-1]:
        rig.frontend.drain(each.describe().id)
    return worker, Recorder(worker)


@pytest.mark.parametrize(
    ("kind", "backend", "overlap"),
    [
        ("plain", "native", "1"),
        ("windowed", "native", "0"),
        ("recurrent", "native", "0"),
        ("plain", "torch", "0"),
    ],
)
async def test_a_copy_of_the_target_is_always_right(tmp_path, monkeypatch, kind, backend, overlap):
    monkeypatch.setattr(load, "draft_quantization", lambda _: "none")
    monkeypatch.setenv("BATON_OVERLAP", overlap)
    items = ITEMS[:1] if backend == "torch" else ITEMS
    async with running(tmp_path) as rig:
        rig.folder = WRITERS[kind](tmp_path / kind, tokenizer=tmp_path / "text")
        await rig.start(rig.build("plain", "both", backend=backend))
        expected = [[token for token, *_ in (await rig.generate(item))[0]] for item in items]
        worker, seen = await start_drafting(rig, monkeypatch, rig.folder, backend=backend)
        streams = [rig.frontend.submit([[item]]) for item in items]
        assert [[t for t, *_ in await answer(rig.frontend, s)] for s in streams] == expected
    worker._drafter.audit()
    assert max(len(draft.tokens) for _, draft in seen.drafts) > 3
    for seq, draft in seen.drafts:
        assert draft.tokens == seq.tokens[draft.position :][: len(draft.tokens)]
        assert seq.accepted.total() > 25


async def test_a_poor_model_with_a_short_context_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(drafter, "CONTEXT_TOKENS", 64)
    async with running(tmp_path) as rig:
        await rig.start(rig.build("plain", "both"))
        expected = [(await rig.generate(item))[0] for item in ITEMS]
        poor = write_model(tmp_path / "poor", seed=1, vocab_size=128)
        worker, seen = await start_drafting(rig, monkeypatch, poor)
        assert [(await rig.generate(item))[0] for item in ITEMS] == expected
    worker._drafter.audit()
    assert seen.drafts
    assert max(chunk.position + len(chunk.tokens) for chunk in seen.chunks) <= 64


async def test_it_reads_a_prompt_once_in_each_scope_and_only_if_that_pays(tmp_path, monkeypatch):
    async def tokens_read(item):
        seen.chunks.clear()
        await rig.generate(item)
        return sum(len(chunk.tokens) for chunk in seen.chunks)

    async with running(tmp_path) as rig:
        worker, seen = await start_drafting(rig, monkeypatch, rig.folder)
        item = sequence(300, 12)
        assert await tokens_read(item) > 300
        assert max(len(chunk.tokens) for chunk in seen.chunks) <= LIMITS.step_tokens
        assert await tokens_read(item) < 100
        assert await tokens_read(replace(item, scope=Scope(salt=b"another"))) > 300
        await rig.frontend.clear_caches()
        assert await tokens_read(item) > 300
        worker._drafter.costs = Costs(0.001, 0, 0, 0.1, 0, 0)  # it reads prompts slowly
        assert await tokens_read(replace(item, scope=Scope(salt=b"a third"))) == 0
        worker._drafter.costs = Costs(1, 0, 0, 1e-6, 0, 0)  # it is as slow as the target
        assert await tokens_read(item) == 0
        make_drafting_pay(worker, monkeypatch, row_seconds=1)  # no row is free
        assert await tokens_read(item) == 0


@pytest.mark.parametrize(
    ("later_rows", "each", "grows"),
    [([1.3] * 6, 0.01, True), ([1.3, 1.6, 1.9, 2.2, 2.5, 2.8], 0.01, False), ([1] * 6, 0.2, False)],
    ids=["one costly row", "every row costly", "a slow network"],
)
def test_a_draft_of_two_tokens_grows_if_any_longer_one_pays(later_rows, each, grows):
    speculator = Speculator(LIMITS, Costs(1, 0, 0, 0, 0, 0))
    speculator.row_costs.seconds = lambda rows: [1, 1, 1, *later_rows][rows - 1]
    found = payoff.Payoff(payoff.Step(speculator, 1, 0), [], 0, rate=2.5, saving=0.6)
    reaches = payoff.expected_reaches(0.75, room=6, reach=0.75**2)
    assert found.is_worth([reaches], each, rows=2, spent=2 * each) == grows


def test_the_vocabularies_must_match(tmp_path):
    def open_with(edit=None, **fields):
        folder = write_model(tmp_path / "draft", tokenizer=text, **fields)
        saved = json.loads((text / "tokenizer.json").read_text())
        if edit:
            edit(saved["model"]["vocab"])
        (folder / "tokenizer.json").write_text(json.dumps(saved))
        options = {"model": "m", "draft_model": str(folder), "cache_dir": tmp_path / "cache"}
        open_draft_model(read_settings(options), text, ["native"]).snapshot.close()

    text = write_llama2_tokenizer(tmp_path / "text")
    open_with(vocab_size=1024)
    with pytest.raises(SetupError, match="token 3 is 'other', where the model has '<0x00>'"):
        open_with(lambda vocab: vocab.update(other=vocab.pop("<0x00>")))
    with pytest.raises(SetupError, match=r"--draft-model .* it has \d+ tokens, where the model"):
        open_with(lambda vocab: vocab.pop("▁▁"))
