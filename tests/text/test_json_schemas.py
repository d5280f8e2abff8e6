"""The reference is the jsonschema package, which reads each schema as the user wrote it."""

import copy
import enum
import json
import pathlib
import random
import re
from typing import Literal

import pydantic
import pytest

from jaxslide import Grammar
from jaxslide.text.json_schemas import enforceable_schema

llguidance = pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")

INTEGERS = {"type": "object", "additionalProperties": {"type": "integer"}}
VALUES = [None, 1, "", "a", "ba", [], [1], [1, 1], [1, 2], {}]
VALUES += [{"a": 1}, {"a": "x"}, {"b": 1}, {"ab": 1}, {"a": 1, "b": 2}, {"a": 1, "c": 2}]
ACCEPTED = [
    INTEGERS | {"propertyNames": {"type": "string"}},
    INTEGERS | {"propertyNames": {"format": "path", "title": "Key", "minLength": 0}},
    INTEGERS | {"propertyNames": True},
    INTEGERS | {"propertyNames": {"type": "string", "enum": ["a", "b"]}},
    INTEGERS | {"propertyNames": {"const": "a"}},
    INTEGERS | {"propertyNames": {"pattern": "^a"}},
    INTEGERS | {"propertyNames": {"$ref": "#/$defs/key"}},
    INTEGERS | {"unevaluatedProperties": False, "dependentRequired": {"a": []}},
    {"propertyNames": {"enum": ["a"]}, "allOf": [{"required": ["a"]}]},
    {"type": "string", "format": "starts_with", "pattern": "^a"},
    {"type": "string", "pattern": r"^[(?=a]|\(?!"},
    {"format": "int32"},
    {"type": "string", "uniqueItems": True, "propertyNames": {"maxLength": 1}},
    {"type": "array", "uniqueItems": False, "unevaluatedItems": {}},
    {"type": "array", "uniqueItems": True, "maxItems": 1},
    {"type": "array", "contains": {"const": 2}, "minContains": 0},
    {"maxContains": 1, "then": False, "not": False},
    {"if": {"type": "string"}, "then": {"title": "Anything"}},
    {"anyOf": [{"not": {}}, {"type": "string"}]},
    {"$ref": "#/$defs/a~1b"},
    {"const": {"format": "x", "uniqueItems": True}},
    {"properties": {"not": {"format": "x"}, "format": {"type": "integer"}}, "type": "object"},
]
DEFINITIONS = {"key": {"enum": ["a", "b"]}, "a/b": {"format": "x"}, "unused": {"not": {"const": 1}}}


def within(schema):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"], "$defs": DEFINITIONS}


def matcher_of(schema):
    grammar = llguidance.LLMatcher.grammar_from_json_schema(enforceable_schema(schema))
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    assert not matcher.get_error()
    return matcher


@pytest.mark.parametrize("inner", ACCEPTED, ids=json.dumps)
def test_the_grammar_allows_just_what_the_schema_does(inner):
    schema = within(inner)
    untouched = copy.deepcopy(schema)
    start = matcher_of(schema)
    assert schema == untouched
    for value in [*VALUES, inner.get("const")]:
        matcher = start.deep_copy()
        is_taken = matcher.consume_tokens(list(json.dumps({"v": value}).encode()))
        is_valid = jsonschema.Draft202012Validator(schema).is_valid({"v": value})
        assert (is_taken and matcher.is_accepting()) == is_valid, value


class Size(enum.StrEnum):
    SMALL = "small"
    LARGE = "large"


class Order(pydantic.BaseModel, extra="forbid"):
    id: pydantic.UUID4
    file: pathlib.Path
    secret: pydantic.SecretStr
    raw: bytes
    flags: dict[Literal["a", "b"], bool]
    sizes: dict[Size, bool]


def test_pydantic_reads_back_any_reply_to_its_schema():
    Grammar.json(Order)
    generator = random.Random(0)
    start = matcher_of(Order.model_json_schema())
    orders = []
    for _ in range(20):
        matcher = start.deep_copy()
        reply = bytearray()
        while not matcher.is_accepting():
            is_allowed = matcher.compute_logit_bias()
            reply.append(generator.choice([byte for byte in range(33, 127) if is_allowed[byte]]))
            matcher.consume_token(reply[-1])
        orders.append(Order.model_validate_json(reply))
    assert {size for order in orders for size in order.sizes} == set(Size)


@pytest.mark.parametrize(
    "inner, place, cause",
    [
        ({"type": "array", "uniqueItems": True}, "#/properties/v", "uniqueItems"),
        ({"items": {"anyOf": [{}, {"not": {"const": 1}}]}}, "#/properties/v/items/anyOf/1", "not"),
        ({"$ref": "#/$defs/unused"}, "#/$defs/unused", "not cannot"),
        ({"propertyNames": {"maxLength": 2}}, "#/properties/v", "propertyNames"),
        ({"propertyNames": {"enum": ["a"], "pattern": "b"}}, "#/properties/v", "propertyNames"),
        ({"if": {"const": 1}, "else": False}, "#/properties/v", "if cannot"),
        ({"contains": {"const": 1}}, "#/properties/v", "contains"),
        ({"dependentRequired": {"a": ["b"]}}, "#/properties/v", "dependentRequired"),
        ({"unevaluatedProperties": False}, "#/properties/v", "unevaluatedProperties"),
        ({"format": "hostname", "pattern": "^(?=.{1,9}$)a+$"}, "#/properties/v", "look-around"),
        ({"patternProperties": {r"(a)\1": {}}}, "#/properties/v", "back-reference"),
        ({"prefixItems": [{"multipleOf": 2**30}]}, "#/properties/v/prefixItems/0", "multipleOf"),
        ({"pattern": "("}, "#/properties/v", "regex"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "#/properties/v", "oneOf"),
    ],
    ids=str,
)
def test_a_real_refusal_names_the_field(inner, place, cause):
    with pytest.raises(ValueError, match=re.escape(f"'{place}'")) as raised:
        Grammar.json(within(inner))
    assert cause in str(raised.value)
