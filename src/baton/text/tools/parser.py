"""Splits a reply, as it arrives, into reasoning, content and tool calls.

A call begins once a known function's name and the opening brace of its arguments have been read. A
streamed call cannot be taken back, so its arguments then stream as written, valid or not. Text that
fails to parse before that point is content. Only tags, the blanks around them and surplus calls are
dropped.

Under a grammar, a call can fail only by being cut off, so its unfinished markup is dropped too.
"""

import re
from collections.abc import Collection
from typing import Any

import msgspec

from baton.text.tools.cursor import BLANKS, Cursor, Step
from baton.text.tools.formats import (
    ARGS,
    CALL_ID,
    END_THINK,
    HERMES,
    LLAMA,
    THINK,
    Thinking,
    ToolCallFormat,
)

NAME = re.compile(r"[\w./:-]*")
_NEWLINES = re.compile(r"\n*")
_ARGUMENT_KEYS = ("arguments", "parameters")


class Reasoning(msgspec.Struct, frozen=True):
    text: str


class Text(msgspec.Struct, frozen=True):
    text: str


class CallStart(msgspec.Struct, frozen=True):
    index: int
    id: str
    name: str


class CallArguments(msgspec.Struct, frozen=True):
    index: int
    text: str


ParsedDelta = Reasoning | Text | CallStart | CallArguments


class OutputParser:
    """Parses one choice's text. `names` are the functions that may be called.

    With `anywhere`, a call may follow content. With `enforced`, a grammar allows only calls once
    the first is opened. With `forced`, the grammar allows no content before them either.
    """

    def __init__(
        self,
        thinking: Thinking = "never",
        call_format: ToolCallFormat = HERMES,
        names: Collection[str] = (),
        *,
        parallel: bool = True,
        anywhere: bool = True,
        enforced: bool = False,
        forced: bool = False,
    ) -> None:
        self._call_format = call_format
        self._names = names
        self._parallel = parallel
        self._anywhere = anywhere
        self._enforced = enforced
        self._only_calls = forced  # whether the rest of the reply can have no content
        self._cursor = Cursor()
        self._deltas: list[ParsedDelta] = []
        self._calls = 0
        self._steps = self._reply(thinking) if names or thinking != "never" else None

    def add(self, text: str) -> list[ParsedDelta]:
        if self._steps is None:
            return [Text(text)] if text else []
        self._cursor.text += text
        next(self._steps)
        deltas, self._deltas = self._deltas, []
        return deltas

    def flush(self) -> list[ParsedDelta]:
        self._cursor.ended = True
        return self.add("")

    def _reply(self, thinking: Thinking) -> Step[None]:
        cursor = self._cursor
        if thinking == "open" or (thinking == "maybe" and (yield from cursor.next_is(THINK))):
            yield from cursor.run(_NEWLINES)
            yield from cursor.until(END_THINK, "\n", self._reasoning)
            yield from cursor.run(_NEWLINES)
            # Skip only the newlines that a grammar puts here: its answer may start with a blank.
            for word in (END_THINK, "\n", "\n"):
                yield from cursor.take(word)
        if self._names:
            yield from self._answer()
        yield from cursor.rest(self._content)

    def _answer(self) -> Step[None]:
        cursor, opener = self._cursor, self._call_format.opener
        while True:
            start = cursor.at
            if (yield from self._group()):
                start = cursor.at
                yield from cursor.run(BLANKS)
                if not (yield from cursor.peek()):
                    return
                cursor.at = start
                continue
            cursor.at = start
            if not self._anywhere:
                return
            if (yield from cursor.next_is(opener)):
                self._content(cursor.text[start : cursor.at])
            if not (yield from cursor.until(opener, " \t\r\n", self._content)):
                return

    def _group(self) -> Step[bool]:
        """Parses the calls that follow one opener."""
        cursor, call_format = self._cursor, self._call_format
        if (yield from cursor.next_is(call_format.opener)):
            self._only_calls |= self._enforced
        elif call_format is not LLAMA:
            return False
        elif self._enforced and self._anywhere:  # free text, which may not begin with a brace
            self._only_calls |= (yield from cursor.peek()) == "{"
        if call_format is HERMES:
            if not (yield from self._object()):
                return False
            if not (yield from cursor.next_is(call_format.closer)):
                cursor.skip_unfinished(call_format.closer)
            return True
        listed = yield from cursor.next_is("[")
        if not (yield from self._object()):
            return call_format is not LLAMA and not listed and (yield from self._named())
        while (yield from cursor.next_is(",")) or (yield from cursor.next_is(";")):
            if not (yield from self._object()):
                break
        if listed:
            yield from cursor.next_is("]")
        return True

    def _named(self) -> Step[bool]:
        """`name[ARGS]{...}`"""
        cursor = self._cursor
        yield from cursor.run(BLANKS)
        if (name := (yield from cursor.run(NAME))) not in self._names:
            return False
        if (yield from cursor.take(CALL_ID)):
            yield from cursor.run(NAME)
        yield from cursor.take(ARGS)
        return (yield from self._stream(name))

    def _object(self) -> Step[bool]:
        """`{"name": ..., "arguments": {...}}`. If it is not there, the cursor stays."""
        cursor = self._cursor
        start = cursor.at
        if (yield from cursor.next_is("{", '"name"', ":", '"')):
            if (name := (yield from cursor.run(NAME))) not in self._names:
                cursor.at = start
                return False
            for key in _ARGUMENT_KEYS:
                keyed = yield from cursor.next_is('"', ",", f'"{key}"', ":")
                if keyed and (yield from self._stream(name)):
                    yield from self._close_object()
                    return True
        cursor.at = start
        if (yield from self._whole_object()):
            return True
        cursor.at = start
        return False

    def _stream(self, name: str) -> Step[bool]:
        yield from self._cursor.run(BLANKS)
        if (yield from self._cursor.peek()) != "{":
            return False
        self._start(name)
        yield from self._cursor.brackets(self._arguments)
        return True

    def _close_object(self) -> Step[None]:
        cursor = self._cursor
        if (yield from cursor.next_is(",", '"id"', ":", '"')):
            yield from cursor.run(NAME)
            yield from cursor.take('"')
        yield from cursor.next_is("}")

    def _whole_object(self) -> Step[bool]:
        """A call that cannot stream: its name comes late, or its arguments are a text or absent."""
        cursor = self._cursor
        keys = {"name", "type", "id", *_ARGUMENT_KEYS}
        yield from cursor.run(BLANKS)
        start = cursor.at
        if not (yield from cursor.next_is("{", '"')) or (yield from cursor.run(NAME)) not in keys:
            return False
        cursor.at, parts = start, list[str]()
        yield from cursor.brackets(parts.append)
        try:
            call = msgspec.json.decode("".join(parts), type=dict[str, msgspec.Raw])
            name = msgspec.json.decode(call.get("name", b""), type=str)
            raw = call.get("arguments") or call.get("parameters") or b"{}"
            value: Any = msgspec.json.decode(raw, type=dict[str, Any] | str)
        except (msgspec.DecodeError, RecursionError):
            return False
        # With no tag to mark it as a call, an object with only a name may well be an answer.
        unmarked = self._call_format is LLAMA and call.keys().isdisjoint(_ARGUMENT_KEYS)
        if name not in self._names or call.keys() - keys or unmarked:
            return False
        self._start(name)
        self._arguments(value if isinstance(value, str) else bytes(raw).decode())
        return True

    def _reasoning(self, text: str) -> None:
        if text:
            self._deltas.append(Reasoning(text))

    def _content(self, text: str) -> None:
        if text and not self._only_calls:
            self._deltas.append(Text(text))

    def _start(self, name: str) -> None:
        if self._parallel or not self._calls:
            self._deltas.append(CallStart(self._calls, self._call_format.new_id(), name))
        self._calls += 1
        self._only_calls |= self._enforced

    def _arguments(self, text: str) -> None:
        if text and (self._parallel or self._calls == 1):
            self._deltas.append(CallArguments(self._calls - 1, text))
