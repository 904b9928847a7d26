import json
import re

import jsonschema
import pytest

from baton.errors import RequestError
from baton.text.chat_format import ChatFormat
from baton.text.conversation import Call, Conversation, Function, Turn
from baton.text.grammar.compile import Structure
from baton.text.template.template import ChatTemplate
from baton.text.tools.formats import HERMES, LLAMA
from tests.text.families import read

CALL_FORMATS = ["smol", "qwen", "untagged", "llama", "mistral", "mistral_args"]
GO = {
    "type": "object",
    "properties": {"to": {"$ref": "#/$defs/place"}, "then": {"$ref": "#"}},
    "required": ["to"],
    "$defs": {"place": {"type": "string", "maxLength": 20}},
}
GO_UP = {
    "properties": {"to": {"$ref": "#/$defs/place"}},
    "required": ["to"],
    "$defs": {"place": {"type": "integer", "minimum": 0, "maximum": 99}},
}
SCHEMAS = {"go": GO, "go_up": GO_UP, "stop": None}
FUNCTIONS = [Function(name, parameters=schema) for name, schema in SCHEMAS.items()]
GOOD, BAD = [("go_up", '{"to": 3}'), ("stop", "{}")], [("go_up", '{"to": "x"}')]
PERSON = Structure(json={"type": "object", "properties": {"name": {"type": "string"}}})
ASK = [Turn("user", "Go.")]
LOOP = [
    *ASK,
    Turn("assistant", calls=[Call("call_1", "go", '{"to":"é"}'), Call("call-2", "stop", "")]),
    Turn("tool", "went", call_id="call_1"),
    Turn("tool", "stopped", call_id="call-2"),
]


def prepare(model, turns=ASK, functions=FUNCTIONS, **fields):
    return model.chat_format.prepare(Conversation(turns=turns, functions=functions, **fields))


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_any_walk_under_required_gives_calls_that_fit_their_schemas(family, name):
    model, called = family(name), []
    rendered = prepare(model, choice="required")
    for seed in range(12):
        opening = "<think>a</think>" if name == "untagged" else ""
        text = model.wander(rendered.grammar, seed, rendered.markers, opening)
        _, content, calls = read(rendered.parser(), text)
        assert (content, bool(calls)) == ("", True), text
        for end in range(len(text)):  # as max_tokens may cut it
            assert read(rendered.parser(), [text[:end]])[1] == "", text[:end]
        for function, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMAS[function] or {"const": {}})
            called.append(function)
    assert set(called) == set(SCHEMAS)
    assert model.allows(rendered.grammar, model.calls.write(GOOD))


@pytest.mark.parametrize(("choice", "parallel"), [(Function("go_up"), True), ("required", False)])
def test_a_named_or_unparallel_call_comes_once(family, choice, parallel):
    grammar = prepare(model := family("smol"), choice=choice, parallel=parallel).grammar
    assert model.allows(grammar, HERMES.write(GOOD[:1]))
    assert not model.allows(grammar, HERMES.write(GOOD[:1] * 2))
    assert model.allows(grammar, HERMES.write(GOOD[1:])) == (choice == "required")


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_strict_functions_leave_text_free_and_hold_calls_to_their_schemas(family, name):
    call_format = (model := family(name)).calls
    grammar = prepare(model, functions=[*FUNCTIONS, Function("s", strict=True)]).grammar
    before = "So: " + call_format.bridge
    for text in ("", "a < b [1] {c}\n", call_format.write(GOOD), before + call_format.write(GOOD)):
        assert model.allows(grammar, text), text
    for text in (call_format.write(BAD), before + call_format.write(BAD)):
        assert not model.allows(grammar, text), text


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_tools_with_a_structure_allow_either(family, name):
    call_format = (model := family(name)).calls
    rendered = prepare(model, structure=PERSON)
    for text in ('{"name": "Ann"}', '{"name": "go", "age": 3}', '{\n  "name":"<tool_call"\n}'):
        assert model.allows(rendered.grammar, text), text
        assert read(rendered.parser(), text) == ("", text, [])
    assert model.allows(rendered.grammar, call_format.write(GOOD))
    assert not model.allows(rendered.grammar, "Hello")


def test_only_a_strict_function_is_refused_for_a_keyword_that_cannot_be_enforced(family):
    schema = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    assert prepare(family("smol"), ASK, [Function("f", None, schema)], choice="required").grammar
    with pytest.raises(RequestError, match="uniqueItems"):
        prepare(family("smol"), ASK, [Function("f", None, schema, strict=True)])


@pytest.mark.parametrize("name", ["qwen", "untagged"])
@pytest.mark.parametrize(
    ("opening", "allowed"),
    [
        ("", ["<think>\nHm.\n</think>\n\n", ""]),
        ("<think>\n", ["Hm.</think>\n\n"]),
        ("<think>\n\n</think>\n\n", [""]),
    ],
)
def test_a_model_may_think_before_a_structure_as_its_template_leaves_it(
    family, name, opening, allowed
):
    model, structure = family(name), Structure(choice=[" yes"])
    rendered = prepare(model, ASK, [], structure=structure, template_kwargs={"opening": opening})
    for thought in {*allowed, "Hm.</think>\n\n", ""}:
        assert model.allows(rendered.grammar, thought + " yes") == (thought in allowed)
        if thought in allowed:
            assert read(rendered.parser(), thought + " yes") == (
                "Hm." if thought else "",
                " yes",
                [],
            )


def test_plain_chat_and_auto_need_no_grammar(family):
    for rendered in prepare(family("mistral"), choice="none"), prepare(family("mistral"), ASK, []):
        assert (rendered.text, rendered.grammar, rendered.markers) == ("Go.", None, frozenset())
    rendered = prepare(family("mistral"))
    assert (rendered.grammar, rendered.markers) == (None, {49152})


def test_a_template_gets_tools_and_arguments_as_objects(family):
    text = prepare(family("qwen"), [*LOOP, Turn("assistant", "B", reasoning="A")]).text
    assert text.startswith('<tools>[{"type": "function", "function": {"name": "go"')
    assert '{"name": "go", "arguments": {"to": "é"}}</tool_call><tool_call>{"name": "stop"' in text
    assert text.endswith("(tool)stopped(end)(assistant)AB(end)(assistant)")


def test_a_template_that_takes_one_call_a_turn_gets_each_with_its_result(family):
    assert prepare(family("llama"), LOOP, []).text == (
        '(user)Go.(assistant){"name": "go", "parameters": {"to": "é"}}(tool)went'
        '(assistant){"name": "stop", "parameters": {}}(tool)stopped(assistant)'
    )


@pytest.mark.parametrize("name", ["mistral", "mistral_args"])
def test_ids_that_clients_made_fit_mistral_and_still_pair_up(family, name):
    ids = re.findall(r'(?:<|"id": "|_ID])(\w{9})\b', prepare(family(name), LOOP).text)
    assert ids[:2] == ids[2:]
    assert len(set(ids)) == 2


def test_a_template_that_ignores_tools_gets_them_as_text(family):
    text = prepare(family("smol"), [Turn("system", "Be brief."), *LOOP]).text
    system, _, calls, results, _ = text.split("<|im_start|>")[1:]
    assert system.startswith("system\nBe brief.\n\n")
    assert json.dumps(GO) in system
    assert HERMES.write([("go", '{"to": "é"}'), ("stop", "{}")]) in calls
    assert results == "user\nResult of go: went\n\nResult of stop: stopped<|im_end|>\n"


def test_flags_overrule_what_is_detected_and_no_system_turn_is_needed(family, smol):
    source = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    tokenizer = family("qwen").tokenizer
    chat_format = ChatFormat(
        tokenizer, ChatTemplate(smol, tokenizer, source), "llama3_json", "none"
    )
    rendered = chat_format.prepare(
        Conversation(turns=[Turn("system", "Hi"), *ASK], functions=FUNCTIONS)
    )
    assert re.search(r'^Hi.*go_up.*"function_name", "parameters".*Go\.$', rendered.text, re.DOTALL)
    assert read(rendered.parser(), LLAMA.write(GOOD)) == ("", "", GOOD)
    assert read(rendered.parser(), "<think>") == ("", "<think>", [])


def test_a_continued_message_may_be_inside_its_reasoning(family):
    turns = [*ASK, Turn("assistant", "<think>So ")]
    flags = {"add_generation_prompt": False, "continue_final_message": True}
    rendered = prepare(family("qwen"), turns, [], **flags)
    assert rendered.text == "(user)Go.(end)(assistant)<think>So "
    assert read(rendered.parser(), "a</think>b") == ("a", "b", [])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"functions": [Function("a b")]}, "tools"),
        ({"functions": [Function("a")] * 2}, "tools"),
        ({"functions": [Function(f"f{n}") for n in range(129)]}, "tools"),
        ({"functions": [Function("a", "x" * 600_000)]}, "tools"),
        ({"functions": [], "choice": "required"}, "tool_choice"),
        ({"choice": Function("fly")}, "tool_choice"),
        ({"structure": Structure(regex="["), "structure_param": "mine"}, "mine"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"template_kwargs": {"raise_exception": 1}}, "chat_template_kwargs"),
        ({"template_kwargs": {"a": "x" * 300_000}}, "chat_template_kwargs"),
    ],
)
def test_a_bad_conversation_is_refused_by_field(family, fields, param):
    with pytest.raises(RequestError) as caught:
        prepare(family("smol"), **fields)
    assert caught.value.param == param
