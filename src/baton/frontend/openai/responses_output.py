"""/v1/responses: the reply and its stream events.

An unstreamed reply is the same object that the last event of a stream carries.
"""

import itertools
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import UNSET, DecodeError, Struct, UnsetType, json
from msgspec.structs import replace

from baton.errors import RequestError
from baton.frontend.admission import ServedModel
from baton.frontend.openai.chat import ConversationRequest, TokenLogprob, token_logprob
from baton.frontend.openai.common import CachedTokens, Json, StreamWriter, named_event, to_json
from baton.frontend.openai.tools import LOCAL_SHELL, InputReader
from baton.frontend.output import Delta, FinishReason, OutputProcessor
from baton.text.tools.parser import CallArguments, CallStart, ParsedDelta, Reasoning, Text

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


class FunctionCallItem(Struct, tag="function_call"):
    id: str
    call_id: str
    name: str
    namespace: str | UnsetType
    arguments: str = ""
    status: _Status = "in_progress"


class CustomCallItem(Struct, tag="custom_tool_call"):
    id: str
    call_id: str
    name: str
    namespace: str | UnsetType
    input: str = ""
    status: _Status = "in_progress"


class ShellAction(Struct, tag="exec"):
    command: list[str] = []
    env: dict[str, str] = {}
    working_directory: str | UnsetType = UNSET
    timeout_ms: int | UnsetType = UNSET


class ShellCallItem(Struct, tag="local_shell_call"):
    id: str
    call_id: str
    action: ShellAction
    status: _Status = "in_progress"


OutputItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | ShellCallItem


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
    created_at: int = 0
    model: str
    status: _Status | Literal["cancelled", "failed"] = "in_progress"
    output: list[OutputItem] = []
    usage: ResponseUsage | None = None
    error: Json | None = None
    incomplete_details: Json | None = None
    # These repeat the request.
    store: bool = False
    background: bool = False
    previous_response_id: str | None = None
    instructions: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    tools: list[Any]
    tool_choice: Any
    parallel_tool_calls: bool
    text: Any
    metadata: dict[str, str]


def item_id(kind: str, response_id: str, number: int) -> str:
    """It contains the response's id, so an `item_reference` needs no index to find the item."""
    return f"{kind}_{response_id.removeprefix('resp_')}{number:02x}"


class ResponsesWriter(StreamWriter[ConversationRequest]):
    """Fills in `response`, which comes with the fields that repeat the request."""

    keeps_tokens = True  # the last event repeats the whole answer

    def __init__(
        self,
        model: ServedModel,
        output: OutputProcessor,
        request: ConversationRequest,
        response: ResponsesResponse,
    ) -> None:
        super().__init__(model, output, request)
        self._parser = output.parser()
        self._offers = request.toolset().by_function
        self.response = replace(response, created_at=self._created)
        self._input = InputReader()  # of the custom tool's call that is being written
        self._shell_arguments = ""  # of the shell call that is being written
        self._item: OutputItem | None = None  # the output item that is being written
        self._pending_logprobs: list[TokenLogprob] = []  # of tokens whose text is still held back
        self.tokens = self._reasoning_tokens = 0
        self._numbers = itertools.count()
        self._events: list[bytes] | None = None  # None unless the reply is streamed

    def parts(self, choices: list[list[Delta]]) -> Iterator[bytes]:
        for delta in choices[0]:
            self._read(delta)
        yield to_json(self.response)

    def opening(self) -> bytes:
        self._events = []
        for kind in ("created", "in_progress"):
            self._emit(kind, response=self.response)
        return self._take_events()

    def events(self, delta: Delta) -> bytes:
        self._read(delta)
        return self._take_events()

    def closing(self) -> bytes:
        kind = "completed" if self.response.status == "completed" else "incomplete"
        self._emit(kind, response=self.response)
        return self._take_events()

    def failure(self, error: RequestError) -> bytes:
        self.response.status = "failed"
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self.response.error = {"code": code, "message": str(error)}
        self._emit("failed", response=self.response)
        return self._take_events()

    def _read(self, delta: Delta) -> None:
        if token := delta.token:
            self.tokens += 1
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
                    self._open(item := MessageItem(self._next_id("msg")))
                item.content[0].text += delta.text
                item.content[0].logprobs += logprobs
                self._emit_part_event("output_text.delta", delta=delta.text, logprobs=logprobs)
            case Reasoning():
                if not isinstance(item := self._item, ReasoningItem):
                    self._open(item := ReasoningItem(self._next_id("rs")))
                item.content[0].text += delta.text
                self._reasoning_tokens = self.tokens
                self._emit_part_event("reasoning_text.delta", delta=delta.text)
            case CallStart():
                self._open(self._call_item(delta))
                self._input, self._shell_arguments = InputReader(), ""
            case CallArguments():
                self._add_arguments(delta.text)

    def _call_item(self, call: CallStart) -> OutputItem:
        offer = self._offers[call.name]
        namespace = offer.namespace or UNSET
        if offer.type == LOCAL_SHELL:
            # Clients answer with either id, so they are the same.
            return ShellCallItem(call.id, call.id, ShellAction())
        if offer.type == "custom":
            return CustomCallItem(self._next_id("ctc"), call.id, offer.name, namespace)
        return FunctionCallItem(self._next_id("fc"), call.id, offer.name, namespace)

    def _next_id(self, kind: str) -> str:
        return item_id(kind, self.response.id, len(self.response.output))

    def _add_arguments(self, text: str) -> None:
        match item := self._item:
            case FunctionCallItem():
                item.arguments += text
                self._emit_item_event("function_call_arguments.delta", delta=text)
            case CustomCallItem():
                if text := self._input.add(text):
                    item.input += text
                    self._emit_item_event("custom_tool_call_input.delta", delta=text)
            case ShellCallItem():  # it has no event for a part of its action
                self._shell_arguments += text
            case _:
                raise AssertionError("the parser gave arguments outside a call")

    def _open(self, item: OutputItem) -> None:
        self._close("completed")
        self._item = item
        self.response.output.append(item)
        self._emit("output_item.added", output_index=len(self.response.output) - 1, item=item)
        if isinstance(item, MessageItem):
            item.content.append(OutputText())
        elif isinstance(item, ReasoningItem):
            item.content.append(ReasoningText())
        if isinstance(item, MessageItem | ReasoningItem):
            self._emit_part_event("content_part.added", part=item.content[0])

    def _close(self, status: _Status) -> None:
        if (item := self._item) is None:
            return
        item.status = status
        if isinstance(item, FunctionCallItem):
            self._emit_item_event(
                "function_call_arguments.done", name=item.name, arguments=item.arguments
            )
        elif isinstance(item, CustomCallItem):
            self._emit_item_event("custom_tool_call_input.done", input=item.input)
        elif isinstance(item, ShellCallItem):
            try:
                item.action = json.decode(self._shell_arguments, type=ShellAction)
            except DecodeError:  # it was cut off, and half a command must not be run
                item.status = "incomplete"
        else:
            part = item.content[0]
            if isinstance(part, OutputText):
                self._emit_part_event("output_text.done", text=part.text, logprobs=part.logprobs)
            else:
                self._emit_part_event("reasoning_text.done", text=part.text)
            self._emit_part_event("content_part.done", part=part)
        self._emit("output_item.done", output_index=len(self.response.output) - 1, item=item)
        self._item = None

    def _finish(self, ending: FinishReason) -> None:
        response, read, written = self.response, self.output.prompt_tokens, self.tokens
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
        items = self.response.output
        self._emit(kind, item_id=items[-1].id, output_index=len(items) - 1, **fields)

    def _emit(self, kind: str, **fields: object) -> None:
        if self._events is not None:
            numbered = {"sequence_number": next(self._numbers), **fields}
            self._events.append(named_event(f"response.{kind}", numbered))

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events or ())
