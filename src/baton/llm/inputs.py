"""Converts a Python caller's arguments to the server's request types, which validate them."""

import base64
import contextlib
import dataclasses
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from baton.errors import RequestError
from baton.frontend.admission import AdmittedRequest, ServedModel
from baton.frontend.openai.chat import ChatRequest
from baton.frontend.openai.completions import CompletionRequest
from baton.frontend.parsing import convert
from baton.frontend.pooling.classification import ClassifyRequest
from baton.frontend.pooling.embeddings import EmbeddingRequest
from baton.frontend.pooling.scoring import ScoreRequest
from baton.frontend.requests import Request
from baton.llm.params import LoRARequest, PoolingParams, SamplingParams

Prompt = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Poolings = PoolingParams | Sequence[PoolingParams] | None
Loras = LoRARequest | Sequence[LoRARequest | None] | None
Texts = str | Sequence[str]

T = TypeVar("T")
R = TypeVar("R", bound=Request)

_CHAT_OPTIONS = (
    "add_generation_prompt",
    "cache_salt",
    "chat_template_kwargs",
    "continue_final_message",
    "mm_processor_kwargs",
    "parallel_tool_calls",
    "prediction",
    "tool_choice",
    "tools",
)
_POOLING_OPTIONS = (
    "add_special_tokens",
    "prompt_name",
    "truncate",
    "truncate_prompt_tokens",
    "truncation_side",
    "use_activation",
)
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class _UnlimitedCompletion(CompletionRequest, kw_only=True):
    """In Python, `max_tokens=None` means the rest of the context. Over HTTP it means 16."""

    def admit(self, model: ServedModel) -> AdmittedRequest:
        defaults = replace(model.defaults, max_tokens=model.defaults.max_tokens or model.max_length)
        return super().admit(dataclasses.replace(model, defaults=defaults))


def each_prompt(prompts: Prompt | Sequence[Prompt]) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping):
        return [prompts]
    items = list(prompts)
    return [items] if items and isinstance(items[0], Integral) else items


def each_conversation(messages: Messages | Sequence[Messages]) -> list[Any]:
    if isinstance(messages, str | Mapping):
        raise RequestError("messages is a list of messages, or a list of those", param="messages")
    items = list(messages)
    return [items] if items and isinstance(items[0], Mapping) else items


def one_for_each(given: T | Sequence[T], count: int, kind: str) -> Sequence[T]:
    """An argument that is one value for all `count` prompts, or a list of one for each."""
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise RequestError(f"there are {count} prompts, but {len(given)} {kind}")
    return given


def each_lora(given: Loras, count: int) -> list[LoRARequest | None]:
    each: Sequence[Any] = one_for_each(given, count, "LoRARequests")
    for lora in each:
        if not isinstance(lora, LoRARequest | None):
            raise TypeError(f"expected baton's LoRARequest, not {type(lora)}")
    return list(each)


def each_pair(queries: Texts, documents: Texts) -> tuple[list[str], list[str]]:
    """A query for each document."""
    firsts, seconds = ([t] if isinstance(t, str) else list(t) for t in (queries, documents))
    if len(firsts) not in (1, len(seconds)):
        raise RequestError(
            f"there are {len(firsts)} queries and {len(seconds)} documents; "
            "give one query, or one for each document"
        )
    return firsts * len(seconds) if len(firsts) == 1 else firsts, seconds


@contextlib.contextmanager
def naming_index(index: int, count: int) -> Iterator[None]:
    """If a call has several prompts, adds the prompt's index to any `RequestError`."""
    try:
        yield
    except RequestError as error:
        if count > 1:
            error.args = (f"the prompt at index {index}: {error}",)
        raise


def each_request(make: Callable[..., R], *arguments: Sequence[Any]) -> list[R]:
    """As `map`, but an error names its index."""
    requests = []
    for index, each in enumerate(zip(*arguments, strict=True)):
        with naming_index(index, len(arguments[0])):
            requests.append(make(*each))
    return requests


def completion(prompt: Prompt, params: SamplingParams | None) -> CompletionRequest:
    fields = _sampling(params) | _prompt(prompt, "prompt")
    is_unlimited = params and params.max_tokens is None
    return _request(fields, _UnlimitedCompletion if is_unlimited else CompletionRequest)


def chat(messages: Messages, params: SamplingParams | None, options: dict[str, Any]) -> ChatRequest:
    if isinstance(messages, list | tuple):
        messages = [_without_pil(each, f"messages[{i}]") for i, each in enumerate(messages)]
    fields = _sampling(params) | _known(options, _CHAT_OPTIONS) | {"messages": messages}
    count = fields.get("logprobs")
    return _request(fields | {"logprobs": count is not None, "top_logprobs": count}, ChatRequest)


def embedding(
    prompt: Prompt, params: PoolingParams | None, options: dict[str, Any]
) -> EmbeddingRequest:
    fields = _pooling(params, options, "dimensions", "normalize") | _prompt(prompt, "input")
    return _request(fields, EmbeddingRequest)


def classification(
    prompt: Prompt, params: PoolingParams | None, options: dict[str, Any]
) -> ClassifyRequest:
    return _request(_pooling(params, options) | _prompt(prompt, "input"), ClassifyRequest)


def scoring(
    query: str, document: str, params: PoolingParams | None, options: dict[str, Any]
) -> ScoreRequest:
    fields = _pooling(params, options, "max_tokens_per_doc", "max_tokens_per_query")
    return _request(fields | {"queries": [query], "documents": [document]}, ScoreRequest)


def _pooling(params: PoolingParams | None, options: dict[str, Any], *own: str) -> dict[str, Any]:
    """The fields of a pooling request. `own` are the keywords that only its kind takes."""
    if not isinstance(params, PoolingParams | None):
        raise TypeError(f"expected baton's PoolingParams, not {type(params)}")
    fields = _given(dataclasses.asdict(params)) if params else {}
    fields |= _given(options)
    fields |= fields.pop("tokenization_kwargs", {})
    return _known(fields, (*own, *_POOLING_OPTIONS))


def _without_pil(message: Any, param: str) -> Any:
    """Replaces each of vLLM's `image_pil` parts in a message with an `image_url` part."""
    if not isinstance(message, Mapping) or not isinstance(message.get("content"), list | tuple):
        return message
    parts = list(message["content"])
    for index, part in enumerate(parts):
        if isinstance(part, Mapping) and part.get("type", "image_pil") == "image_pil":
            url = _data_url(part.get("image_pil"), f"{param}.content[{index}]")
            parts[index] = {"type": "image_url", "image_url": url, "detail": part.get("detail")}
    return {**message, "content": parts}


def _data_url(image: Any, param: str) -> str:
    """Encodes a PIL image losslessly, keeping its EXIF orientation."""
    if not hasattr(image, "getexif"):
        raise RequestError(f"{param} needs a type, or a PIL image as image_pil", param=param)
    file = io.BytesIO()
    try:
        if image.mode in _PNG_MODES:
            image.save(file, "PNG", compress_level=1, exif=image.getexif())
        else:
            image.save(file, "TIFF", compression="raw", exif=image.getexif())
    except (OSError, ValueError) as error:
        raise RequestError(f"{param}: the image cannot be read: {error}", param=param) from error
    return "data:;base64," + base64.b64encode(file.getbuffer()).decode()


def _sampling(params: SamplingParams | None) -> dict[str, Any]:
    if params is None:
        return {}
    if not isinstance(params, SamplingParams):
        raise TypeError(f"expected baton's SamplingParams, not {type(params)}")
    if params.stop and not params.detokenize:
        raise RequestError("stop needs detokenize=True; use stop_token_ids", param="stop")
    fields = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    if params.logit_bias:
        fields["logit_bias"] = {str(token): bias for token, bias in params.logit_bias.items()}
    return fields


def _prompt(prompt: Any, param: str) -> dict[str, Any]:
    salt = None
    if isinstance(prompt, Mapping):
        prompt = _given(prompt)
        if unknown := prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
            message = f"a prompt has prompt, prompt_token_ids or cache_salt, not {unknown.pop()}"
            raise RequestError(message, param=param)
        salt = prompt.get("cache_salt")
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    is_ids = isinstance(prompt, list | tuple) and all(isinstance(t, Integral) for t in prompt)
    if not (is_ids or isinstance(prompt, str)):
        raise RequestError("a prompt is a text or a list of token ids", param=param)
    return {param: prompt, "cache_salt": salt}


def _known(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    if unknown := _given(options).keys() - names:
        raise TypeError(f"{min(unknown)} is not one of the keywords {', '.join(names)}")
    return _given(options)


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _request(fields: dict[str, Any], kind: type[R]) -> R:
    try:
        plain = msgspec.to_builtins(fields, enc_hook=_from_numpy)
        msgspec.json.encode(plain)  # refuses a lone surrogate, as the server's decoder does
    except (TypeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"the request cannot be written as JSON: {error}") from error
    return convert(plain, kind)


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it has a {type(value).__name__}")
    return value.tolist()
