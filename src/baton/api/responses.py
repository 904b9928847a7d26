"""What /v1/responses is asked. It keeps no state. response_replies.py has what it answers."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from baton.api.admission import Job, ServedModel, admit_conversation
from baton.api.answer import Answer
from baton.api.chat import UNFORCED, ToolMode, effort_kwargs
from baton.api.parts import Items, Part, attachments_of, read_content
from baton.api.requests import (
    MAX_MESSAGES,
    Alternatives,
    Generation,
    ResponseFormat,
    Schema,
    Unsupported,
    unsupported,
)
from baton.api.response_replies import ResponseShape
from baton.media.intake import Attachment
from baton.protocol.errors import RequestError
from baton.text.conversation import Call, Content, Conversation, Function, Turn, text_of
from baton.text.grammars import Structure

_STATE = "this server stores nothing, so send the whole conversation as input"
_CONTENT_FIELDS = {"message": "content", "function_call_output": "output"}  # that may hold media


class Item(Struct):
    """Any kind of input item, since a message need not say that it is one."""

    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[Part] | None = None


class FunctionTool(Struct):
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


class Respond(Generation, kw_only=True):
    prefix: ClassVar[str] = "resp_"
    unsupported: ClassVar[Unsupported] = Generation.unsupported | {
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
    tools: list[FunctionTool] | None = None
    tool_choice: ToolMode | NamedFunction | None = None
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
            if field := _CONTENT_FIELDS.get(item.type or "message"):
                found += attachments_of(getattr(item, field), f"input[{index}].{field}")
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
        strict = any(tool.strict for tool in self.tools or ())
        return strict or self.tool_choice not in UNFORCED or super().needs_grammar()

    def admit(self, model: ServedModel, items: Items | None = None) -> Job:
        for param in ("previous_response_id", "conversation"):
            if getattr(self, param):
                raise unsupported(param, _STATE)
        scored = "message.output_text.logprobs" in (self.include or ())
        logprobs = (self.top_logprobs or 0) if scored else None
        return admit_conversation(model, self, self.as_conversation(items or {}), "input", logprobs)

    def as_conversation(self, items: Items) -> Conversation:
        choice = self.tool_choice or "auto"
        effort = effort_kwargs(self.reasoning.effort if self.reasoning else None)
        return Conversation(
            turns=self._turns(items),
            functions=[
                Function(t.name, t.description, t.parameters, t.strict) for t in self.tools or ()
            ],
            choice=Function(choice.name) if isinstance(choice, NamedFunction) else choice,
            parallel=self.parallel_tool_calls is not False,
            template_kwargs=effort | (self.chat_template_kwargs or {}),
        )

    def shape(self, model: ServedModel, answer: Answer) -> ResponseShape:
        sampling = answer.job.prompts[0][0].sampling
        repeated = {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "tools": self.tools or [],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": self.text
            if self.text and self.text.format
            else TextOptions(TextFormat("text")),
            "metadata": self.metadata or {},
        }
        return ResponseShape(model, answer, repeated)

    def _turns(self, items: Items) -> list[Turn]:
        turns = [Turn("system", self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            return [*turns, Turn("user", self.input)]
        for index, item in enumerate(self.input):
            _add_item(turns, item, f"input[{index}]", items)
        return turns


def _add_item(turns: list[Turn], item: Item, param: str, items: Items) -> None:
    """A model's reasoning, message and calls are items of their own, and one turn to a template."""

    def needed(field: str) -> Any:
        if (value := getattr(item, field)) is None:
            raise RequestError(f"{param}.{field} is required", param=f"{param}.{field}")
        return value

    def content(field: str = "content") -> Content:
        return read_content(needed(field), f"{param}.{field}", items)

    def assistant_turn(*, after_content: bool) -> Turn:
        last = turns[-1] if turns and turns[-1].role == "assistant" else None
        if last is None or (not after_content and (last.content or last.calls)):
            turns.append(Turn("assistant"))
        return turns[-1]

    match item.type or "message":
        case "message" if item.role == "assistant":
            assistant_turn(after_content=False).content = content()
        case "message":
            role = "system" if needed("role") == "developer" else needed("role")
            turns.append(Turn(role, content()))
        case "function_call":
            call = Call(needed("call_id"), needed("name"), item.arguments or "{}")
            assistant_turn(after_content=True).calls.append(call)
        case "function_call_output":
            turns.append(Turn("tool", content("output"), call_id=needed("call_id")))
        case "reasoning":
            if item.content:
                assistant_turn(after_content=False).reasoning = text_of(content())
        case "item_reference":
            raise unsupported(f"{param}.type", _STATE)
        case _:
            raise unsupported(
                f"{param}.type", "items are messages, function calls, their outputs and reasoning"
            )
