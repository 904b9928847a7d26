"""Lets new weights keep the served tokeniser, since a trainer often saves only the model."""

import shutil
from pathlib import Path

from baton.errors import SetupError
from baton.models.config import read_config
from baton.models.hub import small_files
from baton.models.multimodal import read_fields
from baton.models.weights.formats import check_files

# How the names of a tokeniser's files begin, in the formats that Baton reads and in older ones.
_TOKENIZER: tuple[str, ...] = ("tokenizer", "special_tokens_map", "added_tokens", "vocab", "merges")
_TOKENIZER += ("spiece", "sentencepiece", "tekken")
_TEMPLATES = ("chat_template", "additional_chat_templates")


def lacks_tokenizer(path: Path) -> bool:
    """Whether it is a model's folder with no file of any tokeniser."""
    return (path / "config.json").exists() and not _has(path, _TOKENIZER)


def check_fits(folder: Path, served: Path) -> None:
    """Raises unless `folder` holds a model that can use the tokeniser of the one in `served`."""
    check_files(str(folder), [*(file.name for file in folder.glob("*")), "tokenizer.json"])
    new, old = (
        f"a {read_fields(each).get('model_type')} model of {read_config(each).vocab} tokens"
        for each in (folder, served)
    )
    if new != old:
        raise SetupError(
            f"{folder} has no tokeniser, and holds {new}, where the served tokeniser is for {old}; "
            "save the tokeniser with the weights"
        )


def copy_tokenizer(served: Path, snapshot: Path) -> None:
    """The chat templates are copied too, unless the snapshot has its own."""
    wanted = _TOKENIZER if _has(snapshot, _TEMPLATES) else _TOKENIZER + _TEMPLATES
    for file in small_files(served):
        if str(name := file.relative_to(served)).startswith(wanted):
            (snapshot / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, snapshot / name)


def _has(folder: Path, prefixes: tuple[str, ...]) -> bool:
    return any(file.name.startswith(prefixes) for file in folder.glob("*"))
