"""Finds a model's folder, and downloads it if it is a hub id that is not cached."""

import logging
from pathlib import Path

from msgspec import Struct

from baton.models.config import read_config
from baton.models.pooling import POOLING_FILES, module_files
from baton.protocol.errors import SetupError
from baton.protocol.files import read_json

log = logging.getLogger(__name__)

_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    _INDEX,
    *POOLING_FILES,
]


class _Index(Struct):
    weight_map: dict[str, str]


def weight_files(folder: Path) -> list[Path]:
    """The files that the weights should be in. Any others in the folder are not the model's."""
    single = folder / "model.safetensors"
    if single.exists() or not (folder / _INDEX).exists():
        return [single]
    names = read_json(folder / _INDEX, _Index).weight_map.values()
    return [folder / name for name in sorted(set(names))]


def find_folder(model: str, revision: str | None = None) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise SetupError(f"{model} is a file; give the model's folder")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise SetupError(f"there is no folder {model}")
    return _from_hub(model, revision)


def _from_hub(model: str, revision: str | None) -> Path:
    # Slow to import, and a local folder does not need it.
    import huggingface_hub as hub

    try:
        # The weights are fetched last, so a cached model that has them needs no network.
        if isinstance(
            cached := hub.try_to_load_from_cache(model, "config.json", revision=revision), str
        ):
            folder = Path(cached).parent
            if all(file.exists() for file in [folder / "tokenizer.json", *weight_files(folder)]):
                return folder
        log.info("downloading %s", model)
        folder = Path(hub.snapshot_download(model, revision=revision, allow_patterns=_SMALL_FILES))
        read_config(folder)  # an unsupported model is refused before its weights are fetched
        names = [str(file.relative_to(folder)) for file in weight_files(folder)]
        names += module_files(folder)
        return Path(hub.snapshot_download(model, revision=folder.name, allow_patterns=names))
    except (OSError, ValueError) as error:
        cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise SetupError(
            f"{model} is not a local folder, and it could not be downloaded from the Hugging Face "
            f"Hub. Check its spelling, the network and, for a gated model, HF_TOKEN. ({cause})"
        ) from error
