"""Chooses a model's format: from a flag, its response or chat template, or its tokens."""

import re
from dataclasses import dataclass, replace

from baton.text.template.template import ChatTemplate
from baton.text.tokenizer.tokenizer import Tokenizer
from baton.text.tools import formats
from baton.text.tools.formats import HARMONY, HARMONY_MARKERS, HERMES, Markers, ToolCallFormat
from baton.text.tools.learn import Learner, reads
from baton.text.tools.markup import landmark
from baton.text.tools.response_template import read_response_template

# The formats that --tool-call-parser can name.
_NAMED = {
    "hermes": [HERMES],
    "mistral": [formats.MISTRAL_LIST, formats.MISTRAL_ARGS],
    "granite": [formats.GRANITE],
    "pythonic": [formats.PYTHONIC, formats.LFM],
    "llama3_json": [formats.LLAMA],
}
# The formats that a tag gives away, for a template that writes no calls.
_TAGGED = [HERMES, *_NAMED["mistral"], formats.GRANITE, formats.LFM, formats.KIMI, formats.LLAMA]
_GRANITE_3_1_TOOLS = "<|start_of_role|>tools<|end_of_role|>"  # other versions: available_tools
_THINK_TAG = re.compile(r"<(/?)((?:\w+:)?think\w*)>|\[(/?)(THINK)\]")


@dataclass(frozen=True)
class ModelFormat:
    calls: ToolCallFormat
    origin: str  # where `calls` comes from, for the log; empty if it is only a guess
    markers: Markers
    thinks: bool  # whether there is a sign that the model reasons


def choose_format(
    learner: Learner, tokenizer: Tokenizer, template: ChatTemplate, flag: str, offer: str
) -> ModelFormat:
    """`flag` is --tool-call-parser. `offer` is a prompt with tools, if the template shows them."""
    calls, origin = learner.call_format(), "learned from the chat template"
    markers, thinks = learner.markers(calls), learner.reasoning is not None
    if template.mentions(HARMONY_MARKERS.content[0]):
        calls, origin = _harmony(calls), "gpt-oss's channels"
        markers, thinks = HARMONY_MARKERS, True
    else:
        # The chat template also shows the blanks, so what it gave is kept if the two agree.
        thought, described = read_response_template(tokenizer.config)
        if described and not (calls and _agree(calls, described)):
            calls, origin = described, "from the response template"
        if not (thought or thinks):
            thought = _mentioned_tags(tokenizer, template)
        if thought and landmark(thought.end_think) != landmark(markers.end_think):
            markers = replace(markers, think=thought.think, end_think=thought.end_think)
        thinks |= thought is not None
    if flag != "auto" and not (calls and any(_agree(calls, each) for each in _NAMED[flag])):
        calls, origin = _likeliest(_NAMED[flag], tokenizer, offer), "from --tool-call-parser"
    if not calls:
        calls = _likeliest(_TAGGED, tokenizer, offer)
        is_shown = _tag(calls) in offer or tokenizer.token_id(_tag(calls)) is not None
        is_own = is_shown and not learner.writes_calls
        origin = f"recognised by {_tag(calls)}" if is_own else ""
    if calls is formats.GRANITE and template.mentions(_GRANITE_3_1_TOOLS):
        calls = formats.GRANITE_3_1
    closing = markers.end_content
    is_in_opener = closing and landmark(closing) == landmark(calls.opener)
    if markers.content and not calls.bridge and not is_in_opener:
        # The template never puts text before a call. Where reasoning ends as content does, both
        # are messages, and the same markup leads to the next.
        is_message = markers.end_think.startswith(closing)
        calls = replace(calls, bridge=markers.end_think if is_message else closing)
    return ModelFormat(calls, origin, markers, thinks)


def _harmony(learned: ToolCallFormat | None) -> ToolCallFormat:
    """The built-in format, which also reads calls as this model's template writes them."""
    if not learned:
        return HARMONY
    heads = dict.fromkeys([*HARMONY.other_heads, learned.opener + learned.head])
    return replace(HARMONY, separator=learned.separator and HARMONY.bridge, other_heads=(*heads,))


def _agree(learned: ToolCallFormat, other: ToolCallFormat) -> bool:
    """Whether the parser of the one reads what the other writes."""
    text = other.write([("f", '{"a": "b"}')])
    return _tag(learned) == _tag(other) and reads(learned, text, "f", {"a": "b"})


def _tag(call_format: ToolCallFormat) -> str:
    return landmark(call_format.opener or call_format.bridge)


def _likeliest(known: list[ToolCallFormat], tokenizer: Tokenizer, offer: str) -> ToolCallFormat:
    """The first format whose tag is in the prompt, or else is a token, or else the first of all."""

    def evidence(each: ToolCallFormat) -> tuple[bool, bool, bool]:
        is_token = each.after_content != "" and tokenizer.token_id(_tag(each)) is not None
        has_args = each is formats.MISTRAL_ARGS and tokenizer.token_id("[ARGS]") is not None
        return each.is_marked and _tag(each) in offer, is_token, has_args

    return max(known, key=evidence)


def _mentioned_tags(tokenizer: Tokenizer, template: ChatTemplate) -> Markers | None:
    """The reasoning tags of a template that takes no reasoning, but opens or removes it."""
    if tokenizer.token_id("</think>") is not None or template.mentions("<think>", "</think>"):
        return Markers()
    for found in _THINK_TAG.finditer(template.source or ""):
        if found[1] or found[3]:
            return Markers(found[0].replace("/", ""), found[0])
    return None
