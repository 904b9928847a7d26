"""/tokenize and /detokenize, with vLLM's fields."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct, convert

from baton.errors import RequestError
from baton.frontend.admission import (
    ServedModel,
    check_ids,
    render_unconstrained,
    tokenize,
    tokenize_rendered,
)
from baton.frontend.openai.chat import ChatRequest, Message, attachments_in
from baton.frontend.openai.content import MediaItems
from baton.frontend.openai.tools import Tool
from baton.frontend.requests import MAX_MESSAGES, Request, Unsupported
from baton.media.intake import Attachment


class Tokens(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class TokenizeRequest(Request, kw_only=True):
    unsupported: ClassVar[Unsupported] = {"chat_template": []}

    prompt: str | None = None
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None
    tools: list[Tool] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    mm_processor_kwargs: dict[str, Any] | None = None

    def attachments(self) -> list[Attachment]:
        return attachments_in(self.messages or [])

    def reply(self, model: ServedModel, items: MediaItems) -> Tokens:
        if (self.prompt is None) == (self.messages is None):
            raise RequestError("give either prompt or messages", param="prompt")
        if self.messages:
            chat = convert(self, ChatRequest, from_attributes=True)
            rendered = render_unconstrained(model, chat.as_conversation(items))
            ids = tokenize_rendered(model, rendered, "messages", self.add_special_tokens)
        else:
            special = self.add_special_tokens is not False
            ids = tokenize(model, self.prompt or "", "prompt", add_special_tokens=special)
        pieces = list(map(model.tokenizer.piece, ids)) if self.return_token_strs else None
        return Tokens(len(ids), model.max_length, ids, pieces)


class Detokenized(Struct):
    prompt: str


class DetokenizeRequest(Request, kw_only=True):
    tokens: list[int]

    def reply(self, model: ServedModel, _: MediaItems) -> Detokenized:
        check_ids(model, self.tokens, "tokens")
        return Detokenized(model.tokenizer.decode(self.tokens, keep_special=True))
