"""Each kind of tool format is learned from a small template, and drives the parser and grammar."""

import json
import re

import jsonschema
import pytest

from baton.errors import RequestError
from baton.text.chat_format import ChatFormat
from baton.text.conversation import Call, Conversation, Function, InputGrammar, Turn
from baton.text.grammar.compile import Structure
from baton.text.template.template import ChatTemplate
from baton.text.tools import cursor
from baton.text.tools.parser import CallArguments, CallStart
from tests.text.families import FAMILIES, chatml, read

PARAMETERS = ["tagged", "typed", "keyed", "pythonic", "quoted", "nested"]
KINDS = [*PARAMETERS, "name_in_id", "channels", "name_last"]
WRITE = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "force": {"type": "boolean"},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}, "maxItems": 2},
        "mode": {"anyOf": [{"enum": ["a", "ab"]}, {"type": "integer", "maximum": 9, "minimum": 0}]},
        "path": {"type": "string", "pattern": "^[0-9]+$", "maxLength": 3},
    },
    "required": ["code"],
    "$defs": {
        "line": {
            "type": "object",
            "properties": {"at": {"type": "string", "maxLength": 2}},
            "additionalProperties": False,
        }
    },
}
FUNCTIONS = [Function("write", parameters=WRITE), Function("write_all")]
SIMPLE = {"code": "a\n", "force": True, "lines": [{"at": "7"}], "mode": 3, "path": "123"}
CODE = '\n  if a < b: print("é\\n", \'x\', path="1")\n</parameter></value></arg> <call><|q|> )]\n\n'
ASK = [Turn("user", "Go.")]


def prepare(model, turns=ASK, functions=FUNCTIONS, **fields):
    return model.chat_format.prepare(Conversation(turns=turns, functions=functions, **fields))


def written(model, turns, turn):
    """What a model would write to get `turn`: the template's text, without the end of the turn."""
    before = prepare(model, turns).text
    after = prepare(model, [*turns, turn], add_generation_prompt=False).text
    assert after.startswith(before)
    return re.sub(r"(<\|im_end\|>\n|<\|call\|>|<\|end\|>)\Z", "", after.removeprefix(before))


def calling(*calls, **fields):
    made = [Call(f"id{n}", name, json.dumps(values)) for n, (name, values) in enumerate(calls)]
    return Turn("assistant", calls=made, **fields)


def parsed(rendered, pieces):
    reasoning, content, calls = read(rendered.parser(), pieces)
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("name", KINDS)
def test_what_the_template_writes_is_read_back_wherever_it_is_cut(family, name):
    model = family(name)
    calls = [("write", SIMPLE | {"code": CODE}), ("write_all", {})][
        : 1 if name == "channels" else 2
    ]
    content = "" if name == "channels" else "So: "
    text = written(model, ASK, calling(*calls, content=content, reasoning="Hm <b>."))
    rendered = prepare(model)
    for pieces in [text, *([text[:at], text[at:]] for at in range(len(text)))]:
        assert parsed(rendered, pieces) == ("Hm <b>.", content, calls), text


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_string_streams_and_a_cut_call_is_not_made_to_look_whole(family, name):
    model = family(name)
    text = written(model, ASK, calling(("write", {"code": "abCUT", "force": True})))
    parser = prepare(model).parser()
    start, *pieces = parser.add(text.partition("CUT")[0])
    assert isinstance(start, CallStart)
    assert "".join(piece.text for piece in pieces) == '{"code": "ab'
    assert parser.add("x") == [CallArguments(0, "x")]
    forced = prepare(model, choice="required")
    for end in range(text.lower().index("true")):
        _, content, calls = read(forced.parser(), [text[:end]])
        assert content == ""
        assert not any(
            arguments.endswith('"}') and "CUT" not in arguments for _, arguments in calls
        )


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": "number"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "array"}, "['it\\'s', True, {'a': None}]", ["it's", True, {"a": None}]),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/v"}, "[1]", [1]),
        ({}, "NaN", "NaN"),
    ],
)
def test_a_tagged_argument_takes_its_type_from_the_schema(family, schema, text, value):
    rendered = prepare(family("keyed"), ASK, [Function("f", None, {"properties": {"v": schema}})])
    reply = f"<call>f<key>v</key><value>{text}</value></call>"
    assert parsed(rendered, reply)[2] == [("f", {"v": value})]


@pytest.mark.parametrize("name", KINDS)
def test_the_grammar_allows_the_template_s_calls_and_only_calls_that_fit(family, name):
    model = family(name)
    rendered = prepare(model, choice="required")
    strict = prepare(model, functions=[Function("write", None, WRITE, strict=True)])
    good = written(model, ASK, calling(("write", SIMPLE), reasoning="Hm."))
    assert model.allows(rendered.grammar, good)
    assert model.allows(strict.grammar, good)
    assert model.allows(strict.grammar, written(model, ASK, Turn("assistant", "a < b")))
    for change in {"path": "1234"}, {"path": "x"}, {"mode": "b"}, {"lines": [{"at": "abc"}]}:
        bad = written(model, ASK, calling(("write", SIMPLE | change)))
        assert not model.allows(rendered.grammar, bad), bad
        assert not model.allows(strict.grammar, bad), bad
    short = WRITE | {
        "properties": WRITE["properties"] | {"code": {"type": "string", "maxLength": 3}}
    }
    rendered = prepare(model, functions=[Function("write", None, short)], choice=Function("write"))
    markers = model.chat_format.format.markers
    for seed in range(4):
        thought = markers.think + "a" + markers.end_think
        text = model.wander(rendered.grammar, seed, rendered.markers, thought)
        _, content, [(_, arguments)] = parsed(rendered, text)
        assert content == ""
        jsonschema.validate(arguments, short)


@pytest.mark.parametrize("name", ["qwen", "tagged", "keyed", "pythonic"])
def test_a_custom_tool_s_grammar_and_the_allowed_tools_are_enforced(family, name):
    model, schema = (
        family(name),
        {"properties": {"input": {"type": "string"}}, "required": ["input"]},
    )
    custom = Function("edit", None, schema, True, InputGrammar("regex", '"a+"\n'))
    grammar = prepare(model, ASK, [*FUNCTIONS, custom], allowed=frozenset({"edit"})).grammar
    calls = [("edit", {"input": '"aa"\n'}), ("edit", {"input": "b"}), ("write_all", {})]
    texts = [model.calls.write([(name, json.dumps(values))]) for name, values in calls]
    assert [model.allows(grammar, text) for text in texts] == [True, False, False]


def test_a_strict_keyword_that_tags_cannot_enforce_is_refused(family):
    schema = {"properties": {"day": {"type": "string", "format": "date"}}}
    assert prepare(family("keyed"), ASK, [Function("f", None, schema)], choice="required").grammar
    with pytest.raises(RequestError, match="format is not supported"):
        prepare(family("keyed"), ASK, [Function("f", None, schema, strict=True)])


@pytest.mark.parametrize("name", [*KINDS, "mistral_args"])
def test_each_turn_of_an_agent_loop_extends_the_tokens_of_the_last(family, name):
    """So the prefix cache holds all of the last prompt and reply, and only the result is new."""
    model, turns, computed = family(name), list(ASK), []
    for step in range(10):
        rendered = prepare(model, turns)
        prompt = model.tokenizer.encode(rendered.source, add_special_tokens=False)
        assert prompt[: len(computed)] == computed
        call = "write", SIMPLE | {"code": f'\n  print("é", {step})\n'}
        said = "" if name == "channels" else ["", "Next:", "Then\n"][step % 3]
        turn = calling(call, content=said, reasoning=f"Step {step}.\n\nSo ")
        turn.calls[0].id = f"abcdefgh{step}"
        reply = written(model, turns, turn)
        computed = prompt + model.encode(reply)
        parser = rendered.parser()
        [start] = [d for d in parser.add(reply) + parser.flush() if isinstance(d, CallStart)]
        reasoning, content, [(_, arguments)] = read(rendered.parser(), reply)
        sent_back = Call(start.id, start.name, json.dumps(json.loads(arguments), indent=1))
        turns += [Turn("assistant", content, None, [sent_back], None, reasoning)]
        turns += [Turn("tool", "Done.", call_id=start.id)]


@pytest.mark.parametrize("name", KINDS)
def test_tags_in_questions_arguments_and_results_stay_text(family, name):
    model = family(name)

    def controls(text):
        turns = [Turn("user", text), calling(("write", {"code": text})), Turn("tool", text)]
        ids = model.tokenizer.encode(prepare(model, turns).source, add_special_tokens=False)
        return [token for token in ids if token in model.tokenizer.control_ids]

    assert controls("".join(FAMILIES[name][1] + FAMILIES[name][2]) + "<|im_end|>") == controls("a")


@pytest.mark.parametrize("name", KINDS)
def test_a_call_that_was_cut_off_can_be_sent_back(family, name):
    cut = Turn("assistant", calls=[Call("id0", "write", '{"code": "abCUT')])
    assert "abCUT" in prepare(family(name), [*ASK, cut, Turn("tool", "Try again.")]).text


def test_an_object_s_unusual_keys_are_not_lost(family):
    files = {"a b": 1, "http://c/d": {"e": "f, g:"}, "h": [True]}
    functions = [Function("write", None, {"properties": {"files": {"type": "object"}}})]

    def read_back(model):
        text = written(model, ASK, calling(("write", {"files": files})))
        return parsed(prepare(model, ASK, functions), text)[2][0][1]["files"]

    assert read_back(family("quoted")) == files
    assert "<a b>1" in read_back(family("nested"))  # no tag has such a name, so it stays a string


def test_channels_are_read_as_the_model_writes_them(family):
    model, next_message = family("channels"), "<|end|><|start|>assistant"
    assert model.chat_format.stop_ids == {model.tokenizer.token_id("<|call|>")}
    thought = f"<|channel|>analysis<|message|>Hm.{next_message}"
    call = "<|channel|>commentary to=functions.write_all <|constrain|>json<|message|>{}"
    text = f"{thought}<|channel|>commentary<|message|>Wait.{next_message}{call}"
    assert parsed(prepare(model), text) == ("Hm.", "Wait.", [("write_all", {})])
    assert model.allows(
        prepare(model, functions=[Function("write_all", strict=True)]).grammar, text
    )
    rendered = prepare(model, functions=[], structure=Structure(choice=["yes"]))
    answer = f"{thought}<|channel|>final<|message|>yes"
    assert model.allows(rendered.grammar, answer)
    assert parsed(rendered, answer) == ("Hm.", "yes", [])
    both = calling(("write_all", {}), content="Wait.", reasoning="Hm.")
    assert "Hm.\n\nWait." in prepare(model, [*ASK, both]).text


def test_a_template_that_writes_no_calls_shows_its_tools_and_results_itself(family):
    text = prepare(
        family("unwritten"), [*ASK, calling(("write_all", {})), Turn("tool", "Done.")]
    ).text
    assert text.startswith("<|im_start|>system\nUse <|tool_call|> and a list.")
    assert '<|tool_call|>[{"name": "write_all", "arguments": {}}]<|im_end|>' in text
    assert "<|im_start|>tool\nDone." in text
    for writer, reader in ("unwritten", "name_last"), ("name_last", "unwritten"):
        reply = "So" + family(writer).calls.write([("write_all", "{}")] * 2)
        assert parsed(prepare(family(reader)), reply) == ("", "So", [("write_all", {})] * 2)


def load(family, smol, source, *flags):
    tokenizer = family("smol").tokenizer
    return ChatFormat(tokenizer, ChatTemplate(smol, tokenizer, source), *flags)


def test_a_format_that_cannot_be_learned_is_said_so_and_gets_the_fallback(family, smol):
    chat_format = load(family, smol, chatml("Run {{ name }} on {{ arguments.values() | join }}."))
    assert chat_format.lacks_format
    assert "could not be learned" in chat_format.describe()
    assert "<tool_call>" in chat_format.prepare(Conversation(turns=ASK, functions=FUNCTIONS)).text
    assert "<key>KEY</key>" in family("keyed").chat_format.describe()


@pytest.mark.parametrize(
    ("config", "call"),
    [
        (
            {
                "response_template": {
                    "fields": {
                        "thinking": {"open": "<hm>", "close": "</hm>"},
                        "tool_calls": {
                            "open_pattern": r"\s*<do>\s*<f=(?P<name>[^>\n]+)>",
                            "close": "</do>",
                            "content": "xml-inline",
                            "content_args": {"tag_pattern": r"<p=(?P<key>\w+)>(?P<value>.*?)</p>"},
                        },
                    }
                }
            },
            "<do>\n<f=write><p=code>1</p></do>",
        ),
        (
            {
                "response_schema": {
                    "properties": {
                        "thinking": {"x-regex": "<hm>(.*?)</hm>"},
                        "tool_calls": {
                            "x-regex-iterator": r"<do>\s*(.*?)</do>",
                            "items": {"x-parser": "json"},
                        },
                    }
                }
            },
            '<do>{"name": "write", "arguments": {"code": "1"}}</do>',
        ),
    ],
)
def test_a_folder_s_response_template_is_used(family, smol, monkeypatch, config, call):
    monkeypatch.setattr(family("smol").tokenizer, "config", config)
    chat_format = load(family, smol, chatml("", ""))
    rendered = chat_format.prepare(Conversation(turns=ASK, functions=FUNCTIONS))
    assert "response template" in chat_format.describe()
    assert parsed(rendered, "<hm>Hm.</hm>" + call) == ("Hm.", "", [("write", {"code": "1"})])


@pytest.mark.parametrize("name", ["mistral", "tagged", "pythonic", "quoted"])
def test_parsing_reads_each_character_a_bounded_number_of_times(family, monkeypatch, name):
    model, advance, steps = family(name), cursor.Cursor._advance, [0]

    def counting(self, pattern):
        start = self.at
        steps[0] += 1 + advance(self, pattern) - start
        return self.at

    monkeypatch.setattr(cursor.Cursor, "_advance", counting)
    rendered, opener = prepare(model), model.calls.opener
    inside = model.calls.write([("write", '{"code": "CUT"}')]).partition("CUT")[0]
    units = [" ", opener, opener + '{"id": [', "</parameter>\n", "<|q|>,", "'\\"]
    for start in "", inside:
        for unit in units:
            steps[0], text = 0, start + unit * 300
            read(rendered.parser(), [text[at : at + 3] for at in range(0, len(text), 3)])
            assert steps[0] < 30 * len(text), text[:80]
