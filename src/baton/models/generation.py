"""Reads a model's generation settings, which have the names of transformers' GenerationConfig.

Each setting that changes an answer becomes a default of requests, or is refused by name. The
others say how transformers computes (such as `use_cache`), or matter only beside a setting that is
refused (such as `length_penalty`).
"""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from baton.errors import SetupError
from baton.model_files import Count, Positive, convert, read_loose_json
from baton.protocol.defaults import BANNED, GenerationDefaults

_LIBRARY_MAX_LENGTH = 20  # transformers' own default, which older versions save in every config

# Settings that are not supported, each with the values that turn it off.
_Neutral = dict[str, list[object]]
_UNSUPPORTED: _Neutral = {
    "begin_suppress_tokens": [[]],
    "constraints": [[]],
    "dola_layers": [],
    "encoder_no_repeat_ngram_size": [0],
    "encoder_repetition_penalty": [1],
    "exponential_decay_length_penalty": [],
    "force_words_ids": [[]],
    "forced_bos_token_id": [],
    "forced_eos_token_id": [],
    "guidance_scale": [1],
    "max_time": [],
    "min_length": [0, 1],  # it counts the prompt, which is never empty
    "no_repeat_ngram_size": [0],
    "num_beams": [1],
    "token_healing": [False],
    "watermarking_config": [],
    "penalty_last_n": [-1],  # from a GGUF; Baton's penalty counts the whole sequence
}
_UNSUPPORTED_IF_SAMPLING: _Neutral = {
    "epsilon_cutoff": [0],
    "eta_cutoff": [0],
    "top_h": [],
    "typical_p": [1],
    "mirostat": [0],  # these two are from a GGUF
    "xtc_probability": [0],
}
_UNSUPPORTED_IF_GREEDY: _Neutral = {"penalty_alpha": [0]}

_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Id = Annotated[int, Meta(ge=0)]


class _Supported(Struct):
    do_sample: bool = True  # transformers' default is false, but the API's is to sample
    temperature: Annotated[float, Meta(ge=0, le=1e30)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    top_p: _Share = 1.0
    min_p: _Share = 0.0
    repetition_penalty: Positive = 1.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    max_new_tokens: Count | None = None
    min_new_tokens: Annotated[int, Meta(ge=0)] = 0
    stop_strings: str | list[str] = ""
    suppress_tokens: list[_Id] = []
    bad_words_ids: list[list[_Id]] = []
    sequence_bias: list[tuple[list[_Id], Annotated[float, Meta(ge=-1e30, le=1e30)]]] = []


HONOURED = _Supported.__struct_fields__
UNSUPPORTED = _UNSUPPORTED | _UNSUPPORTED_IF_SAMPLING | _UNSUPPORTED_IF_GREEDY


class _EosIds(Struct):
    eos_token_id: int | list[int] | None = None
    text_config: "_EosIds | None" = None

    def ids(self) -> set[int]:
        ids = self.eos_token_id
        return {ids} if isinstance(ids, int) else set(ids or ())


class GenerationConfig(NamedTuple):
    source: str  # where the fields come from, for messages
    fields: dict[str, Any]  # without the null ones
    stop_ids: tuple[int, ...]

    @property
    def max_length(self) -> int | None:
        """The most tokens that transformers lets a prompt and its answer have."""
        length = self.fields.get("max_length")
        is_set = isinstance(length, int) and length != _LIBRARY_MAX_LENGTH
        return length if is_set and "max_new_tokens" not in self.fields else None

    def defaults(self) -> GenerationDefaults:
        try:
            given = msgspec.convert(self.fields, _Supported, strict=False)
        except msgspec.ValidationError as error:
            raise SetupError(f"{self.source}: {error}") from error
        by_mode = _UNSUPPORTED_IF_SAMPLING if given.do_sample else {}
        if self.fields.get("do_sample") is not True:
            by_mode = by_mode | _UNSUPPORTED_IF_GREEDY
        for name, neutral in (_UNSUPPORTED | by_mode).items():
            if self.fields.get(name) not in (None, *neutral):
                raise self._refusal(name)
        stops = [given.stop_strings] if isinstance(given.stop_strings, str) else given.stop_strings
        return GenerationDefaults(
            temperature=given.temperature if given.do_sample else 0.0,
            top_k=given.top_k,
            top_p=given.top_p,
            max_tokens=given.max_new_tokens,
            stop_ids=self.stop_ids,
            min_p=given.min_p,
            repetition_penalty=given.repetition_penalty,
            presence_penalty=given.presence_penalty,
            frequency_penalty=given.frequency_penalty,
            min_tokens=given.min_new_tokens,
            stops=tuple(filter(None, stops)),
            bias=self._bias(given),
        )

    def _bias(self, given: _Supported) -> tuple[tuple[int, float], ...]:
        # As in transformers, a bad word cannot be the EOS token.
        words = [ids for ids in given.bad_words_ids if len(ids) != 1 or ids[0] not in self.stop_ids]
        bias: dict[int, float] = {}
        for name, entries in [
            ("sequence_bias", given.sequence_bias),
            ("bad_words_ids", [(ids, BANNED) for ids in words]),
        ]:
            for ids, value in entries:
                if len(ids) != 1:
                    raise self._refusal(name, " for sequences of several tokens")
                bias[ids[0]] = value
        return tuple((bias | dict.fromkeys(given.suppress_tokens, BANNED)).items())

    def _refusal(self, name: str, when: str = "") -> SetupError:
        return SetupError(
            f"{self.source} sets {name}, which is not supported{when}; to serve the model without "
            f"it, give --override-generation-config '{{\"{name}\": null}}'"
        )


def read_generation_config(folder: Path) -> GenerationConfig:
    """As in transformers, config.json supplies the settings only without generation_config.json.

    The EOS ids of both files count.
    """
    model_path, path = folder / "config.json", folder / "generation_config.json"
    model = read_loose_json(model_path)
    ends = convert(model, _EosIds, model_path)
    if path.exists():
        fields = _without_nulls(read_loose_json(path))
        stop_ids = convert(fields, _EosIds, path).ids() | ends.ids()
    else:
        path, stop_ids = model_path, ends.ids()
        fields = _without_nulls(model.get("text_config") or {}) | _without_nulls(model)
    # A nested language model often keeps the EOS from before tuning, so it is the last resort.
    stop_ids = stop_ids or (ends.text_config or ends).ids()
    return GenerationConfig(str(path), fields, tuple(sorted(stop_ids)))


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
