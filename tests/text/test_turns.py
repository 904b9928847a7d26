"""Conversations that a template cannot take as they are."""

import functools
import itertools
import json
import re
import threading

import pytest

from baton.errors import RequestError
from baton.text import cancel, traced
from baton.text.chat_format import ChatFormat
from baton.text.conversation import Call, Conversation, Function, Turn
from baton.text.template.template import ChatTemplate
from baton.text.tokenizer.tokenizer import Tokenizer

LOOP = """{% for m in messages %}CHECK({{ m.role }}){% if SHOWN %}{{ m.content }}{% endif %}
{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}
{% endfor %}"""


def template(refused="false", shown="true"):
    check = "{% if " + refused + " %}{{ raise_exception('no') }}{% endif %}"
    return LOOP.replace("CHECK", check).replace("SHOWN", shown)


# Each has a habit of some published templates.
TEMPLATES = {
    "free": template(),
    "one system turn": template("m.role == 'system' and not loop.first"),
    "drops later system turns": template(shown="m.role != 'system' or loop.first"),
    "no system role": template("m.role == 'system'"),
    "system only before a question": template(
        shown="m.role != 'system' or messages[-1].role == 'user'"
    ),
    "alternates": template("m.role != ['user', 'assistant'][loop.index0 % 2]"),
    "needs a user": template("not messages | selectattr('role', 'eq', 'user') | list"),
    "no text beside calls": template(shown="not m.tool_calls"),
    "results follow calls": template(
        "m.role == 'tool' and (loop.first or not loop.previtem.tool_calls)"
        " or m.role == 'user' and not loop.first and loop.previtem.role == 'tool'"
    ),
}
PRINTED = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments }}}'
ROLES = {"s": "system", "u": "user", "a": "assistant", "c": "assistant", "t": "tool"}


@pytest.fixture(scope="module")
def write(smol):
    tokenizer = Tokenizer(smol)
    load = functools.cache(
        lambda source: ChatFormat(tokenizer, ChatTemplate(smol, tokenizer, source))
    )
    return lambda source, turns: load(source).prepare(Conversation(turns=turns)).text


def conversation(order):
    return [
        Turn(ROLES[letter], f"#{n}", calls=[Call("", f"f{n}", "{}")] if letter == "c" else [])
        for n, letter in enumerate(order)
    ]


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_order_of_turns_is_written_with_all_its_text_in_order(write, name):
    for length in range(1, 5):
        for order in itertools.product(ROLES, repeat=length):
            text = write(TEMPLATES[name], conversation(order))
            assert re.findall(r"#(\d)", text) == list(map(str, range(length))), order
            assert text.count("<tool_call>") == order.count("c"), order


@pytest.mark.parametrize(
    ("name", "order", "expected"),
    [
        ("free", "assuus", "(assistant)#0(system)#1(system)#2(user)#3(user)#4(system)#5"),
        ("one system turn", "ssu", "(system)#0\n\n#1(user)#2"),
        ("drops later system turns", "suasu", "(system)#0(user)#1(assistant)#2(user)#3\n\n#4"),
        ("no system role", "su", "(user)#0\n\n#1"),
        ("alternates", "aauu", "(user)(assistant)#0\n\n#1(user)#2\n\n#3"),
    ],
)
def test_turns_are_merged_only_where_the_template_needs_it(write, name, order, expected):
    assert write(TEMPLATES[name], conversation(order)) == expected


@pytest.mark.parametrize(
    "source",
    [
        None,
        TEMPLATES["free"],
        TEMPLATES["free"].replace("{{ c.function | tojson }}", PRINTED),
        TEMPLATES["free"].replace(
            "{{ c.function | tojson }}", PRINTED.replace("{{ c", "{{ '' + c")
        ),
    ],
    ids=["no calls", "tojson", "printed", "added"],
)
def test_earlier_calls_are_written_as_the_model_writes_them(write, source):
    value = {"to": "é/", "n": [1, True, None]}
    compact = json.dumps(value, separators=(",", ":"))
    for given in compact, json.dumps(value, indent=2).replace("/", "\\/"), json.dumps(compact):
        text = write(
            source, [Turn("user", "Go."), Turn("assistant", calls=[Call("1", "f", given)])]
        )
        assert '{"name": "f", "arguments": {"to": "é/", "n": [1, true, null]}}' in text


@pytest.mark.parametrize("call_id", ["", "same"])
def test_calls_without_ids_of_their_own_pair_with_their_results(family, call_id):
    calls = [Call(call_id, name, "{}") for name in "fg"]
    results = [Turn("tool", text, call_id=call_id or None) for text in "12"]
    turns = [Turn("user", "Go."), Turn("assistant", calls=calls), *results]
    text = family("llama").chat_format.prepare(Conversation(turns=turns)).text
    assert re.findall(r'"name": "(\w)"[^(]*\(tool\)(\d)', text) == [("f", "1"), ("g", "2")]


@pytest.mark.parametrize("role", ["tool", "user", "system", "assistant"])
def test_merging_a_run_of_turns_copies_each_text_a_few_times(write, monkeypatch, role):
    copied, new = [0], traced.Traced.__new__

    def counting(cls, text, mask=None):
        copied[0] += len(text)
        return new(cls, text, mask)

    monkeypatch.setattr(traced.Traced, "__new__", counting)
    text = write(TEMPLATES["alternates"], [Turn(role, "x" * 1000)] * 1000)
    assert text.count("x") == 1_000_000
    assert copied[0] < 20 * len(text)


def test_work_stops_once_the_client_has_left(family):
    model, left = family("qwen"), threading.Event()
    chat = Conversation(turns=conversation("ssuct"), functions=[Function("f")])
    token = cancel.abandoned.set(left)
    try:
        expected = model.chat_format.prepare(chat).text
        left.set()
        for work in lambda: model.chat_format.prepare(chat), lambda: model.template.render([{}]):
            with pytest.raises(RequestError) as caught:
                work()
            assert caught.value.status == 408
    finally:
        cancel.abandoned.reset(token)
    assert model.chat_format.prepare(chat).text == expected
