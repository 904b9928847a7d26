"""Turns a conversation into a model's prompt, with a grammar and a parser for the reply."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from baton.errors import RequestError
from baton.protocol.media import Item
from baton.protocol.parsers import CallFormat, ReasoningFormat
from baton.text.conversation import Conversation, Function, MediaPart, Turn, parts_of, text_of
from baton.text.grammar.compile import bounded
from baton.text.template.placeholders import Placeholders
from baton.text.template.prompt import PromptRenderer
from baton.text.template.template import ChatTemplate
from baton.text.tokenizer.tokenizer import Tokenizer
from baton.text.tools.formats import END_THINK, THINK, Thinking, allowed_formats
from baton.text.tools.grammar import reply_grammar
from baton.text.tools.parser import NAME, OutputParser
from baton.text.traced import is_trusted, plain

MAX_FUNCTIONS = 128
MAX_FUNCTIONS_BYTES = 512 << 10
_MAX_NAME = 128


@dataclass(frozen=True)
class RenderedPrompt:
    text: str  # the prompt, with its special tokens written out
    grammar: str | None
    markers: frozenset[int]  # special tokens that the parser needs to see as text
    parser: Callable[[], OutputParser]
    source: str  # the text to tokenise: `Traced`, with media placeholders expanded
    items: tuple[Item, ...] = ()  # the media, in the prompt's order
    lacks_start: bool = False  # whether the tokeniser should add BOS and the like


class ChatFormat:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        calls: CallFormat = "auto",
        reasoning: ReasoningFormat = "auto",
    ) -> None:
        self._tokenizer = tokenizer
        self._placeholders = template.placeholders
        call_formats = allowed_formats(tokenizer, calls)
        self._renderer = PromptRenderer(tokenizer, template, call_formats, forced=calls != "auto")
        hinted = template.mentions(THINK, END_THINK) or tokenizer.token_id(END_THINK) is not None
        self._thinks = reasoning == "think" or (reasoning == "auto" and hinted)

    def prepare(self, conversation: Conversation) -> RenderedPrompt:
        names = _callable_names(conversation)
        text = self._renderer.write(conversation)
        call_format, thinking = self._renderer.call_format, self._thinking(conversation, text)
        tags = call_format.tags if names else ()
        tags += () if thinking == "never" else (THINK, END_THINK)
        ids = {tag: token for tag in tags if (token := self._tokenizer.token_id(tag)) is not None}
        grammar = reply_grammar(conversation, call_format, thinking, ids)
        parser = functools.partial(
            OutputParser,
            thinking,
            call_format,
            names,
            parallel=conversation.parallel,
            enforced=grammar is not None,
            forced=conversation.choice not in ("auto", "none"),
            anywhere=conversation.structure is None,  # a structure's strings may hold any text
        )
        markers = frozenset(ids.values()) & self._tokenizer.special_ids
        if not (placeholders := self._placeholders):
            return RenderedPrompt(plain(text), grammar, markers, parser, source=text)
        media = conversation.media()
        source, items = placeholders.fill(text, media)
        if len(items) < len(media):
            raise self._dropped_media_error(conversation, placeholders)
        # transformers' processors add special tokens, unless the template has written BOS itself.
        start = self._tokenizer.special_tokens.get("bos_token")
        lacks_start = not (start and text.startswith(start) and is_trusted(text, 0, len(start)))
        return RenderedPrompt(plain(text), grammar, markers, parser, source, items, lacks_start)

    def _dropped_media_error(
        self, conversation: Conversation, placeholders: Placeholders
    ) -> RequestError:
        """The error for a template that drops a media part.

        It names a part whose removal leaves the number of placeholders unchanged.
        """

        def count(turns: list[Turn]) -> int:
            text = self._renderer.write(replace(conversation, turns=turns))
            return len(list(placeholders.find(text)))

        def without(media_part: MediaPart, turn: Turn) -> Turn:
            return replace(
                turn, content=["" if p is media_part else p for p in parts_of(turn.content)]
            )

        turns, media = conversation.turns, conversation.media()
        written = count(turns)
        dropped = (m for m in media if count([without(m, turn) for turn in turns]) == written)
        media_part = next(dropped, media[-1])
        return RequestError(
            f"{media_part.param}: the model's chat template leaves out this {media_part.modality}; "
            "put it in a user message, or serve the model with another --chat-template",
            param=media_part.param,
        )

    def _thinking(self, conversation: Conversation, prompt: str) -> Thinking:
        """Whether the reply starts inside a reasoning block, may open one, or has none."""
        if not self._thinks:
            return "never"
        end = prompt.rstrip()
        if conversation.continue_final_message and (
            begun := text_of(conversation.turns[-1].content)
        ):
            return "open" if begun.rfind(THINK) > begun.rfind(END_THINK) else "never"
        return "open" if end.endswith(THINK) else "never" if end.endswith(END_THINK) else "maybe"


def _callable_names(conversation: Conversation) -> frozenset[str]:
    """Validates the request's tools, and returns the names that the model may call."""
    functions, choice = conversation.functions, conversation.choice
    if len(functions) > MAX_FUNCTIONS:
        raise RequestError(f"tools may list {MAX_FUNCTIONS} functions", param="tools")
    bounded(functions, MAX_FUNCTIONS_BYTES, "tools", "tools")
    names = frozenset(function.name for function in functions)
    if not all(0 < len(name) <= _MAX_NAME and NAME.fullmatch(name) for name in names):
        raise RequestError(
            f"a function's name is 1 to {_MAX_NAME} letters, digits or any of _-./:", param="tools"
        )
    if len(names) < len(functions):
        raise RequestError("two functions have the same name", param="tools")
    if isinstance(choice, Function) and choice.name not in names:
        raise RequestError("tool_choice names a function that is not in tools", param="tool_choice")
    if choice == "required" and not names:
        raise RequestError("tool_choice requires a call, but tools is empty", param="tool_choice")
    return frozenset() if choice == "none" else names
