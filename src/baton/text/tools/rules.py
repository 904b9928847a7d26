"""Builds Lark rules for markup and for free text.

llguidance's lexer takes the longest match and never goes back. So two alternatives that can begin
with the same text must cut it into the same lexemes. Markup is therefore always cut into words and
single characters, and free text is one lexeme with the marker that ends it.
"""

import json
import re
from typing import Any

from llguidance import regex_to_lark

from baton.text.conversation import InputGrammar
from baton.text.grammar.compile import MAX_BYTES, GrammarPart, bounded, literal
from baton.text.grammar.schemas import Schema
from baton.text.tools.markup import ID, INDEX, landmark, leading

ANY = "(?s:.*)"
_SLOTS = {ID: "/[A-Za-z0-9_-]{1,40}/", INDEX: "/[0-9]{1,4}/"}


class Rules:
    """Each method returns a Lark expression, and adds the rules that it needs to `lines`."""

    def __init__(self, ids: dict[str, int], short_ids: bool) -> None:
        """`ids` has the markup's special tokens, which a grammar must refer to by id."""
        self.lines: list[str] = []
        self.parts: list[GrammarPart] = []  # the grammars that the rules refer to by name
        self._ids = ids
        self._slots = _SLOTS | ({ID: "/[A-Za-z0-9]{9}/"} if short_ids else {})
        self._token = re.compile("|".join(map(re.escape, sorted(ids, key=len)[::-1])) or "(?!)")
        self._piece = re.compile(rf"{self._token.pattern}|\w+|.", re.DOTALL)
        self._names: dict[tuple[str, str], str] = {}

    def define(self, body: str, kind: str = "rule", options: str = "") -> str:
        """Names an expression. A `kind` in capitals makes it one lexeme."""
        if (kind, body) not in self._names:
            name = self._names[kind, body] = f"{kind}_{len(self._names)}"
            self.lines.append(f"{name}{options}: {body}")
        return self._names[kind, body]

    def markup(self, text: str) -> str:
        pieces = [
            f"<[{self._ids[each]}]>" if each in self._ids else self._slots.get(each, literal(each))
            for each in self._piece.findall(text)
        ]
        return self.define(" ".join(pieces)) if pieces else ""

    def is_token(self, text: str) -> bool:
        return text in self._ids

    def json(self, schema: Schema, options: dict[str, Any], strict: bool | None) -> str:
        guidance = options | {"lenient": not strict, "coerce_one_of": not strict}
        return self.define(f"%json {json.dumps(schema | {'x-guidance': guidance})}")

    def text_without(self, marker: str) -> str:
        """A lexeme for text in which `marker` does not begin."""
        return f"/{ANY}/ & {without(self._split(marker)[1])}" if marker else f"/{ANY}/"

    def through(self, marker: str, text: str = "") -> str:
        """Free text, and then `marker`. With `text`, a lexeme, the free text must match it too."""
        before, mark, rest = self._split(marker)
        free = self.text_without(marker)
        body = self.define(f"({text}) & {free}" if text else free, "TEXT")
        before = literal(before) if text and before else ""  # or else the free text takes it in
        if mark in self._ids:
            return f"{self.define(f'{body} {before}', 'TEXT')} {self.markup(mark + rest)}"
        if text:
            return f"{self.define(f'{body} {before} {literal(mark)}', 'TEXT')} {self.markup(rest)}"
        return f"{self.define(f'/{ANY}/ {literal(mark)}', 'lazy', '[lazy]')} {self.markup(rest)}"

    def custom_input(self, grammar: InputGrammar, marker: str, quoted: bool) -> str:
        """A custom tool's text, escaped as in JSON if it is `quoted`, and then `marker`."""
        bounded(grammar.definition, MAX_BYTES, "a tool's grammar", "tools")
        lark = grammar.definition
        if grammar.syntax == "regex":
            lark = f"start: /{regex_to_lark(lark, '') or '()'}/"
        before, mark, rest = self._split(marker)
        end, rest = (before, mark + rest) if mark in self._ids else (before + mark, rest)
        name = f"input_{len(self.parts)}"
        options = {"quoted": quoted, "end": end, "without": "" if quoted else mark}
        self.parts.append({"name": name, "lark_grammar": lark, "embed": options})
        return f"@{name} {self.markup(rest)}"

    def _split(self, marker: str) -> tuple[str, str, str]:
        """Cuts a marker around the part that ends free text: a token, or else its landmark."""
        start, end = len(leading(marker)), len(leading(marker)) + len(landmark(marker))
        if (token := self._token.search(marker)) and token.start() < end:
            start, end = token.span()
        return marker[:start], marker[start:end], marker[end:]


def without(text: str) -> str:
    return f"~/{ANY}{as_regex(text)}{ANY}/"


def as_regex(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)
