"""Builds the frontend's media `Intake`. It is imported only for a multimodal model."""

import json
from pathlib import Path

import msgspec

from baton.config.settings import Settings
from baton.errors import RequestError, SetupError
from baton.media.fetch import Fetcher
from baton.media.files import PASS_THROUGH, FileWrapper
from baton.media.intake import Intake
from baton.media.processor.client import ProcessorClient
from baton.media.processor.messages import Ready, Setup
from baton.models.multimodal import OptionalTower
from baton.models.vllm_config import media_tokens
from baton.protocol.media import Modality
from baton.text.template.placeholders import Placeholders
from baton.text.template.template import ChatTemplate
from baton.text.tokenizer.tokenizer import Tokenizer


def open_intake(settings: Settings, folder: Path, optional: OptionalTower | None) -> Intake:
    """With an `optional` tower, the processor waits for the first item, unless a flag is for it."""
    limits = settings.limits_on_media
    defaults = json.dumps(settings.mm_processor_kwargs, sort_keys=True)
    known = None
    if optional and not (settings.encode or settings.mm_processor_kwargs):
        known = Ready(optional.placeholders, optional.reserved)
    setup = Setup(str(folder), limits, defaults)
    return Intake(
        _fetcher(settings),
        ProcessorClient(setup, settings.mm_processor_timeout, known=known),
        limits,
        settings.limit_mm_per_prompt,
        shaping=msgspec.json.encode([defaults, limits]),
        cache_bytes=int(settings.mm_processor_cache_gb * 2**30),
    )


def open_file_intake(settings: Settings, folder: Path, tokenizer: Tokenizer) -> Intake:
    """An intake that passes files on undecoded, for workers that have their own processor."""
    candidates, brackets = media_tokens(folder)
    # Only added tokens can mark media. Any other could not be told apart from what users type.
    ids = tokenizer.added_ids.intersection(set(brackets).union(*candidates.values()))
    spellings = {token: tokenizer.piece(token) for token in ids}
    reserved = tuple(spellings.values())
    placeholders = Placeholders(tokenizer, {}, reserved)
    template = ChatTemplate(folder, placeholders.tokenizer, settings.chat_template, placeholders)
    chosen = {}
    for modality, tokens in candidates.items():
        if tokens := [token for token in tokens if token in ids]:
            written = _probe(template, modality)
            token = next((t for t in tokens if spellings[t] in written), tokens[0])
            chosen[modality] = token, spellings[token]
    return Intake(
        _fetcher(settings),
        FileWrapper(chosen, reserved),
        settings.limits_on_media,
        settings.limit_mm_per_prompt,
        shaping=b"",
        cache_bytes=0,  # there is no work to save
        advice=PASS_THROUGH,
    )


def _probe(template: ChatTemplate, modality: Modality) -> str:
    try:
        return template.render([{"role": "user", "content": [{"type": modality, modality: ""}]}])
    except RequestError:
        return ""


def _fetcher(settings: Settings) -> Fetcher:
    local = settings.allowed_local_media_path
    folder = Path(local).expanduser() if local else None
    if folder and not folder.is_dir():
        raise SetupError(f"--allowed-local-media-path {local} is not a folder")
    return Fetcher(settings.limits_on_media, settings.allowed_media_domains, folder)
