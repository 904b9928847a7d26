"""Reads arguments that a model writes one by one, and streams them as a JSON object.

No such format escapes its strings. So a string ends only where its closing markup is followed by
another parameter or by the end of the call. Any other tag or quote belongs to the string.
"""

import re
from collections.abc import Callable

from baton.text.grammar.schemas import Schema
from baton.text.tools import values
from baton.text.tools.cursor import BLANKS, Cursor, Emit, Step
from baton.text.tools.formats import TYPES, Parameter, Parameters
from baton.text.tools.markup import KEY, landmark, leading, trailing, words

_KEY = re.compile(values.KEY_PATTERN + "*")
_IN_LITERAL = re.compile(r"[\w \t.:+-]*")
_IN_QUOTES = re.compile(r"""[^"'\\]*""")
_HEX = re.compile("[0-9a-fA-F]*")


class ParameterReader:
    def __init__(
        self,
        cursor: Cursor,
        how: Parameters,
        schema: Schema,
        call_ends: Callable[[], Step[bool]],
        emit: Emit,
    ) -> None:
        """`call_ends` says whether the end of the call comes next, and consumes nothing."""
        self._cursor, self._how, self._schema = cursor, how, schema
        self._call_ends, self._emit = call_ends, emit
        self._forms = sorted(how.forms, key=lambda form: -len(form.before))
        self._seen: set[str] = set()
        listed = schema.get("properties")
        self._listed: Schema = listed if isinstance(listed, dict) else {}
        # A key that the schema lists may have any characters.
        odd = (key for key in self._listed if not _KEY.fullmatch(key))
        self._odd_keys = sorted(odd, key=len, reverse=True)

    def read(self) -> Step[None]:
        """If the text ends inside the arguments, the JSON is left open, as the model left it."""
        self._emit("{")
        while opened := (yield from self._open()):
            form, key = opened
            self._emit(f'{", " if self._seen else ""}"{values.escape(key)}": ')
            self._seen.add(key)
            if not (yield from self._value(form, key)):
                return
        if (yield from self._call_ends()) or not (yield from self._is_cut()):
            self._emit("}")
        else:
            self._cursor.at = len(self._cursor.text)

    def _open(self) -> Step[tuple[Parameter, str] | None]:
        """Consumes the markup before a value, if it comes next."""
        cursor = self._cursor
        start = cursor.at
        separator = self._how.separator if self._seen else ""
        for form in self._forms:
            first, _, second = form.before.partition(KEY)
            if (yield from cursor.next_is(*words(separator + first))):
                yield from cursor.run(BLANKS)
                key = yield from self._key()
                if key and (yield from cursor.next_is(*_with_key(second, key))):
                    yield from cursor.take_blanks(trailing(second))
                    return form, key
            cursor.at = start
        return None

    def _key(self) -> Step[str]:
        cursor = self._cursor
        for key in self._odd_keys:
            if (yield from cursor.take(key)):
                return key
        return (yield from cursor.run(_KEY))

    def _is_cut(self) -> Step[bool]:
        """Whether the text ends in the markup before a value. Consumes nothing."""
        cursor = self._cursor
        start, is_cut = cursor.at, False
        for form in self._forms:
            first, _, second = form.before.partition(KEY)
            opening = words((self._how.separator if self._seen else "") + first)
            if (yield from cursor.next_is(*opening)):
                yield from cursor.run(BLANKS)
                opening = _with_key(second, (yield from self._key()))
            is_cut |= yield from cursor.ends_in(*opening)
            cursor.at = start
        return is_cut

    def _value(self, form: Parameter, key: str) -> Step[bool]:
        """False if the text ends inside the value."""
        schema = values.member_schema(self._schema, key, self._schema)
        if not form.after.strip():
            return (yield from self._literal())
        types = form.types
        if "string" in form.types and len(form.types) > 1:  # the markup does not tell the type
            types = values.types_of(schema, self._schema)
        if types == {"string"}:
            self._emit('"')
            if not (yield from self._through(form, key, lambda t: self._emit(values.escape(t)))):
                return False
            self._emit('"')
            return True
        parts: list[str] = []
        if not (yield from self._through(form, key, parts.append)):
            return False
        text = "".join(parts)
        if self._how.nested:
            self._emit(values.nested_to_json(text, schema, self._schema, self._how))
        else:
            self._emit(values.to_json(text, types, self._how.quote))
        return True

    def _through(self, form: Parameter, key: str, emit: Emit) -> Step[bool]:
        """Emits a value's text, and consumes the markup after it."""
        cursor, after = self._cursor, form.after.replace(KEY, key)
        mark = landmark(after)
        while found := (yield from cursor.until((leading(after) + mark, mark), emit)):
            start = cursor.at
            closed = yield from cursor.next_is(*_with_key(form.after, key))
            if closed and (yield from self._is_between(is_quote=len(mark) == 1)):
                return True
            cursor.at = start + len(found)
            emit(found)
        return False

    def _is_between(self, is_quote: bool) -> Step[bool]:
        """Whether another parameter or the end of the call comes next. Consumes nothing."""
        start, opened = self._cursor.at, (yield from self._open())
        self._cursor.at = start
        if not opened:
            return (yield from self._call_ends()) or (yield from self._is_cut())
        # Code is full of `', key=`, so after a mere quote the key must be one that is still due.
        key, listed = opened[1], self._listed
        return not is_quote or (key not in self._seen and (key in listed or not listed))

    def _literal(self) -> Step[bool]:
        """Reads a value that shows its own end, as one of Python's does."""
        cursor, quote = self._cursor, self._how.quote
        yield from cursor.run(BLANKS)
        if (yield from cursor.peek()) in ("'", '"'):
            self._emit('"')
            if closed := (yield from self._quoted(self._emit)):
                self._emit('"')
            return closed
        start, depth = cursor.at, 0
        while True:
            yield from cursor.run(_IN_LITERAL)
            if quote and (yield from cursor.take(quote)):
                yield from cursor.until((quote,), _ignore)
                yield from cursor.take(quote)
            elif (mark := (yield from cursor.peek())) in ("'", '"'):
                yield from self._quoted(_ignore)
            elif not mark:
                return False
            elif not depth and mark in ",)]}\n":
                text = cursor.text[start : cursor.at]
                self._emit(values.to_json(text, TYPES - {"string"}, quote))
                return True
            else:
                depth += (mark in "([{") - (mark in ")]}")
                cursor.at += 1

    def _quoted(self, emit: Emit) -> Step[bool]:
        """Emits the inside of a string with backslash escapes, as the inside of a JSON string."""
        cursor = self._cursor
        quote = yield from cursor.peek()
        cursor.at += 1
        while True:
            yield from cursor.run(_IN_QUOTES, lambda text: emit(values.escape(text)))
            start, mark = cursor.at, (yield from cursor.peek())
            cursor.at += len(mark)
            if mark in ("", quote):
                return bool(mark)
            if mark == "\\":
                letter = yield from cursor.peek()
                cursor.at += len(letter)
                if letter in ("u", "x"):
                    yield from cursor.run(_HEX)
            emit(values.respell(cursor.text[start : cursor.at]))


def _with_key(markup: str, key: str) -> tuple[str, ...]:
    return tuple(key if word == KEY else word for word in words(markup))


def _ignore(text: str) -> None:
    """For text that is skipped now, and read later in one piece."""
