"""Fill-in-the-middle: lays out the text before and after a gap as a code model was trained to.

The tokeniser's vocabulary decides the format. Both texts are source code, so a control token that
is typed in either one stays text.
"""

from dataclasses import replace
from typing import NamedTuple

import msgspec

from baton.frontend.admission import ServedModel, check_ids, tokenize
from baton.frontend.requests import unsupported
from baton.text.traced import Traced


class _Format(NamedTuple):
    prefix: str  # the token before the prefix
    suffix: str
    middle: str | None  # without it, the suffix comes first and the answer continues the prefix
    ends: str  # tokens that end the answer, if the vocabulary has them, separated by spaces

    @property
    def markers(self) -> list[str]:
        return [self.prefix, self.suffix, *filter(None, [self.middle])]


_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_FORMATS = (
    # Qwen, Granite 4 and CodeGemma
    _Format(
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        "<|endoftext|> <|end_of_text|> <eos> <|fim_pad|> <|file_sep|> <|file_separator|> "
        "<|repo_name|> <|filename|> <|reponame|>",
    ),
    # StarCoder and Granite 3
    _Format(
        "<fim_prefix>",
        "<fim_suffix>",
        "<fim_middle>",
        "<|endoftext|> <|end_of_text|> <fim_pad> <file_sep> <repo_name> <filename> <reponame>",
    ),
    # SantaCoder
    _Format("<fim-prefix>", "<fim-suffix>", "<fim-middle>", "<|endoftext|> <fim-pad>"),
    # DeepSeek
    _Format(
        f"<{_BAR}fim▁begin{_BAR}>",
        f"<{_BAR}fim▁hole{_BAR}>",
        f"<{_BAR}fim▁end{_BAR}>",
        f"<{_BAR}end▁of▁sentence{_BAR}> <|EOT|>",
    ),
    # CodeLlama
    _Format("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"),
    # Codestral
    _Format("[PREFIX]", "[SUFFIX]", None, "[MIDDLE]"),
)
# A character that does not merge with the text after it.
_SEPARATOR = "\N{WHITE SMILING FACE}"


class Infill:
    """The prompts of one request that has a `suffix`."""

    def __init__(self, model: ServedModel, suffix: str, *, add_special_tokens: bool) -> None:
        self._format = found = _find_format(model)
        # `model` is the same model, but its answers also stop at the format's tokens.
        stop_ids = (*model.defaults.stop_ids, *_ids(model, [*found.markers, *found.ends.split()]))
        defaults = msgspec.structs.replace(model.defaults, stop_ids=stop_ids)
        self.model = replace(model, defaults=defaults)
        self._start = model.tokenizer.prefix_ids if add_special_tokens else []
        self._suffix = _tokenize_suffix(model, suffix)

    def prompt(self, prefix: str | list[int], param: str) -> list[int]:
        if isinstance(prefix, str):
            prefix = tokenize(self.model, Traced(prefix), param, add_special_tokens=False)
        elif prefix[: len(self._start)] == self._start:
            prefix = prefix[len(self._start) :]
        check_ids(self.model, prefix, param)
        before_prefix, before_suffix, *middle = _ids(self.model, self._format.markers)
        if not middle:
            return [*self._start, before_suffix, *self._suffix, before_prefix, *prefix]
        return [*self._start, before_prefix, *prefix, before_suffix, *self._suffix, *middle]


def _find_format(model: ServedModel) -> _Format:
    for each in _FORMATS:
        if len(_ids(model, each.markers)) == len(each.markers):
            return each
    raise unsupported(
        "suffix", "this model's tokeniser has no fill-in-the-middle tokens, such as <|fim_prefix|>"
    )


def _ids(model: ServedModel, tokens: list[str]) -> list[int]:
    """The ids of those tokens that the model has."""
    found = map(model.tokenizer.token_id, tokens)
    return [token for token in found if token is not None and token < model.vocab]


def _tokenize_suffix(model: ServedModel, suffix: str) -> list[int]:
    """SentencePiece puts a space before a text, but a suffix starts in the middle of a file."""

    def encode(text: str) -> list[int]:
        return tokenize(model, Traced(text), "suffix", add_special_tokens=False)

    if model.tokenizer.strips_space:
        separator, ids = encode(_SEPARATOR), encode(_SEPARATOR + suffix)
        if ids[: len(separator)] == separator:
            return ids[len(separator) :]
    return encode(suffix)
