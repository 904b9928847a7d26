"""What the requests for embeddings, scores and classes share: their fields and their sequences."""

from collections.abc import Sequence as Items
from typing import ClassVar, Literal

from baton.errors import RequestError
from baton.frontend.admission import AdmittedRequest, ServedModel, scope
from baton.frontend.pooling.inputs import Input, InputReader
from baton.frontend.requests import Name, PromptRequest, Unsupported
from baton.protocol.defaults import STANDARD_PROMPTS, Pooling, PoolingMode
from baton.protocol.sequence import Reduction, Sampling, Sequence

_REDUCTIONS: dict[PoolingMode, Reduction] = {
    "last": "last",
    "first": "first",
    "mean": "sum",
    "mean_sqrt_length": "sum",
    "weighted_mean": "weighted_sum",
    "max": "max",
}
# By the value of `truncate`, the end of a long input that is cut off. With None it is refused.
_CUT_ENDS: dict[str, Literal["left", "right"] | None] = {
    "FALSE": None,
    "NONE": None,
    "TRUE": "right",
    "END": "right",
    "RIGHT": "right",
    "START": "left",
    "LEFT": "left",
}


class PoolingRequest(PromptRequest, kw_only=True):
    unsupported: ClassVar[Unsupported] = {"messages": [], "padding": ["do_not_pad"]}

    # Whether a long input is cut or refused. Cohere's clients write NONE, START or END.
    truncate: bool | str | None = None
    use_activation: bool | None = None
    prompt_name: Name | None = None  # a prompt that the model defines; "" means none

    def inputs(self) -> Items[str | list[int]]:
        """Every text or list of token ids in the request."""
        raise NotImplementedError

    def reader(self, model: ServedModel) -> InputReader:
        """An encoder's long inputs are cut by default, as sentence-transformers cuts them."""
        word = str(not model.causal if self.truncate is None else self.truncate).upper()
        if word not in _CUT_ENDS:
            raise RequestError("truncate may be true, false, NONE, START or END", param="truncate")
        tokens = self.truncate_prompt_tokens or (-1 if _CUT_ENDS[word] else None)
        side = self.truncation_side or _CUT_ENDS[word] or "right"
        return InputReader(model, tokens, side, self.add_special_tokens is not False)

    def named_prompt(self, pooling: Pooling) -> tuple[str, str | None]:
        """The field that names the prompt to use, and its value."""
        return "prompt_name", self.prompt_name

    def prompt_text(self, pooling: Pooling, inputs: Items[str | list[int]]) -> str:
        """The model's prompt to put before each text. An input of token ids gets none."""
        param, name = self.named_prompt(pooling)
        if name is None:
            return pooling.prompts.get(pooling.default_prompt, "")
        prompts = STANDARD_PROMPTS | pooling.prompts
        if name and name not in prompts:
            raise RequestError(
                f"{param} is {name!r}; this model's prompts are {', '.join(prompts)}", param=param
            )
        if prompts.get(name) and not all(isinstance(each, str) for each in inputs):
            raise RequestError(f"{param} needs input as text, not as token ids", param=param)
        return prompts.get(name, "")

    def admit_inputs(self, model: ServedModel, inputs: list[Input]) -> AdmittedRequest:
        """Makes a sequence for each input."""
        reduction, unread = _REDUCTIONS[model.pooling.mode], 0
        if model.causal and reduction == "first":
            # No state depends on later tokens, so this is the last state of a shorter prompt.
            unread = sum(len(each.ids) - each.unpooled - 1 for each in inputs)
            reduction, inputs = "last", [Input(each.ids[: each.unpooled + 1]) for each in inputs]
        elif model.causal and reduction == "last":
            inputs = [Input(each.ids) for each in inputs]
        elif model.causal and any(each.unpooled for each in inputs):
            raise RequestError(
                "this model leaves its prompt out of the pooling (include_prompt is false), which "
                'is supported only for lasttoken and cls pooling; prompt_name "" adds no prompt',
                param="prompt_name",
            )
        sampling, shared = Sampling(1, model.text_vocab, reduction=reduction), scope(self)
        sequences = [
            [Sequence(ids, sampling, scope=shared, second_segment=second, unpooled=unpooled)]
            for ids, second, unpooled in inputs
        ]
        return AdmittedRequest(sequences, drops_token=True, unread_tokens=unread)
