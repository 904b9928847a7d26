"""What /v1/chat/completions is asked. chat_replies.py has what it answers."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from baton.api.admission import Job, ServedModel, admit_conversation
from baton.api.answer import Answer
from baton.api.chat_replies import ChatShape
from baton.api.parts import Items, Part, attachments_of, read_content
from baton.api.requests import MAX_MESSAGES, Alternatives, Generation, Unsupported, unsupported
from baton.media.intake import Attachment
from baton.protocol.errors import RequestError
from baton.text.conversation import Call, Conversation, Function, Turn

Role = Literal["system", "developer", "user", "assistant", "tool"]
ToolMode = Literal["none", "auto", "required"]
UNFORCED = (None, "none", "auto")


class CalledFunction(Struct):
    name: str
    arguments: str | None = None


class PastCall(Struct):
    function: CalledFunction
    id: str | None = None


class Message(Struct):
    role: Role
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    function_call: Any = None

    def turn(self, param: str, items: Items) -> Turn:
        if self.function_call:
            raise unsupported(f"{param}.function_call", "use tool_calls")
        if self.content is None and self.role != "assistant":
            raise RequestError(f"{param}.content is required", param=f"{param}.content")
        calls = [
            Call(call.id or "", call.function.name, call.function.arguments or "{}")
            for call in self.tool_calls or ()
        ]
        role = "system" if self.role == "developer" else self.role
        reasoning = self.reasoning or self.reasoning_content
        content = read_content(self.content, f"{param}.content", items)
        return Turn(role, content, self.name, calls, self.tool_call_id, reasoning)


class Tool(Struct):
    function: Function
    type: Literal["function"] | None = None


class Chat(Generation, kw_only=True):
    prefix: ClassVar[str] = "chatcmpl-"
    unsupported: ClassVar[Unsupported] = Generation.unsupported | {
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
        choice = self.tool_choice or "auto"
        return Conversation(
            turns=[each.turn(f"messages[{i}]", items) for i, each in enumerate(self.messages)],
            functions=[tool.function for tool in self.tools or ()],
            choice=choice.function if isinstance(choice, Tool) else choice,
            parallel=self.parallel_tool_calls is not False,
            template_kwargs=effort_kwargs(self.reasoning_effort)
            | (self.chat_template_kwargs or {}),
            add_generation_prompt=self.add_generation_prompt is not False
            and not self.continue_final_message,
            continue_final_message=bool(self.continue_final_message),
        )

    def needs_grammar(self) -> bool:
        strict = any(tool.function.strict for tool in self.tools or ())
        return strict or self.tool_choice not in UNFORCED or super().needs_grammar()

    def admit(self, model: ServedModel, items: Items | None = None) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        conversation = self.as_conversation(items or {})
        return admit_conversation(model, self, conversation, "messages", logprobs)

    def shape(self, model: ServedModel, answer: Answer) -> ChatShape:
        return ChatShape(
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
        if isinstance(message.content, list)
        for attachment in attachments_of(message.content, f"messages[{index}].content")
    ]


def effort_kwargs(effort: str | None) -> dict[str, Any]:
    """The names under which templates look for it."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
