r"""Rewrites a custom tool's Lark grammar to match its text as that is written inside a call.

Inside a JSON string, each character that JSON escapes is replaced by its escape. Between tags, the
text stands as it is, and may not hold the closing tag.

llguidance's lexer takes the longest match and never goes back. In `/.*/ "\n"`, the backslash of the
escaped newline could also begin `\"`, so the first lexeme would take it, and the line could never
end. A grammar with no recursion and no `%ignore` is therefore made into one lexeme. Any other keeps
its lexemes: it still allows only texts that match, but not two different escapes at such a seam.

This runs in a trial's process, which limits its time and memory.
"""

import functools
import graphlib
import json
import re
from collections.abc import Callable, Iterator

# The bytes that a text matching a Lark grammar may begin with. It raises if the grammar is bad.
FirstBytes = Callable[[str], set[int]]

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_LARK_TOKEN = re.compile(
    rf"""(?P<comment>(?://|\#)[^\n]*)
    |(?P<range>{_STRING}[ \t]*\.\.[ \t]*{_STRING})
    |(?P<string>{_STRING}i?)
    |(?P<regex>/(?:[^/\\]|\\.)+/[imsux]*)
    |(?P<imports>%import[^\n\#/]*)
    |(?P<ignore>%ignore)
    |(?P<alias>->[ \t]*[\w-]+)
    |(?P<extension>[%<@]|~(?![ \t]*\d)|^[ \t]*[\w-]+\[)
    |^[ \t]*[?!]*(?P<head>_?[a-z][\w-]*)(?:\.-?\d+)?[ \t]*:
    |(?P<rule>_?[a-z][\w-]*)
    |(?P<other>[\w-]+|.)""",
    re.VERBOSE | re.MULTILINE | re.DOTALL,
)
_REGEX_TOKEN = re.compile(
    r"""(?P<flags>\(\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]*))?[:)])
    |(?P<open>\((?:\?P?<[^>]*>)?)
    |(?P<operator>[)|*+?^$]|\{[^}]*\}|\\[AzbB])
    |\\[pPxuU]\{[^}]*\}|\\x..|\\u.{4}|\\U.{8}|\\[pP]?.|.""",
    re.VERBOSE | re.DOTALL,
)
_CLASS_TOKEN = re.compile(r"\[\^?\]?|\\.|.", re.DOTALL)  # a class may begin with a literal ]
_ESCAPED = frozenset([*range(0x20), *b'"\\'])
_UNESCAPED = r'[^\x00-\x1f"\\]'
# The terminals of `%import common` that can match a character which JSON escapes.
_COMMON = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "SH_COMMENT": "#.*",
    "SQL_COMMENT": "--.*",
    "CPP_COMMENT": r"\/\/.*",
    "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
}


def embed(lark: str, first_bytes: FirstBytes, *, quoted: bool, end: str, without: str = "") -> str:
    """A grammar for a text that `lark` matches, followed by the text `end`.

    With `quoted`, the text is escaped as in a JSON string. It never contains `without`.
    """
    first_bytes(lark)  # so that an error quotes the grammar as the client wrote it
    tokens = [(str(token.lastgroup), token) for token in _LARK_TOKEN.finditer(lark)]
    if extension := next((token[0] for kind, token in tokens if kind == "extension"), None):
        raise ValueError(f"a tool's grammar is plain Lark, and cannot use {extension.strip()!r}")
    is_regular = _is_regular(tokens)
    names: dict[str, str] = {}

    def rename(rule: str) -> str:  # a name in capitals makes a rule part of a lexeme
        return names.setdefault(rule, f"{'RULE' if is_regular else 'rule'}__{len(names)}")

    quoter = _Quoter(first_bytes)
    written: list[str] = []
    ignored: list[str] = []
    for kind, token in tokens:
        if kind == "head":
            written.append(f"{rename(token['head'])}:")
        elif kind == "rule":
            written.append(rename(token[0]))
        elif kind == "ignore" and quoted:
            # Ignored text may repeat, so skip it in its shortest pieces, which leave no seam.
            name = f"IGNORED__{len(ignored)}"
            written.append(f"{name}:")
            ignored.append(f"\n%ignore {name} & ~({name} {name}+)")
        elif kind not in ("comment", "alias"):
            written.append(quoter.token(kind, token[0]) if quoted else token[0])
    text, tail = rename("start"), _literal(end) if end else ""
    if not is_regular:
        return f"start: {text} {tail}\n{''.join(written + ignored)}"
    if without:
        text = f"({text} & ~/(?s:.*){_as_regex(without)}(?s:.*)/)"
    return f"start: WHOLE__\nWHOLE__: {text} {tail}\n{''.join(written)}"


def _is_regular(tokens: list[tuple[str, re.Match[str]]]) -> bool:
    """Whether no rule leads back to itself, and nothing is ignored between terminals."""
    uses: dict[str, set[str]] = {}
    used: set[str] = set()
    for kind, token in tokens:
        if kind == "ignore":
            return False
        if kind == "head":
            used = uses.setdefault(token["head"], set())
        elif kind == "rule":
            used.add(token[0])
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError:
        return False
    return True


class _Quoter:
    """Rewrites the pieces of a grammar to match their texts as a JSON string has them."""

    def __init__(self, first_bytes: FirstBytes) -> None:
        self._first_bytes = functools.cache(first_bytes)

    def token(self, kind: str, text: str) -> str:
        match kind:
            case "string" if text.endswith("i"):
                return self._regex(_as_regex(_read_string(text[:-1])), "i")
            case "string":
                return _literal(_quote(_read_string(text)))
            case "range":
                first, last = (_as_regex(_read_string(end)) for end in re.findall(_STRING, text))
                return self._regex(f"[{first}-{last}]")
            case "regex":
                return self._regex(*text[1:].rsplit("/", 1))
            case "imports":
                return "\n".join(self._imports(text))
            case _:
                return text

    def _imports(self, statement: str) -> Iterator[str]:
        """`%import common.A`, `%import common.A -> B` or `%import common (A, B)`."""
        for name, alias in re.findall(r"\b(_?[A-Z]\w*)(?:\s*->\s*(\w+))?", statement):
            if name in _COMMON:
                yield f"{alias or name}: {self._regex(_COMMON[name])}"
            else:
                yield f"%import common.{name} -> {alias or name}"

    def _regex(self, regex: str, flags: str = "") -> str:
        regex = f"(?{flags}){regex}" if flags else regex
        dot_all = [False]  # for each open group, whether a dot matches a newline
        written, at = [], 0
        while token := _REGEX_TOKEN.match(regex, at):
            text = regex[at : _class_end(regex, at)] if token[0] == "[" else token[0]
            at += len(text)
            if token["flags"]:
                if "x" in token["on"]:
                    raise ValueError("a tool's grammar cannot use the regex flag x")
                is_set = "s" in token["on"] or (dot_all[-1] and "s" not in (token["off"] or ""))
                dot_all[len(dot_all) - text.endswith(")") :] = [is_set]
            elif token["open"]:
                dot_all.append(dot_all[-1])
            elif text == ")":
                dot_all.pop()
            elif text == ".":
                text = self._character(r"[\s\S]" if dot_all[-1] else r"[^\n]")
            elif not token["operator"] and (len(text) > 1 or ord(text) in _ESCAPED):
                text = self._character(text)
            written.append(text)
        return f"/{''.join(written)}/"

    def _character(self, atom: str) -> str:
        """Rewrites a regex that matches one character."""
        matched = self._first_bytes(f"start: /{atom}/")
        if not (escaped := sorted(matched & _ESCAPED)):
            return atom
        options = [f"(?-i:{'|'.join(_as_regex(_quote(chr(code))) for code in escaped)})"]
        if matched - _ESCAPED:
            options.append(f"[{atom}&&{_UNESCAPED}]")
        return f"(?:{'|'.join(options)})"


def _class_end(regex: str, start: int) -> int:
    """Where the character class that begins at `start` ends. Rust's classes may be nested."""
    depth = 0
    for token in _CLASS_TOKEN.finditer(regex, start):
        depth += token[0].startswith("[") - (token[0] == "]")
        if not depth:
            return token.end()
    raise ValueError("a character class is not closed")


def _read_string(literal: str) -> str:
    """Lark's strings have JSON's escapes, and `\\xNN`."""
    as_json = re.sub(r"\\.", lambda pair: r"\u00" if pair[0] == r"\x" else pair[0], literal)
    return str(json.loads(as_json, strict=False))


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _literal(text: str) -> str:
    return f'"{_quote(text)}"'.replace("\x7f", r"\u007f")


def _as_regex(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text) or "()"
