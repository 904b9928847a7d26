"""Reads request traces in Mooncake's format, which has a JSON object on each line."""

import codecs
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from baton.bench.jobs import Job
from baton.bench.loads import OPEN_LOOP_HEADLINES, Arrivals, Scenario
from baton.errors import SetupError

_BLOCK_TOKENS = 512
_MAX_LINE_CHARACTERS = 1 << 20
_MAX_TOKENS = 1 << 24


class _Line(Struct):
    timestamp: Annotated[float, Meta(ge=0, le=1e15)]  # ms
    input_length: Annotated[int, Meta(ge=1, le=_MAX_TOKENS)]
    output_length: Annotated[int, Meta(ge=0, le=_MAX_TOKENS)]
    hash_ids: tuple[int, ...] | None = None


def replay(path: Path, requests: int | None, length_scale: float, time_scale: float) -> Scenario:
    """The first `requests` lines. Blocks scale with the lengths, which keeps the sharing."""
    lines = sorted(itertools.islice(_read(path), requests), key=lambda line: line.timestamp)
    if not lines:
        raise SetupError(f"{path} has no requests")
    block = max(1, round(_BLOCK_TOKENS * length_scale))
    schedule = []
    for line in lines:
        prompt = max(1, round(line.input_length * block / _BLOCK_TOKENS))
        output = max(1, round(line.output_length * length_scale))
        job = Job(prompt, output, tuple(name % 2**64 for name in line.hash_ids or ()), block)
        schedule.append(((line.timestamp - lines[0].timestamp) / 1000 * time_scale, job))
    return Scenario("trace", Arrivals(tuple(schedule)), OPEN_LOOP_HEADLINES)


def _read(path: Path) -> Iterator[_Line]:
    decoder = msgspec.json.Decoder(_Line, strict=False)
    try:
        with path.open("rb") as raw:
            wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # as PowerShell saves
        with path.open(encoding="utf-16" if wide else "utf-8-sig", errors="replace") as file:
            for number, text in enumerate(iter(lambda: file.readline(_MAX_LINE_CHARACTERS), ""), 1):
                try:
                    if len(text) == _MAX_LINE_CHARACTERS:
                        raise msgspec.DecodeError(f"over {_MAX_LINE_CHARACTERS} characters")
                    if text.strip():
                        yield decoder.decode(text)
                except (msgspec.DecodeError, RecursionError) as error:
                    raise SetupError(f"{path}, line {number}: {error}") from error
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
