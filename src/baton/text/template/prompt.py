"""Renders a conversation's prompt, and works around what the model's template cannot do.

The template's abilities are found by probing: rendering a small conversation and reading the
result.
"""

import functools
import re
from collections import Counter
from collections.abc import Collection
from itertools import product
from typing import Any

import msgspec
from msgspec.structs import replace

from baton.errors import RequestError, SetupError
from baton.text import cancel
from baton.text.conversation import (
    Call,
    Content,
    Conversation,
    Function,
    Turn,
    as_json,
    join,
    text_of,
)
from baton.text.template.contents import ContentWriter
from baton.text.template.model_format import choose_format
from baton.text.template.template import ChatTemplate
from baton.text.template.turns import fit_calls, fit_roles, keep_system_turns_in_place, pair_results
from baton.text.tokenizer.tokenizer import Tokenizer
from baton.text.tools.learn import Learner
from baton.text.tools.markup import landmark
from baton.text.traced import Traced, plain, trust, trust_matches

_FUNCTION = Function(
    "probe_offered",
    "A probe.",
    {"type": "object", "properties": {"x": {"type": "string", "description": "A text."}}},
)
_CALLS = [Call(f"probe000{n}", f"probe_called{n}", '{"x": "probe_value"}') for n in range(2)]
_QUESTION = Turn("user", "A question.")
_ROLES = {"s": "system", "u": "user", "t": "tool"} | dict.fromkeys("abc", "assistant")
_TAG = re.compile(r"<[^<>\s]{1,64}>|\[[^\[\]\s]{1,64}\]")


class PromptRenderer:
    def __init__(
        self, tokenizer: Tokenizer, template: ChatTemplate, calls: str, stops: Collection[str]
    ) -> None:
        """`calls` is --tool-call-parser, and `stops` are the tokens that end a reply.

        If the model's format stays unknown, Baton describes the tools in a system message instead
        of passing them to the template.
        """
        self._template = template
        self._content = ContentWriter(template)
        self._accepts = functools.cache(self._writes_every_turn)
        self._arguments_as_text = self._needs_reasoning = self._null_content = False
        self._reasoning_keys = ["reasoning", "reasoning_content"]
        self._reasoning_hides_text = False
        # A few templates refuse an assistant turn without a reasoning field, even an empty one.
        self._needs_reasoning = not self._writes_every_turn(False, "uau")
        self._find_call_fields()
        self._find_reasoning_fields()
        offer = self._probe([_QUESTION], True)
        self.supports_tools = _FUNCTION.name in offer
        learner = Learner(self._render_probe, stops)
        self.format = choose_format(learner, tokenizer, template, calls, offer)
        self.call_format = self.format.calls
        understood = bool(self.format.origin)
        self.renders_tools = understood and self.supports_tools
        # How many calls the template can write in one turn, with and without tools. 2 means any.
        self._max_calls = {
            tools: sum(understood and bool(self._history(n, tools)) for n in (1, 2))
            for tools in (False, True)
        }
        # A template that writes arguments one by one may fail on any that are not an object.
        cut = Turn("assistant", calls=[replace(_CALLS[0], arguments='{"x": "probe_value')])
        shows_cut = "probe_value" in self._probe([_QUESTION, cut], True)
        self._needs_object = bool(self._max_calls[True]) and not shows_cut
        chat = self._probe([Turn(_ROLES[letter], "A text.") for letter in "uau"], False)
        chat += self._probe([Turn("system", "A text."), _QUESTION], False)
        _check_control_tokens(tokenizer, chat)
        self._tags = self._find_tags(tokenizer, chat)
        late = self._probe([Turn(_ROLES[letter], f"probe_{letter}_") for letter in "uasu"], False)
        self._moves_system_turns = 0 <= late.find("probe_s_") < late.find("probe_a_")

    def write(self, conversation: Conversation) -> Traced:
        functions = [] if conversation.choice == "none" else conversation.functions
        functions = [each for each in functions if each.name not in conversation.deferred]
        tools = [function.as_tool() for function in functions] if self.renders_tools else []
        accepts = functools.partial(self._accepts, bool(tools))
        turns = pair_results(list(map(self._restore_tags, conversation.turns)), self.call_format)
        if conversation.system_in_place and self._moves_system_turns:
            turns = keep_system_turns_in_place(turns)
        max_calls = self._max_calls[bool(tools)]
        turns = fit_calls(turns, self.call_format, accepts, max_calls, self.renders_tools)
        if functions and not tools:
            turns = self._with_tool_instructions(turns, functions)
        turns = fit_roles(turns, accepts)
        return self._template.render(
            self._messages(turns),
            tools or None,
            kwargs=conversation.template_kwargs,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
        )

    def _find_call_fields(self) -> None:
        """Most templates want a call's arguments as an object. The rest print or concatenate them.

        Beside calls, an empty content is null for a template that would otherwise leave the calls
        out, or write an empty block of text.
        """
        lengths = {}
        for fields in product((False, True), repeat=2):
            self._arguments_as_text, self._null_content = fields
            if (history := self._history(1, True)) and "{'x': 'probe_value'}" not in history:
                lengths[fields] = self._arguments_as_text, len(history.replace("\n", ""))
        best = min(lengths, key=lengths.__getitem__, default=(False, False))
        self._arguments_as_text, self._null_content = best

    def _find_reasoning_fields(self) -> None:
        """gpt-oss's template calls reasoning `thinking`, and refuses it beside text and a call."""
        turn = Turn("assistant", calls=_CALLS[:1], reasoning="probe_thought")
        if "probe_thought" not in self._render_probe([_QUESTION, turn], [_FUNCTION], {}, False):
            self._reasoning_keys.append("thinking")
        if self._probe([_QUESTION, turn], True):
            both = replace(turn, content="A text.")
            self._reasoning_hides_text = not self._probe([_QUESTION, both], True)

    def _find_tags(self, tokenizer: Tokenizer, chat: str) -> frozenset[str]:
        """The control tokens that may appear in a reply's text, except those that delimit turns."""
        shown = tokenizer.control_ids - tokenizer.special_ids - tokenizer.media_ids
        tags = {tag for tag in map(tokenizer.piece, shown) if tag not in chat}
        markers = self.format.markers
        markup = [*self.call_format.markup, markers.think, markers.end_think]
        tags |= {tag for text in markup for tag in _TAG.findall(text) if tag not in chat}
        # A template may write these in every reply. Some end reasoning as they end a turn.
        asked = self._render_probe([_QUESTION], [], {}, False)
        thought = (landmark(markers.think), landmark(markers.end_think))
        return frozenset({*tags, *(tag for tag in thought if "think" in tag or tag not in asked)})

    def _restore_tags(self, turn: Turn) -> Turn:
        """Trusts tags such as <think> in an earlier reply, so that they become tokens again.

        The same applies to a system turn, which may show the model how to write such tags.
        """
        cancel.check()
        if turn.role not in ("assistant", "system"):
            return turn

        def tagged(text: str) -> str:
            tags = (found for found in _TAG.finditer(text) if found[0] in self._tags)
            return trust_matches(text, tags)

        content: Content = (
            tagged(turn.content)
            if isinstance(turn.content, str)
            else [tagged(part) if isinstance(part, str) else part for part in turn.content]
        )
        calls = [
            replace(call, arguments=_normalize_arguments(call.arguments, self._needs_object))
            for call in turn.calls
        ]
        reasoning = turn.reasoning and tagged(turn.reasoning)
        return replace(turn, content=content, calls=calls, reasoning=reasoning)

    def _messages(self, turns: list[Turn]) -> list[dict[str, Any]]:
        return [self._message(turn) for turn in turns]

    def _message(self, turn: Turn) -> dict[str, Any]:
        """Converts a turn for the template.

        Templates test for keys, so empty fields are omitted.
        """
        cancel.check()
        read = str if self._arguments_as_text else _arguments
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": read(call.arguments)},
            }
            for call in turn.calls
        ]
        content, reasoning = turn.content, turn.reasoning
        if self._reasoning_hides_text and calls and reasoning and content:
            content, reasoning = "", str(join("\n\n", reasoning, text_of(content)))
        optional = {"name": turn.name, "tool_calls": calls, "tool_call_id": turn.call_id}
        optional |= dict.fromkeys(self._reasoning_keys, reasoning)
        written = (
            None if self._null_content and calls and not content else self._content.write(content)
        )
        # The role is trusted, since some templates build a token from it, as in <|user|>.
        message = {"role": trust(turn.role), "content": written}
        if self._needs_reasoning and turn.role == "assistant":
            message["reasoning_content"] = ""
        return message | {key: value for key, value in optional.items() if value}

    def _with_tool_instructions(self, turns: list[Turn], functions: list[Function]) -> list[Turn]:
        listed = "\n".join(as_json(function.as_tool()["function"]) for function in functions)
        example = self.call_format.write([("function_name", '{"argument_name": "value"}')])
        offer: Content = (
            f"You can call these functions:\n{listed}\n\nTo call one, reply in this form:\n"
            + example
            + "\nIts result will be sent to you. If you need no function, just answer."
        )
        if turns and turns[0].role == "system":
            offer, turns = join("\n\n", turns[0].content, offer), turns[1:]
        return [Turn("system", offer), *turns]

    def _writes_every_turn(self, tools: bool, order: str) -> bool:
        """Whether the template writes every turn of `order`, whose letters turns.py explains."""
        call, turns = _CALLS[0], []
        for index, letter in enumerate(order):
            turn = Turn(_ROLES[letter], "" if letter == "c" else f"probe_text{index}")
            if letter in "bc":
                turn.calls = [call]
            elif letter == "t":
                turn.name, turn.call_id = call.name, call.id
            turns.append(turn)
        text = self._probe(turns, tools)
        has_call = call.name in text or call.id in text or not any(turn.calls for turn in turns)
        return has_call and all(str(turn.content) in text for turn in turns)

    def _history(self, count: int, tools: bool) -> str:
        """Renders `count` earlier calls. Returns "" if the template drops a call or a result."""
        calls = _CALLS[:count]
        results = [Turn("tool", f"result_{c.id}", c.name, call_id=c.id) for c in calls]
        text = self._probe([_QUESTION, Turn("assistant", calls=calls), *results], tools)
        written = text.count("probe_value") >= count and all(
            str(r.content) in text for r in results
        )
        return text if written else ""

    def _probe(self, turns: list[Turn], tools: bool) -> str:
        return self._render_probe(turns, [_FUNCTION] if tools else [], {}, True)

    def _render_probe(
        self, turns: list[Turn], functions: list[Function], kwargs: dict[str, Any], prompt: bool
    ) -> str:
        messages, tools = self._messages(turns), [function.as_tool() for function in functions]
        try:
            return self._template.render(
                messages, tools or None, kwargs=kwargs, add_generation_prompt=prompt
            )
        except RequestError:
            cancel.check()  # a cancelled probe must not be cached as a failure
            return ""


def _check_control_tokens(tokenizer: Tokenizer, chat: str) -> None:
    """Refuses a template whose own control tokens would reach the model as ordinary text."""
    expected = Counter(tokenizer.encode(plain(chat), add_special_tokens=False))
    missing = expected - Counter(tokenizer.encode(chat, add_special_tokens=False))
    if lost := tokenizer.control_ids.intersection(missing):
        raise SetupError(
            f"the chat template builds the token {tokenizer.piece(min(lost))} in a way that Baton "
            "cannot tell from text that a client typed; give a --chat-template that writes the "
            "token literally"
        )


def _arguments(text: str) -> dict[str, Any] | str:
    """Parses a call's arguments. Invalid ones stay a text, so the model can see them and retry."""
    try:
        value = msgspec.json.decode(text.strip() or "{}")
        if isinstance(value, str):  # the client serialised it twice
            value = msgspec.json.decode(value.strip() or "{}")
    except (msgspec.DecodeError, RecursionError):
        return text
    return {} if value is None else value if isinstance(value, dict) else text


def _normalize_arguments(text: str, needs_object: bool) -> str:
    """Rewrites arguments with the spacing and escapes that models use, whatever the client sent."""
    arguments = _arguments(text)
    if needs_object and isinstance(arguments, str):
        arguments = {"INVALID_JSON": text}
    try:
        return text if isinstance(arguments, str) else as_json(arguments)
    except RecursionError:
        return text
