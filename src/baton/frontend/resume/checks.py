"""Hashes of all that decides a stream's text. A resume is refused if any of them has changed."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from baton.frontend.admission import AdmittedRequest
from baton.frontend.fingerprint import system_fingerprint
from baton.frontend.resume.event_id import CHECK_BYTES
from baton.protocol.sequence import Sampling
from baton.protocol.workers import WorkerInfo

_DEFAULTS = {each.name: each.default for each in msgspec.structs.fields(Sampling)}


def request_hash(
    route: str, body: Mapping[str, Any], user: str, created: int, seed: bytes
) -> bytes:
    """It gives the response's id, so no made-up event id can name another user's response."""
    given = {name: value for name, value in body.items() if value is not None}
    return _hash([route, user, created, seed, given])


def prompt_check(admitted: AdmittedRequest) -> bytes:
    """Covers the template, the tokeniser, fetched media, the adapter and the model's defaults."""
    first = admitted.prompts[0][0]
    # Defaults are left out, so that a release may add a field to `Sampling`.
    sampling = {
        k: v for k, v in msgspec.structs.asdict(first.sampling).items() if v != _DEFAULTS[k]
    }
    prompts = [(choices[0].prompt, choices[0].sampling.max_tokens) for choices in admitted.prompts]
    adapter = admitted.adapter.digest if admitted.adapter else ""
    media = [span.key for span in first.media]
    return _hash([prompts, sampling, media, admitted.stops, admitted.model_name, adapter])[
        :CHECK_BYTES
    ]


def weights_check(workers: Collection[WorkerInfo]) -> bytes:
    """Covers the weights, the arithmetic and the tokeniser's file."""
    tokenizers = sorted({info.fingerprint.tokenizer for info in workers})
    return _hash([system_fingerprint(workers), tokenizers])[:CHECK_BYTES]


def repeats_answers(worker: WorkerInfo) -> bool:
    """Whether its back end promises the same bits in any batch."""
    return worker.arithmetic.startswith(("native-", "cuda-"))


def _hash(value: object) -> bytes:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).digest()
