"""Turns a request into a sequence, or refuses it. Nothing is checked again after this."""

import asyncio
import secrets
from dataclasses import dataclass

from baton.api.requests import Chat, Completion, Generation
from baton.protocol.errors import RequestError
from baton.protocol.model import GenerationDefaults
from baton.protocol.sequence import Sampling, Sequence
from baton.text.template import ChatTemplate
from baton.text.tokenizer import Tokenizer

_COMPLETION_TOKENS = 16  # OpenAI's default
# Text with more characters than this for each token of context is refused without tokenising it.
_MAX_TOKEN_CHARACTERS = 64
# Text up to this long is tokenised in less time than it takes to hand it to a thread.
_INLINE_CHARACTERS = 512


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: Tokenizer
    template: ChatTemplate
    defaults: GenerationDefaults
    vocab: int
    max_length: int


async def admit_completion(model: ServedModel, request: Completion) -> Sequence:
    _check_name(model, request)
    prompt = request.single_prompt()
    if isinstance(prompt, str):
        prompt = await _encode(model, prompt, "prompt", add_special_tokens=True)
    room = _check_prompt(model, prompt, "prompt")
    limit = _limit(model, request, room, _COMPLETION_TOKENS)
    return Sequence(tuple(prompt), _sampling(model, request, limit, request.logprobs))


async def admit_chat(model: ServedModel, request: Chat) -> Sequence:
    _check_name(model, request)
    text = model.template.render(request.conversation())
    # The template has written any special tokens itself.
    prompt = await _encode(model, text, "messages", add_special_tokens=False)
    room = _check_prompt(model, prompt, "messages")
    limit = _limit(model, request, room, default=room)
    return Sequence(tuple(prompt), _sampling(model, request, limit, None))


def _check_name(model: ServedModel, request: Generation) -> None:
    if request.model and request.model != model.name:
        raise RequestError(
            f"there is no model {request.model[:200]!r}; this server has {model.name!r}",
            param="model",
            status=404,
            code="model_not_found",
        )


async def _encode(
    model: ServedModel, text: str, param: str, *, add_special_tokens: bool
) -> list[int]:
    if len(text) > model.max_length * _MAX_TOKEN_CHARACTERS:
        raise _too_long(model, f"{param} has {len(text)} characters", param)
    encode = model.tokenizer.encode
    if len(text) <= _INLINE_CHARACTERS:
        return encode(text, add_special_tokens=add_special_tokens)
    return await asyncio.to_thread(encode, text, add_special_tokens=add_special_tokens)


def _check_prompt(model: ServedModel, prompt: list[int], param: str) -> int:
    """Returns how many tokens the context has left for the answer."""
    if not prompt:
        raise RequestError(f"{param} is empty", param=param)
    if len(prompt) >= model.max_length:
        raise _too_long(model, f"{param} has {len(prompt)} tokens", param)
    for token in (min(prompt), max(prompt)):
        if not 0 <= token < model.vocab:
            message = f"{param} has the token id {token}; ids run from 0 to {model.vocab - 1}"
            raise RequestError(message, param=param)
    return model.max_length - len(prompt)


def _limit(model: ServedModel, request: Generation, room: int, default: int) -> int:
    param = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
    asked = request.max_completion_tokens or request.max_tokens
    if asked is None:
        return min(room, model.defaults.max_tokens or default)
    if asked > room:
        cause = f"{param} is {asked}, and the prompt leaves room for {room}"
        raise _too_long(model, cause, param)
    return asked


def _too_long(model: ServedModel, cause: str, param: str) -> RequestError:
    return RequestError(
        f"{cause}; the maximum context length, for prompt and answer, is {model.max_length} tokens",
        param=param,
        code="context_length_exceeded",
    )


def _sampling(
    model: ServedModel, request: Generation, max_tokens: int, logprobs: int | None
) -> Sampling:
    defaults = model.defaults
    top_k = defaults.top_k if request.top_k is None else request.top_k
    stop_ids = () if request.ignore_eos else {*defaults.stop_ids, *model.tokenizer.stop_ids}
    return Sampling(
        max_tokens=max_tokens,
        vocab=min(model.vocab, model.tokenizer.vocab),
        temperature=defaults.temperature if request.temperature is None else request.temperature,
        top_k=top_k if 0 < top_k < model.vocab else 0,
        top_p=defaults.top_p if request.top_p is None else request.top_p,
        seed=secrets.randbits(64) if request.seed is None else request.seed % 2**64,
        stop_ids=tuple(sorted(stop_ids)),
        logprobs=logprobs,
    )
