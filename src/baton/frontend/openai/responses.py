"""/v1/responses: the request, and then its reply. The server stores no state between requests.

An unstreamed reply is the same object that the last event of a stream carries.
"""

import itertools
import secrets
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import astuple

from baton.errors import RequestError
from baton.frontend.admission import AdmittedRequest, ServedModel, admit_conversation
from baton.frontend.openai.chat import (
    Arguments,
    CalledFunction,
    CallId,
    ConversationRequest,
    Message,
    PastToolCall,
    Role,
    TokenLogprob,
    read_id,
    token_logprob,
)
from baton.frontend.openai.common import CachedTokens, Json, StreamWriter, named_event, to_json
from baton.frontend.openai.content import MediaItems, MessageContent, attachments_of, read_content
from baton.frontend.output import Delta, FinishReason, OutputProcessor
from baton.frontend.requests import (
    MAX_MESSAGES,
    GenerationRequest,
    ResponseFormat,
    Schema,
    Unsupported,
    unsupported,
)
from baton.media.intake import Attachment
from baton.text.conversation import Content, Conversation, Turn, text_of
from baton.text.grammar.compile import Structure
from baton.text.tools.parser import CallArguments, CallStart, ParsedDelta, Reasoning, Text

_STATE = "this server stores nothing, so send the whole conversation as input"
_CONTENT_FIELDS = {"message": "content", "function_call_output": "output"}  # where media may be


class InputItem(Struct):
    """One struct for every type of item, since a message may omit its `type`."""

    type: str | None = None
    role: Role | None = None
    content: MessageContent | UnsetType = UNSET
    call_id: CallId = None
    name: str | None = None
    arguments: Arguments = None
    output: MessageContent | UnsetType = UNSET
    # Clients may reuse a message from chat completions, with these fields.
    tool_calls: list[PastToolCall] | None = None
    tool_call_id: CallId = None
    function_call: CalledFunction | None = None


class FunctionTool(Struct, tag="function"):
    """A tool as a reply repeats it."""

    name: str
    description: str | None
    parameters: dict[str, Any] | None
    strict: bool | None


class NamedFunction(Struct, tag="function"):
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


class ResponsesRequest(ConversationRequest, kw_only=True):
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

    input: str | Annotated[list[InputItem], Meta(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[str] | None = None
    metadata: Annotated[dict[str, str], Meta(max_length=16)] | None = None
    previous_response_id: Any = None
    conversation: Any = None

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

    def admit(self, model: ServedModel, items: MediaItems | None = None) -> AdmittedRequest:
        for param in ("previous_response_id", "conversation"):
            if getattr(self, param):
                raise unsupported(param, _STATE)
        scored = "message.output_text.logprobs" in (self.include or ())
        logprobs = (self.top_logprobs or 0) if scored else None
        return admit_conversation(model, self, self.as_conversation(items or {}), "input", logprobs)

    def as_conversation(self, items: MediaItems) -> Conversation:
        turns = [Turn("system", self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            turns.append(Turn("user", self.input))
        else:
            for index, item in enumerate(self.input):
                _add_item(turns, item, f"input[{index}]", items)
        return self._conversation(turns, self.reasoning.effort if self.reasoning else None)

    def writer(self, model: ServedModel, output: OutputProcessor) -> "ResponsesWriter":
        return ResponsesWriter(model, output, self)


def _add_item(turns: list[Turn], item: InputItem, param: str, items: MediaItems) -> None:
    """Adds an item to `turns`. An assistant's reasoning, message and calls merge into one turn."""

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
            message = Message(item.role, item.content, item.name, item.tool_calls, call_id)
            message.function_call = item.function_call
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


_Status = Literal["in_progress", "completed", "incomplete"]


class OutputText(Struct, tag="output_text"):
    text: str = ""
    annotations: list[Json] = []
    logprobs: list[TokenLogprob] = []


class ReasoningText(Struct, tag="reasoning_text"):
    text: str = ""


class MessageItem(Struct, tag="message"):
    id: str
    content: list[OutputText] = []
    role: Literal["assistant"] = "assistant"
    status: _Status = "in_progress"


class ReasoningItem(Struct, tag="reasoning"):
    id: str
    content: list[ReasoningText] = []
    summary: list[Json] = []
    status: _Status = "in_progress"


class CallItem(Struct, tag="function_call"):
    id: str
    call_id: str
    name: str
    arguments: str = ""
    status: _Status = "in_progress"


OutputItem = MessageItem | ReasoningItem | CallItem


class ReasoningTokens(Struct):
    reasoning_tokens: int


class InputTokens(CachedTokens):
    cache_write_tokens: int = 0


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: InputTokens
    output_tokens: int
    output_tokens_details: ReasoningTokens
    total_tokens: int


class ResponsesResponse(Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    model: str
    status: _Status | Literal["cancelled", "failed"] = "in_progress"
    output: list[OutputItem] = []
    usage: ResponseUsage | None = None
    error: Json | None = None
    incomplete_details: Json | None = None
    store: bool = False
    # These repeat the request.
    instructions: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    tools: list[Any]
    tool_choice: Any
    parallel_tool_calls: bool
    text: Any
    metadata: dict[str, str]


class ResponsesWriter(StreamWriter[ResponsesRequest]):
    keeps_tokens = True  # the last event repeats the whole answer

    def __init__(
        self, model: ServedModel, output: OutputProcessor, request: ResponsesRequest
    ) -> None:
        super().__init__(model, output, request)
        assert output.admitted.rendered
        self._parser = output.admitted.rendered.parser()
        sampling, choice = output.admitted.prompts[0][0].sampling, request.choice()
        text = request.text
        self._response = ResponsesResponse(
            id=output.id,
            created_at=self._created,
            model=model.names[0],
            instructions=request.instructions,
            max_output_tokens=request.max_output_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            tools=[FunctionTool(*astuple(tool.read())[:4]) for tool in request.tools or ()],
            tool_choice=choice if isinstance(choice, str) else NamedFunction(choice.name),
            parallel_tool_calls=request.parallel_tool_calls is not False,
            text=text if text and text.format else TextOptions(TextFormat("text")),
            metadata=request.metadata or {},
        )
        self._item: OutputItem | None = None  # the output item that is being written
        self._pending_logprobs: list[TokenLogprob] = []  # of tokens whose text is still held back
        self._tokens = self._reasoning_tokens = 0
        self._numbers = itertools.count()
        self._events: list[bytes] | None = None  # None unless the reply is streamed

    def parts(self, choices: list[list[Delta]]) -> Iterator[bytes]:
        for delta in choices[0]:
            self._read(delta)
        yield to_json(self._response)

    def opening(self) -> bytes:
        self._events = []
        for kind in ("created", "in_progress"):
            self._emit(kind, response=self._response)
        return self._take_events()

    def events(self, delta: Delta) -> bytes:
        self._read(delta)
        return self._take_events()

    def closing(self) -> bytes:
        kind = "completed" if self._response.status == "completed" else "incomplete"
        self._emit(kind, response=self._response)
        return self._take_events()

    def failure(self, error: RequestError) -> bytes:
        self._response.status = "failed"
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self._response.error = {"code": code, "message": str(error)}
        self._emit("failed", response=self._response)
        return self._take_events()

    def _read(self, delta: Delta) -> None:
        if token := delta.token:
            self._tokens += 1
            if token.logprobs:
                tokenizer = self._model.tokenizer
                self._pending_logprobs.append(token_logprob(token, tokenizer, tokenizer.spell))
        for parsed in self._parser.add(delta.text) + (self._parser.flush() if delta.finish else []):
            self._add(parsed)
        if delta.finish:
            self._finish(delta.finish)

    def _add(self, delta: ParsedDelta) -> None:
        logprobs, self._pending_logprobs = self._pending_logprobs, []
        match delta:
            case Text():
                if not isinstance(item := self._item, MessageItem):
                    self._open(item := MessageItem(f"msg_{secrets.token_hex(16)}"))
                item.content[0].text += delta.text
                item.content[0].logprobs += logprobs
                self._emit_part_event("output_text.delta", delta=delta.text, logprobs=logprobs)
            case Reasoning():
                if not isinstance(item := self._item, ReasoningItem):
                    self._open(item := ReasoningItem(f"rs_{secrets.token_hex(16)}"))
                item.content[0].text += delta.text
                self._reasoning_tokens = self._tokens
                self._emit_part_event("reasoning_text.delta", delta=delta.text)
            case CallStart():
                self._open(CallItem(f"fc_{secrets.token_hex(16)}", delta.id, delta.name))
            case CallArguments():
                assert isinstance(self._item, CallItem)
                self._item.arguments += delta.text
                self._emit_item_event("function_call_arguments.delta", delta=delta.text)

    def _open(self, item: OutputItem) -> None:
        self._close("completed")
        self._item = item
        self._response.output.append(item)
        self._emit("output_item.added", output_index=len(self._response.output) - 1, item=item)
        if isinstance(item, MessageItem):
            item.content.append(OutputText())
        elif isinstance(item, ReasoningItem):
            item.content.append(ReasoningText())
        if not isinstance(item, CallItem):
            self._emit_part_event("content_part.added", part=item.content[0])

    def _close(self, status: _Status) -> None:
        if (item := self._item) is None:
            return
        item.status = status
        if isinstance(item, CallItem):
            self._emit_item_event(
                "function_call_arguments.done", name=item.name, arguments=item.arguments
            )
        else:
            part = item.content[0]
            if isinstance(part, OutputText):
                self._emit_part_event("output_text.done", text=part.text, logprobs=part.logprobs)
            else:
                self._emit_part_event("reasoning_text.done", text=part.text)
            self._emit_part_event("content_part.done", part=part)
        self._emit("output_item.done", output_index=len(self._response.output) - 1, item=item)
        self._item = None

    def _finish(self, ending: FinishReason) -> None:
        response, read, written = self._response, self.output.prompt_tokens, self._tokens
        if not response.output:
            self._add(Text(""))
        self._close("completed" if ending == "stop" else "incomplete")
        response.status = "completed" if ending == "stop" else "cancelled"
        if ending == "length":
            response.status = "incomplete"
            response.incomplete_details = {"reason": "max_output_tokens"}
        cached = InputTokens(self.output.cached_tokens)
        reasoned = ReasoningTokens(self._reasoning_tokens)
        response.usage = ResponseUsage(read, cached, written, reasoned, read + written)

    def _emit_part_event(self, kind: str, **fields: object) -> None:
        self._emit_item_event(kind, content_index=0, **fields)

    def _emit_item_event(self, kind: str, **fields: object) -> None:
        items = self._response.output
        self._emit(kind, item_id=items[-1].id, output_index=len(items) - 1, **fields)

    def _emit(self, kind: str, **fields: object) -> None:
        if self._events is not None:
            numbered = {"sequence_number": next(self._numbers), **fields}
            self._events.append(named_event(f"response.{kind}", numbered))

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events or ())
