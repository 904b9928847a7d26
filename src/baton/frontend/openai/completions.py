"""/v1/completions: the request, and then its reply."""

from collections.abc import Iterator
from itertools import accumulate
from typing import ClassVar, Literal

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import astuple

from baton.frontend.admission import AdmittedRequest, ServedModel, admit_prompts, read_prompt
from baton.frontend.infill import Infill
from baton.frontend.openai.common import LAZY_LIST, ChunkWriter, PromptLogprobs, Usage, json_parts
from baton.frontend.output import Delta, FinishReason, OutputProcessor
from baton.frontend.requests import (
    Alternatives,
    GenerationRequest,
    Prompts,
    each_prompt,
    prompt_param,
    unsupported,
)
from baton.protocol.sequence import Logprobs
from baton.text.detokenizer import Detokenizer
from baton.text.grammar.compile import compile_structure

_DEFAULT_TOKENS = 16  # OpenAI's default for max_tokens


class CompletionRequest(GenerationRequest, kw_only=True):
    prefix: ClassVar[str] = "cmpl-"

    prompt: Prompts
    suffix: str | None = None
    logprobs: Alternatives | bool | None = None
    echo: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.logprobs, bool):  # some clients send a boolean, as chat takes
            self.logprobs = 0 if self.logprobs else None

    def repeats_prompt(self) -> bool:
        return bool(self.echo) or super().repeats_prompt()

    def admit(self, model: ServedModel) -> AdmittedRequest:
        param, structure = self.structure()
        scored = [self.prompt_logprobs, self.logprobs if self.echo else None]
        given = each_prompt(self.prompt, "prompt")
        infill = self._infill(model)
        prompts = []
        for index, each in enumerate(given):
            name = prompt_param("prompt", index, len(given))
            each = infill.prompt(each, name) if infill else each
            prompts.append(read_prompt(model, self, each, name, special=True))
        return admit_prompts(
            infill.model if infill else model,
            self,
            prompts,
            "prompt",
            default_tokens=_DEFAULT_TOKENS,
            logprobs=self.logprobs,
            prompt_logprobs=max((count for count in scored if count is not None), default=None),
            grammar=compile_structure(structure, param) if structure else None,
        )

    def _infill(self, model: ServedModel) -> Infill | None:
        if not self.suffix:
            return None
        if self.echo:
            raise unsupported("echo", "it cannot go with suffix")
        if self.truncate_prompt_tokens:
            raise unsupported("truncate_prompt_tokens", "with a suffix, shorten the texts instead")
        return Infill(model, self.suffix, add_special_tokens=self.add_special_tokens is not False)

    def writer(self, model: ServedModel, output: OutputProcessor) -> "CompletionWriter":
        return CompletionWriter(model, output, self)


class TextLogprobs(Struct):
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] = []
    text_offset: list[int] = []


class TextChoice(Struct):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    token_ids: list[int] | UnsetType = UNSET
    prompt_token_ids: tuple[int, ...] | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class TextCompletion(Struct):
    id: str
    created: int
    model: str
    system_fingerprint: str | None
    choices: list[TextChoice]
    usage: Usage | UnsetType | None = UNSET
    object: Literal["text_completion"] = "text_completion"


class CompletionWriter(ChunkWriter[CompletionRequest]):
    def __init__(
        self, model: ServedModel, output: OutputProcessor, request: CompletionRequest
    ) -> None:
        super().__init__(model, output, request)
        self._echoed: dict[int, int] = {}  # by choice, the length of the echoed prompt
        self._prompts = each_prompt(request.prompt, "prompt")
        # Caches the latest prompt's echo.
        self._echo: dict[int, tuple[str, TextLogprobs | None]] = {}

    def parts(self, choices: list[list[Delta]]) -> Iterator[bytes]:
        reply = TextCompletion(*self._head, LAZY_LIST, self._usage())
        return json_parts(reply, map(self._choice, choices))

    def _chunk(self, delta: Delta | None, usage: Usage | UnsetType | None) -> TextCompletion:
        return TextCompletion(*self._head, [self._choice([delta])] if delta else [], usage)

    def _choice(self, deltas: list[Delta]) -> TextChoice:
        first, last = deltas[0], deltas[-1]
        logprobs = None if self._request.logprobs is None else TextLogprobs()
        text = ""
        if self._request.echo and first.first:
            number = first.choice // self.output.choices_per_prompt
            self._echo = {number: self._echo.get(number) or self._make_echo(number)}
            text, echoed = self._echo[number]
            logprobs = echoed and TextLogprobs(*map(list, astuple(echoed)))
        before = self._echoed.setdefault(first.choice, len(text))
        for delta in deltas:
            if logprobs and delta.token:
                self._add(logprobs, delta.token.id, delta.token.logprobs, before + delta.offset)
        return TextChoice(
            first.choice,
            text + "".join([delta.text for delta in deltas]),
            logprobs,
            last.finish,
            last.stop_reason(self._stop_ids),
            self._token_ids(deltas),
            self._prompt_ids(first),
            self._prompt_logprobs(first),
        )

    def _make_echo(self, number: int) -> tuple[str, TextLogprobs | None]:
        """A prompt's text, and its tokens' logprobs if they were asked for."""
        tokenizer, given = self._model.tokenizer, self._prompts[number]
        ids = self.output.admitted.prompts[number][0].prompt
        logprobs = None if self._request.logprobs is None else TextLogprobs()
        shown = tokenizer.special_ids.intersection(ids)
        if isinstance(given, str):  # hide special tokens that the tokeniser added
            shown = frozenset(token for token in shown if tokenizer.spell(token) in given)
        detokenizer = Detokenizer(tokenizer, shown=shown)
        texts = [*map(detokenizer.add, ids), detokenizer.flush()]
        if logprobs:
            scores = [None, *self.output.prompt_logprobs.get(number, [])]
            offsets = accumulate(map(len, texts), initial=0)
            for token, score, offset in zip(ids, scores, offsets, strict=False):
                self._add(logprobs, token, score, offset)
        is_whole = isinstance(given, str) and not self._request.truncate_prompt_tokens
        return str(given) if is_whole else "".join(texts), logprobs

    def _spell(self, token: int) -> str:
        """Spells a partial character as `bytes:...`, as OpenAI does, so that keys stay distinct."""
        data = self._model.tokenizer.token_bytes(token)
        text = super()._spell(token)
        if self._request.return_tokens_as_token_ids or text.encode() == data:
            return text
        return "bytes:" + data.decode("ascii", "backslashreplace")

    def _add(self, logprobs: TextLogprobs, token: int, score: Logprobs | None, offset: int) -> None:
        top: dict[str, float] = {}
        if score:
            # Two tokens may have the same bytes, as `A` and `<0x41>` do. The likelier is listed.
            for each, logprob in [*score.top[: self._request.logprobs], (token, score.chosen)]:
                top.setdefault(self._spell(each), logprob)
        logprobs.tokens.append(self._spell(token))
        logprobs.token_logprobs.append(score.chosen if score else None)
        logprobs.top_logprobs.append(top or None)
        logprobs.text_offset.append(offset)
