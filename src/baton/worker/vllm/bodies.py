"""Turns a sequence into the body of a request to vLLM.

Text goes to /v1/completions, which every release has. Media need the tokens-in, tokens-out route.
"""

import base64
import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from baton.protocol.media import File
from baton.protocol.sequence import Forward, Grammar, Sequence

Json = dict[str, Any]
COMPLETIONS, GENERATE = "/v1/completions", "/inference/v1/generate"
# These kv_transfer_params make a server keep the prompt's KV for a taker.
TO_HAND_OVER: Json = {"do_remote_decode": True, "do_remote_prefill": False}
_ONE_TOKEN: Json = {"max_tokens": 1, "temperature": 0}
_MAX_LOGPROBS = 20


class Request(NamedTuple):
    path: str
    fields: Json

    def body(self, transfer: Json | None = None) -> bytes:
        more = {"kv_transfer_params": transfer} if transfer else {}
        return msgspec.json.encode(self.fields | more)


def to_answer(sequence: Sequence, files: Mapping[bytes, bytes], max_length: int) -> Request:
    """A request for the rest of the answer. It is streamed, unless it needs prompt logprobs."""
    sampling, done = sequence.sampling, len(sequence.output)
    most = max(1, min(sampling.max_tokens - done, max_length - sequence.length))
    settings: Json = {
        "max_tokens": most,
        "min_tokens": min(max(0, sampling.min_tokens - done), most),
        "temperature": sampling.temperature,
        "top_k": sampling.top_k if sampling.top_p else 1,
        "top_p": sampling.top_p or 1.0,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "ignore_eos": True,
        "stop_token_ids": sampling.stop_ids,
        "logprobs": sampling.logprobs,
    }
    if sequence.media and sampling.logprobs:  # that route counts the chosen token among them
        settings["logprobs"] = min(sampling.logprobs + 1, _MAX_LOGPROBS)
    if sampling.seeded:
        # A continuation must not repeat the random draws of the answer's beginning.
        settings["seed"] = (sampling.seed + sampling.choice + (done << 32)) % 2**63
    if sampling.bias:
        settings["logit_bias"] = {str(token): bias for token, bias in sampling.bias}
    if sampling.grammar:
        settings["structured_outputs"] = {"grammar": lark(sampling.grammar)}
    if sequence.needs_prompt_outputs:
        settings["prompt_logprobs"] = sampling.prompt_logprobs
    request = _request(sequence, files, settings)
    if not sequence.needs_prompt_outputs:
        # Media make the prompt longer. Ask for usage in every event, since the answer may be cut.
        options = {"include_usage": True, "continuous_usage_stats": bool(sequence.media)}
        request.fields.update(stream=True, stream_options=options)
    return request


def to_prefill(sequence: Sequence, files: Mapping[bytes, bytes]) -> Request:
    """A request that only computes the sequence's KV. Its one token is thrown away."""
    return _prefill_forward(sequence.forward) if sequence.forward else _request(sequence, files)


def to_encode(key: bytes, payload: bytes) -> Request:
    file = msgspec.msgpack.decode(payload, type=File)
    parts = [_part(key, file)]
    return Request(
        GENERATE, {"token_ids": [file.token], "content_parts": parts, "sampling_params": _ONE_TOKEN}
    )


def as_given(forward: Forward) -> Request:
    return Request(forward.path, msgspec.json.decode(forward.body, type=Json))


def cache_salt(salt: bytes) -> str:
    """The salt as a `cache_salt`. Hashed, since vLLM refuses long ones and some characters."""
    return hashlib.sha256(salt).hexdigest()


def lark(grammar: Grammar) -> str:
    """The grammar as the single Lark text that vLLM takes, with its sub-grammars inlined."""

    def inline(part: Json) -> str:
        if "json_schema" in part:
            return f"%json {json.dumps(part['json_schema'])}"
        return f"%lark {{\n{part['lark_grammar']}\n}}"

    first, *others = json.loads(grammar.source)["grammars"]
    start, _, rules = (first.get("lark_grammar") or f"start: {inline(first)}").partition("\n")
    for part in others:
        start = start.replace(f"@{part['name']}", f"part_{part['name']}")
        rules += f"\npart_{part['name']}: {inline(part)}"
    return f"%llguidance {{}}\n{start}\n{rules}"


def _request(
    sequence: Sequence, files: Mapping[bytes, bytes], settings: Json = _ONE_TOKEN
) -> Request:
    tokens = [*sequence.prompt, *sequence.output]
    salt = {"cache_salt": cache_salt(sequence.scope.salt)} if sequence.scope.salt else {}
    if not sequence.media:
        as_ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        return Request(COMPLETIONS, {"prompt": tokens, **settings, **as_ids, **salt})
    for span in reversed(sequence.media):
        del tokens[span.start + 1 : span.end]
    parts = [_part(s.key, msgspec.msgpack.decode(files[s.key], type=File)) for s in sequence.media]
    fields = {"token_ids": tokens, "content_parts": parts, "sampling_params": settings}
    return Request(GENERATE, fields | salt)


def _part(key: bytes, file: File) -> Json:
    """vLLM's caches and events know the item by its `uuid`."""
    url = f"data:{file.modality}/unknown;base64,{base64.b64encode(file.data).decode()}"
    return {"type": f"{file.modality}_url", "url": url, "uuid": key.hex()}


def _prefill_forward(forward: Forward) -> Request:
    path, fields = as_given(forward)
    for name in ("stream", "stream_options", "min_tokens", "max_completion_tokens"):
        fields.pop(name, None)
    return Request(path, fields | {"max_tokens": 1})
