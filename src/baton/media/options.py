"""Checks `mm_processor_kwargs`, the processor options that a server or a request may set."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from baton.protocol.media import Modality

Settings = dict[str, Any]  # checked options, with aliases resolved

Count = Annotated[int, Meta(ge=1, le=2**31)]
Rate = Annotated[float, Meta(gt=0, le=1000)]

_GROUPS = {"images_kwargs": "image", "videos_kwargs": "video"}


class Options(Struct, frozen=True):
    """A family lists its options as fields, with None for one that is not given."""

    def settings(self) -> Settings:
        return {name: v for name, v in msgspec.structs.asdict(self).items() if v is not None}


def read_options(given: dict[str, Any], shape: type[Options], modality: Modality) -> Settings:
    """Checks all of `given`, and returns what holds for `modality`. Raises ValueError."""
    settings = _read({name: v for name, v in given.items() if name not in _GROUPS}, shape)
    for name, grouped in _GROUPS.items():
        if (group := given.get(name)) is not None:
            if not isinstance(group, dict):
                raise ValueError(f"{name} must be an object")
            own = _read(group, shape)
            if grouped == modality:
                settings |= own
    return settings


def _read(given: dict[str, Any], shape: type[Options]) -> Settings:
    known = shape.__struct_fields__
    for name, value in given.items():
        if name not in known and value is not None:
            takes = ", ".join(known) or "no options"
            raise ValueError(f"{name!r} is not supported; this model takes {takes}")
    try:
        return msgspec.convert(given, shape).settings()
    except msgspec.ValidationError as error:
        raise ValueError(str(error).replace("`$.", "`")) from error
