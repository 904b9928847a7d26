"""Parsing primitives for text that is still arriving.

Each step is a generator that yields when it needs more text. Its result, the cursor's final
position and the text that it emits never depend on how the input was split. No step reads a
character again when more text comes, apart from the few that may begin a marker.
"""

import functools
import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from baton.text.tools.markup import BLANK

T = TypeVar("T")
Step = Generator[None, None, T]
Emit = Callable[[str], None]

BLANKS = re.compile(f"[{BLANK}]*")
_IN_STRING = re.compile(r'(?:[^"\\]+|\\.)*+', re.DOTALL)
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<]*')


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0  # a parser may set it back
        self.ended = False

    def add(self, more: str) -> None:
        # CPython extends a string in place, without a copy, if only a local variable refers to it.
        text, self.text = self.text, ""
        text += more
        self.text = text

    def peek(self) -> Step[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def run(self, characters: re.Pattern[str], emit: Emit | None = None) -> Step[str]:
        """Consumes everything that a pattern of the form `[...]*` matches."""
        start = self.at
        while True:
            before, end = self.at, self._advance(characters)
            if emit:
                emit(self.text[before:end])
            if end < len(self.text) or self.ended:
                return self.text[start:end]
            yield

    def take(self, word: str) -> Step[bool]:
        while not self.text.startswith(word, self.at):
            if self.ended or not word.startswith(self.text[self.at : self.at + len(word)]):
                return False
            yield
        self.at += len(word)
        return True

    def take_blanks(self, blanks: str) -> Step[None]:
        """Consumes as many of these blanks as are there, and no others."""
        for blank in blanks:
            yield from self.take(blank)

    def next_is(self, *words: str) -> Step[bool]:
        """Consumes these words, with any blanks before each.

        If one is missing, consumes nothing.
        """
        start = self.at
        for word in words:
            yield from self.run(BLANKS)
            if not (yield from self.take(word)):
                self.at = start
                return False
        return True

    def ends_in(self, *words: str) -> Step[bool]:
        """Consumes the rest of the text, if that is only blanks and a start of these words."""
        start = self.at
        for word in (*words, ""):
            yield from self.run(BLANKS)
            if word and (yield from self.take(word)):
                continue
            if self.ended and word.startswith(self.text[self.at : self.at + len(word) + 1]):
                self.at = len(self.text)
                return True
            break
        self.at = start
        return False

    def until(self, marks: Iterable[str], emit: Emit) -> Step[str]:
        """Emits text up to the first of `marks`, which it returns, or up to the end."""
        whole, begun, longest = _searches(tuple(marks))
        while True:
            end, mark = _search(whole, self.text, self.at)
            if not self.ended:
                held, _ = _search(begun, self.text, max(self.at, len(self.text) - longest))
                if held <= end:
                    end, mark = held, ""
            emit(self.text[self.at : end])
            self.at = end
            if mark or self.ended:
                return mark
            yield

    def brackets(self, emit: Emit) -> Step[bool]:
        """Emits JSON until its brackets close. False if a tag or the end comes first."""
        start, depth, quoted = self.at, 0, False
        while True:
            self._advance(_IN_STRING if quoted else _BETWEEN_STRINGS)
            mark = self.text[self.at : self.at + 1]
            if mark in ("", "\\"):  # an escape waits for its second character
                self.at = len(self.text) if self.ended else self.at
                emit(self.text[start : self.at])
                if self.ended:
                    return False
                start = self.at
                yield
                continue
            self.at += mark != "<"
            quoted ^= mark == '"'
            depth += (mark in "{[") - (mark in "}]")
            if mark == "<" or not depth:
                emit(self.text[start : self.at])
                return not depth

    def rest(self, emit: Emit) -> Step[None]:
        while True:
            emit(self.text[self.at :])
            self.text, self.at = "", 0
            yield

    def _advance(self, pattern: re.Pattern[str]) -> int:
        if match := pattern.match(self.text, self.at):
            self.at = match.end()
        return self.at


@functools.lru_cache(maxsize=256)
def _searches(marks: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """Patterns for a whole mark and for the start of one at the end; the longest mark's length."""
    starts = {re.escape(mark[:n]) + r"\Z" for mark in marks for n in range(1, len(mark))}
    whole = map(re.escape, sorted(marks, key=len, reverse=True))
    never = "(?!)"
    longest = max(map(len, marks), default=0)
    return re.compile("|".join(whole) or never), re.compile("|".join(starts) or never), longest


def _search(pattern: re.Pattern[str], text: str, start: int) -> tuple[int, str]:
    found = pattern.search(text, start)
    return (found.start(), found[0]) if found else (len(text), "")
