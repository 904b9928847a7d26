"""Checks a GGUF file's `tokenizer.ggml.*` keys, and finds the tokens that end a generation."""

import math
from collections.abc import Mapping
from enum import IntEnum
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Struct

from baton.errors import SetupError

PREFIX = "tokenizer.ggml."


class TokenType(IntEnum):
    UNDEFINED = 0
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4  # matched whole, like a control token, but shown in answers
    UNUSED = 5
    BYTE = 6


# A file names one EOS token, though a chat model often has several. llama.cpp knows the others by
# their spellings, and models' publishers rely on that.
_STOPS = (
    "<|endoftext|> <|end_of_text|> <|im_end|> <|eot_id|> <|eom_id|> <|eot|> <|end|> <|return|> "
    "<|call|> <|calls|> <|flush|> <end_of_turn> <end_of_utterance> <eos> <turn|> <|tool_response> "
    "<EOT> _<EOT> [EOT] [EOS] [e~[ <|ifm|im_end|> <\uff5cend▁of▁sentence\uff5c>"
)
# Tokens that end a fill-in-the-middle answer: the spellings to look for if the file gives no id.
_INFILL_STOPS = {
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_ROLES = ("bos", "eos", "eot", "eom", "unknown", "padding", *_INFILL_STOPS)
_SENTENCEPIECE_ROLES = {"unknown": 0, "bos": 1, "eos": 2}  # unless the file says otherwise


class Vocabulary(Struct, dict=True):
    """The fields have the names of the keys."""

    tokens: list[str]
    model: str = ""
    pre: str = ""
    token_type: list[TokenType] = []
    scores: list[float] | None = None
    merges: list[str] | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    fim_pad_token_id: int | None = None
    fim_rep_token_id: int | None = None
    fim_sep_token_id: int | None = None

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: i for i, token in enumerate(self.tokens)}

    @cached_property
    def roles(self) -> dict[str, int]:
        """Token ids by role, such as `eos`."""
        given = {role: getattr(self, f"{role}_token_id") for role in _ROLES}
        defaults = _SENTENCEPIECE_ROLES if self.model == "llama" else {}
        return defaults | {role: i for role, i in given.items() if i is not None}

    @cached_property
    def stop_ids(self) -> set[int]:
        spellings = set(_STOPS.split()) & self.ids.keys()
        if {"<|return|>", "<|call|>"} <= spellings or {"<|calls|>", "<|flush|>"} <= spellings:
            spellings.discard("<|end|>")  # in gpt-oss it ends one message of several in an answer
        for role, known in _INFILL_STOPS.items():
            if role not in self.roles:
                spellings.update(known.split())
        # Gemma and Qwen have </s> as ordinary text: it closes an HTML tag.
        if "</s>" in self.ids and self.token_type[self.ids["</s>"]] == TokenType.CONTROL:
            spellings.add("</s>")
        named = self.roles.keys() & {"eos", "eot", "eom", *_INFILL_STOPS}
        return {self.roles[r] for r in named} | {self.ids[s] for s in spellings if s in self.ids}


def read_vocabulary(metadata: Mapping[str, Any], source: str) -> Vocabulary:
    fields = {k.removeprefix(PREFIX): v for k, v in metadata.items() if k.startswith(PREFIX)}
    if "tokens" not in fields:
        raise SetupError(f"{source} has no vocabulary: {PREFIX}tokens is missing")
    try:
        vocab = msgspec.convert(fields, Vocabulary)
    except msgspec.ValidationError as error:
        raise SetupError(f"{source}: {str(error).replace('`$.', f'`{PREFIX}')}") from error
    if not (count := len(vocab.tokens)):
        raise SetupError(f"{source} has no vocabulary: {PREFIX}tokens is empty")
    if "token_type" not in fields:
        vocab.token_type = [TokenType.NORMAL] * count
    for key, values in ("token_type", vocab.token_type), ("scores", vocab.scores):
        if values is not None and len(values) != count:
            raise SetupError(f"{source}: {PREFIX}{key} has {len(values)} values for {count} tokens")
    if any(map(math.isnan, vocab.scores or ())):
        raise SetupError(f"{source}: {PREFIX}scores has a value that is not a number")
    for role, i in vocab.roles.items():
        if not 0 <= i < count:
            raise SetupError(
                f"{source}: {PREFIX}{role}_token_id is {i}, but there are {count} tokens"
            )
    # Some converters leave a gap in the ids as an empty token.
    vocab.tokens = [token or f"[EMPTY_{i}]" for i, token in enumerate(vocab.tokens)]
    if len(vocab.ids) < count:
        i, token = next((i, t) for i, t in enumerate(vocab.tokens) if vocab.ids[t] != i)
        raise SetupError(
            f"{source}: {PREFIX}tokens has {token[:80]!r} twice, at {i} and {vocab.ids[token]}"
        )
    return vocab
