"""Reads a batch's input file, one line at a time. Each line is a request, or has its own error."""

import hashlib
import logging
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import msgspec
import numpy as np

from baton.errors import RequestError, SetupError
from baton.frontend import parsing
from baton.frontend.openai.chat import ChatRequest
from baton.frontend.openai.completions import CompletionRequest
from baton.frontend.openai.responses import ResponsesRequest
from baton.frontend.pooling.classification import ClassifyRequest
from baton.frontend.pooling.embeddings import EmbeddingRequest
from baton.frontend.pooling.scoring import RerankRequest, ScoreRequest
from baton.frontend.service import AnyRequest

log = logging.getLogger(__name__)

MAX_LINE_CHARACTERS = 64 << 20
_ROUTES: dict[str, type[AnyRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/embeddings": EmbeddingRequest,
    "/v1/responses": ResponsesRequest,
    **dict.fromkeys(["/score", "/v1/score"], ScoreRequest),
    **dict.fromkeys(["/rerank", "/v1/rerank", "/v2/rerank"], RerankRequest),
    "/classify": ClassifyRequest,
}
# Files that were joined with `cat` may have a byte-order mark on any line.
_PADDING = "\ufeff\x1a \t\r\n"


class _Id(msgspec.Struct):
    custom_id: str | int


class _Envelope(msgspec.Struct):
    url: str
    body: msgspec.Raw
    method: str | None = None


class Line(NamedTuple):
    number: int  # in the file, counting blank lines
    digest: str  # of its text and its place among the requests, however the file was saved
    size: int
    custom_id: str | int | None
    content: _Envelope | str  # or what is wrong with the line

    def request(self, context_tokens: int) -> AnyRequest:
        if isinstance(self.content, str):
            raise RequestError(f"line {self.number}: {self.content}", code="invalid_line")
        fields = parsing.decode(bytes(self.content.body), context_tokens)
        return parsing.convert(fields | {"stream": None}, _ROUTES[self.content.url])


def open_input(path: Path) -> TextIO:
    try:
        if path.exists() and not path.is_file():
            raise SetupError(f"{path} is not a regular file; the input is read more than once")
        return path.open(encoding="utf-8", errors="surrogateescape")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None


def read_lines(file: TextIO) -> Iterator[Line]:
    """Reads from the start, and skips blank lines."""
    file.seek(0)
    number = index = 0
    while text := file.readline(MAX_LINE_CHARACTERS + 1):
        number += 1
        is_too_long = len(rest := text) > MAX_LINE_CHARACTERS and not text.endswith("\n")
        while is_too_long and rest and not rest.endswith("\n"):
            rest = file.readline(1 << 20)
        if not (text := text.strip(_PADDING)):
            continue
        index += 1
        data = text.encode(errors="surrogateescape")
        digest = hashlib.sha256(b"%d %b" % (index, data)).hexdigest()[:20]
        if is_too_long:
            yield Line(number, digest, 0, None, f"it has over {MAX_LINE_CHARACTERS} characters")
        else:
            yield Line(number, digest, len(data), *_parse(data))


def _parse(data: bytes) -> tuple[str | int | None, _Envelope | str]:
    custom_id = None
    try:
        if "\0" in data.decode():
            return None, "it has NUL bytes, as UTF-16 does; save the file as UTF-8"
        custom_id = msgspec.json.decode(data, type=_Id).custom_id
        envelope = msgspec.json.decode(data, type=_Envelope)
    except UnicodeDecodeError:
        return None, "it is not UTF-8; save the file as UTF-8"
    except (msgspec.DecodeError, RecursionError) as error:
        return custom_id, f"it must be one JSON object with custom_id, url and body ({error})"
    if (envelope.method or "POST").upper() != "POST":
        return custom_id, "method must be POST"
    if envelope.url not in _ROUTES:
        return custom_id, f"url must be one of {', '.join(_ROUTES)}"
    return custom_id, envelope


def count_requests(file: TextIO) -> int:
    """Also warns of bad lines and repeated ids, and refuses a file that has only bad lines."""
    hashes, numbers = array("q"), array("q")  # far smaller than a set of the ids
    total, first_problem = 0, ""
    for line in read_lines(file):
        total += 1
        if isinstance(line.content, str):
            first_problem = first_problem or f"line {line.number}: {line.content}"
        else:
            hashes.append(hash(str(line.custom_id)))
            numbers.append(line.number)
    if not hashes:
        raise SetupError(f"{file.name} has no requests; {first_problem or 'it is empty'}")
    if first_problem:
        log.warning("%d line(s) are not requests; %s", total - len(hashes), first_problem)
    _, firsts = np.unique(hashes, return_index=True)
    if len(repeats := np.delete(numbers, firsts)):
        log.warning(
            "%d line(s) repeat an earlier custom_id, from line %d on; each gets its own result, "
            "so match results by their order",
            len(repeats),
            repeats[0],
        )
    return total
