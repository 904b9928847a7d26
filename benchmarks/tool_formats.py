"""Checks Baton against a folder of published chat templates, such as llama.cpp's models/templates.

    python benchmarks/tool_formats.py FOLDER [--verbose] [--only TEXT]

A template supports tools if transformers renders a tool's name with it. For each such template:

- prompt: Baton's prompts through a tool loop equal transformers', as text and as tokens.
- calls: calls that the template writes parse back to the same names and arguments, wherever the
  text is cut in two, and when it comes a byte at a time.
- grammar: the grammar of `tool_choice: "required"` allows those calls. This is not in the count.

The templates come without tokenisers, so each gets one of bytes, with its tags as special tokens.
"""

import argparse
import codecs
import contextlib
import copy
import functools
import json
import re
import tempfile
from itertools import product
from pathlib import Path

import tokenizers
from llguidance import LLMatcher
from transformers.utils.chat_template_utils import render_jinja_template

from baton.errors import RequestError, SetupError
from baton.text.chat_format import ChatFormat
from baton.text.conversation import Call, Conversation, Function, Turn
from baton.text.grammar.vocabulary import grammar_tokenizer
from baton.text.template.template import ChatTemplate
from baton.text.tokenizer.tokenizer import Tokenizer
from baton.text.tools.markup import common_start
from baton.text.tools.parser import CallArguments, CallStart, Text

SPECIAL = {"bos_token": "<|bos|>", "eos_token": "<|eos|>"}
TAG = re.compile(r"<[|\uff5c][^<>\s{}'\"]+[|\uff5c]>|\[[A-Z_]{4,}\]")


def function(name, **properties):
    described = {key: schema | {"description": f"The {key}."} for key, schema in properties.items()}
    schema = {"type": "object", "properties": described, "required": list(properties)[:1]}
    return Function(name, f"Does {name}.", schema)


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
FUNCTIONS = [
    function("write_file", content=STRING, count=INTEGER, force={"type": "boolean"}, path=STRING),
    function(
        "search",
        filter={
            "type": "object",
            "properties": {"depth": INTEGER, "kind": STRING},
            "additionalProperties": STRING,
        },
        terms={"type": "array", "items": STRING},
    ),
]
CODE = 'if a < b:\n    print("é, 世界", \'x\')  # <b>\\n</b> {"k": [1]}\n'
CALLS = [
    ("write_file", {"content": CODE, "count": 3, "force": True, "path": "123"}),
    ("search", {"filter": {"depth": 2, "kind": "x"}, "terms": ["a b", "c"]}),
]
START = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Do the job."}]


class Model:
    def __init__(self, source, folder):
        self.source = source
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
        vocabulary = {letter: n for n, letter in enumerate(sorted(alphabet))}
        self.reference = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        self.reference.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.reference.decoder = tokenizers.decoders.ByteLevel()
        self.reference.add_special_tokens([*SPECIAL.values(), *sorted(set(TAG.findall(source)))])
        self.reference.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps(SPECIAL))
        self.tokenizer = Tokenizer(folder)
        self.chat = ChatFormat(self.tokenizer, ChatTemplate(folder, self.tokenizer, source))

    def prepare(self, messages, **fields):
        turns = [
            Turn(
                message["role"],
                message["content"],
                message.get("name"),
                [
                    Call(c["id"], c["function"]["name"], json.dumps(c["function"]["arguments"]))
                    for c in message.get("tool_calls", ())
                ],
                message.get("tool_call_id"),
            )
            for message in messages
        ]
        return self.chat.prepare(Conversation(turns=turns, functions=FUNCTIONS, **fields))


def renderings(source, messages, prompt=True):
    """transformers' prompts for the ways of passing these messages that the template accepts.

    Templates differ in whether arguments are an object or JSON, whether the content beside calls is
    empty or null, and whether a reply must have a field for reasoning.
    """
    tools, texts = [each.as_tool() for each in FUNCTIONS], []
    for needs_reasoning, as_text, content in product((False, True), (False, True), (None, "")):
        given = copy.deepcopy(messages)
        for message in given:
            if needs_reasoning and message["role"] == "assistant":
                message["reasoning_content"] = ""
            for call in message.get("tool_calls", ()):
                message["content"], called = content, call["function"]
                if as_text:
                    called["arguments"] = json.dumps(called["arguments"], ensure_ascii=False)
        with contextlib.suppress(Exception):  # a template may fail in any way
            [text], _ = render_jinja_template(
                [given], tools, chat_template=source, add_generation_prompt=prompt, **SPECIAL
            )
            if "{'content': 'if" not in text:  # which is a printed object
                texts.append(text)
        if texts and content == "":
            break
    return sorted(texts, key=len)


def render(source, messages, prompt=True):
    return next(iter(renderings(source, messages, prompt)), "")


def exchange(calls):
    """An assistant's turn with these calls, and their results."""
    made = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": name, "arguments": values}}
        for n, (name, values) in enumerate(calls)
    ]
    results = [
        {"role": "tool", "content": "Done.", "name": c["function"]["name"], "tool_call_id": c["id"]}
        for c in made
    ]
    return [{"role": "assistant", "content": "", "tool_calls": made}, *results]


def check_prompt(model, calls):
    later = [
        {"role": "assistant", "content": "It is done."},
        {"role": "user", "content": "Thanks."},
    ]
    loop = [*START, *exchange(calls)]
    # A template that writes no calls would lose them, so Baton must differ there.
    for messages in (START, loop, loop + later) if calls else (START, START + later):
        ours = model.prepare(messages)
        if ours.text not in renderings(model.source, messages):
            theirs = render(model.source, messages)
            at = len(common_start(ours.text, theirs))
            return f"{ours.text[at : at + 60]!r} where transformers has {theirs[at : at + 60]!r}"
        ids = model.tokenizer.encode(ours.source, add_special_tokens=False)
        if ids != model.reference.encode(ours.text).ids:
            return "the same text, but other tokens"
    return None


def reply_of(model, calls):
    """The text of calls as the template writes it after the prompt, without the end of the turn."""
    prompt = render(model.source, START).rpartition(START[-1]["content"])[2]
    whole = render(model.source, START + exchange(calls)[:1], prompt=False)
    whole = whole.rpartition(START[-1]["content"])[2]
    reply = whole.removeprefix(common_start(prompt, whole))
    # Command R+ puts a turn of its own before the reply's first tag, in a prompt only.
    return reply.removeprefix("".join(TAG.findall(prompt)[-1:]) * (not whole.startswith(prompt)))


def parse(parser, pieces):
    decoder, calls, content = codecs.getincrementaldecoder("utf-8")(), [], ""
    for delta in [
        d for piece in pieces for d in parser.add(decoder.decode(piece))
    ] + parser.flush():
        if isinstance(delta, CallStart):
            calls.append([delta.name, ""])
        elif isinstance(delta, CallArguments):
            calls[delta.index][1] += delta.text
        elif isinstance(delta, Text) and not calls:
            content += delta.text
    try:
        return content.strip(), [(name, json.loads(arguments)) for name, arguments in calls]
    except ValueError:
        return content, calls


def as_written(model, calls):
    """The reply as a model would write it after the prompt, which may open or close reasoning."""
    text, markers = reply_of(model, calls), model.chat.format.markers
    prompt, end = model.prepare(START).text.rstrip(), markers.end_think.strip()
    if prompt.endswith(end):
        return text.removeprefix(end)
    is_open = prompt.endswith(markers.think.strip())
    return markers.end_think + text if is_open and end not in text else text


def check_calls(model, calls):
    if not calls:
        return "the template writes no calls"
    data, rendered = as_written(model, calls).encode(), model.prepare(START)
    cuts = [[data[:at], data[at:]] for at in range(len(data))]
    for pieces in [*cuts, [bytes([byte]) for byte in data]]:
        if (found := parse(rendered.parser(), pieces)) != ("", calls):
            return f"{data.decode()!r} gives {found}"
    return None


def check_grammar(model, calls):
    call_format, markers = model.chat.format.calls, model.chat.format.markers
    rendered = model.prepare(START, choice="required")
    calls = calls or CALLS
    dump = functools.partial(json.dumps, ensure_ascii=False, separators=call_format.json_separators)
    text = call_format.lead + call_format.write([(name, dump(values)) for name, values in calls])
    if rendered.text.rstrip().endswith(markers.think.strip()):
        text = "Hm." + markers.end_think + text
    [end] = model.tokenizer.stop_ids
    lexicon = grammar_tokenizer(model.tokenizer, [end])
    tokens = [*model.reference.encode(text).ids, end]
    allowed = LLMatcher(lexicon, rendered.grammar, log_level=0).validate_tokens(tokens)
    if allowed < len(tokens):
        return f"stops after {model.tokenizer.decode(tokens[:allowed], keep_special=True)!r}"
    found = parse(rendered.parser(), [text.encode()])
    return None if found == ("", calls) else f"{text!r} gives {found}"


def check(source, folder):
    """What fails, by check, and the format that was found."""
    try:
        model = Model(source, folder)
    except SetupError as error:
        return {"prompt": str(error), "calls": "not loaded"}, ""
    # As many calls in one turn as the template writes.
    options = (c for c in (CALLS, CALLS[:1]) if reply_of(model, c).count(c[-1][0]))
    calls, failures = next(options, []), {}
    for name, run in ("prompt", check_prompt), ("calls", check_calls), ("grammar", check_grammar):
        try:
            failures[name] = run(model, calls)
        except RequestError as error:
            failures[name] = str(error)
    return {name: why for name, why in failures.items() if why}, model.chat.describe()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--verbose", action="store_true", help="show each format that is found")
    parser.add_argument("--only", default="", help="a regex for the names of the files to check")
    args = parser.parse_args()
    results = []
    for path in sorted(args.folder.glob("*.jinja")):
        source = path.read_text()
        if not re.search(args.only, path.name) or FUNCTIONS[0].name not in render(source, START):
            continue
        with tempfile.TemporaryDirectory() as folder:
            failures, description = check(source, Path(folder))
        results.append(failures)
        print(f"{'FAIL' if failures.keys() - {'grammar'} else 'ok  '} {path.stem}")
        for line in [description] * args.verbose + [f"{k}: {v}" for k, v in failures.items()]:
            print(f"       {line}")
    print(f"\n{len(results)} templates support tools")
    for names in ["prompt"], ["calls"], ["prompt", "calls"], ["grammar"]:
        print(f"{' and '.join(names)}: {sum(each.keys().isdisjoint(names) for each in results)}")


if __name__ == "__main__":
    main()
