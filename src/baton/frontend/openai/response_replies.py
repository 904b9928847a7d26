"""What /v1/responses answers. A whole reply is what the last event of a stream would carry."""

import itertools
import secrets
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from baton.errors import RequestError
from baton.frontend.admission import ServedModel
from baton.frontend.openai.chat_replies import TokenLogprob, token_logprob
from baton.frontend.openai.replies import CachedTokens, Json, StreamWriter, encode, named_event
from baton.frontend.output import Delta, Ending, OutputProcessor
from baton.text.tools.parser import CallArguments, CallStart, Content, ParsedDelta, Reasoning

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


class Response(Struct, kw_only=True):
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


class ResponsesWriter(StreamWriter):
    keeps_tokens = True  # the last event repeats the whole answer

    def __init__(self, model: ServedModel, answer: OutputProcessor, repeated: Json) -> None:
        super().__init__(model, answer)
        assert answer.admitted.rendered
        self._reader = answer.admitted.rendered.parser()
        self._response = Response(
            id=answer.id, created_at=self._created, model=model.names[0], **repeated
        )
        self._item: OutputItem | None = None  # the last one, while it is open
        self._unshown: list[TokenLogprob] = []  # of tokens whose text is still held back
        self._tokens = self._reasoning_tokens = 0
        self._numbers = itertools.count()
        self._events: list[bytes] | None = None  # None unless it is streamed

    def parts(self, choices: list[list[Delta]]) -> Iterator[bytes]:
        for delta in choices[0]:
            self._read(delta)
        yield encode(self._response)

    def opening(self) -> bytes:
        self._events = []
        for kind in ("created", "in_progress"):
            self._say(kind, response=self._response)
        return self._take_events()

    def events(self, delta: Delta) -> bytes:
        self._read(delta)
        return self._take_events()

    def closing(self) -> bytes:
        kind = "completed" if self._response.status == "completed" else "incomplete"
        self._say(kind, response=self._response)
        return self._take_events()

    def failure(self, error: RequestError) -> bytes:
        self._response.status = "failed"
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self._response.error = {"code": code, "message": str(error)}
        self._say("failed", response=self._response)
        return self._take_events()

    def _read(self, delta: Delta) -> None:
        if token := delta.token:
            self._tokens += 1
            if token.logprobs:
                tokenizer = self._model.tokenizer
                self._unshown.append(token_logprob(token, tokenizer, tokenizer.spell))
        for parsed in self._reader.add(delta.text) + (self._reader.flush() if delta.finish else []):
            self._add(parsed)
        if delta.finish:
            self._finish(delta.finish)

    def _add(self, delta: ParsedDelta) -> None:
        logprobs, self._unshown = self._unshown, []
        match delta:
            case Content():
                if not isinstance(item := self._item, MessageItem):
                    self._open(item := MessageItem(f"msg_{secrets.token_hex(16)}"))
                item.content[0].text += delta.text
                item.content[0].logprobs += logprobs
                self._say_of_part("output_text.delta", delta=delta.text, logprobs=logprobs)
            case Reasoning():
                if not isinstance(item := self._item, ReasoningItem):
                    self._open(item := ReasoningItem(f"rs_{secrets.token_hex(16)}"))
                item.content[0].text += delta.text
                self._reasoning_tokens = self._tokens
                self._say_of_part("reasoning_text.delta", delta=delta.text)
            case CallStart():
                self._open(CallItem(f"fc_{secrets.token_hex(16)}", delta.id, delta.name))
            case CallArguments():
                assert isinstance(self._item, CallItem)
                self._item.arguments += delta.text
                self._say_of_item("function_call_arguments.delta", delta=delta.text)

    def _open(self, item: OutputItem) -> None:
        self._close("completed")
        self._item = item
        self._response.output.append(item)
        self._say("output_item.added", output_index=len(self._response.output) - 1, item=item)
        if isinstance(item, MessageItem):
            item.content.append(OutputText())
        elif isinstance(item, ReasoningItem):
            item.content.append(ReasoningText())
        if not isinstance(item, CallItem):
            self._say_of_part("content_part.added", part=item.content[0])

    def _close(self, status: _Status) -> None:
        if (item := self._item) is None:
            return
        item.status = status
        if isinstance(item, CallItem):
            self._say_of_item(
                "function_call_arguments.done", name=item.name, arguments=item.arguments
            )
        else:
            part = item.content[0]
            if isinstance(part, OutputText):
                self._say_of_part("output_text.done", text=part.text, logprobs=part.logprobs)
            else:
                self._say_of_part("reasoning_text.done", text=part.text)
            self._say_of_part("content_part.done", part=part)
        self._say("output_item.done", output_index=len(self._response.output) - 1, item=item)
        self._item = None

    def _finish(self, ending: Ending) -> None:
        response, read, written = self._response, self.answer.prompt_tokens, self._tokens
        if not response.output:
            self._add(Content(""))
        self._close("completed" if ending == "stop" else "incomplete")
        response.status = "completed" if ending == "stop" else "cancelled"
        if ending == "length":
            response.status = "incomplete"
            response.incomplete_details = {"reason": "max_output_tokens"}
        cached, reasoned = (
            InputTokens(self.answer.cached_tokens),
            ReasoningTokens(self._reasoning_tokens),
        )
        response.usage = ResponseUsage(read, cached, written, reasoned, read + written)

    def _say_of_part(self, kind: str, **fields: object) -> None:
        self._say_of_item(kind, content_index=0, **fields)

    def _say_of_item(self, kind: str, **fields: object) -> None:
        output = self._response.output
        self._say(kind, item_id=output[-1].id, output_index=len(output) - 1, **fields)

    def _say(self, kind: str, **fields: object) -> None:
        if self._events is not None:
            numbered = {"sequence_number": next(self._numbers), **fields}
            self._events.append(named_event(f"response.{kind}", numbered))

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events or ())
