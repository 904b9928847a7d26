"""The fields of a request and their limits. `null` means absent; unknown fields are ignored."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from baton.protocol.errors import RequestError

MAX_BODY_BYTES = 16 << 20
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_LOGPROBS = 20
MAX_MESSAGES = 4096
_SPARE_VALUES = 100_000

_Stop = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]
_Count = Annotated[int, Meta(ge=1)]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Generation(Struct, kw_only=True):
    model: str | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=MAX_STOPS)] | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def stops(self) -> list[str]:
        return [s for s in ([self.stop] if isinstance(self.stop, str) else self.stop or []) if s]


class Completion(Generation, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None = None

    def single_prompt(self) -> str | list[int]:
        if isinstance(self.prompt, str):
            return self.prompt
        ids = [item for item in self.prompt if isinstance(item, int)]
        if len(ids) == len(self.prompt):
            return ids
        if len(self.prompt) == 1 and not isinstance(self.prompt[0], int):
            return self.prompt[0]
        raise RequestError("prompt must be one text or one list of token ids", param="prompt")


class _TextPart(Struct):
    type: Literal["text"]
    text: str


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None
    function_call: Any = None


class Chat(Generation, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]

    def conversation(self) -> list[dict[str, str]]:
        turns = []
        for index, message in enumerate(self.messages):
            content, param = message.content, f"messages[{index}]"
            for field in ("tool_calls", "function_call"):
                if getattr(message, field):
                    raise _unsupported(f"{param}.{field}")
            if content is None and message.role != "assistant":
                raise RequestError(f"{param}.content is required", param=f"{param}.content")
            if isinstance(content, list):
                content = "\n".join(part.text for part in content)
            role = "system" if message.role == "developer" else message.role
            name = {"name": message.name} if message.name else {}
            turns.append({"role": role, "content": content or "", **name})
        return turns


# Fields of OpenAI's and vLLM's that would change the answer, with the values that would not.
_UNSUPPORTED: dict[str, list[object]] = {
    "add_generation_prompt": [True],
    "allowed_token_ids": [],
    "audio": [],
    "bad_words": [[]],
    "best_of": [1],
    "cache_salt": [],
    "chat_template": [],
    "chat_template_kwargs": [{}],
    "continue_final_message": [False],
    "echo": [False],
    "frequency_penalty": [0],
    "functions": [[]],
    "guided_choice": [],
    "guided_grammar": [],
    "guided_json": [],
    "guided_regex": [],
    "include_stop_str_in_output": [False],
    "logit_bias": [{}],
    "min_p": [0],
    "min_tokens": [0],
    "modalities": [["text"]],
    "n": [1],
    "presence_penalty": [0],
    "prompt_embeds": [],
    "prompt_logprobs": [],
    "repetition_penalty": [1],
    "response_format": [{"type": "text"}],
    "return_token_ids": [False],
    "skip_special_tokens": [True],
    "stop_token_ids": [[]],
    "structured_outputs": [],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "truncate_prompt_tokens": [],
    "use_beam_search": [False],
}
_UNSUPPORTED_IN: dict[type, dict[str, list[object]]] = {
    Completion: _UNSUPPORTED | {"add_special_tokens": [True]},
    Chat: _UNSUPPORTED | {"add_special_tokens": [False], "logprobs": [False]},
}

G = TypeVar("G", bound=Generation)


def parse(body: bytes, shape: type[G], context_tokens: int) -> G:
    # Decoding holds every stream up for as long as it takes, and that goes by the count of values.
    limit = _SPARE_VALUES + 2 * context_tokens
    if len(body) > limit and sum(map(body.count, b",[{")) > limit:
        raise RequestError(f"the body has more than {limit} commas and brackets", status=413)
    try:
        fields = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from error
    except RecursionError as error:
        raise RequestError("the body is nested too deeply") from error
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    try:
        request = msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        raise _naming_the_field(error) from error
    for name, neutral in _UNSUPPORTED_IN[shape].items():
        if fields.get(name) not in (None, *neutral):
            raise _unsupported(name)
    if request.seed is not None and not -(2**63) <= request.seed < 2**64:
        raise RequestError("seed must fit in 64 bits", param="seed")
    return request


def _unsupported(param: str) -> RequestError:
    return RequestError(f"{param} is not supported", param=param, code="unsupported_parameter")


def _naming_the_field(error: msgspec.ValidationError) -> RequestError:
    problem, path = str(error), ""
    if located := re.fullmatch(r"(.*) - at `\$\.(.*)`", problem, re.DOTALL):
        problem, path = located.groups()
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        path = f"{path}.{missing[1]}".lstrip(".")
        return RequestError(f"{path} is required", param=path)
    problem = problem.replace("Invalid enum value", "Unsupported value")
    return RequestError(f"{path}: {problem[:200]}", param=path or None)
