"""The reply of /v1/messages. An unstreamed reply is what a client builds from the stream's events.

A call's `input` must be a JSON object, and a model may write something else. So its arguments are
held until the call ends, unless its tool asks for `eager_input_streaming`.
"""

from collections.abc import Container, Iterator
from typing import Any, Literal, cast

import msgspec
from msgspec import Raw, Struct

from baton.errors import RequestError
from baton.frontend.admission import ServedModel
from baton.frontend.anthropic.errors import error_event
from baton.frontend.anthropic.signature import write_signature
from baton.frontend.openai.common import Json, StreamWriter, named_event, to_json
from baton.frontend.output import Delta, OutputProcessor
from baton.frontend.requests import GenerationRequest
from baton.text.conversation import as_json
from baton.text.tools.parser import CallArguments, CallStart, ParsedDelta, Reasoning, Text

StopReason = Literal[
    "end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"
]


class TextBlock(Struct, tag="text"):
    text: str = ""


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json = {}


OutputBlock = TextBlock | ThinkingBlock | ToolUseBlock


class ThinkingTokens(Struct):
    thinking_tokens: int


class MessagesUsage(Struct):
    input_tokens: int  # unlike OpenAI's count, it leaves out the cached tokens
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens
    cache_creation_input_tokens: int = 0


class MessagesResponse(Struct, kw_only=True):
    id: str
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[OutputBlock] = []
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    usage: MessagesUsage


class MessagesWriter(StreamWriter[GenerationRequest]):
    def __init__(
        self,
        model: ServedModel,
        output: OutputProcessor,
        request: GenerationRequest,
        *,
        eager_tools: Container[str],
        omits_thinking: bool,
    ) -> None:
        super().__init__(model, output, request)
        self._parser = output.parser()
        self._eager_tools = eager_tools
        self._omits_thinking = omits_thinking
        self._tokens = self._thinking_tokens = 0
        self._message = MessagesResponse(
            id=output.id, model=output.admitted.model_name, usage=self._usage()
        )
        self._block: OutputBlock | None = None  # the block that is being written
        self._pieces: list[str] = []  # its text so far
        self._events: list[bytes] | None = None  # None unless the reply is streamed

    def parts(self, choices: list[list[Delta]]) -> Iterator[bytes]:
        for delta in choices[0]:
            self._read(delta)
        yield to_json(self._message)

    def events(self, delta: Delta) -> bytes:
        self._events = []
        if delta.first:  # only now is it known how much of the prompt was cached
            self._message.usage = self._usage()
            self._emit("message_start", message=self._message)
        self._read(delta)
        return b"".join(self._events)

    def closing(self) -> bytes:
        message = self._message
        ending = {"stop_reason": message.stop_reason, "stop_sequence": message.stop_sequence}
        last = named_event("message_delta", {"delta": ending, "usage": message.usage})
        return last + named_event("message_stop", {})

    def failure(self, error: RequestError) -> bytes:
        return error_event(error)

    def _read(self, delta: Delta) -> None:
        self._tokens += delta.token is not None
        for parsed in self._parser.add(delta.text) + (self._parser.flush() if delta.finish else []):
            self._add(parsed)
        if delta.finish:
            self._close()
            self._message.usage = self._usage()
            self._message.stop_reason = self._stop_reason(delta)
            if self._message.stop_reason == "stop_sequence":
                self._message.stop_sequence = str(delta.stop)

    def _add(self, delta: ParsedDelta) -> None:
        """Text that is held back gives an empty event, since clients give up on a silent stream."""
        match delta:
            case Text():
                if not isinstance(self._block, TextBlock):
                    self._open(TextBlock())
                self._emit_delta("text_delta", text=delta.text)
            case Reasoning():
                if not isinstance(self._block, ThinkingBlock):
                    self._open(ThinkingBlock())
                self._thinking_tokens = self._tokens
                shown = "" if self._omits_thinking else delta.text
                self._emit_delta("thinking_delta", thinking=shown)
            case CallStart():
                self._open(ToolUseBlock(delta.id, delta.name))
                return
            case CallArguments():
                assert isinstance(self._block, ToolUseBlock)
                shown = delta.text if self._block.name in self._eager_tools else ""
                self._emit_delta("input_json_delta", partial_json=shown)
        self._pieces.append(delta.text)

    def _open(self, block: OutputBlock) -> None:
        self._close()
        self._block = block
        self._message.content.append(block)
        self._emit_block_event("start", content_block=block)

    def _close(self) -> None:
        text = "".join(self._pieces)
        match block := self._block:
            case None:
                return
            case TextBlock():
                block.text = text
            case ThinkingBlock():
                block.thinking, omitted = ("", text) if self._omits_thinking else (text, "")
                block.signature = write_signature(omitted)
                self._emit_delta("signature_delta", signature=block.signature)
            case ToolUseBlock():
                arguments = _as_object(text)
                block.input = cast(Json, Raw(arguments))
                if block.name not in self._eager_tools:
                    self._emit_delta("input_json_delta", partial_json=arguments)
        self._emit_block_event("stop")
        self._block, self._pieces = None, []

    def _stop_reason(self, last: Delta) -> StopReason | None:
        if last.finish == "abort":
            return None
        if last.finish == "length":
            is_full = self.output.prompt_tokens + self._tokens >= self._model.max_length
            was_cut = is_full and self._tokens != self._request.limit()[1]
            return "model_context_window_exceeded" if was_cut else "max_tokens"
        if last.stop in self._request.stops():
            return "stop_sequence"
        has_calls = any(isinstance(block, ToolUseBlock) for block in self._message.content)
        return "tool_use" if has_calls else "end_turn"

    def _usage(self) -> MessagesUsage:
        cached, thinking = self.output.cached_tokens, ThinkingTokens(self._thinking_tokens)
        return MessagesUsage(self.output.prompt_tokens - cached, cached, self._tokens, thinking)

    def _emit_delta(self, kind: str, **fields: str) -> None:
        self._emit_block_event("delta", delta={"type": kind, **fields})

    def _emit_block_event(self, kind: str, **fields: object) -> None:
        self._emit(f"content_block_{kind}", index=len(self._message.content) - 1, **fields)

    def _emit(self, kind: str, **fields: object) -> None:
        if self._events is not None:
            self._events.append(named_event(kind, fields))


def _as_object(arguments: str) -> str:
    """A call's arguments, or if they are not a JSON object, an object that holds their text."""
    try:
        msgspec.json.decode(arguments or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return as_json({"INVALID_JSON": arguments})
    return arguments or "{}"
