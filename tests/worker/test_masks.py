"""Large grammars are followed to the end, and one that cannot be fails only its own sequence."""

import asyncio
import json
import random
import string

import pytest
from llguidance import LLMatcher

from baton.engine.speculation.drafts import Draft
from baton.engine.speculation.matching import TextMatch
from baton.engine.speculation.row_costs import RowCosts
from baton.errors import RequestError
from baton.ipc import Child, python_module
from baton.protocol.masks import MaskReply, MaskRequest
from baton.protocol.sequence import Grammar
from baton.protocol.workers import Limits
from baton.text.grammar.compile import Structure, compile_structure
from baton.text.grammar.lookahead import Lookahead, allows
from baton.text.grammar.vocabulary import grammar_tokenizer, writable
from baton.text.tokenizer.tokenizer import Tokenizer
from baton.worker import steps
from tests.support.rig import answer, running, sequence
from tests.worker.test_features import constrained

OPTIONAL = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(1500)}}
WORDS = "".join(random.Random(0).choices(string.ascii_lowercase + "    ", k=500))
# Neither of these has had a trial. One overflows the stack, and one never finishes its mask.
DEEP = "start: r0\n" + "".join(f'r{n}: "(" r{n + 1} ")"\n' for n in range(60_000)) + 'r60000: "a"'
SLOW = 'start: A\nA: "x" | "y" B\nB: /.*a.{40}/ & /.*b.{41}/ & ~/.*[ab].{40,41}/'
SPECULATING = Limits(256, 64, 8, speculate=True)
KINDS = [{"type": "boolean"}, {"type": "string", "maxLength": 6}, {"enum": [1, 20, "many"]}]
FIELDS = {f"field_{name}": KINDS[n % 3] for n, name in enumerate("abcdefghi")}
FIXED_KEYS = LLMatcher.grammar_from_json_schema(
    {"properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
    | {"type": "object", "x-guidance": {"whitespace_pattern": " "}}
)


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


def test_looking_ahead_gives_the_masks_of_a_matcher_that_never_does(smol):
    tokenizer, chance = Tokenizer(smol), random.Random(0)
    words = grammar_tokenizer(tokenizer, (2,))

    def mask_of(matcher):
        return writable(matcher.compute_bitmask(), words, tokenizer.vocab)

    def plain_masks(start):
        """Goes on at random after `start`. Gives the tokens, and the mask before each."""
        matcher, tokens, masks = LLMatcher(words, FIXED_KEYS), [], []
        while tokens[-1:] != [2]:
            masks.append(mask_of(matcher))
            if len(tokens) < len(start):
                tokens.append(start[len(tokens)])
            else:
                bits = int.from_bytes(masks[-1], "little")
                tokens.append((bits % (2 << chance.randrange(49152)) or bits).bit_length() - 1)
            matcher.consume_tokens(tokens[-1:])
        return tokens, masks

    (tokens, masks), matcher = plain_masks([]), LLMatcher(words, FIXED_KEYS)
    for at in range(0, len(tokens) - 4, 7):
        assert mask_of(matcher) == masks[at]
        ahead = Lookahead(matcher, masks[at], words, tokenizer.vocab)
        forbidden = next(token for token in range(3, 9999) if not allows(masks[at], token))
        assert [ahead.mask_after([token]) for token in (forbidden, 1 << 30)] == [None, None]
        for path, expected in (plain_masks(tokens[: at + 1]), (tokens, masks)):
            for end in range(at + 1, min(at + 5, len(path))):
                assert ahead.mask_after(path[at:end]) == expected[end]
        for token in tokens[at : at + 7]:
            matcher.consume_tokens([token])


@pytest.fixture
def free_rows(monkeypatch):
    """Drafts cost nothing, and are always waited for."""
    monkeypatch.setattr(RowCosts, "seconds", lambda *_: 1.0)
    monkeypatch.setattr(steps, "_GUESS_SHARE", 1e4)
    monkeypatch.setattr(steps, "_MASK_SECONDS", 1)


def draft_always(monkeypatch, tokens_after):
    def draft(_, tokens):
        guess = tokens_after(len(tokens) - 70)
        return Draft("text", len(tokens), guess, [1.0] * len(guess))

    monkeypatch.setattr(TextMatch, "draft", draft)


async def test_drafts_under_a_grammar_change_no_token(tmp_path, monkeypatch, free_rows):
    grammar, chance = Grammar(FIXED_KEYS, (2,)), random.Random(0)
    item = sequence(70, 400, grammar=grammar, stop_ids=(2,), frequency_penalty=0.2)
    async with running(tmp_path) as rig:
        await rig.start(rig.build("a", "both"))
        expected, [leg] = await rig.generate(item)
        assert not leg.counts.drafted
        await rig.start(rig.build("b", "both", limits=SPECULATING))
        rig.frontend.drain("a")
        right = [token[0] for token in expected]
        for tokens_after in (
            lambda _: [],  # which leaves the grammar's own
            lambda n: right[n : n + 6],
            lambda n: [
                t if chance.random() < 0.8 else chance.randrange(999) for t in right[n:][:6]
            ],
        ):
            draft_always(monkeypatch, tokens_after)
            found, [leg] = await rig.generate(item)
            assert found == expected
            assert leg.counts.accepted > len(expected) / 4


async def test_a_process_that_ends_over_drafts_costs_no_sequence(tmp_path, monkeypatch, free_rows):
    async with running(tmp_path) as rig:
        masks = (await rig.start(rig.build("a", "both", limits=SPECULATING)))._masks
        item = constrained("[a-z]{60}")
        expected, _ = await rig.generate(item)
        draft_always(monkeypatch, lambda n: [token[0] for token in expected[n : n + 3]])
        ask, suspects, killed = masks._request_draft_masks, [], set()

        def ask_and_kill(state):
            suspects.extend(masks._suspects)
            if state.drafts:
                killed.add(masks._process)
                masks._process.kill()
            ask(state)

        masks._request_draft_masks = ask_and_kill
        asked, ask_for_drafts = [], masks.ask_for_drafts
        masks.ask_for_drafts = lambda *step: (asked.append(step), ask_for_drafts(*step))
        found, [leg] = await rig.generate(item)
        assert found == expected
        assert (len(asked), leg.counts.drafted) == (1, 0)  # its later steps got no rows for drafts
        assert (len(killed), suspects, masks._owed, masks._retries) == (1, [], {}, set())
