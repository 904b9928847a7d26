"""Reads Anthropic's messages, which are lists of content blocks, as a conversation's turns."""

import re
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from baton.errors import RequestError
from baton.frontend.anthropic.signature import read_signature
from baton.frontend.openai.content import MediaItems
from baton.frontend.requests import unsupported
from baton.media.intake import Attachment
from baton.text.conversation import Call, Content, Function, MediaPart, Turn, as_json, join

# Claude Code opens its system prompt with this line, which is meant for Anthropic's servers. It
# holds a hash of the conversation, so in the prompt it would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
# Only Anthropic can read redacted thinking. The rest are the history of its hosted tools.
_LEFT_OUT = re.compile(r"redacted_thinking|\w+_tool_(use|result)")


class BlockSource(Struct):
    """Where an image or a document comes from."""

    type: Literal["base64", "url", "text", "content", "file"]
    data: str | None = None
    url: str | None = None
    content: "str | list[Block] | None" = None


class ChangedTool(Struct):
    """The tool that a system message adds or removes."""

    type: str
    name: str | None = None


class Block(Struct):
    """One struct for every type of block, so that an unknown type is refused by name."""

    type: str
    text: str | None = None
    source: BlockSource | str | None = None  # a search result's is its address
    title: str | None = None
    context: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | list[Block] | dict[str, Any] | None" = None  # a hosted tool's may be an object
    is_error: bool | None = None
    status: str | None = None
    tool_name: str | None = None
    tool: ChangedTool | None = None


class ToolReference(NamedTuple):
    """The place in a conversation where a deferred tool is loaded."""

    name: str


Blocks = str | list[Block] | None
Part = str | Attachment | ToolReference
_Resolve = Callable[[Part], str | MediaPart]


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]
    clear_at: Literal["next_user_message", "never"] | None = None

    def turns(self, param: str, resolve: _Resolve) -> list[Turn]:
        """A turn for each tool result, and then one for the rest of the message."""
        turn, results, parts, thoughts = Turn(self.role), [], list[Part](), []
        for place, block in _each(self.content, f"{param}.content"):
            match block.type, self.role:
                case "tool_result", "user":
                    results.append(_result(block, place, resolve))
                case "tool_use", "assistant":
                    name = _required(block.name, f"{place}.name")
                    turn.calls.append(Call(block.id or "", name, as_json(block.input or {})))
                case "thinking", "assistant":
                    thoughts.append(block.thinking or read_signature(block.signature or ""))
                case "tool_result" | "tool_use" | "thinking", _:
                    message = f"{place}: a {self.role} message cannot have a {block.type} block"
                    raise RequestError(message, param=place)
                case _:
                    parts += _parts(block, place)
        turn.content = _content(parts, resolve)
        turn.reasoning = "".join(thoughts) if thoughts else None
        return [*results, turn] if parts or not results else results


def read_turns(
    system: Blocks, messages: list[InputMessage], items: MediaItems, functions: list[Function]
) -> list[Turn]:
    unloaded = {function.name: function for function in functions}

    def resolve(part: Part) -> str | MediaPart:
        if isinstance(part, Attachment):
            return MediaPart("image", items[part.param], part.param)
        if isinstance(part, ToolReference):
            # Only the first reference is expanded, so that small blocks cannot make a huge prompt.
            if (function := unloaded.pop(part.name, None)) is None:
                return part.name
            # Claude Code tells the model to expect a loaded tool in this form.
            return f"<function>{as_json(function.as_tool()['function'])}</function>"
        return part

    turns = _system_turns(system)
    last_user = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)
    for index, message in enumerate(messages):
        if message.clear_at != "next_user_message" or index >= last_user:
            turns += message.turns(f"messages[{index}]", resolve)
    return turns


def _system_turns(system: Blocks) -> list[Turn]:
    texts = []
    for place, block in _each(system, "system"):
        if block.type != "text":
            raise unsupported(f"{place}.type", "a system prompt has only text blocks")
        texts.append(_BILLING_LINE.sub("", _required(block.text, f"{place}.text")))
    return [Turn("system", "\n\n".join(filter(None, texts)))] if any(texts) else []


def parts_in(messages: list[InputMessage]) -> list[Part]:
    found = []
    for index, message in enumerate(messages):
        for place, block in _each(message.content, f"messages[{index}].content"):
            if block.type == "tool_result":
                found += _all_parts(block.content, f"{place}.content")
            elif block.type not in ("tool_use", "thinking"):
                found += _parts(block, place)
    return found


def attachments_in(messages: list[InputMessage]) -> list[Attachment]:
    return [part for part in parts_in(messages) if isinstance(part, Attachment)]


def _each(blocks: Blocks | dict[str, Any], param: str) -> Iterator[tuple[str, Block]]:
    """Each block, with the path of its field in the request."""
    if isinstance(blocks, dict):
        raise RequestError(f"{param} must be a text or a list of blocks", param=param)
    if isinstance(blocks, str):
        blocks = [Block("text", blocks)]
    return ((f"{param}[{index}]", block) for index, block in enumerate(blocks or ()))


def _result(block: Block, param: str, resolve: _Resolve) -> Turn:
    content = _content(_all_parts(block.content, f"{param}.content"), resolve)
    if block.is_error or block.status == "failed":  # no chat template has a field for this
        content = join(" ", "Error:", content)
    return Turn("tool", content, call_id=block.tool_use_id)


def _content(parts: list[Part], resolve: _Resolve) -> Content:
    read = list(map(resolve, parts))
    return read[0] if len(read) == 1 and isinstance(read[0], str) else read or ""


def _all_parts(blocks: Blocks | dict[str, Any], param: str) -> list[Part]:
    return [part for place, block in _each(blocks, param) for part in _parts(block, place)]


def _parts(block: Block, param: str) -> list[Part]:
    """The texts, images and tools that the model is shown for a block."""
    headings = [text for text in (block.title, block.context) if text]
    match block.type, block.source:
        case "text", _:
            return [_required(block.text, f"{param}.text")]
        case "image", BlockSource("base64", data):
            url = "data:;base64," + _required(data, f"{param}.source.data")
            return [Attachment("image", url, None, param)]
        case "image", BlockSource("url", url=address):
            return [Attachment("image", _required(address, f"{param}.source.url"), None, param)]
        case "image", _:
            raise unsupported(f"{param}.source", "give an image as base64 or by its url")
        case "document", BlockSource("text", data):
            return [*headings, _required(data, f"{param}.source.data")]
        case "document", BlockSource("content", content=content):
            return [*headings, *_all_parts(content, f"{param}.source.content")]
        case "document", _:
            advice = "send a document's text, or render each page and send it as an image"
            raise unsupported(f"{param}.source", advice)
        case "search_result", str(address):
            return [*headings, address, *_all_parts(block.content, f"{param}.content")]
        case "tool_reference", _:
            return [ToolReference(_required(block.tool_name, f"{param}.tool_name"))]
        case "tool_addition" | "tool_removal", _:
            if not (block.tool and block.tool.type == "tool_reference"):
                raise unsupported(f"{param}.tool", "define it in tools, and give a tool_reference")
            name = _required(block.tool.name, f"{param}.tool.name")
            is_added = block.type == "tool_addition"
            return [ToolReference(name) if is_added else f"The tool {name} has been removed."]
        case kind, _ if _LEFT_OUT.fullmatch(kind):
            return []
        case kind, _:
            raise unsupported(
                f"{param}.type", f"a block of type {kind[:100]!r} cannot be read here"
            )


def _required(value: str | None, param: str) -> str:
    if value is None:
        raise RequestError(f"{param} is required", param=param)
    return value
