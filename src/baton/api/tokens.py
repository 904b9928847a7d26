"""/tokenize and /detokenize, in vLLM's shapes."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from baton.api.admission import ServedModel, check_ids, encode, write_script
from baton.api.chat import Chat, Message, Tool
from baton.api.requests import MAX_MESSAGES, Request, Unsupported
from baton.protocol.errors import RequestError


class Tokens(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Tokenize(Request, kw_only=True):
    unsupported: ClassVar[Unsupported] = {"chat_template": []}

    prompt: str | None = None
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None
    tools: list[Tool] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def reply(self, model: ServedModel) -> Tokens:
        if (self.prompt is None) == (self.messages is None):
            raise RequestError("give either prompt or messages", param="prompt")
        text, param = self.prompt or "", "prompt"
        if self.messages:
            chat = Chat(
                messages=self.messages,
                tools=self.tools,
                chat_template_kwargs=self.chat_template_kwargs,
                add_generation_prompt=self.add_generation_prompt,
                continue_final_message=self.continue_final_message,
            )
            conversation = chat.conversation()
            for function in conversation.functions:
                function.strict = None  # the prompt is the same, and no grammar is compiled
            text, param = write_script(model, conversation).text, "messages"
        special = not self.messages if self.add_special_tokens is None else self.add_special_tokens
        ids = encode(model, text, param, add_special_tokens=special)
        pieces = list(map(model.tokenizer.piece, ids)) if self.return_token_strs else None
        return Tokens(len(ids), model.max_length, ids, pieces)


class Detokenized(Struct):
    prompt: str


class Detokenize(Request, kw_only=True):
    tokens: list[int]

    def reply(self, model: ServedModel) -> Detokenized:
        check_ids(model, self.tokens, "tokens")
        return Detokenized(model.tokenizer.decode(self.tokens, keep_special=True))
