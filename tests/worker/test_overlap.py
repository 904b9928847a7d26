"""A worker whose steps overlap gives the answers of one whose steps do not."""

from llguidance import LLMatcher

from baton.protocol.sequence import Grammar
from baton.protocol.workers import Limits
from tests.support.rig import answer, running, sequence

_GRAMMAR = Grammar(LLMatcher.grammar_from_regex("([a-z]{1,6} ){8}é[0-9]{30}"), (2,))
ITEMS = [
    sequence(70, 60, repetition_penalty=1.3, frequency_penalty=0.7, presence_penalty=-0.4),
    sequence(70, 60, bias=((7, 9.0),), stop_ids=(7,), min_tokens=25),
    sequence(100, 20, prompt_logprobs=3),
    sequence(70, 200, grammar=_GRAMMAR, stop_ids=(2,)),
    *(sequence(90, 1, reduction=reduction) for reduction in ("last", "weighted_sum", "max")),
]


async def test_every_kind_of_sequence_alone_and_together(tmp_path, monkeypatch):
    async with running(tmp_path) as rig:
        plain = await rig.start(rig.build("plain", "both"))
        expected = [(await rig.generate(item))[0] for item in ITEMS]
        assert expected[1][-1][0] == 7
        monkeypatch.setenv("BATON_OVERLAP", "1")
        worker = await rig.start(rig.build("overlapped", "both", limits=Limits(16, 13, 8)))
        rig.frontend.drain(plain.describe().id)
        batches, submit = [], worker.backend.submit
        worker.backend.submit = lambda batch: batches.append(batch) or submit(batch)

        assert [(await rig.generate(item))[0] for item in ITEMS] == expected
        streams = [rig.frontend.submit([[item]]) for item in ITEMS]
        assert [await answer(rig.frontend, stream) for stream in streams] == expected

        ahead = [c.sample.sampling for b in batches for c in b.chunks if c.tokens[0] < 0]
        assert set(ahead) == {item.sampling for item in ITEMS[:4]}
