"""The grammar of arguments that are written one by one, from the function's schema.

A value in JSON is left to llguidance. A string without quotes, and an array or an object in a
notation of the model's own, are described here.
"""

import json
from typing import Any

from llguidance import regex_to_lark

from baton.errors import RequestError
from baton.text.conversation import INPUT, Function
from baton.text.grammar.schemas import Schema, subschemas
from baton.text.tools.formats import Parameter, Parameters, type_of
from baton.text.tools.markup import KEY
from baton.text.tools.rules import ANY, Rules
from baton.text.tools.values import branches

_MAX_DEPTH = 32
_ANY_KEY = r"/\w{1,64}/"
_NOTHING = '""'
# The keywords that only llguidance can enforce, and so only in JSON.
_CONSTRAINTS = {
    "string": {"format", "allOf", "not", "if"},
    "array": {"prefixItems", "uniqueItems", "contains", "allOf", "not", "if"},
    "object": {"patternProperties", "propertyNames", "minProperties", "maxProperties", "allOf"}
    | {"dependentRequired", "dependentSchemas", "not", "if"},
}


class ParameterGrammar:
    def __init__(
        self,
        rules: Rules,
        how: Parameters,
        function: Function,
        root: Schema,
        spacing: dict[str, Any],
    ) -> None:
        self._rules, self._how, self._function = rules, how, function
        self._root, self._spacing = root, spacing
        self._inner_rules: dict[str, str] = {}
        self._depth = 0

    def arguments(self) -> str:
        objects = [node for kind, node in branches(self._root, self._root) if kind == "object"]
        return _either([self._members(node, is_top=True) for node in objects])

    def _members(self, node: Schema, is_top: bool) -> str:
        """An object's properties, in order. Each may be left out unless it is required."""
        self._check("object", node)
        rules, how = self._rules, self._how
        separator = rules.markup(how.separator if is_top else "" if how.nested else ",")
        listed, required = node.get("properties"), node.get("required")
        required = [k for k in required if isinstance(k, str)] if isinstance(required, list) else []
        others = node.get("additionalProperties", True)
        schemas = dict.fromkeys(required, others)
        if isinstance(listed, dict):
            schemas = listed | {key: others for key in schemas if key not in listed}
        first = later = ""  # what may still come, if no member has been written and if one has
        if not schemas and (member := self._member(None, others, is_top)):
            return f"({member} ({separator} {member})*)?"
        for key in reversed(sorted(schemas) if how.sorted else schemas):
            if not (member := self._member(key, schemas[key], is_top)):
                continue
            if key in required:
                first = rules.define(f"{member} {later}")
                later = rules.define(f"{separator} {first}")
            else:
                first = rules.define(f"{member} {later} | {first or _NOTHING}")
                later = rules.define(f"({separator} {member})? {later}")
        return first

    def _member(self, key: str | None, schema: object, is_top: bool) -> str:
        """One key and its value, or "" if there can be none. A key of None is any key."""
        rules, how, options = self._rules, self._how, []
        for kind, node in branches(schema, self._root):
            form = how.form(kind) if is_top else how.nested or self._bare(kind, f"{KEY}:")
            if key is None and KEY in form.after:
                continue  # a grammar cannot repeat a free key
            before = form.before.split(KEY) if key is None else [form.before.replace(KEY, key)]
            opening = f" {_ANY_KEY} ".join(map(rules.markup, before))
            after = form.after.replace(KEY, key or "")
            if is_top and key == INPUT and (grammar := self._function.input_grammar):
                quoted = len(after) < 2  # a mere quote could not be in the text, so use JSON's
                opening = rules.markup(before[0].removesuffix(after) + '"') if quoted else opening
                text = rules.custom_input(grammar, '"' if quoted else after, quoted)
                return f"{opening} {text}"
            options.append(f"{opening} {self._value(kind, node, after)}")
            if kind == "string" and after == "'" and key is not None:  # for a text with that quote
                options.append(f"{rules.markup(before[0][:-1])} {self._json(kind, node)}")
        return rules.define(" | ".join(dict.fromkeys(options))) if options else ""

    def _bare(self, kind: str, before: str = "") -> Parameter:
        """The markup around a value inside an array or an object, where strings have `quote`."""
        quote = self._how.quote * (kind == "string")
        return Parameter(before + quote, quote)

    def _value(self, kind: str, node: Schema, after: str) -> str:
        """A value and the markup after it."""
        rules, how = self._rules, self._how
        if kind == "string" and after:
            return self._string(node, after)
        if kind in ("boolean", "null"):
            values = [None] if kind == "null" else _listed(node, kind) or [True, False]
            spelled = [how.constants[(True, False, None).index(value)] for value in values]
            value = _either(list(map(rules.markup, spelled)))
        elif kind in ("array", "object") and (how.quote or how.nested):
            value = self._container(kind, node)
        else:
            value = self._json(kind, node)
        return f"{value} {rules.markup(after)}"

    def _string(self, node: Schema, after: str) -> str:
        rules = self._rules
        if texts := _listed(node, "string"):
            return _either([rules.markup(text + after) for text in texts])
        self._check("string", node)
        limits = []
        if "minLength" in node or "maxLength" in node:
            limits.append(f"/(?s:.){_repeat(node.get('minLength'), node.get('maxLength'))}/")
        if isinstance(pattern := node.get("pattern"), str):
            start = "" if pattern.startswith("^") else ANY
            end = "" if pattern.endswith("$") and not pattern.endswith("\\$") else ANY
            core = pattern[not start : len(pattern) - (not end)]
            limits.append(f"/{start}(?:{regex_to_lark(core, 'dw')}){end}/")
        return rules.through(after, " & ".join(limits))

    def _container(self, kind: str, node: Schema) -> str:
        """An array or an object in the model's notation. Its rule may refer to itself."""
        rules, how, identity = self._rules, self._how, kind + json.dumps(node)
        if identity in self._inner_rules:
            return self._inner_rules[identity]
        if self._depth > _MAX_DEPTH:
            raise RequestError("a function's parameters are nested too deeply", param="tools")
        name = self._inner_rules[identity] = f"inner_{len(rules.lines)}"
        rules.lines.append("")  # so that no other rule gets this number
        self._depth += 1
        body = self._items(node) if kind == "array" else self._members(node, is_top=False)
        self._depth -= 1
        left, right = ("", "") if how.nested else "[]" if kind == "array" else "{}"
        rules.lines.append(f'{name}: {rules.markup(left)} {body} {rules.markup(right)} ""')
        return name

    def _items(self, node: Schema) -> str:
        self._check("array", node)
        rules, how, schema = self._rules, self._how, node.get("items")
        if how.nested:
            item, separator = self._member(how.item, schema, is_top=False), ""
        else:
            options = [
                f"{rules.markup(form.before)} {self._value(kind, each, form.after)}"
                for kind, each in branches(schema, self._root)
                for form in [self._bare(kind)]
            ]
            item, separator = rules.define(_either(options)), rules.markup(",")
        least, most = node.get("minItems"), node.get("maxItems")
        if most == 0 or not item:
            return ""
        more = _repeat(*(n - 1 if isinstance(n, int) and n else None for n in (least, most)))
        items = item if most == 1 else f"{item} ({separator} {item}){more}"
        return items if least else f"({items})?"

    def _json(self, kind: str, node: Schema) -> str:
        schema = node | {"type": kind}
        if any("$ref" in inner for inner in subschemas(schema)):
            schema = json.loads(json.dumps(schema | {"$defs": {"root": self._root}}))
            for inner in subschemas(schema):
                if isinstance(ref := inner.get("$ref"), str) and ref[:2] in ("#", "#/"):
                    inner["$ref"] = f"#/$defs/root{ref[1:]}"
        return self._rules.json(schema, self._spacing, self._function.strict)

    def _check(self, kind: str, node: Schema) -> None:
        listing = {"enum", "const"} if kind != "string" else set()
        if self._function.strict and (
            found := sorted((_CONSTRAINTS[kind] | listing) & node.keys())
        ):
            raise RequestError(
                f"tools cannot be enforced: {found[0]} is not supported for {kind}s in this "
                "model's tool format",
                param="tools",
            )


def _listed(node: Schema, kind: str) -> list[Any]:
    listed = [node["const"]] if "const" in node else node.get("enum")
    return [v for v in listed if type_of(v) == kind] if isinstance(listed, list) else []


def _either(options: list[str]) -> str:
    return f"({' | '.join(option or _NOTHING for option in options)})" if options else ""


def _repeat(least: object, most: object) -> str:
    return f"{{{least if isinstance(least, int) else 0},{most if isinstance(most, int) else ''}}}"
