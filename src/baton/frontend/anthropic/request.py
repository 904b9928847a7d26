"""The requests of /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict

from baton.errors import RequestError
from baton.frontend.admission import (
    AdmittedRequest,
    ServedModel,
    admit_conversation,
    render_unconstrained,
    tokenize_rendered,
)
from baton.frontend.anthropic.blocks import (
    Blocks,
    InputMessage,
    ToolReference,
    attachments_in,
    parts_in,
    read_turns,
)
from baton.frontend.anthropic.reply import MessagesWriter
from baton.frontend.openai.content import MediaItems
from baton.frontend.output import OutputProcessor
from baton.frontend.requests import (
    MAX_MESSAGES,
    GenerationRequest,
    Request,
    ResponseFormat,
    StopList,
    Unsupported,
)
from baton.media.intake import Attachment
from baton.text.conversation import Conversation, Function
from baton.text.grammar.compile import Structure

Messages = Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]


class MessagesTool(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    eager_input_streaming: bool | None = None
    defer_loading: bool | None = None

    @property
    def is_function(self) -> bool:
        """Any other tool runs at Anthropic, or has a schema that only Claude knows."""
        return self.type in (None, "custom")

    def __post_init__(self) -> None:
        if self.is_function and self.name is None:
            raise ValueError("Object missing required field `name`")


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def __post_init__(self) -> None:
        if self.type == "tool" and self.name is None:
            raise ValueError("Object missing required field `name`")


class ThinkingOptions(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str | None = None


class OutputConfig(Struct):
    effort: str | None = None
    format: ResponseFormat | None = None


class MessagesRequest(GenerationRequest, kw_only=True):
    prefix: ClassVar[str] = "msg_"
    warms_cache: ClassVar[bool] = True
    unsupported: ClassVar[Unsupported] = {
        name: neutral for name, neutral in GenerationRequest.unsupported.items() if name != "system"
    } | {"compaction": [], "n": [1], "prompt_logprobs": [], "thread": []}

    messages: Messages
    system: Blocks = None
    tools: list[MessagesTool] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = None  # the older name of `output_config.format`
    stop_sequences: StopList | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None

    def attachments(self) -> list[Attachment]:
        return attachments_in(self.messages)

    def stops(self) -> list[str]:
        return [*filter(None, self.stop_sequences or ()), *super().stops()]

    def structures(self) -> dict[str, Structure]:
        forms = {
            "output_config.format": self.output_config.format if self.output_config else None,
            "output_format": self.output_format,
        }
        found = {param: form.structure(param) for param, form in forms.items() if form}
        return super().structures() | {param: each for param, each in found.items() if each}

    def needs_grammar(self) -> bool:
        is_forced = bool(self.tool_choice and self.tool_choice.type in ("any", "tool"))
        return is_forced or any(t.strict for t in self.tools or ()) or super().needs_grammar()

    def as_conversation(self, items: MediaItems) -> Conversation:
        loaded = {part.name for part in parts_in(self.messages) if isinstance(part, ToolReference)}
        deferred = self._deferred(loaded)
        functions = [
            Function(tool.name or "", tool.description, tool.input_schema, tool.strict)
            for tool in self.tools or ()
            if tool.is_function and (tool.name not in deferred or tool.name in loaded)
        ]
        turns = read_turns(self.system, self.messages, items, functions)
        is_prefilled = turns[-1].role == "assistant" and not turns[-1].calls
        return Conversation(
            turns=turns,
            functions=functions,
            deferred=deferred,
            choice=self._choice(),
            parallel=not (self.tool_choice and self.tool_choice.disable_parallel_tool_use),
            system_in_place=True,
            template_kwargs=self._template_kwargs(),
            add_generation_prompt=not is_prefilled,
            continue_final_message=is_prefilled,
        )

    def admit(self, model: ServedModel, items: MediaItems | None = None) -> AdmittedRequest:
        return admit_conversation(model, self, self.as_conversation(items or {}), "messages", None)

    def writer(self, model: ServedModel, output: OutputProcessor) -> MessagesWriter:
        eager = {tool.name for tool in self.tools or () if tool.name and tool.eager_input_streaming}
        omits = bool(self.thinking and self.thinking.display == "omitted")
        return MessagesWriter(model, output, self, eager_tools=eager, omits_thinking=omits)

    def _deferred(self, loaded: set[str]) -> frozenset[str]:
        """The tools that the model is shown only where a message loads them."""
        tools = self.tools or []
        if any((tool.type or "").startswith("tool_search") for tool in tools):
            return frozenset()  # that search runs at Anthropic, so nothing would load them
        names = frozenset(tool.name for tool in tools if tool.name and tool.defer_loading)
        chosen = self.tool_choice.name if self.tool_choice else None
        return names if chosen in loaded else names - {chosen}

    def _choice(self) -> Literal["none", "auto", "required"] | Function:
        if (choice := self.tool_choice) is None or choice.type == "auto":
            return "auto"
        if choice.type == "none":
            return "none"
        chosen = [t for t in self.tools or () if choice.type == "any" or t.name == choice.name]
        if chosen and not any(tool.is_function for tool in chosen):
            kind = str(chosen[0].type)[:100]
            message = f"tool_choice asks for a tool of type {kind!r}, which this server cannot run"
            raise RequestError(message, param="tool_choice", code="unsupported_parameter")
        return "required" if choice.type == "any" else Function(choice.name or "")

    def _template_kwargs(self) -> dict[str, Any]:
        kwargs: dict[str, Any] = {}
        if self.thinking:
            kwargs["enable_thinking"] = self.thinking.type != "disabled"
        if self.output_config and self.output_config.effort:
            kwargs["reasoning_effort"] = self.output_config.effort
        return kwargs | (self.chat_template_kwargs or {})


class TokenCount(Struct):
    input_tokens: int


class CountTokensRequest(Request, kw_only=True):
    """The fields of `MessagesRequest` that shape its prompt."""

    messages: Messages
    system: Blocks = None
    tools: list[MessagesTool] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None

    def attachments(self) -> list[Attachment]:
        return attachments_in(self.messages)

    def reply(self, model: ServedModel, items: MediaItems) -> TokenCount:
        conversation = MessagesRequest(**asdict(self)).as_conversation(items)
        rendered = render_unconstrained(model, conversation)
        return TokenCount(len(tokenize_rendered(model, rendered, "messages", None)))
