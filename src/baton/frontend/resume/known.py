"""Remembers the output ids of recent streams, so that resuming one here costs a prefill at most."""

import asyncio
import time
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from typing import Any

from baton.frontend.admission import AdmittedRequest
from baton.frontend.output import Delta
from baton.frontend.replay import has_scores
from baton.frontend.reply_memory import prompt_bytes, token_bytes

MAX_BYTES = 64 << 20  # for each user
MAX_SECONDS = 600.0  # since a stream's last token
_EXPIRY_SECONDS = 10.0  # between looks for old streams
_STREAM_BYTES, _CHOICE_BYTES, _ID_BYTES = 600, 150, 4


@dataclass(eq=False, slots=True)
class KnownStream:
    id: str
    user: str
    prompt_check: bytes
    starts: list[int]  # for each choice, the position of its first token
    choices: list[MutableSequence[Any]]  # ids, or whole tokens if they have logprobs
    size: int = 0
    used: float = 0.0


@dataclass
class _Share:
    streams: OrderedDict[str, KnownStream] = field(default_factory=OrderedDict)  # oldest first
    size: int = 0


class KnownStreams:
    """One for each set of weights. A user's streams can push out only that user's."""

    def __init__(self) -> None:
        self._shares = defaultdict[str, _Share](_Share)
        self._expiry: asyncio.TimerHandle | None = None

    def find(self, user: str, response_id: str, prompt_check: bytes) -> KnownStream | None:
        found = self._shares[user].streams.get(response_id)
        return found if found and found.prompt_check == prompt_check else None

    def begin(self, admitted: AdmittedRequest, prompt_check: bytes) -> KnownStream:
        sequences = [sequence for choices in admitted.prompts for sequence in choices]
        first = sequences[0]
        starts = [len(sequence.prompt) for sequence in sequences]
        stream = KnownStream(first.request, first.user, prompt_check, starts, [])
        stream.choices += ([] if has_scores(first) else array("I") for _ in sequences)
        share = self._shares[stream.user]
        if former := share.streams.get(stream.id):
            self._forget(share, former)
        share.streams[stream.id] = stream
        self._grow(share, stream, _STREAM_BYTES + _CHOICE_BYTES * len(sequences))
        if not self._expiry:
            self._expire()
        return stream

    def add(self, stream: KnownStream, deltas: list[Delta]) -> None:
        """Adds the tokens that are new, unless the stream has been forgotten."""
        if not stream.choices:
            return
        size = 0
        for delta in deltas:
            token, known = delta.token, stream.choices[delta.choice]
            if not token or token.position != stream.starts[delta.choice] + len(known):
                continue
            if isinstance(known, list):
                known.append(token)
                size += token_bytes(token) + prompt_bytes(token)
            else:
                known.append(token.id)
                size += _ID_BYTES
        self._grow(self._shares[stream.user], stream, size)

    def clear(self) -> None:
        for share in self._shares.values():
            for stream in list(share.streams.values()):
                self._forget(share, stream)

    def _expire(self) -> None:
        """Runs again for as long as any stream is known, so an idle user's tokens go too."""
        for share in self._shares.values():
            self._trim(share)
        self._expiry = None
        if any(share.streams for share in self._shares.values()):
            self._expiry = asyncio.get_running_loop().call_later(_EXPIRY_SECONDS, self._expire)

    def _grow(self, share: _Share, stream: KnownStream, size: int) -> None:
        stream.size, share.size = stream.size + size, share.size + size
        stream.used = time.monotonic()
        share.streams.move_to_end(stream.id)
        if share.size > MAX_BYTES:
            self._trim(share)

    def _trim(self, share: _Share) -> None:
        expired = time.monotonic() - MAX_SECONDS
        while oldest := next(iter(share.streams.values()), None):
            if share.size <= MAX_BYTES and oldest.used > expired:
                return
            self._forget(share, oldest)

    def _forget(self, share: _Share, stream: KnownStream) -> None:
        del share.streams[stream.id]
        share.size -= stream.size
        stream.choices = []
