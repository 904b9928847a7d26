"""Admission for --passthrough: which requests go to vLLM, and the sequence that each becomes.

- Only paths in `FORWARDED_ROUTES` are forwarded, without their query strings. A vLLM server that
  Baton starts has other routes that run arbitrary code.
- A client's credentials are for Baton, and are never forwarded.
- Except for the operator, each user's `cache_salt` is written into the body.
- Clients may not send transfer parameters, which make a vLLM server connect to an address. Only
  Baton's workers set them.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from baton.api.passthrough import hints
from baton.errors import RequestError
from baton.frontend import parsing
from baton.frontend.admission import AdmittedRequest, ServedModel
from baton.frontend.anthropic.errors import error_event
from baton.frontend.context import RequestContext
from baton.frontend.openai.common import Json, error_body, error_events, named_event, to_json
from baton.protocol.sequence import OPERATOR, Forward, Sampling, Scope, Sequence

_HEADERS = (
    "content-type",
    "x-request-id",
    "traceparent",
    "tracestate",
    "anthropic-version",
    "anthropic-beta",
)
_TRANSFERS = ("kv_transfer_params", "ec_transfer_params")
_NESTED_FIELDS = ("vllm_xargs", "sampling_params", "extra_args")
_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_LINKS = ("image_url", "video_url", "audio_url")
_DEFAULT_OUTPUT_TOKENS = 256  # the router's estimate for a request with no limit
_ESCAPE = re.compile(rb"\\u00([0-7][0-9a-fA-F])")
_OTHER_CHARSET = re.compile(r'charset(?!="?utf-8"?\s*(;|$))')

# Writes the event that ends a stream with an error, given the number of events sent so far.
Failure = Callable[[RequestError, int], bytes]


def _chunk_failure(error: RequestError, _: int) -> bytes:
    return error_events(error)


def _response_failure(error: RequestError, events: int) -> bytes:
    problem = error_body(error).error
    fields = {"code": problem.code or problem.type, "message": problem.message, "param": None}
    # OpenAI's clients raise only for an event that has `error`.
    return named_event("error", fields | {"sequence_number": events, "error": problem})


def _message_failure(error: RequestError, _: int) -> bytes:
    return error_event(error)


def _cohere_failure(error: RequestError, _: int) -> bytes:
    return named_event("message-end", {"delta": {"finish_reason": "ERROR", "error": str(error)}})


class ForwardedRoute(NamedTuple):
    path: str
    guess: hints.Guess | None = None
    generates: bool = False
    splits: bool = False  # whether prefill and decode may run on different servers
    failure: Failure = _chunk_failure
    method: str = "POST"

    @property
    def renders(self) -> bool:
        """Whether guessing the prompt runs the chat template, which can be slow on any input."""
        return self.guess not in (None, hints.of_prompt)


FORWARDED_ROUTES = (
    ForwardedRoute("/v1/chat/completions", hints.of_chat, generates=True, splits=True),
    ForwardedRoute("/v1/completions", hints.of_prompt, generates=True, splits=True),
    ForwardedRoute("/v1/responses", hints.of_response, generates=True, failure=_response_failure),
    ForwardedRoute("/v1/messages", hints.of_messages, generates=True, failure=_message_failure),
    ForwardedRoute("/cohere/v2/chat", hints.of_chat, generates=True, failure=_cohere_failure),
    ForwardedRoute("/inference/v1/generate", hints.of_prompt, generates=True),
    ForwardedRoute("/v1/chat/completions/batch", generates=True),
    ForwardedRoute("/v1/audio/transcriptions", generates=True),
    ForwardedRoute("/v1/audio/translations", generates=True),
    ForwardedRoute("/v1/embeddings", hints.of_prompt),
    *(ForwardedRoute(path, hints.of_prompt) for path in ("/pooling", "/classify")),
    *map(ForwardedRoute, ("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank")),
    *map(ForwardedRoute, ("/v2/embed", "/generative_scoring", "/v1/systemone")),
    *map(ForwardedRoute, ("/tokenize", "/detokenize", "/v1/messages/count_tokens")),
    ForwardedRoute("/v1/models", method="GET"),
    ForwardedRoute("/tokenizer_info", method="GET"),
)


def admit(
    model: ServedModel,
    route: ForwardedRoute,
    headers: Mapping[str, str],
    body: bytes,
    name: str,
    context: RequestContext,
) -> AdmittedRequest:
    sent = {header: headers[header] for header in _HEADERS if header in headers}
    for header, value in sent.items():
        if not (value.isascii() and value.isprintable()):
            raise RequestError(f"the header {header} must be printable ASCII")
    is_shared = context.user == OPERATOR or route.method == "GET"
    fields = _read(model, sent.get("content-type", "").lower(), body, must_parse=not is_shared)
    salt = str(fields.get("cache_salt") or "").encode(errors="surrogatepass")
    if fields and not is_shared:
        body = to_json(_with_user_salt(fields, context.salted(salt).decode()))
    if not fields.get("request_id"):  # the header would override that field
        sent.setdefault("x-request-id", name)  # so that vLLM's logs show Baton's id
    splits = route.splits and _can_split(fields)
    forward = Forward(route.method, route.path, sent, body, splits)

    prompt = hints.hint(route.guess, model, fields)
    limits = (limit for key in _LIMITS if type(limit := fields.get(key)) is int)
    limit = next(limits, _DEFAULT_OUTPUT_TOKENS) if route.generates else 1
    sampling = Sampling(max(1, min(limit, model.max_length - len(prompt))), model.text_vocab)
    asked = fields.get("model")  # a name that Baton does not serve is a vLLM adapter
    scope = Scope(adapter="" if asked in (None, "", *model.names) else str(asked)[:1024], salt=salt)
    return AdmittedRequest([[Sequence(prompt, sampling, scope=scope, forward=forward)]])


def _with_user_salt(fields: Json, salt: str) -> Json:
    """Isolates a user's caches: vLLM keys prefixes by `cache_salt`, and media by `uuid`."""
    for part in _parts(fields.get("messages")):
        if part.get("uuid") is not None:
            part["uuid"] = f"{salt}-{part['uuid']}"
    return fields | {"cache_salt": salt}


def _parts(messages: object) -> Iterator[Json]:
    for message in messages if isinstance(messages, list) else []:
        parts = message.get("content") if isinstance(message, dict) else None
        yield from (p for p in (parts if isinstance(parts, list) else []) if isinstance(p, dict))


def _read(model: ServedModel, content_type: str, body: bytes, *, must_parse: bool) -> Json:
    """The body's fields, or {} for a form or for JSON that Baton cannot parse but vLLM might."""
    is_form = content_type.startswith("multipart/")
    if is_form and _OTHER_CHARSET.search(content_type):
        raise RequestError("a form's charset must be utf-8")
    try:
        fields = None if is_form else parsing.decode(body, model.max_length)
    except RequestError:
        if must_parse:
            raise
        fields = None
    if found := _transfer_in_bytes(body) if fields is None else _transfer_in_fields(fields):
        raise RequestError(
            f"{found} may not be given: Baton arranges transfers between its workers itself",
            param=found,
            code="unsupported_parameter",
        )
    return fields or {}


def _transfer_in_fields(fields: Json) -> str | None:
    given = (name for name in _TRANSFERS if fields.get(name) is not None)
    nested = (
        _transfer_in_fields(inner)
        for nest in _NESTED_FIELDS
        if type(inner := fields.get(nest)) is dict
    )
    return next(given, None) or next(filter(None, nested), None)


def _transfer_in_bytes(body: bytes) -> str | None:
    """Finds a transfer parameter's name anywhere in a body that was not parsed.

    It covers every spelling that Python's JSON decoder accepts: escapes, UTF-16 and UTF-32.
    """
    plain = _ESCAPE.sub(lambda escape: bytes([int(escape[1], 16)]), body.replace(b"\0", b""))
    return next((name for name in _TRANSFERS if name.encode() in plain), None)


def _can_split(fields: Json) -> bool:
    """Whether the request has one output, which the prompt's KV is enough to produce."""
    prompt = fields.get("prompt")
    is_one = isinstance(prompt, str) or (
        isinstance(prompt, list) and (len(prompt) == 1 or all(type(t) is int for t in prompt))
    )
    return (
        (is_one if prompt is not None else bool(fields.get("messages")))
        and fields.get("n") in (None, 1)
        and fields.get("prompt_logprobs") is None
        and not any(map(fields.get, ("use_beam_search", "echo", "prompt_embeds")))
        and not _links_to_media(fields.get("messages"))
    )


def _links_to_media(messages: object) -> bool:
    """Whether a media part is a URL, from which two servers might download different files."""
    links = (part.get(name) for part in _parts(messages) for name in _LINKS)
    urls = (link.get("url") if isinstance(link, dict) else link for link in links)
    return any(isinstance(url, str) and not url.startswith("data:") for url in urls)
