"""Parsing primitives for text that is still arriving.

Each step is a generator that yields when it needs more text. Its result, the cursor's final
position and the text that it emits never depend on how the input was split.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]
Emit = Callable[[str], None]

BLANKS = re.compile(r"[ \t\r\n]*")
_IN_STRING = re.compile(r'(?:[^"\\]+|\\.)*+', re.DOTALL)
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<]*')


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0  # a parser may set it back
        self.ended = False

    def peek(self) -> Step[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def run(self, characters: re.Pattern[str]) -> Step[str]:
        """Consumes everything that a pattern of the form `[...]*` matches."""
        start = self.at
        while self._advance(characters) == len(self.text) and not self.ended:
            yield
        return self.text[start : self.at]

    def take(self, word: str) -> Step[bool]:
        while not self.text.startswith(word, self.at):
            if self.ended or not word.startswith(self.text[self.at : self.at + len(word)]):
                return False
            yield
        self.at += len(word)
        return True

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

    def skip_unfinished(self, word: str) -> None:
        """After `next_is(word)` has failed, skips the start of `word` if the text ends in it."""
        if self.ended and word.startswith(self.text[self.at :].lstrip(" \t\r\n")):
            self.at = len(self.text)

    def until(self, tag: str, blanks: str, emit: Emit) -> Step[bool]:
        """Emits text up to `tag` or the end, without trailing `blanks`. True if `tag` was found."""
        while True:
            end = found = self.text.find(tag, self.at)
            if found < 0:
                # No tag has its first character twice.
                end = self.text.rfind(tag[0], max(self.at, len(self.text) - len(tag)))
                if end < 0 or self.ended or not tag.startswith(self.text[end:]):
                    end = len(self.text)
            sure = self.text[self.at : end].rstrip(blanks)
            self.at += len(sure)
            emit(sure)
            if found >= 0 or self.ended:
                return found >= 0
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
