"""Anthropic's shape for an error, as a reply's body and as a stream's last event."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from baton.errors import RequestError
from baton.frontend.openai.common import named_event

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class MessagesErrorInfo(Struct):
    type: str
    message: str
    details: dict[str, str] | UnsetType = UNSET


class MessagesError(Struct, kw_only=True):
    type: Literal["error"] = "error"
    error: MessagesErrorInfo


def is_messages_route(path: str) -> bool:
    return f"{path}/".startswith("/v1/messages/")


def error_body(error: RequestError) -> MessagesError:
    other = "api_error" if error.status >= 500 else "invalid_request_error"
    # Claude Code looks for these words, and then shortens its conversation.
    cause = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    info = MessagesErrorInfo(_TYPES.get(error.status, other), f"{cause}{error}")
    if error.param == "thread":
        # The SDK's tool runner asks the server to store the conversation. On this code, it sends
        # the whole conversation each time instead.
        info.details = {"error_code": "thread_unsupported_request"}
    return MessagesError(error=info)


def error_event(error: RequestError) -> bytes:
    return named_event("error", {"error": error_body(error).error})
