"""Finds a model's folder, and downloads it if it is a hub id that is not cached.

For a GGUF, the folder is the one that gguf/folder.py derives from the file.
"""

import difflib
import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from baton.errors import SetupError
from baton.model_files import INDEX, default_cache_dir, weight_files
from baton.models.config import check_weights, read_config
from baton.models.gguf import names as gguf_names
from baton.models.gguf.folder import derive_folder
from baton.models.multimodal import family_of, read_fields
from baton.models.pooling import POOLING_FILES, describe_pooling
from baton.models.pooling_modules import module_files
from baton.models.weights.formats import check_files, check_small_files
from baton.models.weights.quantized.methods import CONFIG_FILES
from baton.models.weights.tensor_files import read_manifest, stamp_of
from baton.progress import Progress
from baton.protocol.model import ModelConfig

log = logging.getLogger(__name__)

Check = Callable[[Path, ModelConfig], None]  # takes a folder that has only the small files
CheckFiles = Callable[[str, list[str]], None]  # takes a model's name and the names of its files

_PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"]
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    *_TOKENIZER_FILES,
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "added_tokens.json",
    "video_preprocessor_config.json",
    *_PROCESSOR_FILES,
    INDEX,
    *CONFIG_FILES,
    *POOLING_FILES,
]
_PROBE_SECONDS = 3.0
_LOG_IN = "set HF_TOKEN or run `hf auth login`"


def find_folder(
    model: str,
    revision: str | None = None,
    *,
    check: Check | None = None,
    cache_dir: Path | None = None,
) -> Path:
    """Returns a complete folder. Before safetensors are downloaded, `check` may refuse them."""
    if folder := _gguf_folder(model, revision, cache_dir) or _local(model, revision, check_files):
        return folder
    if (folder := _hub_cache_folder(model, revision)) and _is_usable(folder):
        _complete(model, folder)
        return folder
    return _download(model, revision, check)


def find_small_files(
    model: str, revision: str | None = None, *, cache_dir: Path | None = None
) -> Path:
    """Returns a folder with the files that a frontend reads. No safetensors are downloaded."""
    if folder := _gguf_folder(model, revision, cache_dir) or _local(
        model, revision, check_small_files
    ):
        return folder
    folder = _hub_cache_folder(model, revision)
    if folder and (folder / "tokenizer.json").exists():
        _complete(model, folder)
        return folder
    try:
        folder = _fetch_small_files(model, revision)
        check_small_files(model, [file.name for file in folder.glob("*")])
    except SetupError:
        _refuse_untagged(model, _list_files(model, revision))  # GGUFs come without these files
        raise
    _fetch_quietly(model, folder, module_files(folder))
    return folder


def find_files(source: str, names: list[str]) -> Path:
    """Returns a local folder, or downloads these files of a hub id. Only the first must exist."""
    path = os.path.expanduser(source)  # noqa: PTH111 (Path's methods raise on an impossible name)
    if os.path.isdir(path):  # noqa: PTH112
        return Path(path)
    if os.path.exists(path):  # noqa: PTH110
        raise SetupError(f"{source} is a file; give its folder")
    if not _may_be_hub_id(source):
        raise SetupError(f"there is no folder {source}")
    from huggingface_hub import errors, hf_hub_download

    first = None
    with _explain_errors(source, None), suppress(errors.RemoteEntryNotFoundError):
        first = hf_hub_download(source, names[0])
    if not first:
        raise SetupError(f"{source} has no {names[0]}")
    _fetch_quietly(source, folder := Path(first).parent, names)
    return folder


def commit_of(folder: Path) -> str:
    """The commit of a folder that was found for a hub id."""
    parts = Path(manifest.source).parts if (manifest := read_manifest(folder)) else folder.parts
    return next(parts[i + 2] for i in reversed(range(len(parts))) if parts[i][:8] == "models--")


def small_files(folder: Path) -> list[Path]:
    """Lists the files, other than weights, that Baton or a media processor may read."""
    found = [file for pattern in _SMALL_FILES for file in folder.glob(pattern)]
    found += [folder / name for name in module_files(folder)]
    return sorted(file for file in found if file.is_file())


def folder_stamp(folder: Path) -> str:
    """A digest that changes when one of the model's files is written or replaced."""
    weights = [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]
    stamps = map(stamp_of, [*small_files(folder), *sorted(weights)])
    written = [(stamp.size, stamp.written) for stamp in stamps if stamp]
    return hashlib.sha256(repr(written).encode()).hexdigest()


def _local(model: str, revision: str | None, check: CheckFiles) -> Path | None:
    """Returns a local folder once its files pass `check`, or None if `model` may be a hub id."""
    path = Path(model).expanduser()
    if path.is_dir():
        if revision:
            log.warning("%s is a local folder, so the revision %s is ignored", model, revision)
        check(model, [file.name for file in path.glob("*")])
        return path.resolve()
    if path.exists():
        raise SetupError(f"{model} is a file, and not a GGUF; give the model's folder")
    if model.endswith(".gguf"):
        raise SetupError(f"there is no file {model}; for one on the hub, give REPOSITORY:TAG")
    if not _may_be_hub_id(model):
        raise SetupError(f"there is no folder {model}")
    return None


def _may_be_hub_id(name: str) -> bool:
    return not name.startswith((".", "/", "~")) and name.count("/") <= 1


def _gguf_folder(model: str, revision: str | None, cache_dir: Path | None) -> Path | None:
    path: Path | None
    if tagged := gguf_names.split_tag(model):
        path = _cached_gguf(*tagged, revision) or _download_gguf(*tagged, revision)
    elif not (path := gguf_names.local_gguf(model)):
        return None
    elif revision:
        log.warning("%s is a local file, so the revision %s is ignored", model, revision)
    return derive_folder(path, cache_dir or default_cache_dir(), check_weights)


def _cached_gguf(repository: str, tag: str, revision: str | None) -> Path | None:
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    branch = root / "refs" / (revision or "main")
    folder = root / "snapshots" / (branch.read_text() if branch.is_file() else branch.name)
    names = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]
    first = gguf_names.with_tag(names, tag)
    return folder / first if first and set(gguf_names.parts_of(first)) <= set(names) else None


def _download_gguf(repository: str, tag: str, revision: str | None) -> Path:
    import huggingface_hub as hub

    names = _list_files(repository, revision)
    # A mirror may not list its files, and then the tag must be a file's name.
    if not (first := gguf_names.with_tag(names or [tag], tag)):
        if tags := ", ".join(gguf_names.models_in(names)):
            raise SetupError(f"{repository} has no GGUF with the tag {tag}; its tags are {tags}")
        if names:
            raise SetupError(f"{repository} has no GGUF files; leave out :{tag}")
        raise SetupError(f"the hub lists no files of {repository}; give the GGUF's name as the tag")
    paths: list[Path] = []
    for part in gguf_names.parts_of(first):
        log.info("downloading %s from %s", part, repository)
        commit = commit_of(paths[0]) if paths else revision  # a branch may move between parts
        bar = _progress_bar(part, drawn=True, counter=None)
        with _explain_errors(repository, revision):
            path = hub.hf_hub_download(repository, part, revision=commit, tqdm_class=bar)
        paths.append(Path(path))
    return paths[0]


def _list_files(model: str, revision: str | None) -> list[str]:
    from huggingface_hub import constants, model_info

    with _explain_errors(model, revision):
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        files = model_info(model, revision=revision, timeout=timeout).siblings
    return [file.rfilename for file in files or ()]


def _refuse_untagged(model: str, names: list[str]) -> None:
    if tags := list(gguf_names.only_ggufs(names)):
        example = "Q4_K_M" if "Q4_K_M" in tags else tags[0]
        raise SetupError(
            f"{model} holds GGUF files. Choose one by its tag, as in {model}:{example}; "
            f"its tags are {', '.join(tags)}"
        )


def _hub_cache_folder(model: str, revision: str | None) -> Path | None:
    # The hub's library is slow to import, and a local folder does not need it.
    import huggingface_hub as hub

    with _explain_errors(model, revision):
        config = hub.try_to_load_from_cache(model, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def _fetch_small_files(model: str, revision: str | None) -> Path:
    """Uses the commit that config.json comes from. A mirror may list one whose files it lacks."""
    import huggingface_hub as hub

    with _explain_errors(model, revision):
        config = Path(hub.hf_hub_download(model, "config.json", revision=revision))
    return _fetch(model, config.parent.name, _SMALL_FILES)


def _fetch(model: str, commit: str, names: list[str], **options: Any) -> Path:
    import huggingface_hub as hub

    with _explain_errors(model, commit):
        folder = hub.snapshot_download(model, revision=commit, allow_patterns=names, **options)
    return Path(folder)


def _complete(model: str, folder: Path) -> None:
    """Fetches the small files that a cached model lacks, as when another program cached it.

    The hub's library saves the list of a commit's files, so a complete folder needs no network.
    """
    import huggingface_hub as hub

    try:
        hub.get_cached_repo_tree(model, revision=folder.name)
    except hub.errors.CachedRepoTreeNotFoundError:
        try:  # one quick try, since a download would keep retrying on a host with no network
            hub.model_info(model, revision=folder.name, timeout=_PROBE_SECONDS)
        except Exception:  # the hub's HTTP errors have no narrower base class
            log.warning("the hub cannot be asked whether the cached %s lacks any files", model)
            return
    _fetch_quietly(model, folder, _SMALL_FILES)
    _fetch_quietly(model, folder, module_files(folder))


def _fetch_quietly(model: str, folder: Path, names: list[str]) -> None:
    """Adds small files to a cached folder, from the same commit."""
    if names:
        _fetch(model, folder.name, names, tqdm_class=_progress_bar(model, drawn=False))


def _progress_bar(
    model: str, *, drawn: bool, counter: str | None = "huggingface_hub.snapshot_download"
) -> type:
    """The hub's progress bar. Where no bar can be drawn, as in a log file, it logs lines.

    A download of several files has several bars, and `counter` names the one that counts bytes.
    """
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *given: Any, **named: Any) -> None:
            self._is_logged = counter in (None, named.get("name"))
            self._progress = Progress(f"downloading {model}", 0)
            super().__init__(*given, **(named if drawn else named | {"disable": True}))  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            super().update(n)
            if self.disable and self._is_logged and n:
                self._progress.total_bytes = self.total or 0
                self._progress.add(int(n))

    return Bar


def _is_usable(folder: Path) -> bool:
    """Whether a cached folder has the files without which a model must be downloaded."""
    if not all(file.exists() for file in [folder / "tokenizer.json", *weight_files(folder)]):
        return False
    return has_processor(folder) or not family_of(read_fields(folder))


def has_processor(folder: Path) -> bool:
    return any((folder / name).exists() for name in _PROCESSOR_FILES)


def _download(model: str, revision: str | None, check: Check | None) -> Path:
    if files := _list_files(model, revision):  # a mirror may not list them
        _refuse_untagged(model, files)
        check_files(model, files)
    folder = _fetch_small_files(model, revision)
    config = read_config(folder)
    if check:
        check(folder, config)
    _fetch_quietly(model, folder, module_files(folder))
    if not config.causal:
        describe_pooling(folder)  # a model that cannot be pooled has no other use
    log.info("downloading the weights of %s", model)
    names = [str(file.relative_to(folder)) for file in weight_files(folder)]
    return _fetch(model, folder.name, names, tqdm_class=_progress_bar(model, drawn=True))


@contextmanager
def _explain_errors(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's HTTP errors have no narrower base class
        raise SetupError(_explain(error, model, revision)) from error


def _explain(error: Exception, model: str, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    page = f"{constants.ENDPOINT}/{model}"
    wanted = f"{model} at revision {revision}" if revision else model
    match error:
        case errors.GatedRepoError():
            return f"{model} is gated. Ask for access at {page}, then {_LOG_IN}."
        case errors.RevisionNotFoundError():
            return f"{model} has no revision {revision}. Give a branch, tag or commit of {page}."
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                f"{model} is neither a local folder nor a model on the Hugging Face Hub. "
                f"Check its spelling; if it is private, {_LOG_IN}.{_suggestion(model)}"
            )
        case errors.OfflineModeIsEnabled():
            return (
                f"{wanted} is not a local folder, the Hugging Face cache does not hold all of it, "
                "and HF_HUB_OFFLINE is set. Check its spelling, unset that to download it, or give "
                f"a folder.{_suggestion(model)}"
            )
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403):
            return f"the Hugging Face Hub denied access to {model}. With a valid token, {_LOG_IN}."
        case OSError(errno=int(), strerror=str(cause)):
            return f"cannot download {wanted} to {constants.HF_HUB_CACHE} (set by HF_HOME): {cause}"
        case _:
            cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
            return (
                f"{wanted} is not a local folder, and could not be downloaded from {page} "
                f"({cause}). Check the network and try again, or give a folder.{_suggestion(model)}"
            )


def _suggestion(model: str) -> str:
    """Suggests a cached model with a similar name, if there is one."""
    from huggingface_hub import constants

    folders = Path(constants.HF_HUB_CACHE).glob("models--*")
    names = [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]
    close = difflib.get_close_matches(model, names, 1, 0.8)
    return f" Did you mean {close[0]}?" if close and close != [model] else ""
