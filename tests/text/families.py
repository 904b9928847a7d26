"""Each family's template and tokens, and a stand-in model that writes at random under a grammar."""

import functools
import json
import random

import numpy as np
import tokenizers
from llguidance import LLMatcher

from baton.text.chat_format import ChatFormat
from baton.text.grammar.vocabulary import grammar_tokenizer
from baton.text.template.template import ChatTemplate
from baton.text.tokenizer.tokenizer import Tokenizer
from baton.text.tools.parser import CallArguments, CallStart, Reasoning, Text
from baton.text.traced import plain

EOS = 2

HERMES = """{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}
{% for m in messages %}({{ m.role }}){{ m.reasoning_content }}{{ m.content }}
{%- for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}(end)
{%- endfor %}{% if add_generation_prompt %}(assistant){{ opening }}{% endif %}"""

LLAMA = """{% if tools is not none %}{{ tools | tojson }}{% endif %}
{% for m in messages %}({{ m.role }}){{ m.content }}
{%- if 'tool_calls' in m %}
{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}
{% set f = m.tool_calls[0].function %}
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{%- endif %}{% endfor %}(assistant)"""

MISTRAL = """{% macro check(id) %}
{% if id | length != 9 or not id.isalnum() %}{{ raise_exception('bad id') }}{% endif %}
{% endmacro %}{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}
{% for m in messages %}{{ m.content }}
{%- if m.role == 'tool' %}{{ check(m.tool_call_id) }}<{{ m.tool_call_id }}>{% endif %}
{% for c in m.tool_calls %}{{ check(c.id) }}CALL{% endfor %}{% endfor %}"""
LISTED = """{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ (c.function | tojson)[:-1] -}}
, "id": "{{ c.id }}"}{{ ']' if loop.last }}"""
NAMED = """[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]
{{- c.function.arguments | tojson }}"""

# CALLS stands for a turn's calls, and THOUGHT for its reasoning.
CHATML = """{% if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}THOUGHT{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}{% set name, arguments = c.function.name, c.function.arguments %}
CALLS{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
PLAIN = "{{ v if v is string else v | tojson }}"


def chatml(calls, thought="<think>\n{{ m.reasoning_content }}\n</think>\n\n", macros=""):
    return macros + CHATML.replace("CALLS", calls).replace("THOUGHT", thought)


TAGGED = chatml(
    """{{ '\\n' if m.content or not loop.first }}<call>
<function={{ name }}>
{% for k, v in arguments.items() %}<parameter={{ k }}>
{{ v | tojson if v is mapping or (v is iterable and v is not string) else v }}
</parameter>
{% endfor %}</function>
</call>"""
)
TYPED = chatml(
    """{{ '<calls>' if loop.first }}<invoke name="{{ name }}">
{%- for k, v in arguments.items() %}<arg name="{{ k }}" text="{{ v is string }}">PLAIN</arg>
{%- endfor %}</invoke>{{ '</calls>' if loop.last }}""".replace("PLAIN", PLAIN),
    "<muse>{{ m.reasoning_content }}</muse>",
)
KEYED = chatml(
    """<call>{{ name }}{% for k, v in arguments.items() %}<key>{{ k }}</key><value>PLAIN</value>
{%- endfor %}</call>""".replace("PLAIN", PLAIN)
)
PYTHONIC = chatml(
    """{{ '<|calls|>[' if loop.first else ', ' }}{{ name }}(
{%- for k, v in arguments.items() %}{{ k }}={{ v if v is boolean or v is none else v | tojson }}
{{- ', ' if not loop.last }}{% endfor %}){{ ']<|end_calls|>' if loop.last }}"""
)
QUOTED = chatml(
    "<|call>call:{{ name }}{{ spell(arguments) }}<call|>",
    "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
    """{% macro spell(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}
{%- for k, x in v | dictsort %}{{ k }}:{{ spell(x) }}{{ ',' if not loop.last }}{% endfor %}}
{%- elif v is iterable %}[{% for x in v %}{{ spell(x) }}{{ ',' if not loop.last }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}""",
)
NESTED = chatml(
    """<|ns|><invoke name="{{ name }}">{{ spell(arguments) }}<|ns|></invoke>""",
    macros="""{% macro spell(v) %}{% if v is mapping %}
{% for k, x in v.items() %}<|ns|><{{ k }}>{{ spell(x) }}<|ns|></{{ k }}>{% endfor %}
{% elif v is iterable and v is not string %}
{% for x in v %}<|ns|><item>{{ spell(x) }}<|ns|></item>{% endfor %}
{% else %}PLAIN{% endif %}{% endmacro %}""".replace("PLAIN", PLAIN),
)
NAME_IN_ID = chatml("<|call|>{{ c.id }}<|arguments|>{{ arguments | tojson }}<|end_call|>")
CHANNELS = """{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}
{% for m in messages %}{% if m.role != 'assistant' %}
<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% continue %}{% endif %}
{% if m.thinking and m.content and m.tool_calls %}{{ raise_exception('not both') }}{% endif %}
{% set thought = m.thinking or m.tool_calls and m.content %}{% if thought %}
<|start|>assistant<|channel|>analysis<|message|>{{ thought }}<|end|>{% endif %}
{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}
<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>
{{- f.arguments | tojson }}<|call|>
{%- else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}
{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"""
# It shows tools and takes results, but writes no calls.
UNWRITTEN = chatml("").replace("{{ tools |", "Use <|tool_call|> and a list. {{ tools |")
SORTED = UNWRITTEN + "{# <|start_of_role|>tools<|end_of_role|> #}"  # as Granite 3.1's

# A template, added tokens, and special tokens. SmolLM2's own template knows nothing of tools.
FAMILIES = {
    "smol": (None, [], []),
    "qwen": (HERMES, ["<tool_call>", "</tool_call>", "<think>", "</think>"], []),
    "untagged": (HERMES + "{# </think> #}", [], []),
    "llama": (LLAMA, [], ["<|python_tag|>"]),
    "mistral": (MISTRAL.replace("CALL{", LISTED + "{"), [], ["[TOOL_CALLS]"]),
    "mistral_args": (MISTRAL.replace("CALL{", NAMED + "{"), [], ["[TOOL_CALLS]", "[ARGS]"]),
    "tagged": (TAGGED, ["<call>", "</call>", "<think>", "</think>"], []),
    "typed": (TYPED, [], []),
    "keyed": (KEYED, ["<call>", "</call>", "<key>", "</key>", "<value>", "</value>"], []),
    "pythonic": (PYTHONIC, [], ["<|calls|>", "<|end_calls|>"]),
    "quoted": (QUOTED, [], ["<|call>", "<call|>", "<|q|>", "<|channel>", "<channel|>"]),
    "nested": (NESTED, [], ["<|ns|>"]),
    "name_in_id": (NAME_IN_ID, [], ["<|call|>", "<|arguments|>", "<|end_call|>"]),
    "channels": (
        CHANNELS,
        [],
        [f"<|{name}|>" for name in ("start", "end", "message", "channel", "constrain", "call")],
    ),
    "unwritten": (UNWRITTEN, [], ["<|tool_call|>"]),
    "name_last": (SORTED, [], ["<|tool_call|>"]),
}


# These get only the single bytes of SmolLM2's vocabulary, which load in no time.
SMALL = list(FAMILIES)[list(FAMILIES).index("tagged") :]


@functools.cache
def _tokenizer_json(smol, whole):
    file = json.loads((smol / "tokenizer.json").read_text())
    if not whole:
        vocab = {piece: n for piece, n in file["model"]["vocab"].items() if n < 256}
        file["model"] |= {"vocab": vocab, "merges": []}
    return json.dumps(file)


class Family:
    def __init__(self, name, smol, folder):
        source, added, special = FAMILIES[name]
        inner = tokenizers.Tokenizer.from_str(_tokenizer_json(smol, whole=name not in SMALL))
        words = inner.get_vocab_size()
        inner.add_tokens(added)
        inner.add_special_tokens(special)
        (folder / "tokenizer.json").write_text(inner.to_str())
        self.tokenizer = Tokenizer(folder)
        self.template = ChatTemplate(
            smol, Tokenizer(smol) if not source else self.tokenizer, source
        )
        self.chat_format = ChatFormat(self.tokenizer, self.template)
        self.calls = self.chat_format.format.calls
        self.endings = [EOS, *range(words, self.tokenizer.vocab), *self.encode(*'"}],_')]

    @functools.cached_property
    def lexicon(self):
        return grammar_tokenizer(self.tokenizer, [EOS])

    def encode(self, *texts):
        texts = map(plain, texts)  # a model's tags are tokens wherever they stand
        return [t for text in texts for t in self.tokenizer.encode(text, add_special_tokens=False)]

    def allows(self, grammar, text):
        matcher = LLMatcher(self.lexicon, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(self.encode(text)) and matcher.is_accepting()

    def wander(self, grammar, seed, markers=frozenset(), opening=""):
        """The text of a random walk to EOS. It leans to tokens that end or join things."""
        rng, matcher = random.Random(seed), LLMatcher(self.lexicon, grammar, log_level=0)
        tokens = self.encode(opening)
        assert matcher.consume_tokens(tokens)
        for _ in range(2000):
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: self.tokenizer.vocab]
            assert not matcher.is_error(), matcher.get_error()
            endings = [token for token in self.endings if allowed[token]]
            options = endings if endings and rng.random() < 0.5 else np.flatnonzero(allowed)
            if (token := int(options[rng.randrange(len(options))])) == EOS:
                assert self.tokenizer.special_ids.intersection(tokens) <= markers
                return b"".join(map(self.tokenizer.token_bytes, tokens)).decode()
            matcher.consume_token(token)
            tokens.append(token)
        raise AssertionError(f"no end to {json.dumps(self.lexicon.decode_str(tokens))}")


def read(parser, pieces):
    """A reply's reasoning, content and calls."""
    texts, calls = {Reasoning: "", Text: ""}, []
    for delta in [delta for piece in pieces for delta in parser.add(piece)] + parser.flush():
        if isinstance(delta, CallStart):
            assert delta.index == len(calls)
            calls.append((delta.name, ""))
        elif isinstance(delta, CallArguments):
            assert delta.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + delta.text)
        else:
            texts[type(delta)] += delta.text
    return texts[Reasoning], texts[Text], calls
