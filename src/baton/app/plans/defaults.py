"""What a request gets for the sampling fields that it leaves out."""

from pathlib import Path

from msgspec.structs import replace

from baton.api.parsing import convert
from baton.api.requests import Generation
from baton.app.settings import Settings
from baton.models.generation import read_defaults
from baton.protocol.defaults import GenerationDefaults
from baton.protocol.errors import RequestError, SetupError

_SAME = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# A request's field, by its name in generation_config.json.
_FIELDS = {name: name for name in _SAME} | {"max_new_tokens": "max_tokens"}
_FLAG = "--override-generation-config"


def choose_defaults(settings: Settings, folder: Path) -> GenerationDefaults:
    defaults, overrides = read_defaults(folder), settings.override_generation_config
    if settings.generation_config == "vllm":
        defaults = GenerationDefaults(1.0, 0, 1.0, None, defaults.stop_ids)
    if unknown := overrides.keys() - _FIELDS.keys():
        raise SetupError(f"{_FLAG} takes {', '.join(_FIELDS)}, not {min(unknown)}")
    fields = {_FIELDS[name]: value for name, value in overrides.items() if value is not None}
    try:
        checked = convert(fields, Generation)
    except RequestError as error:
        raise SetupError(f"{_FLAG}: {error}") from error
    return replace(defaults, **{name: getattr(checked, name) for name in fields})
