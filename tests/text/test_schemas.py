"""Schemas as zod, pydantic and MCP servers write them."""

import json
import sys

import pytest

from baton.errors import RequestError
from baton.text.conversation import Conversation, Function, Turn
from baton.text.grammar.compile import Structure, compile_structure
from baton.text.tools.formats import HERMES

EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+\w{2,}$"
)
CHAIN = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(3000)} | {"3000": {}}


def text(**keywords):
    return {"type": "string", **keywords}


def required(family, *functions):
    conversation = Conversation(
        turns=[Turn("user", "Go.")], functions=list(functions), choice="required"
    )
    return family.chat_format.prepare(conversation).grammar


def allows(family, grammar, arguments, name="f", call_format=HERMES):
    return family.allows(grammar, call_format.write([(name, json.dumps(arguments))]))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"propertyNames": text(), "additionalProperties": text()}, {"a": "b"}, {"a": 1}),
        ({"type": "array", "uniqueItems": False, "minContains": 2}, [1, 1], {}),
        ({"type": "object", "unevaluatedProperties": True, "dependencies": {}}, {"a": 1}, []),
        ({"additionalProperties": False, "unevaluatedProperties": False}, {}, {"a": 1}),
        ({"anyOf": [{"not": {}}, text()]}, "a", 1),
        (text(format="password", pattern=None, maxLength=2.0), "ab", "abc"),
        (text(format="e164", pattern=r"^\+[1-9]\d{6,14}$"), "+1234567", "1234567"),
        (text(format="ends_with", allOf=[{"pattern": "^a"}, {"pattern": "z$"}]), "abz", "ab"),
        (text(format="date", pattern="^2"), "2024-01-31", "2"),
        ({"type": "number", "maximum": sys.float_info.max}, 1.5, "a"),
        ({"const": None}, None, 1),
        ({"properties": {"if": text(), "not": {}}}, {"if": "a", "not": 1}, {"if": 1}),
    ],
)
def test_a_keyword_that_constrains_nothing_is_accepted(family, schema, good, bad):
    grammar = compile_structure(Structure(json=schema), "p")
    assert family("smol").allows(grammar, json.dumps(good))
    assert not family("smol").allows(grammar, json.dumps(bad))


@pytest.mark.parametrize(
    "schema",
    [
        {"propertyNames": text(maxLength=2)},
        {"unevaluatedProperties": False},
        {"not": text()},
        {"if": text(), "then": {"maxLength": 2}},
        text(format="jwt"),
    ],
)
def test_the_same_keywords_are_refused_where_they_constrain(schema):
    with pytest.raises(RequestError, match="cannot be enforced"):
        compile_structure(Structure(json=schema), "p")


@pytest.mark.parametrize(
    ("value", "good", "bad"),
    [
        (text(format="email", pattern=EMAIL), "a@b.org", "a"),
        (text(pattern=r"^(a)\1\b[^]$", maxLength=3), "aab", "aabb"),
        (text(minLength=3, maxLength=2), "abc", 1),
        (text(enum=[]), "a", 1),
        ({"type": "number", "minimum": 0, "maximum": 1e308}, 1, -1),
        ({"type": "str", "enum": ["a"]}, "a", "b"),
        ({"type": "array", "items": {"$ref": "#/components/absent"}}, [1], 1),
        pytest.param(
            {"items": {"$ref": "#/$defs/0"}, "maxItems": 1}, [1], [1, 2], marks=pytest.mark.slow
        ),
        ({"properties": {"a": "string", "b": text()}}, {"a": 1}, {"b": 1}),
        (
            {"type": "object", "patternProperties": {"(?!b)": {}}, "additionalProperties": False},
            {"a": 1},
            1,
        ),
    ],
)
def test_a_function_that_is_not_strict_loses_only_what_cannot_be_enforced(family, value, good, bad):
    properties = {"v": value, "code": {"$ref": "#/$defs/code"}}
    definitions = {"code": text(pattern="^[A-Z]{2}$")} | (CHAIN if "$defs" in str(value) else {})
    schema = {"properties": properties, "required": ["v", "code"], "$defs": definitions}
    grammar = required(smol := family("smol"), Function("f", None, schema))
    sound = {"v": good, "code": "NO"}
    assert allows(smol, grammar, sound)
    for broken in (sound | {"v": bad}, sound | {"code": "no"}, sound | {"x": 1}, {"v": good}):
        assert not allows(smol, grammar, broken), broken


@pytest.mark.slow
def test_many_faults_in_many_functions_cost_none_of_the_rest(family):
    properties = {f"p{n}": text(pattern=EMAIL, maxLength=3) for n in range(12)}
    functions = [Function(f"f{n}", None, {"properties": properties}) for n in range(100)]
    grammar = required(model := family("mistral_args"), *functions)
    assert allows(model, grammar, {"p11": "abc"}, "f99", model.calls)
    assert not allows(model, grammar, {"p11": "abcd"}, "f99", model.calls)


def test_a_strict_function_beside_a_relaxed_one_is_enforced_or_refused(family):
    faulty = {"properties": {"v": text(pattern=EMAIL)}}
    strict = Function("s", None, {"properties": {"v": text(pattern="^a$")}}, strict=True)
    grammar = required(smol := family("smol"), Function("f", None, faulty), strict)
    assert [allows(smol, grammar, {"v": v}, "s") for v in "ab"] == [True, False]
    with pytest.raises(RequestError, match="look-around"):
        required(smol, Function("f", None, faulty), Function("s", None, faulty, strict=True))
