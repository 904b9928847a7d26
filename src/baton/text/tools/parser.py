"""Splits a reply, as it arrives, into reasoning, content and tool calls.

A call begins once a known function's name and the start of its arguments have been read. A streamed
call cannot be taken back, so its arguments then stream as written, valid or not. Text that fails to
parse before that point is content. Only markup and surplus calls are dropped. Blanks are markup
only where the template writes them, so a reply that is sent back is rendered as it was written.

Under a grammar, a call can fail only by being cut off, so its unfinished markup is dropped too.
"""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from baton.text.grammar.schemas import Schema
from baton.text.tools import markup
from baton.text.tools.cursor import BLANKS, Cursor, Step
from baton.text.tools.formats import HERMES, Markers, Thinking, ToolCallFormat, object_head
from baton.text.tools.markup import ID, INDEX, SLOTS, landmark, leading, trailing, words
from baton.text.tools.parameters import ParameterReader

NAME = re.compile(r"[\w./:-]*")
_DIGITS = re.compile(r"[0-9]*")
_NEWLINES = re.compile(r"\n*")
_ARGUMENT_KEYS = ("arguments", "parameters")
_THINK_TAGS = Markers()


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
    `schemas` has the functions' parameters, and `used_ids` the ids of the conversation's calls.
    The ids of new calls are a function of `id_seed`.
    """

    def __init__(
        self,
        thinking: Thinking = "never",
        call_format: ToolCallFormat = HERMES,
        names: Collection[str] = (),
        *,
        markers: Markers = _THINK_TAGS,
        schemas: Mapping[str, Schema | None] | None = None,
        used_ids: Collection[str] = (),
        id_seed: str = "",
        parallel: bool = True,
        anywhere: bool = True,
        enforced: bool = False,
        forced: bool = False,
    ) -> None:
        self._call_format, self._markers = call_format, markers
        self._names, self._schemas, self._used_ids = names, schemas or {}, set(used_ids)
        self._id_seed = id_seed
        self._parallel = parallel
        self._anywhere = anywhere
        self._enforced = enforced
        self._other_openers = () if enforced else call_format.other_openers
        self._only_calls = forced  # whether the rest of the reply can have no content
        self._cursor = Cursor()
        self._deltas: list[ParsedDelta] = []
        self._calls = 0
        self._tried_to = 0  # the end of the last JSON object that was read whole, and was no call
        has_markup = names or thinking != "never" or markers.content or markers.end_content
        self._steps = self._reply(thinking) if has_markup else None

    def add(self, text: str) -> list[ParsedDelta]:
        if self._steps is None:
            return [Text(text)] if text else []
        self._cursor.add(text)
        next(self._steps)
        deltas, self._deltas = self._deltas, []
        return deltas

    def flush(self) -> list[ParsedDelta]:
        self._cursor.ended = True
        return self.add("")

    def _reply(self, thinking: Thinking) -> Step[None]:
        cursor, markers = self._cursor, self._markers
        if thinking == "open" or (
            thinking == "maybe" and (yield from cursor.next_is(*words(markers.think)))
        ):
            yield from self._thought()
        elif thinking == "maybe" and (yield from cursor.next_is(*words(markers.end_think))):
            yield from cursor.take_blanks(trailing(markers.end_think))  # it chose not to reason
        yield from self._answer()
        yield from cursor.rest(self._content)

    def _thought(self) -> Step[None]:
        cursor, end = self._cursor, self._markers.end_think
        if self._markers.think.endswith("\n"):
            yield from cursor.run(_NEWLINES)
        mark = landmark(end)
        found = yield from cursor.until((leading(end) + mark, mark), self._reasoning)
        cursor.at += len(found)
        rest = words(end.partition(mark)[2])
        if rest and not (yield from cursor.next_is(*rest)):
            yield from cursor.ends_in(*rest)
        # Skip only the blanks that a grammar puts here: its answer may start with another.
        yield from cursor.take_blanks(trailing(end))

    def _answer(self) -> Step[None]:
        cursor, call_format, markers = self._cursor, self._call_format, self._markers
        ends = [markers.end_content]
        if self._anywhere and self._names:
            ends += [call_format.after_content, call_format.opener * call_format.is_marked]
            ends += self._other_openers
        if self._anywhere and markers.content:
            ends.append(call_format.bridge)
        marks = [gap + landmark(e) for e in ends if e.strip() for gap in (leading(e), "")]
        found, is_start = "", True
        while True:
            start = cursor.at
            if self._names and (is_start or self._anywhere) and (yield from self._group(is_start)):
                if (yield from cursor.ends_in()):
                    return
                found, is_start = "", True
                continue
            cursor.at = start
            if (yield from self._content_markup(is_start)):
                found, is_start = "", False
                continue
            cursor.at += len(found)
            self._content(found)
            if not marks or not (found := (yield from cursor.until(marks, self._content))):
                return
            is_start = False

    def _content_markup(self, is_start: bool) -> Step[bool]:
        """Consumes the markup that opens content, or that ends the reply."""
        cursor, markers = self._cursor, self._markers
        start, bridge = cursor.at, words(self._call_format.bridge)
        for opening in filter(None, markers.content):
            if (is_start and (yield from cursor.next_is(*words(opening)))) or (
                bridge and (yield from cursor.next_is(*bridge, *words(opening)))
            ):
                yield from cursor.take_blanks(trailing(opening))
                return True
        for ending in (words(markers.end_content), bridge if markers.content else ()):
            if ending and (yield from cursor.next_is(ending[0])):
                if (yield from cursor.ends_in(*ending[1:])):
                    return True
                cursor.at = start
        return False

    def _group(self, is_start: bool) -> Step[bool]:
        """Parses the calls that follow one opener."""
        cursor, call_format = self._cursor, self._call_format
        bridge = words(call_format.bridge)
        bridged = bool(bridge) and (yield from cursor.next_is(*bridge))
        if not (bridged or is_start or call_format.is_marked):
            return False
        if not bridged:
            yield from cursor.next_is(*words(call_format.lead))
        if self._enforced:
            self._only_calls |= yield from self._must_call(bridged)
        for opener in (call_format.opener, *self._other_openers):
            if (yield from cursor.next_is(*words(opener))):
                break
        else:
            return False
        if not (yield from self._call()):
            return False
        separator = words(call_format.separator or "")
        while call_format.separator is not None:
            start = cursor.at
            if not ((yield from cursor.next_is(*separator)) and (yield from self._call())):
                cursor.at = start
                break
        closer = words(call_format.closer)
        if not (yield from cursor.ends_in(*closer)) and not (yield from cursor.ends_in(*separator)):
            for word in closer:
                yield from cursor.next_is(word)
        return True

    def _must_call(self, bridged: bool) -> Step[bool]:
        """Whether a grammar allows nothing but a call from here. Consumes nothing."""
        cursor, call_format = self._cursor, self._call_format
        start = cursor.at
        if call_format.is_marked:
            mark = landmark(call_format.opener)
            other = "".join(self._markers.content) + self._markers.end_content
            is_opened = (yield from cursor.next_is(mark)) and mark not in other
            cursor.at = start
            return is_opened
        if self._markers.content:
            return False
        # Free text may not begin as an unmarked call does, but a structured answer may.
        first = (call_format.opener + call_format.head)[0]
        return bridged or (self._anywhere and (yield from cursor.peek()) == first)

    def _call(self) -> Step[bool]:
        """Parses one call. If it is not there, the cursor stays."""
        cursor, call_format = self._cursor, self._call_format
        start = cursor.at
        heads = (call_format.head, *call_format.other_heads)
        if call_format.object_keys and markup.NAME not in call_format.head:
            heads = (object_head(*call_format.object_keys),)  # only this order can stream
        for head in heads:
            slots: dict[str, str] = {}
            if (yield from self._head(head, slots)) and (yield from self._body(slots)):
                yield from self._tail(slots)
                return True
            cursor.at = start
        if call_format.object_keys and (yield from self._whole_object(*call_format.object_keys)):
            return True
        cursor.at = start
        return False

    def _head(self, head: str, slots: dict[str, str]) -> Step[bool]:
        """Reads the markup before the arguments, and fills `slots` from it."""
        cursor, call_format = self._cursor, self._call_format
        # Between a name and its JSON, models leave out markup such as an id.
        is_loose = not (call_format.parameters or call_format.object_keys)
        skipped, parts = False, words(head)
        for word, following in zip(parts, (*parts[1:], ""), strict=True):
            if word not in SLOTS:
                skipped = not (yield from cursor.next_is(word))
                if skipped and not (is_loose and markup.NAME in slots):
                    return False
            elif not skipped and not (yield from self._slot(word, following, slots)):
                return False
        if call_format.ids == "short" and (yield from cursor.take("[CALL_ID]")):
            yield from self._slot(ID, "", slots)  # Mistral's, where the template writes none
            yield from cursor.next_is(parts[-1])
        return True

    def _slot(self, slot: str, following: str, slots: dict[str, str]) -> Step[bool]:
        cursor = self._cursor
        yield from cursor.run(BLANKS)
        if slot in slots:  # a name that is written twice
            return (yield from cursor.take(slots[slot]))
        start, text = cursor.at, (yield from cursor.run(_DIGITS if slot == INDEX else NAME))
        if slot == markup.NAME and text not in self._names and following:
            text = text.rpartition(following[0])[0]  # as in `functions.name:0`
            cursor.at = start + len(text)
        slots[slot] = text
        return slot != markup.NAME or text in self._names

    def _body(self, slots: dict[str, str]) -> Step[bool]:
        cursor, name = self._cursor, slots[markup.NAME]
        if parameters := self._call_format.parameters:
            if not (yield from cursor.peek()):  # the name itself may have been cut short
                return False
            self._start(name, slots.get(ID))
            schema = self._schemas.get(name) or {}
            ends = functools.partial(self._call_ends, name)
            yield from ParameterReader(cursor, parameters, schema, ends, self._arguments).read()
            return True
        yield from cursor.run(BLANKS)
        if (yield from cursor.peek()) != "{":
            return False
        self._start(name, slots.get(ID))
        yield from cursor.brackets(self._arguments)
        return True

    def _call_ends(self, name: str) -> Step[bool]:
        """Whether the markup that follows a call's parameters comes next. Consumes nothing."""
        cursor, call_format = self._cursor, self._call_format
        start = cursor.at
        closer = words(call_format.tail + call_format.closer)
        closer = tuple(name if word == markup.NAME else word for word in closer)
        ends = (yield from cursor.next_is(*closer)) or (
            (yield from cursor.next_is(*closer[:1])) and (yield from cursor.ends_in(*closer[1:]))
        )
        if not ends and (separator := call_format.separator) is not None:
            cursor.at = start
            ends = yield from cursor.next_is(*words(separator))
            if ends and not markup.TAG.search(separator):  # mere punctuation proves little
                ends = yield from self._head(call_format.head, {})
        cursor.at = start
        return ends

    def _tail(self, slots: dict[str, str]) -> Step[None]:
        cursor = self._cursor
        if self._call_format.object_keys:  # it may have an id, whether the template's has or not
            if (yield from cursor.next_is(",", '"id"', ":", '"')):
                yield from cursor.run(NAME)
                yield from cursor.take('"')
            if (yield from cursor.next_is("}")):
                return
        skipped = False
        for word in words(self._call_format.tail):
            if word not in SLOTS:
                skipped = not (yield from cursor.next_is(word))
            elif not skipped:
                yield from self._slot(word, "", slots)

    def _whole_object(self, name_key: str, arguments_key: str) -> Step[bool]:
        """A call that cannot stream: its name comes late, or its arguments are a text or absent."""
        cursor, call_format = self._cursor, self._call_format
        argument_keys = (arguments_key, *_ARGUMENT_KEYS)
        keys = {name_key, "type", "id", *argument_keys, *re.findall(r'"(\w+)"', call_format.head)}
        yield from cursor.run(BLANKS)
        if (start := cursor.at) < self._tried_to:  # or nested openers would cost quadratic time
            return False
        if (
            not (yield from cursor.next_is("{", '"'))
            or (key := (yield from cursor.run(NAME))) not in keys
        ):
            return False
        is_named = key == name_key and (yield from cursor.next_is('"', ":", '"'))
        if is_named and (yield from cursor.run(NAME)) not in self._names:
            return False
        cursor.at, parts = start, list[str]()
        yield from cursor.brackets(parts.append)
        self._tried_to = cursor.at
        try:
            call = msgspec.json.decode("".join(parts), type=dict[str, msgspec.Raw])
            name = msgspec.json.decode(call.get(name_key, b""), type=str)
            raw = next((call[key] for key in argument_keys if key in call), b"{}")
            value: Any = msgspec.json.decode(raw, type=dict[str, Any] | str)
        except (msgspec.DecodeError, RecursionError):
            return False
        # With no tag to mark it as a call, an object with only a name may well be an answer.
        unmarked = not call_format.is_marked and call.keys().isdisjoint(argument_keys)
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

    def _start(self, name: str, written_id: str | None = None) -> None:
        """An id that the model wrote is kept if it is new, so the next prompt has the same text."""
        call_id = written_id
        if not call_id or call_id in self._used_ids:
            call_id = self._call_format.new_id(f"{self._id_seed}/{self._calls}")
        self._used_ids.add(call_id)
        if self._parallel or not self._calls:
            self._deltas.append(CallStart(self._calls, call_id, name))
        self._calls += 1
        self._only_calls |= self._enforced

    def _arguments(self, text: str) -> None:
        if text and (self._parallel or self._calls == 1):
            self._deltas.append(CallArguments(self._calls - 1, text))
