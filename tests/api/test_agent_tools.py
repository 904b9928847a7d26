"""The tools that coding agents use, through the openai SDK. Random weights obey only a grammar."""

import json
import re

import openai
import pytest

from baton.frontend.openai.tools import InputReader
from baton.protocol.model import PAGE_TOKENS
from tests.support.clients import WEATHER, chat, respond, user

EDIT_GRAMMAR = {
    "syntax": "lark",
    "definition": 'start: "edit" LF line~2\nline: "\\t\\"" /[a-z\\\\]{1,3}/ LF\n%import common.LF',
}
EDITED = re.compile(r'edit\n(\t"[a-z\\]{1,3}\n){2}')
EDIT = {"type": "custom", "name": "edit", "format": {"type": "grammar", **EDIT_GRAMMAR}}
FUNCTION = {"type": "function", **WEATHER}
SPACE = {"type": "namespace", "name": "far", "description": "Elsewhere.", "tools": [FUNCTION, EDIT]}
SEARCH = {"type": "web_search"}
SHELL = {"type": "local_shell"}
ONE_CALL = {"parallel_tool_calls": False, "max_output_tokens": 120}


def allowed(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": tools}


def test_a_custom_tool_gets_a_text_that_matches_its_grammar_on_both_routes(server):
    choice = {"type": "custom", "name": "edit"}
    asked = respond(server, "Hi", tools=[EDIT], tool_choice=choice, **ONE_CALL)
    [call] = asked.output
    assert (call.type, call.name) == ("custom_tool_call", "edit")
    assert EDITED.fullmatch(call.input)
    assert (asked.to_dict()["tools"], asked.to_dict()["tool_choice"]) == ([EDIT], choice)

    custom = {"name": "edit", "format": {"type": "grammar", "grammar": EDIT_GRAMMAR}}
    fields = {"model": "m", "messages": [user("Hi")], "temperature": 0}
    fields |= {"tools": [{"type": "custom", "custom": custom}]}
    fields |= {"tool_choice": {"type": "custom", "custom": {"name": "edit"}}}
    message = server.openai.chat.completions.create(**fields).choices[0].message
    assert message.tool_calls[0].custom.to_dict() == {"name": "edit", "input": call.input}
    stream = server.openai.chat.completions.create(**fields, stream=True)
    pieces = [piece.custom for each in stream for piece in each.choices[0].delta.tool_calls or ()]
    assert (pieces[0]["name"], "".join(piece["input"] for piece in pieces)) == ("edit", call.input)

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
    told = respond(server, [user("Hi"), call, result], max_output_tokens=4)
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Done"}
    said = chat(server, [user("Hi"), message, result], max_tokens=4)
    assert told.usage.input_tokens == said.usage.prompt_tokens
    assert told.output_text == said.choices[0].message.content


@pytest.mark.parametrize("ascii_only", [False, True])
def test_an_input_is_the_same_however_its_arguments_are_cut(ascii_only):
    text = 'a\n"\\n\\\x01é😀\\u0041"}'
    arguments = json.dumps({"input": text}, ensure_ascii=ascii_only)
    for size in range(1, 14):
        reader, starts = InputReader(), range(0, len(arguments), size)
        assert "".join(reader.add(arguments[at : at + size]) for at in starts) == text


def test_a_call_names_its_namespace(server):
    choice = allowed("required", {"type": "function", "namespace": "far", "name": "weather"})
    [call] = respond(server, "Hi", tools=[FUNCTION, SPACE], tool_choice=choice, **ONE_CALL).output
    assert (call.type, call.namespace, call.name) == ("function_call", "far", "weather")
    told = respond(server, [user("Hi"), call], max_output_tokens=3)
    plain = {"type": "function_call", "name": "far__weather", "arguments": call.arguments}
    assert told.output_text == respond(server, [user("Hi"), plain], max_output_tokens=3).output_text


def test_a_shell_call_has_an_action_unless_it_is_cut_off(server):
    closers = {server.token(text): 100 for text in ('"]', "}")}
    fields = {"tools": [FUNCTION, SHELL], "tool_choice": SHELL, "extra": {"logit_bias": closers}}
    [call] = respond(server, "Hi", **fields, **ONE_CALL).output
    assert (call.type, call.status, len(call.action.command)) == (
        "local_shell_call",
        "completed",
        1,
    )
    result = {"type": "local_shell_call_output", "id": call.id, "output": "Done"}
    told = respond(server, [user("Hi"), call, result], max_output_tokens=3)
    arguments = json.dumps({"command": call.action.command})
    plain = [
        {"type": "function_call", "call_id": "1", "name": "local_shell", "arguments": arguments},
        {"type": "function_call_output", "call_id": "1", "output": "Done"},
    ]
    assert (
        told.output_text == respond(server, [user("Hi"), *plain], max_output_tokens=3).output_text
    )
    del fields["extra"]
    [cut] = respond(server, "Hi", **fields, max_output_tokens=48).output
    assert (cut.status, cut.action.command) == ("incomplete", [])


def test_allowed_tools_limit_the_calls_and_leave_the_prompt_alone(llama_server):
    tools = [{"type": "function", "function": WEATHER | {"name": name}} for name in "ab"]
    fields = {"tools": tools, "parallel_tool_calls": False, "max_tokens": 80}
    fields |= {"logit_bias": {llama_server.token("<tool_call>"): 100}}
    fields |= {"extra": {"return_token_ids": True}}
    prompt = chat(llama_server, [user("Hi")], **fields | {"max_tokens": 1}).prompt_token_ids
    for mode, names in ("auto", ["b"]), ("required", ["a"]), ("auto", []):
        listed = [{"type": "function", "function": {"name": name}} for name in names]
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": listed}}
        reply = chat(llama_server, [user("Hi")], tool_choice=choice, **fields)
        [said] = reply.choices
        assert [call.function.name for call in said.message.tool_calls or ()] == names
        assert (said.finish_reason == "tool_calls") == bool(names)
        assert "<tool_call>" not in (said.message.content or "")
        assert reply.prompt_token_ids == prompt


def test_a_hosted_tool_is_left_out(server):
    searched = {"type": "web_search_call", "id": "1", "action": {"type": "search", "query": "x"}}
    added = {"type": "additional_tools", "role": "developer", "tools": [FUNCTION]}
    reply = respond(server, [added, user("Hi"), searched], tools=[SEARCH], max_output_tokens=3)
    plain = respond(server, "Hi", tools=[FUNCTION], max_output_tokens=3)
    assert (reply.output_text, reply.tools) == (plain.output_text, plain.tools)
    assert reply.usage.input_tokens == plain.usage.input_tokens


@pytest.mark.parametrize(
    ("tools", "choice", "cause"),
    [
        ([FUNCTION, SEARCH], SEARCH, "cannot run web_search"),
        ([FUNCTION, SEARCH], allowed("required", SEARCH), "cannot run web_search"),
        ([FUNCTION], allowed("auto", EDIT), "'edit', which is not in tools"),
        ([FUNCTION], {"type": "allowed_tools"}, "needs a mode and tools"),
        ([FUNCTION | {"type": "funtcion"}], "auto", "function, custom or namespace"),
        ([SPACE | {"tools": [SHELL]}], "auto", "holds function and custom tools"),
        ([EDIT | {"format": {"type": "grammar"}}], "auto", "needs a syntax and a definition"),
        ([EDIT | {"format": EDIT["format"] | {"definition": "start: nil"}}], "auto", "nil"),
    ],
)
def test_tools_that_cannot_work_are_refused_with_the_cause(server, tools, choice, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        respond(server, "Hi", tools=tools, tool_choice=choice)


def test_each_turn_of_an_agent_computes_only_what_is_new(server):
    items, before = [user("Begin.")], 0
    for turn in range(10):
        choice = allowed("required", [EDIT, FUNCTION][turn % 2])
        fields = {"tools": [EDIT, FUNCTION, SEARCH], "tool_choice": choice, **ONE_CALL}
        reply = server.openai.responses.create(model="m", input=items, temperature=0, **fields)
        [call] = reply.output
        items += [call, {"type": f"{call.type}_output", "call_id": call.call_id, "output": "Done"}]
        assert reply.usage.input_tokens_details.cached_tokens >= before - 2 * PAGE_TOKENS
        before = reply.usage.input_tokens
