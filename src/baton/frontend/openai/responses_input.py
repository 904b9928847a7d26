"""/v1/responses: reads the items of `input` as a conversation's turns."""

from collections.abc import Iterator
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from baton.errors import RequestError
from baton.frontend.openai.chat import (
    Arguments,
    CalledFunction,
    CallId,
    Message,
    PastToolCall,
    Role,
    read_id,
)
from baton.frontend.openai.content import MediaItems, MessageContent, attachments_of, read_content
from baton.frontend.openai.tools import LOCAL_SHELL, Tool, function_name, input_arguments
from baton.frontend.requests import unsupported
from baton.media.intake import Attachment
from baton.text.conversation import Call, Content, Turn, text_of

STORES_NOTHING = "only `baton serve` stores responses, so give the whole conversation as input"
_CALLS = ("function_call", "custom_tool_call", "local_shell_call")
_OUTPUTS = tuple(f"{call}_output" for call in _CALLS)
_MEDIA_FIELDS = {"message": "content"} | dict.fromkeys(_OUTPUTS, "output")
# Items that make no turn. What a hosted search found is in the message that follows it.
_SKIPPED = ("additional_tools", "web_search_call", "file_search_call")


class InputItem(Struct):
    """One struct for every type of item, since a message may omit its `type`."""

    type: str | None = None
    role: Role | None = None
    content: MessageContent | UnsetType = UNSET
    call_id: CallId = None
    name: str | None = None
    arguments: Arguments = None
    output: MessageContent | UnsetType = UNSET
    id: CallId = None
    namespace: str | None = None
    input: str | None = None  # of a custom tool's call
    action: dict[str, Any] | None = None  # of a shell call
    tools: list[Tool] | None = None  # of `additional_tools`
    # Clients may reuse a message from chat completions, with these fields.
    tool_calls: list[PastToolCall] | None = None
    tool_call_id: CallId = None
    function_call: CalledFunction | None = None

    def attachments(self, param: str) -> Iterator[Attachment]:
        field = _MEDIA_FIELDS.get(self.type or "message")
        if field and (content := getattr(self, field)) is not UNSET:
            yield from attachments_of(content, f"{param}.{field}")

    def add_to(self, turns: list[Turn], param: str, media: MediaItems) -> None:
        """An assistant's reasoning, message and calls merge into one turn."""
        last = turns[-1] if turns and turns[-1].role == "assistant" else None
        kind = self.type or "message"
        if kind == "message":
            turn = self._message(param, media)
            if last and turn.role == "assistant" and not last.content:
                last.content = turn.content
                last.calls += turn.calls
            else:
                turns.append(turn)
        elif kind in _CALLS:
            if not last:
                turns.append(Turn("assistant"))
            turns[-1].calls.append(self._call(param))
        elif kind in _OUTPUTS:
            # The SDK's type for a shell's output has no `call_id`, and names the call in `id`.
            by_id = kind == "local_shell_call_output" and self.call_id is None
            call_id = read_id(self.id if by_id else self.call_id)
            name = self.name and function_name(self.namespace, self.name)
            turns.append(Turn("tool", self._content("output", param, media), name, call_id=call_id))
        elif kind == "reasoning":
            if self.content:
                reasoning = text_of(self._content("content", param, media))
                turns.append(Turn("assistant", reasoning=reasoning))
        elif kind == "item_reference":
            raise unsupported(f"{param}.type", STORES_NOTHING)
        elif kind not in _SKIPPED:
            known = f"items are message, reasoning, {', '.join(_CALLS)} and their outputs"
            raise unsupported(f"{param}.type", known)

    def _message(self, param: str, media: MediaItems) -> Turn:
        if self.role is None:
            raise _missing(param, "role")
        call_id = self.call_id if self.tool_call_id is None else self.tool_call_id
        message = Message(self.role, self.content, self.name, self.tool_calls, call_id)
        message.function_call = self.function_call
        return message.turn(param, media)

    def _call(self, param: str) -> Call:
        if self.type == "local_shell_call":
            if self.action is None:
                raise _missing(param, "action")
            # The arguments as the model wrote them, without the fields that the reply added.
            given = {key: value for key, value in self.action.items() if value and key != "type"}
            return CalledFunction(LOCAL_SHELL, given).call(self.call_id or self.id)
        if self.name is None:
            raise _missing(param, "name")
        arguments = self.arguments
        if self.type == "custom_tool_call":
            if self.input is None:
                raise _missing(param, "input")
            arguments = input_arguments(self.input)
        return CalledFunction(function_name(self.namespace, self.name), arguments).call(
            self.call_id
        )

    def _content(self, field: str, param: str, media: MediaItems) -> Content:
        if (given := getattr(self, field)) is UNSET:
            raise _missing(param, field)
        return read_content(given, f"{param}.{field}", media)


def _missing(param: str, field: str) -> RequestError:
    return RequestError(f"{param}.{field} is required", param=f"{param}.{field}")
