"""Sets up the frontend's way in for media. Only a multimodal model's server imports this."""

import json
from pathlib import Path

import msgspec

from baton.app.settings import Settings
from baton.media.fetch import Fetcher
from baton.media.intake import Intake
from baton.media.link import Setup
from baton.media.preparer import Preparer
from baton.protocol.errors import SetupError


def open_intake(settings: Settings, folder: Path) -> Intake:
    limits, local = settings.limits_on_media, settings.allowed_local_media_path
    local_folder = Path(local).expanduser() if local else None
    if local_folder and not local_folder.is_dir():
        raise SetupError(f"--allowed-local-media-path {local} is not a folder")
    defaults = json.dumps(settings.mm_processor_kwargs, sort_keys=True)
    return Intake(
        Fetcher(limits, settings.allowed_media_domains, local_folder),
        Preparer(Setup(str(folder), limits, defaults), settings.mm_processor_timeout),
        limits,
        settings.limit_mm_per_prompt,
        shaping=msgspec.json.encode([defaults, limits]),
        cache_bytes=int(settings.mm_processor_cache_gb * 2**30),
    )
