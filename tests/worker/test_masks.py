"""Large grammars are followed to the end, and one that cannot be fails only its own sequence."""

import asyncio
import json
import random
import string

import pytest

from baton.errors import RequestError
from baton.ipc import Child, python_module
from baton.protocol.masks import MaskReply, MaskRequest
from baton.protocol.sequence import Grammar
from baton.text.grammar.compile import Structure, compile_structure
from baton.text.tokenizer.tokenizer import Tokenizer
from tests.support.rig import answer, running, sequence
from tests.worker.test_features import constrained

OPTIONAL = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(1500)}}
WORDS = "".join(random.Random(0).choices(string.ascii_lowercase + "    ", k=500))
# Neither of these has had a trial. One overflows the stack, and one never finishes its mask.
DEEP = "start: r0\n" + "".join(f'r{n}: "(" r{n + 1} ")"\n' for n in range(60_000)) + 'r60000: "a"'
SLOW = 'start: A\nA: "x" | "y" B\nB: /.*a.{40}/ & /.*b.{41}/ & ~/.*[ab].{40,41}/'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("structure", "text"),
    [
        (Structure(json=OPTIONAL), json.dumps({f"p{n}": "a b" for n in (0, 1, 499, 1499)})),
        (Structure(regex=".*[a-m].{30}"), WORDS + "a" * 31),  # it fills the lexer's cache
    ],
    ids=["optional properties", "many states"],
)
def test_an_admitted_grammar_is_followed_to_its_end(smol, structure, text):
    grammar = Grammar(compile_structure(structure, "p"), (2,))
    child = Child([*python_module("baton.text.grammar.main"), smol], MaskReply)
    request = MaskRequest(0, [], grammar)
    try:
        for token in [*Tokenizer(smol).encode(text, add_special_tokens=False), 2]:
            child.send(request)
            reply, _ = child.receive()
            assert reply.error is None
            assert int.from_bytes(reply.mask, "little") >> token & 1
            request = MaskRequest(0, [token])
    finally:
        child.end()
        child.listen()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "cause"), [(DEEP, "ended 3 processes"), (SLOW, "CPU time")], ids=["deep", "slow"]
)
async def test_a_grammar_that_costs_the_process_fails_alone(source, cause, tmp_path):
    async with running(tmp_path) as rig:
        await rig.start(rig.build("a", "both"))
        faulty = sequence(70, 400, grammar=Grammar(source, (2,)), stop_ids=(2,))
        items = [constrained(), faulty, constrained()]
        before, broken, after = (rig.frontend.submit([[item]]) for item in items)
        with pytest.raises(RequestError, match=cause):
            await answer(rig.frontend, broken)
        answers = await asyncio.gather(answer(rig.frontend, before), answer(rig.frontend, after))
        assert answers == [(await rig.generate(constrained()))[0]] * 2
