import functools
import json

import jsonschema
import pytest
from llguidance import LLMatcher

from baton.errors import RequestError
from baton.text.grammar.compile import MAX_BYTES, Structure, compile_structure
from baton.text.grammar.vocabulary import writable

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "pet": {"$ref": "#/$defs/pet"}},
    "required": ["name", "pet"],
    "$defs": {"pet": {"enum": ["cat", 7, None]}},
}
CHAIN = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(3000)} | {"3000": {}}


def test_any_walk_gives_an_instance_of_the_schema(family):
    structure = Structure(json=json.dumps(PERSON), disable_additional_properties=True)
    grammar = compile_structure(structure, "p")
    for seed in range(20):
        answer = json.loads(family("smol").wander(grammar, seed))
        jsonschema.validate(answer, PERSON | {"additionalProperties": False})


@pytest.mark.parametrize(
    ("structure", "good", "bad"),
    [
        (
            Structure(json_object=True),
            ['{"a": 1}', json.dumps({"a": [{}]}, indent=4)],
            ["[]", " {}", "{} ", "{  }", "{\n\n}", "{\n" + " " * 33 + "}"],
        ),
        (Structure(json_object=True, disable_any_whitespace=True), ['{"a":1}'], ['{"a": 1}']),
        (Structure(json_object=True, whitespace_pattern="\t"), ["{\t}"], ["{ }"]),
        (Structure(regex=r"\d+/\d|x\n"), ["12/3", "x\n"], ["12/", "x"]),
        (Structure(choice=["a", "a b", '"🙂\\\n\x7f']), ["a", "a b", '"🙂\\\n\x7f'], ["", "a "]),
        (Structure(grammar='start: "(" start? ")"'), ["(())"], ["(()"]),
        (Structure(grammar='root ::= "(" root? ")"'), ["(())"], ["(()"]),
    ],
)
def test_each_kind_allows_what_it_describes(family, structure, good, bad):
    grammar = compile_structure(structure, "p")
    assert [text for text in good + bad if family("smol").allows(grammar, text)] == good


@pytest.mark.parametrize(
    ("structure", "cause"),
    [
        (Structure(json_object=False), "exactly one"),
        (Structure(regex="a", choice=["a"]), "exactly one"),
        (Structure(structural_tag="{}"), "structural_tag"),
        (Structure(choice=[]), "1 to 1024"),
        (Structure(json="[" * 9999), "not a JSON object"),
        (Structure(json={"title": "x" * MAX_BYTES}), "bytes"),
        (Structure(json=functools.reduce(lambda s, _: {"items": s}, range(101), {})), "nested"),
        (Structure(json={"type": "array", "uniqueItems": True}), "uniqueItems"),
        (Structure(json={"$ref": "#/$defs/0", "$defs": CHAIN}), "too deep"),
        (Structure(json={"$ref": "#"}), "no text matches"),
        (Structure(regex="a" * 20000), "bytes"),
        (Structure(regex="a)(b"), "regex"),
        (Structure(grammar="root ::= missing"), "missing"),
        (Structure(grammar="start: <|im_start|>"), "special token"),
        (Structure(grammar="start: <[99999]>"), "special token"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(structure, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        compile_structure(structure, "p")
    assert (caught.value.param, caught.value.status) == ("p", 400)


def test_a_reference_to_another_document_is_not_followed(tmp_path):
    (other := tmp_path / "other.json").write_text('{"type": "string"}')
    with pytest.raises(RequestError, match=r"other\.json"):
        compile_structure(Structure(json={"$ref": other.as_uri()}), "p")


def first_choices(smol, regex):
    """The text of always taking the lowest token that a mask allows."""
    matcher = LLMatcher(smol.lexicon, compile_structure(Structure(regex=regex), "p"), log_level=0)
    tokens = []
    while not matcher.is_accepting():
        mask = writable(matcher.compute_bitmask(), smol.lexicon, smol.tokenizer.vocab)
        bits = int.from_bytes(mask, "little")
        tokens.append((bits & -bits).bit_length() - 1)
        assert matcher.consume_token(tokens[-1])
    return smol.tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("regex", "cause"),
    [("a\x04b", r"'\\x04'"), ("a[\x04\x06]", r"'\\x06'"), ("\U00040000", "that has the byte 0xf1")],
)
def test_a_character_that_no_token_spells_is_named(family, regex, cause):
    with pytest.raises(ValueError, match=f"cannot write the character {cause}"):
        first_choices(family("smol"), regex)


def test_a_character_that_no_token_spells_is_avoided_if_it_can_be(family):
    assert first_choices(family("smol"), "a[\x04z]b") == "azb"
