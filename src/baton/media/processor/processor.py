"""Turns a file into an `Item`, with the model's own processor from transformers."""

import re
from pathlib import Path
from typing import Any

from transformers import AutoProcessor

from baton.errors import RequestError, SetupError
from baton.media.decode.embeds import read_embeds
from baton.media.decode.images import read_image
from baton.media.families import find_family, read_pretrained
from baton.media.families.base import BaseFamily, Prepared
from baton.media.limits import Limits
from baton.media.options import Settings, read_options
from baton.media.payload import EMBEDS, Piece, pack
from baton.media.processor.messages import Kind
from baton.media.threads import work_alone
from baton.protocol.media import Item, Modality

_OPTIONS = "mm_processor_kwargs"


class Processor:
    """Several threads may prepare items at once."""

    def __init__(self, folder: Path, limits: Limits, defaults: dict[str, Any]) -> None:
        module, config = find_family(folder)
        processor = read_pretrained(AutoProcessor, folder)
        if not hasattr(processor, "tokenizer"):  # AutoProcessor returns whichever part it finds
            raise SetupError(f"{folder} lacks the files of a processor")
        self._family: BaseFamily = module.Family(config, processor, limits)
        self._limits = limits
        self._ids: dict[str, int] = processor.tokenizer.get_added_vocab()
        # What the chat template writes for a media part. An item's text replaces it.
        self.placeholders = self._family.placeholders
        # The tokens that must stay ordinary text when a user types them.
        self.reserved = tuple(t for t in self._ids if re.fullmatch(self._family.marks, t))
        try:
            self._defaults = {m: self._settings(defaults, m) for m in self.placeholders}
        except RequestError as error:
            raise SetupError(str(error)) from error

    def prepare(
        self, kind: Kind, data: bytes, key: bytes, detail: str | None, options: dict[str, Any]
    ) -> Item:
        """`options` override the server's defaults. A low `detail` caps the resolution."""
        modality: Modality = "image" if kind == "image_embeds" else kind
        if modality not in self.placeholders:
            takes = " and ".join(self.placeholders)
            raise RequestError(f"this model takes {takes} input, not {modality}")
        if detail not in (None, "auto", "low", "high"):
            raise RequestError(f"detail must be auto, low or high, not {detail!r}")
        settings = self._defaults[modality] | self._settings(options, modality)
        work_alone()
        try:
            layout, pieces = self._process(kind, data, detail == "low", settings)
        except ValueError as error:  # how the families and transformers refuse an input
            raise RequestError(str(error)) from error
        return Item(key, layout.text, self._ids[layout.token], layout.stretches, pack(pieces))

    def _settings(self, options: dict[str, Any], modality: Modality) -> Settings:
        try:
            settings = read_options(options, self._family.options, modality)
            self._family.check(settings)
        except ValueError as error:
            raise RequestError(f"{_OPTIONS}: {error}", param=_OPTIONS) from error
        return settings

    def _process(self, kind: Kind, data: bytes, low: bool, settings: Settings) -> Prepared:
        family = self._family
        match kind:
            case "image":
                return family.image(read_image(data, self._limits), low, settings)
            case "video":
                return family.video(data, low, settings)
            case "audio":
                return family.audio(data)
            case "image_embeds":
                embeds, others = read_embeds(data, family.width, family.layout_tensors)
                layout = family.image_layout(others)
                if len(embeds) != layout.rows:
                    given = " and ".join(family.layout_tensors)
                    raise ValueError(
                        f"{EMBEDS} has {len(embeds)} rows where the model takes {layout.rows}"
                        + (f", going by {given}" if given else "")
                    )
                return layout, [Piece.of(layout.rows, {EMBEDS: embeds})]
