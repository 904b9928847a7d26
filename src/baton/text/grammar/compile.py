"""Compiles a request's structured-output constraint to an llguidance grammar."""

import functools
import json
import subprocess
import sys
import threading
from typing import Any

import msgspec
from llguidance import regex_to_lark

from baton.errors import RequestError
from baton.text.grammar.schemas import Schema, is_deeper_than, simplify, subschemas

MAX_BYTES = 128 << 10  # of a schema, a grammar or a list of choices
MAX_REGEX_BYTES = 16 << 10
MAX_CHOICES = 1024
# Enough whitespace to indent with. Allowed any amount, a small model may write nothing else.
_BLANKS = r" |\n[ \t]{0,32}"

_KINDS = ("json", "regex", "choice", "grammar", "json_object")
_TRIAL_SECONDS = 30  # wall time, for a starved machine; a trial limits its own CPU time
_trials = threading.Semaphore(4)  # each may take a core and a gigabyte

GrammarPart = dict[str, Any]  # one of llguidance's `grammars`: a `lark_grammar` or a `json_schema`


class Structure(msgspec.Struct):
    """vLLM's `structured_outputs`."""

    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool | None = None
    whitespace_pattern: str | None = None
    disable_additional_properties: bool | None = None
    structural_tag: Any = None


def compile_structure(structure: Structure, param: str) -> str:
    return compile_parts([structure_part(structure, param)], param)


def compile_parts(parts: list[GrammarPart], param: str, vocab: int = 0) -> str:
    """Compiles and checks a grammar that starts at `parts[0]`. It may name ids below `vocab`."""
    passed, text = False, "it is too deep or too complex"
    if verdict := _run("baton.text.grammar.trial", msgspec.json.encode([parts, vocab]), param):
        passed, text = msgspec.json.decode(verdict, type=tuple[bool, str])
    if not passed:
        first, *rest = text.splitlines() or [""]
        # Rust quotes a bad regex over several lines, and then says what is wrong with it.
        why = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
        cause = " ".join(part[:400] for part in [first, *why[:1]])
        raise RequestError(f"{param} cannot be enforced: {cause}", param=param)
    return text


def relax_schemas(schemas: list[Schema], param: str) -> list[Schema]:
    """The same schemas, without the keywords that cannot be enforced."""
    output = _run("baton.text.grammar.relax", msgspec.json.encode(schemas), param)
    return schemas if output is None else msgspec.json.decode(output, type=list[Schema])


@functools.lru_cache(maxsize=128)
def _run(module: str, stdin: bytes, param: str) -> bytes | None:
    """Runs a module in a child process. Returns its output, or None if a signal killed it."""
    command = [sys.executable, "-P", "-m", module]
    try:
        with _trials:
            done = subprocess.run(command, input=stdin, capture_output=True, timeout=_TRIAL_SECONDS)
        if done.returncode > 0:
            raise OSError(done.stderr.decode(errors="replace"))
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RequestError(
            f"the server is too busy to check {param}", param=param, status=503
        ) from error
    return None if done.returncode else done.stdout


def structure_part(structure: Structure, param: str) -> GrammarPart:
    if structure.structural_tag is not None:
        raise RequestError("structural_tag is not supported; use tools or a grammar", param=param)
    if sum(getattr(structure, kind) not in (None, False) for kind in _KINDS) != 1:
        raise RequestError(f"{param} needs exactly one of {', '.join(_KINDS)}", param=param)
    if structure.regex is not None:
        bounded(structure.regex, MAX_REGEX_BYTES, "the regex", param)
        return {"lark_grammar": f"start: /{regex_to_lark(structure.regex, '') or '()'}/"}
    if structure.grammar is not None:
        bounded(structure.grammar, MAX_BYTES, "the grammar", param)
        return {"lark_grammar": structure.grammar}
    if structure.choice is not None:
        if not 0 < len(structure.choice) <= MAX_CHOICES:
            raise RequestError(f"choice must list 1 to {MAX_CHOICES} texts", param=param)
        bounded(structure.choice, MAX_BYTES, "choice", param)
        # As one lexeme, since the lexer does not go back to a shorter choice.
        texts = " | ".join(map(literal, structure.choice))
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {texts}"}
    given = {"type": "object"} if structure.json is None else structure.json
    schema = copy_schema(given, param)
    if structure.disable_additional_properties:
        for inner in subschemas(schema):
            if "properties" in inner or "patternProperties" in inner:
                inner.setdefault("additionalProperties", False)
    options = schema.get("x-guidance")
    schema["x-guidance"] = (options if isinstance(options, dict) else {}) | spacing(structure)
    bounded(structure.whitespace_pattern, MAX_REGEX_BYTES, "whitespace_pattern", param)
    return {"json_schema": schema}


def spacing(structure: Structure) -> dict[str, Any]:
    if structure.disable_any_whitespace:
        return {"whitespace_flexible": False, "whitespace_pattern": None}
    return {"whitespace_pattern": structure.whitespace_pattern or _BLANKS}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def bounded(value: object, limit: int, what: str, param: str) -> bytes:
    """Returns a text's bytes, or another value's JSON. Refuses more than `limit` bytes."""
    try:
        data = value.encode() if isinstance(value, str) else msgspec.json.encode(value)
    except (RecursionError, UnicodeError) as error:
        raise RequestError(f"{what} cannot be read: {error}", param=param) from error
    if len(data) > limit:
        raise RequestError(f"{what} may have {limit} bytes, and has {len(data)}", param=param)
    return data


def copy_schema(schema: Schema | str, param: str) -> Schema:
    """A copy that is within the limits, and simplified for llguidance."""
    try:
        copy = msgspec.json.decode(bounded(schema, MAX_BYTES, "a schema", param), type=Schema)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"the schema is not a JSON object: {error}", param=param) from error
    if is_deeper_than(copy, 100):  # llguidance reads 128 levels, and a grammar adds some
        raise RequestError("a schema may be nested 100 levels deep", param=param)
    simplify(copy)
    return copy
