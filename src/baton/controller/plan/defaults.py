"""Chooses the defaults for the sampling fields that a request leaves out."""

import logging
from pathlib import Path

from baton.config.settings import Settings
from baton.errors import SetupError
from baton.models.generation import HONOURED, UNSUPPORTED, GenerationConfig, read_generation_config
from baton.protocol.defaults import GenerationDefaults

log = logging.getLogger(__name__)

_FLAG = "--override-generation-config"


def choose_defaults(settings: Settings, folder: Path) -> GenerationDefaults:
    """The model's defaults, overridden by the flag. A null in the flag drops the model's value."""
    config, overrides = read_generation_config(folder), settings.override_generation_config
    if unknown := overrides.keys() - {*HONOURED, *UNSUPPORTED}:
        raise SetupError(f"{_FLAG} takes {', '.join(HONOURED)}, not {min(unknown)}")
    given = {name: value for name, value in overrides.items() if value is not None}
    GenerationConfig(_FLAG, given, config.stop_ids).defaults()  # so that its errors name the flag

    own = {} if settings.generation_config == "vllm" else config.fields
    dropped = overrides.keys() | ({"do_sample"} if "temperature" in given else set())
    kept = {name: value for name, value in own.items() if name not in dropped}
    config = config._replace(fields=kept | given)
    if config.max_length and not settings.max_model_len:
        log.info(
            "%s has max_length %d, which is not applied; --max-model-len sets that limit",
            config.source,
            config.max_length,
        )
    return config.defaults()
