"""The request fields that several routes share, and their limits. `null` means absent."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from baton.errors import RequestError
from baton.frontend.unsupported_fields import LLAMA_CPP, OLLAMA, VLLM
from baton.protocol.defaults import BANNED
from baton.text.grammar.compile import Structure

MAX_CHOICES = 128
MAX_SEQUENCES = 2048  # of one request: prompts times choices
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_IDS = 256
MAX_BIASES = 1024
MAX_LOGPROBS = 20
MAX_REPEATED = 1 << 22  # prompt tokens and their alternatives that one reply may hold
MAX_MESSAGES = 4096
MAX_NAME_CHARACTERS = 1024
_NO_LIMIT = 2**62  # tokens, which is more than any context holds

Task = Literal["generate", "embed", "score", "classify"]
Count = Annotated[int, Meta(ge=0)]
Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Name = Annotated[str, Meta(max_length=MAX_NAME_CHARACTERS)]
# A text or token ids, or several of either.
Prompts = str | list[int | str | list[int]]
# Unsupported fields that would change the output, each with the values that have no effect.
Unsupported = dict[str, list[object]]

_Stop = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]
StopList = Annotated[list[_Stop], Meta(max_length=MAX_STOPS)]
# -1 and -2 mean "until the context is full", as in llama.cpp and Ollama.
_Limit = Annotated[int, Meta(ge=-2)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Factor = Annotated[float, Meta(gt=0)]
_Bias = Annotated[float, Meta(ge=-100, le=100)] | bool  # llama.cpp's false bans a token
_Biases = (
    Annotated[dict[str, _Bias], Meta(max_length=MAX_BIASES)]
    | Annotated[list[tuple[int | str, _Bias]], Meta(max_length=MAX_BIASES)]
)
# The entries of Ollama's `options` that are also fields of a request.
_OLLAMA_OPTIONS = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "stop", "num_predict"),
    *("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty"),
)


class Request(Struct, kw_only=True):
    unsupported: ClassVar[Unsupported] = {}

    model: str | None = None


class PromptRequest(Request, kw_only=True):
    """A request whose prompt runs on the workers, unlike /tokenize."""

    task: ClassVar[Task]

    request_id: Name | None = None
    cache_salt: Name | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Schema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: str
    json_schema: Schema | None = None
    schema: dict[str, Any] | None = None  # where llama.cpp's clients put it

    def structure(self, param: str) -> Structure | None:
        if self.type == "text":
            return None
        if self.type not in ("json_object", "json_schema"):
            raise RequestError(f"{param}.type is text, json_object or json_schema", param=param)
        if self.type == "json_object":
            return Structure(json=self.schema) if self.schema else Structure(json_object=True)
        schema = self.json_schema.schema if self.json_schema else self.schema
        if schema is None:
            raise RequestError(f"{param} has the type json_schema, but no schema", param=param)
        return Structure(json=schema)


class GenerationRequest(PromptRequest, kw_only=True):
    unsupported: ClassVar[Unsupported] = VLLM | LLAMA_CPP | OLLAMA | {"moderation": []}
    task: ClassVar[Task] = "generate"
    warms_cache: ClassVar[bool] = False  # whether a limit of 0 asks only to cache the prompt

    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    max_tokens: _Limit | None = None
    max_completion_tokens: _Limit | None = None
    min_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: _Share | None = None
    seed: int | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: _Factor | None = None
    logit_bias: _Biases | None = None
    stop: _Stop | StopList | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOP_IDS)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: Structure | None = None
    # vLLM's older names for `structured_outputs`.
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # llama.cpp's fields.
    n_predict: _Limit | None = None
    repeat_penalty: _Factor | None = None
    repeat_last_n: Annotated[int, Meta(ge=-1)] | None = None
    grammar: str | None = None
    json_schema: dict[str, Any] | str | None = None
    # Ollama's fields.
    num_predict: _Limit | None = None
    format: Literal["", "json"] | dict[str, Any] | None = None
    think: bool | str | None = None
    options: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.options:
            self._take_options(self.options)
        if self.repetition_penalty is None:
            self.repetition_penalty = self.repeat_penalty
        if self.seed == -1:  # in vLLM, llama.cpp and Ollama, -1 asks for a random seed
            self.seed = None

    def _take_options(self, options: dict[str, Any]) -> None:
        """Copies Ollama's `options` into the fields that the request left absent."""
        for name, neutral in LLAMA_CPP.items():
            if options.get(name) not in (None, *neutral):
                raise unsupported(f"options.{name}")
        for name in _OLLAMA_OPTIONS:
            if getattr(self, name) is None and options.get(name) is not None:
                try:
                    checked = msgspec.convert(
                        {name: options[name]}, GenerationRequest, strict=False
                    )
                except msgspec.ValidationError as error:
                    param = f"options.{name}"
                    raise RequestError(f"{param}: {error}", param=param) from error
                setattr(self, name, getattr(checked, name))

    def stops(self) -> list[str]:
        return [s for s in ([self.stop] if isinstance(self.stop, str) else self.stop or []) if s]

    def limit(self) -> tuple[str, int | None]:
        """The field that limits the answer's length, and its value."""
        own = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        limits: dict[str, int] = {
            name: _NO_LIMIT if value < 0 else value
            for name in (own, "n_predict", "num_predict")
            if (value := getattr(self, name)) is not None
        }
        return min(limits.items(), key=lambda item: item[1]) if limits else (own, None)

    def biases(self) -> dict[int, float]:
        given = self.logit_bias or {}
        pairs = given.items() if isinstance(given, dict) else given
        try:
            return {int(token): BANNED if bias is False else float(bias) for token, bias in pairs}
        except ValueError as error:
            message = "the keys of logit_bias are token ids"
            raise RequestError(message, param="logit_bias") from error

    def thinking_kwargs(self) -> dict[str, Any]:
        """The template's variables for Ollama's `think`, which is a switch or an effort."""
        if isinstance(self.think, str):
            return {"reasoning_effort": self.think, "enable_thinking": self.think != "none"}
        return {} if self.think is None else {"enable_thinking": self.think}

    def structures(self) -> dict[str, Structure]:
        """Each structured-output constraint in the request, by the field that gave it."""
        found: dict[str, Structure | None] = {"structured_outputs": self.structured_outputs}
        if self.response_format:
            found["response_format"] = self.response_format.structure("response_format")
        for kind in ("json", "regex", "choice", "grammar"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                found[f"guided_{kind}"] = Structure(**{kind: value})
        if self.grammar:
            found["grammar"] = Structure(grammar=self.grammar)
        if self.json_schema not in (None, ""):
            found["json_schema"] = Structure(json=self.json_schema)
        if self.format:
            is_any = self.format == "json"
            found["format"] = Structure(json_object=True) if is_any else Structure(json=self.format)
        return {param: structure for param, structure in found.items() if structure}

    def structure(self) -> tuple[str, Structure | None]:
        structures = self.structures()
        if len(structures) > 1:
            message = f"give only one of {' and '.join(structures)}"
            raise RequestError(message, param=min(structures))
        return next(iter(structures.items()), ("response_format", None))

    def repeats_prompt(self) -> bool:
        return self.prompt_logprobs is not None or bool(self.return_token_ids)

    def needs_grammar(self) -> bool:
        return bool(self.structures())


def each_prompt(prompts: Prompts, param: str) -> list[str | list[int]]:
    if isinstance(prompts, str):
        return [prompts]
    if len(ids := [item for item in prompts if isinstance(item, int)]) == len(prompts):
        return [ids]
    if ids:
        raise RequestError(f"{param} mixes token ids with whole prompts", param=param)
    if len(prompts) > MAX_SEQUENCES:
        raise RequestError(f"{param} lists more than {MAX_SEQUENCES} prompts", param=param)
    return [item for item in prompts if not isinstance(item, int)]


def prompt_param(param: str, index: int, count: int) -> str:
    """The name by which an error refers to one of a request's `count` prompts."""
    return f"{param}[{index}]" if count > 1 else param


def unsupported(param: str, advice: str = "") -> RequestError:
    message = f"{param} is not supported" + (f"; {advice}" if advice else "")
    return RequestError(message, param=param, code="unsupported_parameter")
