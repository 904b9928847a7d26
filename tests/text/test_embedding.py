"""A custom tool's grammar allows the same texts inside a call as it does alone."""

import itertools
import json
import re

import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from baton.text.grammar.trial import _build, _Bytes

BYTES = LLTokenizer(TokenizerWrapper(_Bytes(0)), slices=[])
LINES = r"""
// A comment with a "quote.
?start: open line+ "end" EOL?
open: "BEGIN"i EOL
line: ("+" | "-") /(.*)/ EOL -> changed
    | "a".."c"~2..3 "\x09" WORD EOL  # a /comment
%import common.LF -> EOL
%import common (WORD, INT)
"""
NESTED = r"""
start: value
value: ESCAPED_STRING | /[0-9]+/ | "[" [value ("," value)*] "]"
%import common.ESCAPED_STRING
%import common.WS
%ignore WS
"""


def matcher_of(lark, **embed):
    reply = {"name": "reply", "lark_grammar": 'start: "(" @input ")"'}
    grammar = _build([reply, {"name": "input", "lark_grammar": lark, "embed": embed}], 0)
    matcher = LLMatcher(BYTES, grammar, log_level=0)

    def matches(text):
        tokens = [*f"({text})".encode(), BYTES.eos_token]
        return matcher.validate_tokens(tokens) == len(tokens)

    return matches


def quoted(text):
    return json.dumps(text, ensure_ascii=False)[1:]


@pytest.mark.parametrize(
    "regex",
    [
        r".*\n",
        r"(?s).+",
        r"(?s:.)(.)",
        r"(?i)n\n?[N\\]",
        r'[^"]+"?',
        r"^\s\S{1,2}$",
        r"\\n|\x01\x22|\W",
        r"[]\t-\r]+(?P<name>é|\/)*",
    ],
)
def test_a_regex_matches_the_same_texts_in_a_json_string(regex):
    matches = matcher_of(f"start: /{regex}/", quoted=True, end='"')
    for size in range(4):
        for text in map("".join, itertools.product('n\n"\\\x01é/]', repeat=size)):
            assert matches(quoted(text)) == bool(re.fullmatch(regex, text)), text
    assert not any(map(matches, ['\n"', '""', '\\"', 'n\\N\\\\"']))  # these are not JSON


@pytest.mark.parametrize(
    ("lark", "good", "bad"),
    [
        (
            LINES,
            ['Begin\n+say("\\n")\n-\nend', "BEGIN\nabc\tword\n+<\nend\n"],
            ["BEGIN\nend", "BEGIN\n+a\nb\nend", "BEGIN\\n+a\\nend", "BEGIN\nad\tword\nend"],
        ),
        (NESTED, ['[1, "a\\"",\n\t["b", []]]', "12", '"a"'], ["[1", '["a]', "[1\\n]", "1 2"]),
    ],
    ids=["lines", "nested"],
)
def test_a_grammar_holds_in_a_json_string_and_between_tags(lark, good, bad):
    in_string = matcher_of(lark, quoted=True, end='"')
    in_tags = matcher_of(lark, quoted=False, end="\n</p>", without="</p>")
    for text in good + bad:
        assert in_string(quoted(text)) == in_tags(f"{text}\n</p>") == (text in good), text


def test_a_text_between_tags_cannot_hold_the_closing_tag():
    matches = matcher_of("start: /.*/", quoted=False, end="</p>", without="</p>")
    assert (matches("a</b></p>"), matches("a</p></p>")) == (True, False)


@pytest.mark.parametrize(
    ("lark", "cause"),
    [
        ("start: missing", "missing"),
        ("start: %json {}", "plain Lark"),
        ('start: A\nA: /.+/ & ~"a"', "plain Lark"),
        ("start: a\na[lazy]: /.*x/", "plain Lark"),
        ("start: /a b/x", "flag x"),
    ],
)
def test_what_cannot_be_rewritten_is_refused(lark, cause):
    with pytest.raises(ValueError, match=cause):
        matcher_of(lark, quoted=True, end='"')
