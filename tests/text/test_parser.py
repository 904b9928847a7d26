import random
import re

import pytest

from baton.text.tools.formats import HERMES, LLAMA, MISTRAL_ARGS, MISTRAL_LIST
from baton.text.tools.markup import TAG
from baton.text.tools.parser import CallArguments, OutputParser, Text
from tests.text.families import read

NAMES = {"f", "f_2"}
CALL_FORMATS = [HERMES, LLAMA, MISTRAL_LIST, MISTRAL_ARGS]
ARGUMENTS = r'{"a": ["}\\", "\"</tool_call>"], "b": {"é": 1}}'
CALLS = [("f", ARGUMENTS), ("f_2", "{}")]


def both_ways(text, *args, **options):
    whole = read(OutputParser(*args, **options), [text])
    assert read(OutputParser(*args, **options), text) == whole
    return whole


@pytest.mark.parametrize("call_format", CALL_FORMATS)
def test_calls_are_read_as_they_are_written(call_format):
    text = f"<think>\nHm.\n\nSo.\n</think>\n\n{call_format.write(CALLS)}\n"
    assert both_ways(text, "maybe", call_format, NAMES) == ("Hm.\n\nSo.", "", CALLS)
    assert both_ways(text, "maybe", call_format, NAMES, parallel=False)[1:] == ("", CALLS[:1])


@pytest.mark.parametrize(
    ("call_format", "text", "content", "arguments"),
    [
        (HERMES, 'A\n<tool_call>{"name":"f","arguments":{}}</tool_call>\nB', "A\nB", "{}"),
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', "", '{"a": 1}'),
        (HERMES, r'<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}', "", '{"a": 1}'),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', "", "{}"),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": [1}</tool_call>B', "B", '{"a": [1}'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "cut\\', "", '{"a": "cut\\'),
        (LLAMA, 'A <|python_tag|>{"name": "f", "parameters": {}}', "A ", "{}"),
        (LLAMA, '{"type": "function", "name": "f", "parameters": {}}', "", "{}"),
        (MISTRAL_LIST, '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "a1"}]', "", "{}"),
        (MISTRAL_ARGS, "A[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{}", "A", "{}"),
        (MISTRAL_ARGS, "[TOOL_CALLS]f{}", "", "{}"),
    ],
)
def test_calls_are_read_as_models_vary_them(call_format, text, content, arguments):
    assert both_ways(text, "never", call_format, NAMES) == ("", content, [("f", arguments)])


@pytest.mark.parametrize("call_format", CALL_FORMATS)
def test_what_only_looks_like_a_call_is_content(call_format):
    good = call_format.write([("f", "{}")])
    cut = [good[:end] for end in range(good.index("{}"))]
    others = ['{"name": "f"}', '{"name": "f", "age": 3}', "[1, 2]", " a <b \n"]
    for text in [
        call_format.write([("g", "{}")]),
        call_format.write([("f", "nope")]),
        *cut,
        *others,
    ]:
        assert both_ways(text, "maybe", call_format, NAMES) == ("", text, [])


@pytest.mark.parametrize("call_format", CALL_FORMATS)
@pytest.mark.parametrize("thought", ["", "<think>a</think>\n\n"])
def test_forced_calls_that_are_cut_anywhere_give_no_content(call_format, thought):
    text = (
        thought
        + (LLAMA.bridge if call_format is LLAMA and thought else "")
        + call_format.write(CALLS)
    )
    for end in range(len(text) + 1):
        _, content, calls = both_ways(text[:end], "maybe", call_format, NAMES, forced=True)
        written = [(name, arguments, text.index(arguments)) for name, arguments in CALLS]
        begun = [(name, arguments[: end - at]) for name, arguments, at in written if at < end]
        assert (content, calls) == ("", begun), text[:end]


@pytest.mark.parametrize("call_format", CALL_FORMATS)
def test_under_a_grammar_only_the_text_before_a_cut_call_is_content(call_format):
    said, opener = ("", "{") if call_format is LLAMA else ("So:", call_format.opener)
    text = said + call_format.write(CALLS)
    for end in range(len(said + opener), len(text) + 1):
        assert both_ways(text[:end], "never", call_format, NAMES, enforced=True)[1] == said
    answer = '{"name": "Ann'
    options = {"enforced": True, "anywhere": False}
    assert both_ways(answer, "never", call_format, NAMES, **options) == ("", answer, [])


def test_a_closing_tag_that_is_cut_is_not_content_even_without_a_grammar():
    text = HERMES.write(CALLS[1:])
    for end in range(text.index("}}"), len(text)):
        assert both_ways(text[: end + 1], "never", HERMES, NAMES) == ("", "", CALLS[1:])


def test_a_structured_answer_may_quote_a_call():
    text = "say " + HERMES.write(CALLS)
    assert both_ways(text, "never", HERMES, NAMES, anywhere=False) == ("", text, [])


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "content"),
    [
        ("open", "a</think>\n\n\n b</think>", "a", "\n b</think>"),
        ("open", "cut off </thi", "cut off </thi", ""),
        ("maybe", "\n<think>\n\n</think>\n\nb", "", "b"),
        ("maybe", "a <think>b</think>", "", "a <think>b</think>"),
        ("maybe", " <thi", "", " <thi"),
        ("never", "<think>a</think>", "", "<think>a</think>"),
    ],
)
def test_reasoning_is_split_from_content(thinking, text, reasoning, content):
    assert both_ways(text, thinking) == (reasoning, content, [])


@pytest.mark.parametrize("call_format", CALL_FORMATS)
def test_text_and_arguments_are_passed_on_as_they_come(call_format):
    assert OutputParser().add(" <tool_call> ") == [Text(" <tool_call> ")]
    for text in ("Hello", '{"name": "Ann",', '{"age": 3'):
        assert OutputParser("maybe", call_format, NAMES).add(text) == [Text(text)]
    parser = OutputParser("maybe", call_format, NAMES)
    start, first = parser.add(call_format.write([("f", '{"a": "CUT')]).partition("CUT")[0])
    assert [first, *parser.add("x")] == [CallArguments(0, '{"a": "'), CallArguments(0, "x")]
    assert re.fullmatch("[a-z0-9]{9}" if call_format.ids == "short" else r"call_\w{24}", start.id)


@pytest.mark.parametrize("call_format", CALL_FORMATS)
def test_a_damaged_reply_reads_the_same_however_it_is_cut_and_loses_no_word(call_format):
    rng = random.Random(0)
    sound = f"<think>\na\n</think>\n\n{call_format.write(CALLS)} b {call_format.write(CALLS[1:])}"
    scraps = [
        *TAG.findall("".join(call_format.markup)),
        "</think>",
        *'{}[]<"\\,; \n',
        "Ω",
        "Ω",
        "Ω",
        "Ω",
    ]
    for _ in range(1000):
        text = sound
        for _ in range(rng.randrange(5)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(scraps) + text[at + rng.choice([0, 0, 1, 9, 999]) :]
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.randrange(99))), len(text)]
        settings = rng.choice(["never", "maybe", "open"]), call_format, NAMES
        whole = read(OutputParser(*settings), [text])
        assert (
            read(OutputParser(*settings), map(text.__getitem__, map(slice, cuts, cuts[1:])))
            == whole
        )
        assert str(whole).count("Ω") == text.count("Ω"), text
