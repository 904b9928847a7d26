"""What /v1/chat/completions answers."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from baton.frontend.admission import ServedModel
from baton.frontend.openai.replies import LATER, ChunkWriter, PromptLogprobs, Usage, in_parts
from baton.frontend.output import Delta, Ending, OutputProcessor
from baton.frontend.requests import GenerationRequest
from baton.protocol.messages import Token
from baton.text.tokenizer.tokenizer import Tokenizer
from baton.text.tools.parser import CallArguments, CallStart, Content, ParsedDelta, Reasoning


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


class ToolCall(Struct):
    function: CallFunction
    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET


class ChatMessage(Struct):
    """A message, or what one event adds to it."""

    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET  # the same, under the name that older clients read
    tool_calls: list[ToolCall] | UnsetType = UNSET


class ChatChoice(Struct):
    index: int
    logprobs: ChatLogprobs | None
    finish_reason: Ending | Literal["tool_calls"] | None
    stop_reason: str | int | None
    token_ids: list[int] | UnsetType = UNSET
    message: ChatMessage | UnsetType = UNSET
    delta: ChatMessage | UnsetType = UNSET


class ChatCompletion(Struct):
    id: str
    created: int
    model: str
    object: Literal["chat.completion", "chat.completion.chunk"]
    choices: list[ChatChoice]
    usage: Usage | UnsetType | None = UNSET
    prompt_token_ids: tuple[int, ...] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


def token_logprob(token: Token, tokenizer: Tokenizer, spell: Callable[[int], str]) -> TokenLogprob:
    assert token.logprobs
    top = [Alternative(spell(t), p, list(tokenizer.token_bytes(t))) for t, p in token.logprobs.top]
    spelt = list(tokenizer.token_bytes(token.id))
    return TokenLogprob(spell(token.id), token.logprobs.chosen, spelt, top)


class ChatWriter(ChunkWriter):
    def __init__(
        self,
        model: ServedModel,
        answer: OutputProcessor,
        request: GenerationRequest,
        *,
        logprobs: bool,
        tools: bool,
        named: bool,
        reasoning: bool,
    ) -> None:
        super().__init__(model, answer, request)
        assert answer.admitted.rendered
        self._readers = [
            answer.admitted.rendered.parser() for _ in range(answer.choices_per_prompt)
        ]
        self._callers: set[int] = set()
        self._named = named  # as at OpenAI, a call of a named function ends with `stop`
        self._with_logprobs, self._with_tools, self._with_reasoning = logprobs, tools, reasoning

    def parts(self, choices: list[list[Delta]]) -> Iterator[bytes]:
        first = choices[0][0]
        extras = self._usage(), self._prompt_ids(first), self._prompt_logprobs(first)
        reply = ChatCompletion(*self._head, "chat.completion", LATER, *extras)
        return in_parts(reply, map(self._whole_choice, choices))

    def _whole_choice(self, deltas: list[Delta]) -> ChatChoice:
        said, choice = self._read(deltas)
        for call in said.tool_calls or ():
            call.index = UNSET
        if not said.content:
            said.content = None if said.tool_calls else ""
        choice.message = said
        return choice

    def _chunk(self, delta: Delta | None, usage: Usage | UnsetType | None) -> ChatCompletion:
        chunk = ChatCompletion(*self._head, "chat.completion.chunk", [], usage)
        if delta:
            said, choice = self._read([delta])
            # With tools, some clients would take empty content for the start of a message.
            if not (said.content or self._with_tools):
                said.content = ""
            choice.delta = said
            chunk.choices.append(choice)
            if delta.first and delta.choice == 0:
                chunk.prompt_token_ids = self._prompt_ids(delta)
                chunk.prompt_logprobs = self._prompt_logprobs(delta)
        return chunk

    def _read(self, deltas: list[Delta]) -> tuple[ChatMessage, ChatChoice]:
        index, last = deltas[0].choice, deltas[-1]
        reader = self._readers[index]
        parsed = [parsed for delta in deltas for parsed in reader.add(delta.text)]
        said = self._join(parsed + reader.flush() if last.finish else parsed)
        if deltas[0].first:
            said.role = "assistant"
        if said.tool_calls:
            self._callers.add(index)
        logprobs = None
        if self._with_logprobs:
            tokens, tokenizer = [p.token for p in deltas if p.token], self._model.tokenizer
            logprobs = ChatLogprobs([token_logprob(t, tokenizer, self._spell) for t in tokens])
        choice = ChatChoice(
            index, logprobs, last.finish, last.stop_reason(self._stop_ids), self._token_ids(deltas)
        )
        if last.finish == "stop" and index in self._callers and not self._named:
            choice.finish_reason = "tool_calls"
        return said, choice

    def _join(self, deltas: list[ParsedDelta]) -> ChatMessage:
        content, reasoning = "", ""
        calls: dict[int, ToolCall] = defaultdict(lambda: ToolCall(CallFunction(UNSET, "")))
        for delta in deltas:
            match delta:
                case Content():
                    content += delta.text
                case Reasoning():
                    reasoning += delta.text
                case CallStart():
                    function = CallFunction(delta.name, "")
                    calls[delta.index] = ToolCall(function, delta.index, delta.id, "function")
                case CallArguments():
                    calls[delta.index].index = delta.index
                    calls[delta.index].function.arguments += delta.text
        shown = reasoning if reasoning and self._with_reasoning else UNSET
        return ChatMessage(UNSET, content or UNSET, shown, shown, list(calls.values()) or UNSET)
