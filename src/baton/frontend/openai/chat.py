"""/v1/chat/completions: the request, and then its reply."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from baton.errors import RequestError
from baton.frontend.admission import AdmittedRequest, ServedModel, admit_conversation
from baton.frontend.openai.common import (
    LAZY_LIST,
    ChunkWriter,
    PredictionTokens,
    PromptLogprobs,
    Usage,
    json_parts,
)
from baton.frontend.openai.content import MediaItems, MessageContent, attachments_of, read_content
from baton.frontend.openai.tools import (
    InputReader,
    Tool,
    ToolChoice,
    ToolMode,
    Toolset,
    input_arguments,
)
from baton.frontend.output import Delta, FinishReason, OutputProcessor
from baton.frontend.requests import (
    MAX_MESSAGES,
    Alternatives,
    GenerationRequest,
    Unsupported,
    unsupported,
)
from baton.media.intake import Attachment
from baton.protocol.messages import Token
from baton.text.conversation import Call, Conversation, Turn, as_json
from baton.text.tokenizer.tokenizer import Tokenizer
from baton.text.tools.parser import CallArguments, CallStart, ParsedDelta, Reasoning, Text

Role = Literal[
    "system", "developer", "user", "assistant", "tool", "function", "human", "ai", "model"
]
Arguments = str | dict[str, Any] | None
CallId = str | int | None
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


class CalledCustomTool(Struct):
    name: str
    input: str


class PastToolCall(Struct):
    function: CalledFunction | None = None
    id: CallId = None
    custom: CalledCustomTool | None = None

    def __post_init__(self) -> None:
        if not (self.function or self.custom):
            raise ValueError("Object missing required field `function`")

    def call(self) -> Call:
        if custom := self.custom:
            return CalledFunction(custom.name, input_arguments(custom.input)).call(self.id)
        assert self.function
        return self.function.call(self.id)


class Message(Struct):
    role: Role
    content: MessageContent | UnsetType = UNSET
    name: str | None = None
    tool_calls: list[PastToolCall] | None = None
    tool_call_id: CallId = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    function_call: CalledFunction | None = None  # the older form of one call

    def turn(self, param: str, items: MediaItems) -> Turn:
        role = _SYNONYMS.get(self.role, self.role)
        # Refuse it: the client probably put the text under another key, and it would be lost.
        if self.content is UNSET and role != "assistant":
            raise RequestError(f"{param}.content is required", param=f"{param}.content")
        calls = [call.call() for call in self.tool_calls or ()]
        if self.function_call and not calls:
            calls = [self.function_call.call(None)]
        if calls and role != "assistant":
            raise RequestError(f"{param} has calls, so its role must be assistant", param=param)
        reasoning = self.reasoning or self.reasoning_content
        content = read_content(self.given(), f"{param}.content", items)
        return Turn(role, content, self.name, calls, read_id(self.tool_call_id), reasoning)

    def given(self) -> MessageContent:
        return None if self.content is UNSET else self.content


class PredictedPart(Struct):
    text: str
    type: Literal["text"] | None = None


class Prediction(Struct):
    """A text that the client expects the answer to be like. It is a source of drafts."""

    content: str | list[PredictedPart]
    type: Literal["content"] | None = None

    def text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "".join(part.text for part in content)


class ConversationRequest(GenerationRequest, kw_only=True):
    """The fields that /v1/chat/completions and /v1/responses share."""

    top_logprobs: Alternatives | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolMode | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None

    def toolset(self) -> Toolset:
        return Toolset(self.tools or ())

    def needs_grammar(self) -> bool:
        strict = any(function.strict for function in self.toolset().functions)
        return strict or self.tool_choice not in (None, "none", "auto") or super().needs_grammar()

    def _conversation(self, turns: list[Turn], effort: str | None) -> Conversation:
        # Templates look for the reasoning effort under either of these names.
        thinking = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        toolset = self.toolset()
        choice, allowed = toolset.choose(self.tool_choice)
        return Conversation(
            turns=turns,
            functions=toolset.functions,
            choice=choice,
            allowed=allowed,
            parallel=self.parallel_tool_calls is not False,
            template_kwargs=(thinking if effort else {}) | (self.chat_template_kwargs or {}),
        )


class ChatRequest(ConversationRequest, kw_only=True):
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
    reasoning_effort: str | None = None
    include_reasoning: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    prediction: Prediction | None = None

    def attachments(self) -> list[Attachment]:
        return attachments_in(self.messages)

    def as_conversation(self, items: MediaItems) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError(
                "continue_final_message and add_generation_prompt cannot both be true",
                param="continue_final_message",
            )
        for index, tool in enumerate(self.tools or ()):
            if tool.type in ("namespace", "local_shell"):  # a chat's reply has no form for them
                raise unsupported(f"tools[{index}].type", f"{tool.type} needs /v1/responses")
        turns = [each.turn(f"messages[{i}]", items) for i, each in enumerate(self.messages)]
        conversation = self._conversation(turns, self.reasoning_effort)
        conversation.continue_final_message = continues = bool(self.continue_final_message)
        conversation.add_generation_prompt = not (continues or self.add_generation_prompt is False)
        return conversation

    def admit(self, model: ServedModel, items: MediaItems | None = None) -> AdmittedRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        conversation = self.as_conversation(items or {})
        prediction = self.prediction.text() if self.prediction else ""
        return admit_conversation(model, self, conversation, "messages", logprobs, prediction)

    def writer(self, model: ServedModel, output: OutputProcessor) -> "ChatWriter":
        return ChatWriter(model, output, self)


def attachments_in(messages: list[Message]) -> list[Attachment]:
    return [
        attachment
        for index, message in enumerate(messages)
        for attachment in attachments_of(message.given(), f"messages[{index}].content")
    ]


def read_id(given: CallId) -> str | None:
    return None if given is None else str(given)


class Alternative(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class CallFunction(Struct):
    name: str | UnsetType
    arguments: str


class CallCustom(Struct):
    name: str | UnsetType
    input: str


class ToolCall(Struct):
    index: int | UnsetType
    id: str | UnsetType = UNSET
    type: Literal["function", "custom"] | UnsetType = UNSET
    function: CallFunction | UnsetType = UNSET
    custom: CallCustom | UnsetType = UNSET


class ChatMessage(Struct):
    """The assistant's whole message, or the part that one stream event adds."""

    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET  # the same, under the name that older clients read
    tool_calls: list[ToolCall] | UnsetType = UNSET


class ChatChoice(Struct):
    index: int
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | Literal["tool_calls"] | None
    stop_reason: str | int | None
    token_ids: list[int] | UnsetType = UNSET
    message: ChatMessage | UnsetType = UNSET
    delta: ChatMessage | UnsetType = UNSET


class ChatCompletion(Struct):
    id: str
    created: int
    model: str
    system_fingerprint: str | None
    object: Literal["chat.completion", "chat.completion.chunk"]
    choices: list[ChatChoice]
    usage: Usage | UnsetType | None = UNSET
    prompt_token_ids: tuple[int, ...] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


def token_logprob(token: Token, tokenizer: Tokenizer, spell: Callable[[int], str]) -> TokenLogprob:
    assert token.logprobs
    top = [Alternative(spell(t), p, list(tokenizer.token_bytes(t))) for t, p in token.logprobs.top]
    data = list(tokenizer.token_bytes(token.id))
    return TokenLogprob(spell(token.id), token.logprobs.chosen, data, top)


class ChatWriter(ChunkWriter[ChatRequest]):
    def __init__(self, model: ServedModel, output: OutputProcessor, request: ChatRequest) -> None:
        super().__init__(model, output, request)
        self._parsers = [output.parser(choice) for choice in range(output.choices_per_prompt)]
        self._callers: set[int] = set()  # the choices that have made a tool call
        self._offers = request.toolset().by_function
        self._inputs: dict[tuple[int, int], InputReader] = {}  # of custom tools, by choice and call

    def parts(self, choices: list[list[Delta]]) -> Iterator[bytes]:
        first = choices[0][0]
        extras = self._usage(), self._prompt_ids(first), self._prompt_logprobs(first)
        reply = ChatCompletion(*self._head, "chat.completion", LAZY_LIST, *extras)
        return json_parts(reply, map(self._whole_choice, choices))

    def _usage(self, written: int | None = None) -> Usage:
        usage = super()._usage(written)
        if self._request.prediction:
            usage.completion_tokens_details = PredictionTokens(*self.output.prediction_tokens)
        return usage

    def _whole_choice(self, deltas: list[Delta]) -> ChatChoice:
        message, choice = self._read(deltas)
        for call in message.tool_calls or ():
            call.index = UNSET
        if not message.content:
            message.content = None if message.tool_calls else ""
        choice.message = message
        return choice

    def _chunk(self, delta: Delta | None, usage: Usage | UnsetType | None) -> ChatCompletion:
        chunk = ChatCompletion(*self._head, "chat.completion.chunk", [], usage)
        if delta:
            message, choice = self._read([delta])
            # With tools, some clients would take empty content for the start of a message.
            if not (message.content or self._request.tools):
                message.content = ""
            choice.delta = message
            chunk.choices.append(choice)
            if delta.first and delta.choice == 0:
                chunk.prompt_token_ids = self._prompt_ids(delta)
                chunk.prompt_logprobs = self._prompt_logprobs(delta)
        return chunk

    def _read(self, deltas: list[Delta]) -> tuple[ChatMessage, ChatChoice]:
        index, last = deltas[0].choice, deltas[-1]
        parser = self._parsers[index]
        parsed = [parsed for delta in deltas for parsed in parser.add(delta.text)]
        message = self._join(index, parsed + parser.flush() if last.finish else parsed)
        if deltas[0].first:
            message.role = "assistant"
        if message.tool_calls:
            self._callers.add(index)
        logprobs = None
        if self._request.logprobs:
            tokens, tokenizer = [p.token for p in deltas if p.token], self._model.tokenizer
            logprobs = ChatLogprobs([token_logprob(t, tokenizer, self._spell) for t in tokens])
        choice = ChatChoice(
            index, logprobs, last.finish, last.stop_reason(self._stop_ids), self._token_ids(deltas)
        )
        if last.finish == "stop" and index in self._callers:
            # As at OpenAI, a call of the function that `tool_choice` names ends with `stop`.
            given = self._request.tool_choice
            is_named = isinstance(given, ToolChoice) and given.name is not None
            choice.finish_reason = "stop" if is_named else "tool_calls"
        return message, choice

    def _join(self, choice: int, deltas: list[ParsedDelta]) -> ChatMessage:
        content, reasoning = "", ""
        calls: dict[int, ToolCall] = {}
        for delta in deltas:
            match delta:
                case Text():
                    content += delta.text
                case Reasoning():
                    reasoning += delta.text
                case CallStart() if self._offers[delta.name].type == "custom":
                    self._inputs[choice, delta.index] = InputReader()
                    custom = CallCustom(delta.name, "")
                    calls[delta.index] = ToolCall(delta.index, delta.id, "custom", custom=custom)
                case CallStart():
                    function = CallFunction(delta.name, "")
                    calls[delta.index] = ToolCall(delta.index, delta.id, "function", function)
                case CallArguments():
                    call = calls.setdefault(delta.index, ToolCall(delta.index))
                    if reader := self._inputs.get((choice, delta.index)):
                        call.custom = call.custom or CallCustom(UNSET, "")
                        call.custom.input += reader.add(delta.text)
                    else:
                        call.function = call.function or CallFunction(UNSET, "")
                        call.function.arguments += delta.text
        shown = reasoning if reasoning and self._request.include_reasoning is not False else UNSET
        return ChatMessage(UNSET, content or UNSET, shown, shown, list(calls.values()) or UNSET)
