"""What /v1/chat/completions is asked. chat_replies.py has what it answers."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from baton.errors import RequestError
from baton.frontend.admission import AdmittedRequest, ServedModel, admit_conversation
from baton.frontend.openai.chat_replies import ChatWriter
from baton.frontend.openai.content import Given, Items, attachments_of, read_content
from baton.frontend.output import OutputProcessor
from baton.frontend.requests import MAX_MESSAGES, Alternatives, GenerationRequest, Unsupported
from baton.media.intake import Attachment
from baton.text.conversation import Call, Conversation, Function, Turn, as_json

Role = Literal[
    "system", "developer", "user", "assistant", "tool", "function", "human", "ai", "model"
]
ToolMode = Literal["none", "auto", "required", "any"]
Arguments = str | dict[str, Any] | None
CallId = str | int | None
UNFORCED = (None, "none", "auto")
_SYNONYMS = {
    "developer": "system",
    "function": "tool",
    "human": "user",
    "ai": "assistant",
    "model": "assistant",
}


class CalledFunction(Struct):
    name: str
    arguments: Arguments = None

    def call(self, call_id: CallId) -> Call:
        arguments = self.arguments or "{}"
        text = arguments if isinstance(arguments, str) else as_json(arguments)
        return Call(read_id(call_id) or "", self.name, text)


class PastCall(Struct):
    function: CalledFunction
    id: CallId = None


class Message(Struct):
    role: Role
    content: Given | UnsetType = UNSET
    name: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: CallId = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    function_call: CalledFunction | None = None  # the older form of one call

    def turn(self, param: str, items: Items) -> Turn:
        role = _SYNONYMS.get(self.role, self.role)
        # Such a message has its text under some other name, and must not be read as empty.
        if self.content is UNSET and role != "assistant":
            raise RequestError(f"{param}.content is required", param=f"{param}.content")
        calls = [call.function.call(call.id) for call in self.tool_calls or ()]
        if self.function_call and not calls:
            calls = [self.function_call.call(None)]
        if calls and role != "assistant":
            raise RequestError(f"{param} has calls, so its role must be assistant", param=param)
        reasoning = self.reasoning or self.reasoning_content
        content = read_content(self.given(), f"{param}.content", items)
        return Turn(role, content, self.name, calls, read_id(self.tool_call_id), reasoning)

    def given(self) -> Given:
        return None if self.content is UNSET else self.content


class Tool(Struct):
    """The function's fields are in `function`, as in chat, or beside `type`, as in responses."""

    function: Function | None = None
    type: Literal["function"] | None = None
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def __post_init__(self) -> None:
        if self.function is None and self.name is None:
            raise ValueError("Object missing required field `function`")

    def read(self) -> Function:
        flat = Function(self.name or "", self.description, self.parameters, self.strict)
        return self.function or flat


class ChatRequest(GenerationRequest, kw_only=True):
    prefix: ClassVar[str] = "chatcmpl-"
    unsupported: ClassVar[Unsupported] = GenerationRequest.unsupported | {
        "audio": [],
        "chat_template": [],
        "documents": [[]],
        "echo": [False],
        "function_call": ["none"],
        "functions": [[]],
        "modalities": [["text"]],
        "web_search_options": [],
    }

    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolMode | Tool | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    mm_processor_kwargs: dict[str, Any] | None = None

    def attachments(self) -> list[Attachment]:
        return attachments_in(self.messages)

    def as_conversation(self, items: Items) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError(
                "continue_final_message and add_generation_prompt cannot both be true",
                param="continue_final_message",
            )
        return Conversation(
            turns=[each.turn(f"messages[{i}]", items) for i, each in enumerate(self.messages)],
            functions=[tool.read() for tool in self.tools or ()],
            choice=read_choice(self.tool_choice),
            parallel=self.parallel_tool_calls is not False,
            template_kwargs=effort_kwargs(self.reasoning_effort)
            | (self.chat_template_kwargs or {}),
            add_generation_prompt=self.add_generation_prompt is not False
            and not self.continue_final_message,
            continue_final_message=bool(self.continue_final_message),
        )

    def needs_grammar(self) -> bool:
        strict = any(tool.read().strict for tool in self.tools or ())
        return strict or self.tool_choice not in UNFORCED or super().needs_grammar()

    def admit(self, model: ServedModel, items: Items | None = None) -> AdmittedRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        conversation = self.as_conversation(items or {})
        return admit_conversation(model, self, conversation, "messages", logprobs)

    def writer(self, model: ServedModel, answer: OutputProcessor) -> ChatWriter:
        return ChatWriter(
            model,
            answer,
            self,
            logprobs=bool(self.logprobs),
            tools=bool(self.tools),
            named=isinstance(self.tool_choice, Tool),
            reasoning=self.include_reasoning is not False,
        )


def attachments_in(messages: list[Message]) -> list[Attachment]:
    return [
        attachment
        for index, message in enumerate(messages)
        for attachment in attachments_of(message.given(), f"messages[{index}].content")
    ]


def read_id(given: CallId) -> str | None:
    return None if given is None else str(given)


def read_choice(choice: ToolMode | Tool | None) -> Literal["none", "auto", "required"] | Function:
    if isinstance(choice, Tool):
        return choice.read()
    return "required" if choice == "any" else choice or "auto"


def effort_kwargs(effort: str | None) -> dict[str, Any]:
    """The names under which templates look for it."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
