"""Each family's template and tokens, and a stand-in model that writes at random under a grammar."""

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
{% if id | length != 9 or not id.isalnum() %}{{ raise_exception('bad id') }}{% endif %}{{ id }}
{%- endmacro %}{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}
{% for m in messages %}{{ m.content }}
{%- if m.role == 'tool' %}<{{ check(m.tool_call_id) }}>{% endif %}
{% for c in m.tool_calls %}[TOOL_CALLS]CALL<{{ check(c.id) }}>{% endfor %}{% endfor %}"""

# A template, added tokens, and special tokens. SmolLM2's own template knows nothing of tools.
FAMILIES = {
    "smol": (None, [], []),
    "qwen": (HERMES, ["<tool_call>", "</tool_call>", "<think>", "</think>"], []),
    "untagged": (HERMES + "{# </think> #}", [], []),
    "llama": (LLAMA, [], ["<|python_tag|>"]),
    "mistral": (MISTRAL.replace("CALL<", "[{{ c.function | tojson }}]<"), [], ["[TOOL_CALLS]"]),
    "mistral_args": (
        MISTRAL.replace("CALL<", "{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}<"),
        [],
        ["[TOOL_CALLS]", "[ARGS]"],
    ),
}


class Family:
    def __init__(self, name, smol, folder):
        source, added, special = FAMILIES[name]
        inner = tokenizers.Tokenizer.from_file(str(smol / "tokenizer.json"))
        inner.add_tokens(added)
        inner.add_special_tokens(special)
        (folder / "tokenizer.json").write_text(inner.to_str())
        self.tokenizer = Tokenizer(folder)
        self.template = ChatTemplate(
            smol, Tokenizer(smol) if not source else self.tokenizer, source
        )
        self.chat_format = ChatFormat(self.tokenizer, self.template)
        self.lexicon = grammar_tokenizer(self.tokenizer, [EOS])
        self.endings = [EOS, *range(49152, self.tokenizer.vocab), *self.encode(*'"}],_')]

    def encode(self, *texts):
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
