"""Reads the text and media parts of a message, for chat completions and responses."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct

from baton.errors import RequestError
from baton.frontend.requests import unsupported
from baton.media.intake import Attachment
from baton.media.processor.messages import Kind
from baton.protocol.media import Item
from baton.text.conversation import Content, MediaPart, as_json

Detail = Literal["auto", "low", "high", "original"]
# A request's processed media, by the path of the field that had each.
MediaItems = Mapping[str, Item]

_DETAILS: dict[Detail | None, str] = {"low": "low", "high": "high", "original": "high"}
# For each type of part: the kind of media, and the field that holds it.
_MEDIA: dict[str, tuple[Kind, str]] = {
    "image_url": ("image", "image_url"),
    "input_image": ("image", "image_url"),
    "image_embeds": ("image_embeds", "image_embeds"),
    "video_url": ("video", "video_url"),
    "audio_url": ("audio", "audio_url"),
    "input_audio": ("audio", "input_audio"),
}
_FILES = "send a document's text as a text part, or render each page and send it as an image"


class Url(Struct):
    url: str
    detail: Detail | None = None


class InputAudio(Struct):
    data: str  # base64; the format is read from the file itself


class ContentPart(Struct):
    type: Literal[
        "text",
        "input_text",
        "output_text",
        "reasoning_text",
        "refusal",
        "image_url",
        "input_image",
        "image_embeds",
        "video_url",
        "audio_url",
        "input_audio",
        "file",
        "input_file",
    ] = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: Url | str | None = None
    image_embeds: str | None = None
    video_url: Url | str | None = None
    audio_url: Url | str | None = None
    input_audio: InputAudio | None = None
    detail: Detail | None = None
    file_id: str | None = None

    def attachment(self, param: str) -> Attachment:
        kind, field = _MEDIA[self.type]
        source, detail = getattr(self, field), self.detail
        if source is None and self.file_id:
            raise unsupported(f"{param}.file_id", f"this server stores no files, so give {field}")
        if source is None:
            raise RequestError(f"{param}.{field} is required", param=f"{param}.{field}")
        if isinstance(source, Url):
            detail, source = source.detail or detail, source.url
        elif isinstance(source, InputAudio) or kind == "image_embeds":
            data = source.data if isinstance(source, InputAudio) else source
            source = data if data.startswith("data:") else f"data:;base64,{data}"
        return Attachment(kind, source, _DETAILS.get(detail), param)


# Some clients send one part without a list, a string as a part, or any JSON as a tool's result.
MessageContent = str | list[ContentPart | str] | dict[str, Any] | bool | int | float | None


def _as_parts(content: MessageContent) -> list[ContentPart]:
    if isinstance(content, list):
        return [ContentPart(text=part) if isinstance(part, str) else part for part in content]
    if isinstance(content, dict) and "type" in content:
        with contextlib.suppress(msgspec.ValidationError):
            part = msgspec.convert(content, ContentPart)
            if part.text is not None or (part.type in _MEDIA and _MEDIA[part.type][1] in content):
                return [part]
    if content is None:
        return []
    return [ContentPart(text=content if isinstance(content, str) else as_json(content))]


def attachments_of(content: MessageContent, param: str) -> Iterator[Attachment]:
    for index, part in enumerate(_as_parts(content)):
        if part.type in _MEDIA:
            yield part.attachment(f"{param}[{index}]")
        elif part.type in ("file", "input_file"):
            place = f"{param}[{index}]"
            message = f"{place}: files and PDFs are not supported; {_FILES}"
            raise RequestError(message, param=place, code="unsupported_parameter")


def read_content(content: MessageContent, param: str, items: MediaItems) -> Content:
    given = _as_parts(content)
    parts = [_read(part, f"{param}[{index}]", items) for index, part in enumerate(given)] or [""]
    return parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts


def _read(part: ContentPart, param: str, items: MediaItems) -> str | MediaPart:
    if param in items:
        kind = _MEDIA[part.type][0]
        return MediaPart("image" if kind == "image_embeds" else kind, items[param], param)
    if (text := part.refusal if part.type == "refusal" else part.text) is None:
        raise RequestError(f"{param} has no text", param=param)
    return text
