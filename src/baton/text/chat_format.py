"""Turns a conversation into a model's prompt, with a grammar and a parser for the reply."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass

from msgspec.structs import replace

from baton.errors import RequestError
from baton.protocol.media import Item
from baton.protocol.parsers import CallFormat, ReasoningFormat
from baton.text.conversation import Conversation, Function, MediaPart, Turn, parts_of, text_of
from baton.text.grammar.compile import bounded
from baton.text.grammar.vocabulary import is_tag
from baton.text.template.placeholders import Placeholders
from baton.text.template.prompt import PromptRenderer
from baton.text.template.template import ChatTemplate
from baton.text.tokenizer.tokenizer import Tokenizer
from baton.text.tools.formats import Thinking
from baton.text.tools.grammar import reply_grammar
from baton.text.tools.markup import landmark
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
    parser: Callable[..., OutputParser]  # it takes `id_seed`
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
        stop_ids: Collection[int] = (),
    ) -> None:
        """`stop_ids` are those of the model's generation config."""
        self._tokenizer = tokenizer
        self._placeholders = template.placeholders
        self.has_template = bool(template.source)
        stops = set(filter(None, map(tokenizer.spell, {*stop_ids, *tokenizer.stop_ids})))
        self._renderer = PromptRenderer(tokenizer, template, calls, stops)
        self.format = found = self._renderer.format
        self._thinks = reasoning == "think" or (reasoning == "auto" and found.thinks)
        # The tokens that end a reply in this format, besides the model's own.
        self.stop_ids = frozenset(self._tokens(*found.calls.stops).values())
        markers = found.markers
        self._call_tokens = self._tokens(*found.calls.markup)
        self._thought_tokens = self._tokens(markers.think, markers.end_think)
        bridge = found.calls.bridge if markers.content else ""
        self._content_tokens = self._tokens(*markers.content, markers.end_content, bridge)

    @property
    def lacks_format(self) -> bool:
        """Whether the template supports tools, in a format that could not be learned."""
        return self._renderer.supports_tools and not self._renderer.renders_tools

    def describe(self) -> str:
        """The format, for the start-up log."""
        found = self.format
        example = plain(found.calls.write([("NAME", '{"KEY": "VALUE"}')]))
        if self.lacks_format:
            origin = "the chat template's own format could not be learned, so Baton asks for this"
        elif self._renderer.renders_tools:
            origin = found.origin
        else:
            origin = "the chat template shows no tools, so Baton describes them"
        thought = f"{found.markers.think.strip()}...{found.markers.end_think.strip()}"
        return f"tool calls: {example!r} ({origin})" + f"; reasoning: {thought!r}" * self._thinks

    def prepare(self, conversation: Conversation) -> RenderedPrompt:
        names = _callable_names(conversation)
        text = self._renderer.write(conversation)
        call_format, around = self.format.calls, self.format.markers
        thinking = self._thinking(conversation, text)
        # The prompt may have opened the content already.
        opened = thinking == "never" and text.rstrip().endswith(
            tuple(map(str.strip, around.content))
        )
        if around.content and (opened or (thinking == "never" and _begun(conversation))):
            around = dataclasses.replace(around, content=("", *around.content))
            call_format = dataclasses.replace(call_format, lead=call_format.bridge)
        ids = self._content_tokens | (self._call_tokens if names else {})
        ids |= {} if thinking == "never" else self._thought_tokens
        grammar = reply_grammar(conversation, call_format, around, thinking, ids)
        parser = functools.partial(
            OutputParser,
            thinking,
            call_format,
            names,
            markers=around,
            schemas={function.name: function.parameters for function in conversation.functions},
            used_ids={call.id for turn in conversation.turns for call in turn.calls},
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

    def _tokens(self, *markup: str) -> dict[str, int]:
        """The tokens in the markup that a grammar cannot spell as text, by their spelling."""
        tokenizer = self._tokenizer
        found = {t for text in markup for t in tokenizer.encode(text, add_special_tokens=False)}
        return {tokenizer.piece(t): t for t in found & tokenizer.added_ids if is_tag(tokenizer, t)}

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
        markers = self.format.markers
        think, end_think = markers.think.strip(), markers.end_think.strip()
        if begun := _begun(conversation):
            return "open" if begun.rfind(think) > begun.rfind(landmark(end_think)) else "never"
        end = prompt.rstrip()
        if end.endswith(think):
            return "open"
        # With channels, the markup that ends reasoning is also what precedes every reply.
        closed = (think + end_think, *markers.content) if markers.content else (end_think,)
        return "never" if end.endswith(tuple(map(str.strip, closed))) else "maybe"


def _begun(conversation: Conversation) -> str:
    """The start of the reply, if the client has written one."""
    return text_of(conversation.turns[-1].content) if conversation.continue_final_message else ""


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
    return frozenset(function.name for function in conversation.callable_functions())
