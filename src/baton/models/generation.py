"""Reads generation_config.json. Defaults are those of transformers."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from baton.models.config import Count, Positive, convert
from baton.protocol.defaults import GenerationDefaults
from baton.protocol.files import read_json, read_loose_json


class _Generation(Struct):
    eos_token_id: int | list[int] | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_new_tokens: Count | None = None
    repetition_penalty: Positive | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    text_config: "_Generation | None" = None

    def stop_ids(self) -> set[int]:
        ids = self.eos_token_id
        return {ids} if isinstance(ids, int) else set(ids or ())


def read_defaults(folder: Path) -> GenerationDefaults:
    path = folder / "generation_config.json"
    raw = read_json(path, _Generation) if path.exists() else _Generation()
    path = folder / "config.json"
    model = convert(read_loose_json(path), _Generation, path)
    # A nested language model often keeps the EOS that it had before it was tuned, so it comes last.
    stop_ids = raw.stop_ids() | model.stop_ids() or (model.text_config or model).stop_ids()
    return GenerationDefaults(
        temperature=1.0 if raw.temperature is None else raw.temperature,
        top_k=raw.top_k or 0,
        top_p=1.0 if raw.top_p is None else raw.top_p,
        max_tokens=raw.max_new_tokens,
        stop_ids=tuple(sorted(stop_ids)),
        min_p=raw.min_p or 0.0,
        repetition_penalty=raw.repetition_penalty or 1.0,
    )
