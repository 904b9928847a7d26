"""Tells from file names which GGUF models a folder or a repository holds, and picks one."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from baton.errors import SetupError
from baton.model_files import INDEX, SINGLE
from baton.models.gguf.header import has_magic

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TYPE = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]{1,3}(?![a-z0-9]))*|B?FP?16|FP?32|MXFP4(?:_MOE)?)"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)
# Hidden files, as macOS leaves beside each real one, media projectors, and draft heads.
_NOT_A_MODEL = re.compile(r"^\.|mmproj|^mtp-", re.IGNORECASE)
_IMATRIX = re.compile(r"(^|[-_.])imatrix(_\w+)?\.gguf$", re.IGNORECASE)


def parts_of(name: str) -> list[str]:
    """The names of all the parts of a split file, given any one. Otherwise just the name."""
    if not (found := _PART.search(name)) or not int(found[2]):
        return [name]
    return [_PART.sub(f"-{n + 1:05}-of-{found[2]}", name) for n in range(int(found[2]))]


def models_in(names: Iterable[str]) -> dict[str, str]:
    """Maps each model's tag to its first file. The tag is the type in its name, such as Q4_K_M.

    If that does not tell it from the others, the tag is its name. A model that is there both whole
    and in parts, as in Qwen's repositories, counts once.
    """
    firsts = {_PART.sub(r"-00001-of-\2", n) for n in names if n.lower().endswith(".gguf")}
    # A whole file sorts after its first part, and so replaces it.
    files = {_stem(name): name for name in sorted(firsts) if _is_model(name)}.values()
    types = list(map(_type_in, files))
    counts = Counter(types)
    return {t if t and counts[t] == 1 else _stem(n): n for t, n in zip(types, files, strict=True)}


def only_ggufs(names: Iterable[str]) -> dict[str, str]:
    """As `models_in`, but empty if there are safetensors too, since those are served by default."""
    names = list(names)
    return {} if SINGLE in names or INDEX in names else models_in(names)


def with_tag(names: Iterable[str], tag: str) -> str | None:
    """The first file of the model that has this tag, or this name."""
    files = [name for name in names if name.lower().endswith(".gguf")]
    models = models_in(files).items()
    choices = [
        *models,
        *((_stem(name), name) for _, name in models),
        *((name, parts_of(name)[0]) for name in files),
        # Unsloth's own instructions give UD-Q4_K_XL as Q4_K_XL. Its other types need the prefix,
        # since a repository may have them both with and without it.
        *((own.removeprefix("UD-"), name) for own, name in models if own.endswith("_XL")),
    ]
    return next((name for own, name in choices if own.lower() == tag.lower()), None)


def local_gguf(model: str) -> Path | None:
    """The GGUF file that `model` is the path of, or that is the one model in that folder."""
    path = Path(model).expanduser().absolute()
    if not path.is_dir():
        return path if path.is_file() and (path.suffix == ".gguf" or has_magic(path)) else None
    files = list(only_ggufs(file.name for file in path.glob("*")).values())
    if len(files) > 1:
        raise SetupError(f"{model} holds several GGUF models; give one of them: {', '.join(files)}")
    return path / files[0] if files else None


def split_tag(model: str) -> tuple[str, str] | None:
    """The repository and the tag of a name such as `org/model:Q4_K_M`."""
    repository, _, tag = model.partition(":")
    is_path = model.startswith((".", "/", "~")) or Path(model).exists()
    return (repository, tag) if tag and not is_path else None


def names_gguf(model: str) -> bool:
    return bool(split_tag(model) or local_gguf(model))


def _is_model(path: str) -> bool:
    """m-imatrix.gguf is an importance matrix, but m-Q4_K_M-imatrix.gguf was quantized with one."""
    name = PurePosixPath(path).name
    is_imatrix = _IMATRIX.search(name) and "Q" not in _type_in(name)
    return not (is_imatrix or _NOT_A_MODEL.search(name))


def _type_in(name: str) -> str:
    types: list[str] = _TYPE.findall(_stem(name))
    return types[-1].upper() if types else ""


def _stem(name: str) -> str:
    return _PART.sub("", name)[: -len(".gguf")]
