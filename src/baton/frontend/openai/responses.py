"""What /v1/responses is asked. It keeps no state. response_replies.py has what it answers."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import astuple

from baton.errors import RequestError
from baton.frontend.admission import AdmittedRequest, ServedModel, admit_conversation
from baton.frontend.openai.chat import (
    UNFORCED,
    Arguments,
    CalledFunction,
    CallId,
    Message,
    PastCall,
    Role,
    Tool,
    ToolMode,
    effort_kwargs,
    read_choice,
    read_id,
)
from baton.frontend.openai.content import Given, Items, attachments_of, read_content
from baton.frontend.openai.response_replies import ResponsesWriter
from baton.frontend.output import OutputProcessor
from baton.frontend.requests import (
    MAX_MESSAGES,
    Alternatives,
    GenerationRequest,
    ResponseFormat,
    Schema,
    Unsupported,
    unsupported,
)
from baton.media.intake import Attachment
from baton.text.conversation import Content, Conversation, Turn, text_of
from baton.text.grammar.compile import Structure

_STATE = "this server stores nothing, so send the whole conversation as input"
_CONTENT_FIELDS = {"message": "content", "function_call_output": "output"}  # that may hold media


class Item(Struct):
    """Any kind of input item, since a message need not say that it is one."""

    type: str | None = None
    role: Role | None = None
    content: Given | UnsetType = UNSET
    call_id: CallId = None
    name: str | None = None
    arguments: Arguments = None
    output: Given | UnsetType = UNSET
    # A message may be one of a chat completion's.
    tool_calls: list[PastCall] | None = None
    tool_call_id: CallId = None
    function_call: CalledFunction | None = None


class FunctionTool(Struct):
    """A tool as a reply repeats it."""

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class NamedFunction(Struct):
    type: Literal["function"]
    name: str


class TextFormat(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: TextFormat | None = None


class ReasoningOptions(Struct):
    effort: str | None = None


class ResponsesRequest(GenerationRequest, kw_only=True):
    prefix: ClassVar[str] = "resp_"
    unsupported: ClassVar[Unsupported] = GenerationRequest.unsupported | {
        "background": [False],
        "context_management": [[]],
        "include_reasoning": [True],
        "n": [1],
        "previous_input_messages": [[]],
        "prompt": [],
        "prompt_logprobs": [],
    }

    input: str | Annotated[list[Item], Meta(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolMode | Tool | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[str] | None = None
    top_logprobs: Alternatives | None = None
    metadata: Annotated[dict[str, str], Meta(max_length=16)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    previous_response_id: Any = None
    conversation: Any = None
    mm_processor_kwargs: dict[str, Any] | None = None

    def attachments(self) -> list[Attachment]:
        found: list[Attachment] = []
        for index, item in enumerate(self.input if isinstance(self.input, list) else ()):
            field = _CONTENT_FIELDS.get(item.type or "message")
            if field and (content := getattr(item, field)) is not UNSET:
                found += attachments_of(content, f"input[{index}].{field}")
        return found

    def limit(self) -> tuple[str, int | None]:
        if self.max_output_tokens is None and (shared := super().limit())[1] is not None:
            return shared
        return "max_output_tokens", self.max_output_tokens

    def structures(self) -> dict[str, Structure]:
        form = self.text.format if self.text else None
        structure = form and ResponseFormat(form.type, Schema(form.schema)).structure("text.format")
        return super().structures() | ({"text.format": structure} if structure else {})

    def needs_grammar(self) -> bool:
        strict = any(tool.read().strict for tool in self.tools or ())
        return strict or self.tool_choice not in UNFORCED or super().needs_grammar()

    def admit(self, model: ServedModel, items: Items | None = None) -> AdmittedRequest:
        for param in ("previous_response_id", "conversation"):
            if getattr(self, param):
                raise unsupported(param, _STATE)
        scored = "message.output_text.logprobs" in (self.include or ())
        logprobs = (self.top_logprobs or 0) if scored else None
        return admit_conversation(model, self, self.as_conversation(items or {}), "input", logprobs)

    def as_conversation(self, items: Items) -> Conversation:
        effort = effort_kwargs(self.reasoning.effort if self.reasoning else None)
        return Conversation(
            turns=self._turns(items),
            functions=[tool.read() for tool in self.tools or ()],
            choice=read_choice(self.tool_choice),
            parallel=self.parallel_tool_calls is not False,
            template_kwargs=effort | (self.chat_template_kwargs or {}),
        )

    def writer(self, model: ServedModel, answer: OutputProcessor) -> ResponsesWriter:
        sampling = answer.admitted.prompts[0][0].sampling
        functions, choice = map(Tool.read, self.tools or ()), read_choice(self.tool_choice)
        repeated = {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "tools": [FunctionTool("function", *astuple(function)) for function in functions],
            "tool_choice": choice
            if isinstance(choice, str)
            else NamedFunction("function", choice.name),
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": self.text
            if self.text and self.text.format
            else TextOptions(TextFormat("text")),
            "metadata": self.metadata or {},
        }
        return ResponsesWriter(model, answer, repeated)

    def _turns(self, items: Items) -> list[Turn]:
        turns = [Turn("system", self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            return [*turns, Turn("user", self.input)]
        for index, item in enumerate(self.input):
            _add_item(turns, item, f"input[{index}]", items)
        return turns


def _add_item(turns: list[Turn], item: Item, param: str, items: Items) -> None:
    """A model's reasoning, message and calls are items of their own, and one turn to a template."""

    def missing(field: str) -> RequestError:
        return RequestError(f"{param}.{field} is required", param=f"{param}.{field}")

    def content(field: str) -> Content:
        if (given := getattr(item, field)) is UNSET:
            raise missing(field)
        return read_content(given, f"{param}.{field}", items)

    last = turns[-1] if turns and turns[-1].role == "assistant" else None
    match item.type or "message":
        case "message":
            if item.role is None:
                raise missing("role")
            call_id = item.call_id if item.tool_call_id is None else item.tool_call_id
            message = Message(
                item.role,
                item.content,
                item.name,
                item.tool_calls,
                call_id,
                function_call=item.function_call,
            )
            turn = message.turn(param, items)
            if last and turn.role == "assistant" and not last.content:
                last.content = turn.content
                last.calls += turn.calls
            else:
                turns.append(turn)
        case "function_call":
            if item.name is None:
                raise missing("name")
            if not last:
                turns.append(Turn("assistant"))
            turns[-1].calls.append(CalledFunction(item.name, item.arguments).call(item.call_id))
        case "function_call_output":
            turns.append(Turn("tool", content("output"), item.name, call_id=read_id(item.call_id)))
        case "reasoning":
            if item.content:
                turns.append(Turn("assistant", reasoning=text_of(content("content"))))
        case "item_reference":
            raise unsupported(f"{param}.type", _STATE)
        case _:
            raise unsupported(
                f"{param}.type", "items are messages, function calls, their outputs and reasoning"
            )
