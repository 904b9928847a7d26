import json
import shutil

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from baton import LLM
from baton.errors import RequestError, SetupError
from baton.text.detokenizer import Detokenizer
from baton.text.stops import StopScanner
from baton.text.template import sandbox
from baton.text.template.template import ChatTemplate
from baton.text.tokenizer.tokenizer import Tokenizer
from tests.support.tools import PROSE

REPEAT = (
    "{% set ns = namespace(x=START) %}{% for _ in range(60) %}{% set ns.x = STEP %}{% endfor %}"
    "{% set _ = ns.x ~ '' %}"
)
CONVERSATION = [
    {"role": "user", "content": "Wie geht's? <b>{{ 1 + 1 }}</b> 🙂"},
    {"role": "assistant", "content": "Steps:\n\n1.  first"},
    {"role": "user", "content": ""},
]


@pytest.fixture(scope="module")
def ours(smol):
    return Tokenizer(smol)


@pytest.fixture(scope="module")
def theirs(smol):
    """This class takes tokenizer.json as it is written."""
    return PreTrainedTokenizerFast.from_pretrained(smol)


@pytest.fixture
def folder(smol, tmp_path):
    shutil.copyfile(smol / "tokenizer.json", tmp_path / "tokenizer.json")
    return tmp_path


@given(st.text() | st.text(" \n\t019a.<|>'s"))
@example(PROSE)
@example("<|im_start|>a  12345\n\n2<|im_end|>")
def test_token_ids_equal_those_of_tokenizer_json(ours, theirs, text):
    assert ours.encode(text, add_special_tokens=True) == theirs.encode(text)


@pytest.mark.parametrize("opening", [[], [{"role": "system", "content": "Be brief."}]])
def test_the_real_template_equals_that_of_transformers(smol, ours, theirs, opening):
    text = ChatTemplate(smol, ours).render(opening + CONVERSATION)
    expected = theirs.apply_chat_template(opening + CONVERSATION, add_generation_prompt=True)
    assert ours.encode(text, add_special_tokens=False) == expected["input_ids"]


def test_templates_get_the_names_and_filters_that_transformers_gives(smol, ours, theirs, folder):
    source = (
        "{{ bos_token }}{{ strftime_now('%Y') | length }}\n{% for m in messages %}\n"
        "  {% if not m.content %}{% break %}{% endif %}\n"
        "{% generation %}{{ m | tojson(indent=1) }}{% endgeneration %}\n{% endfor %}{{ tools }}"
    )
    (folder / "chat_template.jinja").write_text(source)
    expected = theirs.apply_chat_template(CONVERSATION, chat_template=source, tokenize=False)
    assert ChatTemplate(folder, ours).render(CONVERSATION) == expected


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("chat_template.json", "found"),
        ("tokenizer_config.json", "found"),
        ("tokenizer_config.json", [{"name": n, "template": n} for n in ("tool_use", "default")]),
    ],
)
def test_a_template_is_found_wherever_it_is_kept(folder, name, template):
    (folder / name).write_text(json.dumps({"chat_template": template}))
    assert ChatTemplate(folder, Tokenizer(folder)).render([]) in ("found", "default")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_is_absent_or_fails_refuses_the_request(folder, source, message):
    if source:
        (folder / "chat_template.jinja").write_text(source)
    with pytest.raises(RequestError, match=message):
        ChatTemplate(folder, Tokenizer(folder)).render(CONVERSATION)


def test_the_tool_use_template_is_for_requests_with_tools(folder):
    named = [{"name": name, "template": name} for name in ("tool_use", "default")]
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": named}))
    template = ChatTemplate(folder, Tokenizer(folder))
    assert (template.render([]), template.render([], [{}])) == ("default", "tool_use")


def test_an_override_is_a_file_or_a_template(smol, ours, tmp_path):
    (path := tmp_path / "mine.jinja").write_text(source := "{{ 1 + 1 }}" * 99)
    for override in (str(path), source):
        assert ChatTemplate(smol, ours, override).render([]) == "2" * 99
    path.write_text("\n")
    refused = {"./absent.jinja": "neither a file", "{% if %}": "invalid", str(path): "empty"}
    saved = tmp_path / "chat_template.json"
    saved.write_text(json.dumps({"chat_template": "{{ messages[0].content }}"}))
    refused |= dict.fromkeys([str(saved), saved.read_text()], "was given JSON")
    for override, message in refused.items():
        with pytest.raises(SetupError, match=message):
            ChatTemplate(smol, ours, override)


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages[-1].content }}",
        "{% for part in messages[0].content %}{{ part.text }}{% endfor %}",
        "{{ tools[0].function.name }}{{ messages[1].content }}",
        "{{ needed.upper() }}{{ messages[0].content }}",
    ],
)
def test_an_override_may_want_parts_tools_or_kwargs(smol, ours, source):
    ChatTemplate(smol, ours, source).check_override({"needed": "yes"})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ .Prompt }}", "invalid"),  # Ollama's
        ("User: {{ prompt }}", "writes 'User: '"),
        ("{% for m in messages %}{{ m.text }}{% endfor %}", "does not write the user's message"),
        ("{{ conversation[0].content }}", "'conversation' is undefined"),
    ],
)
def test_a_server_does_not_start_with_an_override_that_lacks_the_message(tiny, source, message):
    with pytest.raises(SetupError, match=message):
        LLM(str(tiny), chat_template=source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ 'ab' * n }}", "too much text"),
        ("{% set all %}{% for _ in text %}{{ text }}{% endfor %}{% endset %}", "too much text"),
        ("{% for _ in text %}{% for _ in text %}{% endfor %}{% endfor %}", "too long"),
        ("{{ 2 ** n }}", "too large"),
        (REPEAT.replace("START", "3").replace("STEP", "ns.x * ns.x"), "too large"),
        *[
            (REPEAT.replace("START", start).replace("STEP", step), "too much text")
            for start, step in [
                ("'x'", "ns.x ~ ns.x"),
                ("'x'", "ns.x + ns.x"),
                ("'x' | tojson | safe", "ns.x + ns.x"),
                ("'x'", "[ns.x, ns.x] | join"),
                ("'x'", "'{0}{0}'.format(ns.x)"),
                ("'x'", "'%s%s' % (ns.x, ns.x)"),
                ("[1]", "ns.x + ns.x"),
                ("text", "[ns.x, ns.x]"),
            ]
        ],
        *[
            ("{% set _ = " + wide + " %}", "too much text")
            for wide in (
                *("text | indent(n)", "text | indent(width=n)", "text | center(n)"),
                *("text.ljust(n)", "text.zfill(n)", "'\t'.expandtabs(n)", "1 | round(n, 'ceil')"),
                *("[1] | tojson(indent=n)", "text | list | tojson(separators=[text, ''])"),
                *("[1] | batch(n, 0) | list", "[text] | map('center', n) | list"),
                *("text | replace('x', text)", "text.replace('', text)", "text.join(text)"),
                *("text | map('upper') | join(text)", "text | wordwrap(1, wrapstring=text)"),
                *("'%*d' % (n, 1)", "'%999999999999d' | format(1)", "'{:{}}'.format(1, n)"),
            )
        ],
    ],
)
def test_a_request_cannot_make_a_template_work_without_end(
    smol, ours, monkeypatch, source, message
):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.1 if message == "too long" else 60)
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS", 4 << 20)
    with pytest.raises(RequestError, match=message):
        ChatTemplate(smol, ours, source).render([], kwargs={"n": 10**12, "text": "x" * 100_000})


@pytest.mark.parametrize("operator", "+~")
def test_a_template_may_gather_a_long_conversation_in_one_variable(smol, ours, operator):
    source = (
        "{% set ns = namespace(x='') %}{% for m in messages %}"
        "{% set ns.x = ns.x OP '<' OP m.content OP '>' %}{% endfor %}{{ ns.x }}"
    )
    template = ChatTemplate(smol, ours, source.replace("OP", operator))
    messages = [{"role": "user", "content": "x" * 1000}] * 600  # the steps add up to 180 MB
    assert template.render(messages) == f"<{'x' * 1000}>" * 600


def test_metered_filters_and_methods_write_what_transformers_writes(smol, ours, theirs):
    source = (
        "{% for m in messages %}{{ m.content | indent(2) | replace('e', 'E') | center(30) }}"
        "{{ '{}: {:>{}}'.format(m.role, 5, 20) }}{{ '%s %03d' % (m.role, 10 ** 12) }}"
        "{{ m | tojson(indent=2) }}{{ m.role.replace('s', 'S').rjust(12) }}{{ 7 % 4 }}{% endfor %}"
        "{{ messages | map(attribute='role') | join(', ') }}{{ '-'.join('ab' | map('upper')) }}"
    )
    expected = theirs.apply_chat_template(CONVERSATION, chat_template=source, tokenize=False)
    assert ChatTemplate(smol, ours, source).render(CONVERSATION) == expected


def pieces(tokenizer, ids, context=()):
    detokenizer = Detokenizer(tokenizer, context)
    return [*map(detokenizer.add, ids), detokenizer.flush()]


# This vocabulary has no token for some control bytes, or for the planes from 4 up.
@given(st.text(st.characters(min_codepoint=0x20, max_codepoint=0x3FFFF, codec="utf-8")))
def test_a_character_is_held_back_until_it_is_whole(ours, text):
    assert "".join(pieces(ours, ours.encode(text, add_special_tokens=False))) == text


@given(st.lists(st.integers(0, 260) | st.integers(110, 200) | st.integers(0, 49151), max_size=60))
def test_any_ids_give_the_text_of_decoding_them_at_once(ours, ids):
    assert "".join(pieces(ours, ids)) == ours.decode(ids)


def test_bytes_that_never_make_a_character_are_not_held_for_ever(ours):
    stray = ours.encode("🙂", add_special_tokens=False)[-1]
    assert len(pieces(ours, [stray] * 100)[-1]) <= 16


def test_a_leading_space_depends_on_the_token_before(tmp_path):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1, "c": 2}, "c"))
    inner.decoder = tokenizers.decoders.Metaspace()
    inner.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path)
    assert pieces(tokenizer, [1, 2, 0]) == ["b", "c", " a", ""]
    assert pieces(tokenizer, [1], context=[0]) == [" b", ""]
    assert tokenizer.spell(1) == " b"


@given(
    st.lists(st.text("ab", max_size=4)),
    st.lists(st.text("ab", min_size=1, max_size=5), max_size=3),
)
def test_text_ends_before_the_first_stop_string_however_it_is_cut(parts, stops):
    text = expected = "".join(parts)
    for end in range(len(text) + 1):
        if matched := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(matched)]
            break
    scanner, shown = StopScanner(stops), ""
    for part in parts:
        shown += "" if scanner.found else scanner.add(part)
    assert shown + scanner.flush() == expected
    assert bool(scanner.found) == any(stop in text for stop in stops)
