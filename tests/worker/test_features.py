"""Whatever a sequence asks for, its answer does not depend on who computes it."""

import asyncio
import os
import re
import signal

import psutil
import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from baton.errors import RequestError
from baton.protocol.sequence import Grammar, Scope
from baton.protocol.workers import Limits
from baton.text.tokenizer.tokenizer import Tokenizer
from tests.support.rig import answer, pace, running, sequence, until

PATTERN = "([a-z]{1,6} ){40}é[0-9]{30}"


def constrained(pattern=PATTERN):
    grammar = Grammar(LLMatcher.grammar_from_regex(pattern), (2,))
    return sequence(70, 400, grammar=grammar, stop_ids=(2,))


def grammar_processes():
    found = psutil.process_iter(["ppid", "cmdline"], ad_value=())
    children = [process for process in found if process.info["ppid"] == os.getpid()]
    return [
        child for child in children if "baton.text.grammar.main" in (child.info["cmdline"] or ())
    ]


ITEMS = [
    sequence(70, 300, repetition_penalty=1.3, frequency_penalty=0.7, presence_penalty=-0.4),
    sequence(70, 300, min_p=0.2, bias=((7, 9.0),), stop_ids=(7,), min_tokens=200),
    sequence(300, 300, prompt_logprobs=3),
    constrained(),
]


async def test_the_answer_survives_a_prefill_elsewhere_and_a_move(tmp_path):
    async with running(tmp_path) as rig:
        first = await rig.start(rig.build("a", "both"))
        expected = [(await rig.generate(item))[0] for item in ITEMS]
        text = Tokenizer(rig.folder).decode([token[0] for token in expected[-1]])
        assert re.fullmatch(PATTERN, text)
        assert len(expected[1]) > 200

        await rig.start(rig.build("p", "prefill", limits=Limits(256, 13, 8)))
        gate = pace(first)
        streams = [rig.frontend.submit([[item]]) for item in ITEMS]
        seqs = [stream.seqs[0] for stream in streams]
        while any(len(seq.output) < 10 for seq in seqs):
            gate.release()
            await asyncio.sleep(0.02)
        await rig.start(rig.build("b", "both"))
        rig.frontend.drain("a")
        while any(len(seq.legs) < 3 for seq in seqs):
            gate.release()
            await asyncio.sleep(0.005)
        gate.release(100)
        assert [await answer(rig.frontend, stream) for stream in streams] == expected
        for seq in seqs:
            assert [leg.worker.info.id for leg in seq.legs] == ["p", "a", "b"]
            assert [leg.counts.computed_prompt for leg in seq.legs[1:]] == [0, 0]
    await until(lambda: not grammar_processes())


@pytest.mark.parametrize("reduction", ["last", "sum", "weighted_sum", "max"])
async def test_pooling_does_not_depend_on_chunks_or_the_cache(reduction, tmp_path):
    async with running(tmp_path) as rig:
        item = sequence(150, 1, reduction=reduction)
        await rig.start(rig.build("a", "both"))
        expected, _ = await rig.generate(item)
        assert len(expected[0][3]) == 8 * 64
        await rig.start(rig.build("p", "prefill", limits=Limits(256, 13, 8)))
        for hits in (0, 128 if reduction == "last" else 0):
            found, [leg] = await rig.generate(item)
            assert (found, leg.worker.info.id, leg.counts.cached) == (expected, "p", hits)


async def test_choices_that_share_a_prefill_are_those_that_would_not(tmp_path):
    async with running(tmp_path) as rig:
        await rig.start(rig.build("a", "decode"))
        choices = [sequence(75, 400, choice=choice) for choice in range(3)]
        apart = [[token[0] for token in (await rig.generate(item))[0]] for item in choices]
        assert len(set(map(tuple, apart))) == 3
        await rig.start(rig.build("p", "prefill"))
        gate = pace(rig.workers[0])
        stream = rig.frontend.submit(
            [[replace(item, scope=Scope(salt=b"new")) for item in choices]]
        )
        gate.release()
        await until(lambda: len(rig.workers[0].engine._seqs) == 3)
        gate.release(500)
        await until(lambda: all(len(seq.output) == 400 for seq in stream.seqs))
        assert [seq.output for seq in stream.seqs] == apart
        computed = [leg.counts.computed_prompt for seq in stream.seqs for leg in seq.legs]
        assert computed == [75, 0, 1, 1]


@pytest.mark.parametrize("killed", [True, pytest.param(False, marks=pytest.mark.slow)])
async def test_a_grammar_process_that_is_stuck_or_killed_is_replaced(killed, tmp_path):
    async with running(tmp_path) as rig:
        worker = await rig.start(rig.build("a", "both"))
        expected, _ = await rig.generate(constrained())
        gate, stream = pace(worker), rig.frontend.submit([[constrained()]])
        while len(stream.seqs[0].output) < 5:
            gate.release()
            await asyncio.sleep(0.005)
        [process] = grammar_processes()
        process.suspend()
        gate.release(2000)
        plain, _ = await rig.generate(sequence(10, 200))
        assert (len(plain), len(stream.seqs[0].output) < 20) == (200, True)
        if killed:
            os.kill(process.pid, signal.SIGKILL)
        assert await answer(rig.frontend, stream) == expected
        assert not process.is_running()


async def test_a_grammar_that_cannot_be_followed_fails_alone(tmp_path):
    async with running(tmp_path) as rig:
        await rig.start(rig.build("a", "both"))
        broken, sound = (rig.frontend.submit([[constrained(p)]]) for p in ("(", "yes"))
        with pytest.raises(RequestError, match="grammar could not be followed"):
            await broken.next()
        assert (await answer(rig.frontend, sound))[-1][0] == 2
