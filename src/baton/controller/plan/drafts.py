"""Finds and checks the draft model or head, and estimates the memory that drafting takes."""

import json
import logging
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from baton.backends.drafting import draft_pages, draft_quantization
from baton.backends.native.backend import check_shapes
from baton.config.settings import Settings
from baton.errors import SetupError
from baton.models.config import read_config
from baton.models.draft_head import DraftHead, find_head, open_head
from baton.models.hub import commit_of, find_folder
from baton.models.sizes import measure_head, measure_weights
from baton.models.snapshot import Snapshot
from baton.protocol.model import ModelConfig, Quantization
from baton.protocol.page_layout import page_layout
from baton.protocol.workers import BackendName

log = logging.getLogger(__name__)


class DraftModel(NamedTuple):
    snapshot: Snapshot
    # Where another node finds it: a path, or else an id and a commit on the hub.
    model: str
    revision: str | None


def open_draft_model(
    settings: Settings, target: Path, backends: Collection[BackendName]
) -> DraftModel | None:
    """`target` is has the tokeniser of the model that it drafts for. `backends` are to run it."""
    if not (model := settings.separate_draft_model):
        return None

    def check(folder: Path, *_: object) -> None:
        config = read_config(folder)
        if not config.generates:
            raise SetupError("it has no output layer")
        if "native" in backends and config.transformers_model:
            raise SetupError("the native back end cannot run its architecture")
        if "native" in backends:
            check_shapes(config)
        _check_vocabulary(folder, target)

    path = Path(model).expanduser()
    try:
        revision = settings.draft_revision
        check(source := find_folder(model, revision, check=check, cache_dir=settings.cache_dir))
        measure_weights(source, read_config(source), "none")  # it checks the tensors
    except SetupError as error:
        raise SetupError(f"--draft-model {model}: {error}") from error
    snapshot = Snapshot(settings.cache_dir)
    snapshot.fill(source, weights=True, writable=path.exists(), tower=False)
    log.info("%s drafts tokens, whenever that is faster", model)
    if path.exists():
        return DraftModel(snapshot, str(path.absolute()), None)
    return DraftModel(snapshot, model, commit_of(source))


def open_draft_head(settings: Settings, folder: Path, config: ModelConfig) -> DraftHead | None:
    """The model's multi-token head, if workers are to draft with it."""
    try:
        opener = open_head if settings.draft_model == "mtp" else find_head
        head = opener(folder, config) if settings.wants_draft_head else None
    except SetupError as error:
        raise SetupError(f"{settings.model} has no multi-token head to use: {error}") from error
    if head and settings.roles:
        log.info("the model's multi-token head drafts tokens, whenever that is faster")
    return head


def draft_bytes(
    draft: Path | DraftHead, backend: BackendName, quantization: Quantization
) -> tuple[int, int]:
    """The host memory of a draft model's or head's weights, and of one worker's KV for it."""
    if isinstance(draft, Path):
        config = read_config(draft)
        sizes = measure_weights(draft, config, draft_quantization(backend))
    else:
        config, sizes = draft.config, measure_head(draft, quantization)
    weights = sizes.total_bytes(float_bytes=2 if backend == "native" else 4)
    return weights, draft_pages(config) * page_layout(config).page_bytes


def _check_vocabulary(draft: Path, target: Path) -> None:
    """Either may have added tokens after the other's last, where the other has only padding."""
    (ours, our_base), (theirs, their_base) = _read_vocabulary(draft), _read_vocabulary(target)
    for number in sorted(ours.keys() & theirs.keys()):
        if ours[number] != theirs[number]:
            raise SetupError(
                f"its vocabulary differs: token {number} is {ours[number]!r}, "
                f"where the model has {theirs[number]!r}"
            )
    if our_base - theirs.keys() or their_base - ours.keys():
        raise SetupError(
            f"its vocabulary differs: it has {len(ours)} tokens, where the model has {len(theirs)}"
        )


def _read_vocabulary(folder: Path) -> tuple[dict[int, str], set[int]]:
    """Each token's text by its id, and the ids of those that were not added after training."""
    try:
        fields = json.loads((folder / "tokenizer.json").read_bytes())
        vocab = fields["model"]["vocab"]
        if isinstance(vocab, list):  # Unigram's is of texts and scores
            vocab = {text: number for number, (text, _) in enumerate(vocab)}
        base = {number: text for text, number in vocab.items()}
        added = {token["id"]: token["content"] for token in fields.get("added_tokens", ())}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise SetupError(f"cannot read the vocabulary in {folder}: {error!r}") from error
    return base | added, base.keys() - added.keys()
