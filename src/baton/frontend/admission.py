"""Admission: turns a request into sequences, or refuses it. Nothing is validated after this.

It renders the chat template, tokenises, checks the limits and fills in the sampling defaults. That
can be slow, so `Service.admit` runs it on a thread unless the request is small.
"""

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from baton.errors import RequestError
from baton.frontend.requests import (
    MAX_REPEATED,
    MAX_SEQUENCES,
    GenerationRequest,
    PromptRequest,
    Task,
    prompt_param,
    unsupported,
)
from baton.frontend.truncation import Truncation
from baton.protocol.adapters import Adapter
from baton.protocol.defaults import GenerationDefaults, Pooling
from baton.protocol.media import Span
from baton.protocol.sequence import Grammar, Sampling, Scope, Sequence
from baton.text.chat_format import ChatFormat, RenderedPrompt
from baton.text.conversation import Conversation
from baton.text.template.placeholders import find_spans
from baton.text.tokenizer.tokenizer import Tokenizer
from baton.text.traced import Traced

# No more characters than this are tokenised for each token of context. A longer text is refused,
# unless the request asks for truncation.
MAX_TOKEN_CHARACTERS = 64

TASK_VERBS: dict[Task, str] = {
    "generate": "generate text",
    "embed": "embed",
    "score": "score or rerank",
    "classify": "classify",
}
# By a model's main task: what it can do with its hidden states, and how errors describe it.
_POOLING_TASKS: dict[Task, tuple[Task, ...]] = {
    "generate": ("embed",),
    "embed": ("embed", "score"),
    "score": ("score", "classify"),
    "classify": ("classify",),
}
_KINDS: dict[Task, tuple[str, str]] = {
    "generate": ("a text generator", "/v1/chat/completions or /v1/completions"),
    "embed": ("an embedder", "/v1/embeddings"),
    "score": ("a reranker", "/v1/rerank or /score"),
    "classify": ("a classifier with several labels", "/classify"),
}


@dataclass(frozen=True, eq=False)
class ServedModel:
    """What the frontend knows of the model that it serves."""

    names: tuple[str, ...]  # replies carry the first, unless they are an adapter's
    tokenizer: Tokenizer
    chat_format: ChatFormat
    defaults: GenerationDefaults
    pooling: Pooling
    vocab: int
    hidden: int
    max_length: int
    generates: bool = True
    causal: bool = True  # false for an encoder, such as BERT
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def text_vocab(self) -> int:
        """The number of ids that have text. The model's vocabulary may be padded beyond it."""
        return min(self.vocab, self.tokenizer.vocab)

    @property
    def main_task(self) -> Task:
        """What the model was made for. It may do more, as a chat model can embed."""
        if self.pooling.task == "classify":
            return "score" if len(self.pooling.labels) == 1 else "classify"
        return "embed" if self.pooling.declared or not self.generates else "generate"

    def refusal(self, task: Task) -> str | None:
        """Why the model cannot do the task, or None if it can."""
        if task == "generate" and self.generates:
            return None
        if task == "generate" or task not in _POOLING_TASKS[self.main_task]:
            kind, routes = _KINDS[self.main_task]
            return f"this model is {kind}, so it cannot {TASK_VERBS[task]}; use {routes}"
        return self.pooling.refusal


@dataclass(frozen=True)
class AdmittedRequest:
    """The sequences for the workers to compute, and how to turn their tokens into text."""

    prompts: list[list[Sequence]]  # each prompt's choices
    stops: list[str] = field(default_factory=list)
    keeps_stop: bool = False
    shown: Container[int] = ()  # special tokens to include in the text
    continues: bool = False  # the text continues the prompt, so it keeps its leading space
    drops_token: bool = False  # the request wants no output, but a worker always returns one token
    rendered: RenderedPrompt | None = None
    repeats_prompt: bool = False  # the reply repeats the prompt with each choice's first delta
    unread_tokens: int = 0  # prompt tokens that `usage` counts, but that no worker is sent
    payloads: Mapping[bytes, bytes] = field(default_factory=dict)  # the processed media, by key
    model_name: str = ""  # for the reply: the model's, or its adapter's
    adapter: Adapter | None = None


def tokenize(model: ServedModel, text: str, param: str, *, add_special_tokens: bool) -> list[int]:
    _check_characters(model, text, param)
    return model.tokenizer.encode(text, add_special_tokens=add_special_tokens)


def tokenize_rendered(
    model: ServedModel, rendered: RenderedPrompt, param: str, add_special_tokens: bool | None
) -> list[int]:
    # Check the length before placeholders are expanded, which adds many characters per token.
    _check_characters(model, rendered.text, param)
    special = rendered.lacks_start if add_special_tokens is None else add_special_tokens
    return model.tokenizer.encode(rendered.source, add_special_tokens=special)


def check_ids(model: ServedModel, ids: Collection[int], param: str) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < model.vocab:
            message = f"{param} has the token id {token}; ids run from 0 to {model.vocab - 1}"
            raise RequestError(message, param=param)


def read_prompt(
    model: ServedModel,
    request: PromptRequest,
    prompt: str | list[int],
    param: str,
    *,
    special: bool,
) -> tuple[int, ...]:
    """Tokenises, truncates and checks one prompt. `special` is `add_special_tokens`' default."""
    truncation = _truncation(model, request)
    special = special if request.add_special_tokens is None else request.add_special_tokens
    if isinstance(prompt, str) and truncation:
        characters = model.max_length * MAX_TOKEN_CHARACTERS
        prompt = truncation.cut_text(prompt, characters, add_special_tokens=special)
    elif isinstance(prompt, str):
        prompt = tokenize(model, prompt, param, add_special_tokens=special)
    elif truncation:
        prompt = truncation.cut_ids(prompt)
    if not prompt:
        raise RequestError(f"{param} is empty", param=param)
    if len(prompt) > model.max_length:
        raise _too_long(model, f"{param} has {len(prompt)} tokens", param)
    check_ids(model, prompt, param)
    return tuple(prompt)


def render_prompt(model: ServedModel, conversation: Conversation) -> RenderedPrompt:
    kwargs = model.template_kwargs | conversation.template_kwargs
    return model.chat_format.prepare(replace(conversation, template_kwargs=kwargs))


def render_unconstrained(model: ServedModel, conversation: Conversation) -> RenderedPrompt:
    """Renders the same prompt as `render_prompt`, but skips compiling a grammar."""
    functions = [replace(f, strict=None, input_grammar=None) for f in conversation.functions]
    choice = "none" if conversation.choice == "none" else "auto"
    free = replace(conversation, functions=functions, choice=choice, allowed=None)
    return render_prompt(model, free)


def scope(request: PromptRequest) -> Scope:
    return Scope(salt=(request.cache_salt or "").encode(errors="surrogatepass"))


def admit_prompts(
    model: ServedModel,
    request: GenerationRequest,
    prompts: list[tuple[int, ...]],
    param: str,
    *,
    default_tokens: int,
    logprobs: int | None,
    prompt_logprobs: int | None,
    grammar: str | None,
    rendered: RenderedPrompt | None = None,
    continues: bool = True,
    media: tuple[Span, ...] = (),
    prediction: tuple[int, ...] = (),
) -> AdmittedRequest:
    """Makes a sequence for each choice of each prompt. Errors call the prompts `param`."""
    choices, (limit_param, asked) = request.n or 1, request.limit()
    if len(prompts) * choices > MAX_SEQUENCES:
        raise RequestError(f"n times the number of prompts may be {MAX_SEQUENCES}", param="n")
    only_reads = prompt_logprobs is not None or getattr(request, "echo", False)
    if asked == 0 and not (only_reads or request.warms_cache):
        raise RequestError(
            f"{limit_param} may be 0 only with echo or prompt_logprobs", param=limit_param
        )
    repeated = choices * sum(map(len, prompts)) * (1 + (prompt_logprobs or 0))
    if request.repeats_prompt() and repeated > MAX_REPEATED:
        raise RequestError(
            f"the reply would hold {repeated} tokens of {param} and alternatives to them, counted "
            f"for each choice; it may hold {MAX_REPEATED}",
            param=param,
        )

    sampling, groups = _sampling(model, request, logprobs, grammar), []
    for index, prompt in enumerate(prompts):
        name = prompt_param(param, index, len(prompts))
        limit = max(1, _limit(model, request, prompt, name, default_tokens))
        least = min(sampling.min_tokens, limit)  # the model's default gives way to the limit
        first = replace(sampling, max_tokens=limit, min_tokens=least)
        samplings = [replace(first, prompt_logprobs=prompt_logprobs)]
        samplings += [replace(first, choice=choice) for choice in range(1, choices)]
        sequence = Sequence(prompt, first, scope=scope(request), media=media, prediction=prediction)
        groups.append([replace(sequence, sampling=each) for each in samplings])
    markers = rendered.markers if rendered else ()
    return AdmittedRequest(
        groups,
        stops=[*request.stops(), *(() if request.ignore_eos else model.defaults.stops)],
        keeps_stop=bool(request.include_stop_str_in_output),
        shown=model.tokenizer.special_ids if request.skip_special_tokens is False else markers,
        continues=continues,
        drops_token=asked == 0,
        rendered=rendered,
        repeats_prompt=request.repeats_prompt(),
        payloads={item.key: item.payload for item in rendered.items} if rendered else {},
    )


def admit_conversation(
    model: ServedModel,
    request: GenerationRequest,
    conversation: Conversation,
    param: str,
    logprobs: int | None,
    prediction: str = "",
) -> AdmittedRequest:
    """Renders and tokenises a chat, and admits it as one prompt."""
    conversation.structure_param, conversation.structure = request.structure()
    conversation.template_kwargs = request.thinking_kwargs() | conversation.template_kwargs
    rendered = render_prompt(model, conversation)
    source: str | list[int] = rendered.source
    if not request.truncate_prompt_tokens:  # a request with media cannot ask for truncation
        source = tokenize_rendered(model, rendered, param, request.add_special_tokens)
        _check_room(model, request, rendered, len(source), param)
    prompt = read_prompt(model, request, source, param, special=rendered.lacks_start)
    return admit_prompts(
        model,
        request,
        [prompt],
        param,
        default_tokens=model.max_length,
        logprobs=logprobs,
        prompt_logprobs=request.prompt_logprobs,
        grammar=rendered.grammar,
        rendered=rendered,
        continues=conversation.continue_final_message or rendered.grammar is not None,
        media=find_spans(prompt, rendered.items),
        prediction=_read_prediction(model, prediction) if prediction else (),
    )


def _read_prediction(model: ServedModel, text: str) -> tuple[int, ...]:
    """It is only a hint, so it is cut to the context's length rather than refused."""
    # As in a message, no character of a `Traced` client's text can spell a control token.
    ids = tokenize(model, Traced(text), "prediction", add_special_tokens=False)
    return tuple(ids[: model.max_length])


def _truncation(model: ServedModel, request: PromptRequest) -> Truncation | None:
    if not (asked := request.truncate_prompt_tokens):
        return None
    room, side = model.max_length, request.truncation_side
    if isinstance(request, GenerationRequest):
        reserved, side = _min_output_tokens(request), side or "left"
        if asked < 0:
            # max_tokens is only an upper bound, so a large one must not crowd the prompt out.
            reserved = max(reserved, min(request.limit()[1] or 0, model.max_length // 2))
        room = max(1, room - reserved)
    return Truncation(model.tokenizer, room if asked < 0 else min(asked, room), side or "right")


def _min_output_tokens(request: GenerationRequest) -> int:
    """How many tokens the context must have room for after the prompt."""
    return 0 if request.limit()[1] == 0 else request.min_tokens or 1


def _check_characters(model: ServedModel, text: str, param: str) -> None:
    if len(text) > model.max_length * MAX_TOKEN_CHARACTERS:
        raise _too_long(model, f"{param} has {len(text)} characters", param)


def _check_room(
    model: ServedModel,
    request: GenerationRequest,
    rendered: RenderedPrompt,
    length: int,
    param: str,
) -> None:
    """If the prompt would fit without its media, refuses it with advice on shrinking them."""
    rows, needed = sum(item.rows for item in rendered.items), _min_output_tokens(request)
    if length - rows < model.max_length - needed < length:
        raise RequestError(
            f"{param} has {length} tokens, {rows} of them for media, and the answer needs "
            f"{needed}; the maximum context length is {model.max_length} tokens. Send fewer items, "
            'or lower their resolution with "detail": "low" or mm_processor_kwargs',
            param=param,
            code="context_length_exceeded",
        )


def _limit(
    model: ServedModel,
    request: GenerationRequest,
    prompt: tuple[int, ...],
    param: str,
    default: int,
) -> int:
    """The sequence's `max_tokens`: the request's limit, cut to the room left in the context."""
    (limit_param, limit), room = request.limit(), model.max_length - len(prompt)
    least = request.min_tokens or 0
    if limit is None:
        limit = max(model.defaults.max_tokens or default, least)
    if least > limit:
        raise RequestError(
            f"min_tokens exceeds {limit_param}, which is {limit}", param="min_tokens"
        )
    if room == 0 and limit != 0:
        raise _too_long(model, f"{param} has {len(prompt)} tokens", param)
    if least > room:
        cause = f"min_tokens is {least}, and {param} leaves room for {room}"
        raise _too_long(model, cause, "min_tokens")
    return min(limit, room)


def _too_long(model: ServedModel, cause: str, param: str) -> RequestError:
    return RequestError(
        f"{cause}; the maximum context length, for prompt and answer, is {model.max_length} tokens",
        param=param,
        code="context_length_exceeded",
    )


def _sampling(
    model: ServedModel, request: GenerationRequest, logprobs: int | None, grammar: str | None
) -> Sampling:
    def chosen(name: str) -> Any:
        return getattr(model.defaults if getattr(request, name) is None else request, name)

    if request.seed is not None and not -(2**63) <= request.seed < 2**64:
        raise RequestError("seed must fit in 64 bits", param="seed")
    check_ids(model, request.stop_token_ids or (), "stop_token_ids")
    eos = {*model.defaults.stop_ids, *model.tokenizer.stop_ids, *model.chat_format.stop_ids}
    end_ids = tuple(sorted(token for token in eos if 0 <= token < model.text_vocab))
    if grammar and not end_ids:
        raise RequestError("this model has no EOS token, so a structured answer could never end")
    # Once a grammar is complete it allows nothing but EOS, so that cannot be ignored.
    stop_ids = {
        *(() if request.ignore_eos and not grammar else end_ids),
        *(request.stop_token_ids or ()),
    }
    sampling = Sampling(
        max_tokens=1,
        vocab=model.text_vocab,
        temperature=chosen("temperature"),
        top_k=chosen("top_k") if 0 < chosen("top_k") < model.vocab else 0,
        top_p=chosen("top_p"),
        stop_ids=tuple(sorted(stop_ids)),
        logprobs=logprobs,
        min_p=chosen("min_p"),
        # A complete grammar allows only EOS, so the model's default must not forbid EOS.
        min_tokens=(request.min_tokens or 0) if grammar else chosen("min_tokens"),
        bias=_bias(model, request),
        repetition_penalty=min(chosen("repetition_penalty"), 1e30),
        frequency_penalty=chosen("frequency_penalty"),
        presence_penalty=chosen("presence_penalty"),
        grammar=Grammar(grammar, end_ids) if grammar else None,
        seed=(request.seed or 0) % 2**64,  # without one, `Service.run` takes the origin's
        seeded=request.seed is not None,
    )
    # llama.cpp's penalties count the last `repeat_last_n` tokens. Baton's count them all.
    if (window := request.repeat_last_n) == 0:
        return replace(
            sampling, repetition_penalty=1.0, frequency_penalty=0.0, presence_penalty=0.0
        )
    if sampling.penalises and window and 0 < window < model.max_length:
        raise unsupported("repeat_last_n", "penalties count every token, so give -1 or omit it")
    return sampling


def _bias(model: ServedModel, request: GenerationRequest) -> tuple[tuple[int, float], ...]:
    asked = request.biases()
    check_ids(model, asked, "logit_bias")
    own = {token: bias for token, bias in model.defaults.bias if token < model.vocab}
    return tuple(sorted((own | asked).items()))
