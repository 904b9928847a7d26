"""What loose clients send is read as the conversation that a strict one would have sent."""

import pytest

from baton.errors import RequestError
from baton.frontend.anthropic.request import MessagesRequest
from baton.frontend.openai.chat import ChatRequest
from baton.frontend.openai.responses import ResponsesRequest
from baton.frontend.parsing import convert
from baton.text.chat_format import ChatFormat
from baton.text.conversation import Function
from baton.text.template.template import ChatTemplate
from baton.text.tokenizer.tokenizer import Tokenizer
from tests.support.clients import user

ONE_SYSTEM_TURN = """{% for m in messages if m.role != 'system' or m is sameas messages[0] %}
({{ m.role }}){{ m.content }}{% endfor %}"""
CALLED = {"name": "f", "arguments": '{"to": "é"}'}
ASKED = {"role": "assistant", "tool_calls": [{"id": "1", "function": CALLED}]}
RESULT = {"role": "tool", "tool_call_id": "1", "content": '{"ok": true}'}
AS_OBJECT = CALLED | {"arguments": {"to": "é"}}


@pytest.fixture(scope="module")
def prompt(smol):
    tokenizer = Tokenizer(smol)
    chat_format = ChatFormat(tokenizer, ChatTemplate(smol, tokenizer, ONE_SYSTEM_TURN))
    return lambda kind, **body: chat_format.prepare(convert(body, kind).as_conversation({})).text


@pytest.mark.parametrize(
    ("loose", "strict"),
    [
        (
            [
                {"role": "assistant", "content": None, "function_call": CALLED},
                {"role": "function", "name": "f", "content": RESULT["content"]},
            ],
            [ASKED, RESULT],
        ),
        (
            [
                {"role": "assistant", "tool_calls": [{"id": 1, "function": AS_OBJECT}]},
                {"role": "tool", "tool_call_id": 1, "content": {"ok": True}},
            ],
            [ASKED, RESULT],
        ),
        ([ASKED, {"role": "tool", "content": None}], [ASKED, RESULT | {"content": ""}]),
        ([ASKED, RESULT | {"content": 7}], [ASKED, RESULT | {"content": "7"}]),
        ([user(None)], [user("")]),
        ([user({"type": "text", "text": "a"})], [user("a")]),
        ([user(["a", {"text": "b"}])], [user("a\nb")]),
        (
            [{"role": "human", "content": "a"}, {"role": "model", "content": "b"}],
            [user("a"), {"role": "assistant", "content": "b"}],
        ),
    ],
)
def test_messages(prompt, loose, strict):
    expected = prompt(ChatRequest, messages=strict)
    assert prompt(ChatRequest, messages=loose) == prompt(ResponsesRequest, input=loose) == expected


def test_the_items_of_a_response(prompt):
    items = [
        {"type": "function_call", **AS_OBJECT},
        {"role": "assistant", "content": "Wait."},
        {"type": "function_call_output", "output": {"ok": True}},
    ]
    expected = prompt(ChatRequest, messages=[ASKED | {"content": "Wait."}, RESULT])
    assert prompt(ResponsesRequest, input=items) == expected


def test_instructions_and_a_developer_item_both_reach_the_model(prompt):
    items = [{"role": "developer", "content": "Two."}, user("Hi")]
    assert (
        prompt(ResponsesRequest, instructions="One.", input=items) == "(system)One.\n\nTwo.(user)Hi"
    )


@pytest.mark.parametrize(
    ("kind", "field"), [(ChatRequest, "messages"), (ResponsesRequest, "input")]
)
@pytest.mark.parametrize("tool", [{"name": "f"}, {"type": "function", "function": {"name": "f"}}])
def test_a_tool_may_be_flat_or_nested(kind, field, tool):
    for choice, meant in (tool, Function("f")), ("any", "required"):
        body = {field: [user("Hi")], "tools": [tool], "tool_choice": choice}
        conversation = convert(body, kind).as_conversation({})
        assert (conversation.functions, conversation.choice) == ([Function("f")], meant)


@pytest.mark.parametrize(
    ("message", "param"),
    [
        ({"role": "user", "text": "Hi"}, "messages[0].content"),
        (user([{"txt": "Hi"}]), "messages[0].content[0]"),
        (user("Hi") | {"function_call": CALLED}, "messages[0]"),
    ],
)
def test_a_message_whose_meaning_is_not_plain_is_refused(prompt, message, param):
    with pytest.raises(RequestError) as caught:
        prompt(ChatRequest, messages=[message])
    assert caught.value.param == param


def test_a_later_system_message_of_anthropics_is_not_moved_to_the_top(smol):
    source = """{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}
{% for m in messages if m.role != 'system' %}({{ m.role }}){{ m.content }}{% endfor %}"""
    tokenizer = Tokenizer(smol)
    chat_format = ChatFormat(tokenizer, ChatTemplate(smol, tokenizer, source))
    turns = [("system", "A"), ("user", "B"), ("assistant", "C"), ("system", "D"), ("user", "E")]
    body = {"messages": [{"role": role, "content": text} for role, text in turns]}
    chat, messages = (
        chat_format.prepare(convert(body, kind).as_conversation({})).text
        for kind in (ChatRequest, MessagesRequest)
    )
    assert chat == "AD(user)B(assistant)C(user)E"
    assert messages == "A(user)B(assistant)C(user)D(user)E"
