"""Rewrites a JSON Schema into one that xgrammar keeps to, or refuses it.

xgrammar passes over many keywords and combinations in silence. What comes out here holds only those that it enforces,
and any value that fits it fits the original.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import combinations
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from testbed.errors import InputError

Schema = dict[str, Any]
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum")
_BOUNDS = (*_LOWER_BOUNDS, *_UPPER_BOUNDS)
# How to make each bound whole without changing which integers fit it.
_INTEGER_ROUNDING: dict[str, Callable[[float], int]] = {
    "minimum": math.ceil,
    "exclusiveMinimum": math.floor,
    "maximum": math.floor,
    "exclusiveMaximum": math.ceil,
}
_KEYWORDS_BY_TYPE = {
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties"),
    ),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": (*_BOUNDS, "multipleOf"),
    "integer": (*_BOUNDS, "multipleOf"),
    "boolean": (),
    "null": (),
}
_UNSUPPORTED = (
    *("not", "if", "contains", "uniqueItems", "dependentRequired", "dependentSchemas", "dependencies"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
# Any other keyword only describes a value.
_ASSERTION_KEYWORDS = {
    *("type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", *_UNSUPPORTED),
    *(name for names in _KEYWORDS_BY_TYPE.values() for name in names),
}
# Each of these means something else once it stands beside one of the others.
_INTERDEPENDENT_KEYWORDS = ({"properties", "patternProperties", "additionalProperties"}, {"items", "prefixItems"})
_FORMATS = (
    *("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"),
    *("uri", "uri-reference", "uri-template", "json-pointer", "relative-json-pointer"),
)
# xgrammar writes a bounded number with at most six decimals.
_MIN_RANGE = 1e-5


class SchemaRewriter:
    """Rewrites one schema. Everything here raises `InputError` for what a grammar cannot enforce."""

    def __init__(self, root: Any, rewrite_pattern: Callable[[str], str]) -> None:
        """Checks that the schema is valid. `rewrite_pattern` spells a pattern as xgrammar needs it."""
        try:
            Draft202012Validator.check_schema(root)
        except SchemaError as error:
            raise InputError(f"The schema is not valid at {error.json_path}: {error.message[:200]}.") from None
        self._root = root
        self._rewrite_pattern = rewrite_pattern
        # Given an empty registry, it never fetches a reference.
        self._validator = Draft202012Validator(root, registry=Registry())
        self._resolver = Registry().resolver_with_root(DRAFT202012.create_resource(root))
        self._definition_names: dict[str, str] = {}
        self._definitions: Schema = {}
        # Whether any string has `minLength` or `maxLength`.
        self.bounds_a_string = False

    def rewrite(self) -> Schema:
        """Returns the schema that xgrammar is given."""
        schema = self._rewrite(self._root)
        if self._definitions:
            return schema | {"$defs": self._definitions}
        return schema

    def _rewrite(self, given: Any) -> Schema:
        node = self._assertions(given)
        if node.keys() == {"$ref"}:
            return self._rewrite_reference(node["$ref"])
        node = self._inline(node)
        if "enum" in node or "const" in node:
            return self._rewrite_enum(node)
        if unsupported := node.keys() & _UNSUPPORTED:
            raise _unsupported(min(unsupported))
        if "anyOf" in node:
            return self._rewrite_branches(node, "anyOf")
        if "oneOf" in node:
            return self._rewrite_branches(node, "oneOf")
        alternatives = [self._rewrite_as(type_name, node) for type_name in _stated_or_implied_types(node)]
        if len(alternatives) > 1:
            return {"anyOf": alternatives}
        return alternatives[0] if alternatives else {}

    def _rewrite_reference(self, reference: str) -> Schema:
        if reference not in self._definition_names:
            # It is named before its target is rewritten, since that may refer back to it.
            name = self._definition_names[reference] = f"d{len(self._definition_names)}"
            self._definitions[name] = self._rewrite(self._resolve(reference))
        return {"$ref": f"#/$defs/{self._definition_names[reference]}"}

    def _rewrite_enum(self, node: Schema) -> Schema:
        """Keeps the values of an `enum` or `const` that fit the keywords beside it."""
        validator = self._validator.evolve(schema=node)
        values = [value for value in _enum_values(node) or () if validator.is_valid(value)]
        if not values:
            raise InputError("In the schema, no value of an enum or const fits the keywords beside it.")
        return {"enum": values}

    def _rewrite_branches(self, node: Schema, keyword: str) -> Schema:
        """Moves the keywords beside an `anyOf` or `oneOf` into each of its branches."""
        shared = {key: value for key, value in node.items() if key != keyword}
        branches = [_merge(shared, self._assertions(branch)) for branch in node[keyword]]
        if keyword == "oneOf" and not all(self._are_disjoint(*pair) for pair in combinations(branches, 2)):
            raise _unsupported("oneOf with branches that one value might both fit", "Use anyOf.")
        return {"anyOf": list(map(self._rewrite, branches))}

    def _assertions(self, given: Any) -> Schema:
        """Returns a schema's keywords that restrict a value, without those that only describe it."""
        if given is False:
            raise InputError("The schema has false in a place where it leaves no value to write.")
        if given is True:
            return {}
        if "$id" in given and given is not self._root:
            raise _unsupported("$id below its root")
        node = {name: value for name, value in given.items() if name in _ASSERTION_KEYWORDS}
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        return node

    def _resolve(self, reference: str) -> Any:
        if reference.startswith("#"):
            with suppress(Unresolvable):
                return self._resolver.lookup(reference).contents
        raise InputError(f"The schema's $ref {reference[:80]} names no part of the schema itself.")

    def _inline(self, node: Schema) -> Schema:
        """Returns the node with what `$ref` and `allOf` add written out."""
        parts = list(node.get("allOf", ()))
        if "$ref" in node:
            parts.append(self._resolve(node["$ref"]))
        inlined = {name: value for name, value in node.items() if name not in ("allOf", "$ref")}
        for part in parts:
            inlined = _merge(inlined, self._inline(self._assertions(part)))
        return inlined

    def _are_disjoint(self, first: Schema, second: Schema) -> bool:
        """Whether no value fits both, as far as their types, their values or those of a required property show."""
        first = self._inline(first)
        second = self._inline(second)
        for one, other in ((first, second), (second, first)):
            values = _enum_values(one)
            if values is not None:
                return not any(map(self._validator.evolve(schema=other).is_valid, values))
        shared_types = _json_types(first) & _json_types(second)
        if shared_types != {"object"}:
            return not shared_types
        for name in set(first.get("required", ())) & set(second.get("required", ())):
            first_tag = self._property_schema(first, name)
            second_tag = self._property_schema(second, name)
            if (_enum_values(first_tag) or _enum_values(second_tag)) and self._are_disjoint(first_tag, second_tag):
                return True
        return False

    def _property_schema(self, node: Schema, name: str) -> Schema:
        return self._inline(self._assertions(node.get("properties", {}).get(name, {})))

    def _rewrite_as(self, type_name: str, node: Schema) -> Schema:
        """Rewrites the keywords that apply to one type, and drops the others."""
        keywords = {name: node[name] for name in _KEYWORDS_BY_TYPE[type_name] if name in node}
        match type_name:
            case "object":
                keywords = self._rewrite_object(keywords)
            case "array":
                keywords = self._rewrite_array(keywords)
            case "string":
                keywords = self._rewrite_string(keywords)
            case "integer":
                keywords |= {name: whole(node[name]) for name, whole in _INTEGER_ROUNDING.items() if name in node}
            case "number":
                _check_number(keywords)
        return {"type": type_name, **keywords}

    def _rewrite_string(self, node: Schema) -> Schema:
        # xgrammar keeps to one rule for a string. The two lengths count as one.
        rules = [name for name in node if name != "maxLength" or "minLength" not in node]
        if len(rules) > 1:
            raise _unsupported(f"{rules[0]} beside {rules[1]}", "Say all of it in a pattern.")
        if "format" in node and node["format"] not in _FORMATS:
            raise _unsupported(f"the format {node['format'][:40]}", f"The formats are {', '.join(_FORMATS)}.")
        if "pattern" in node:
            node["pattern"] = self._rewrite_pattern(node["pattern"])
        self.bounds_a_string |= "minLength" in node or "maxLength" in node
        return node

    def _rewrite_array(self, node: Schema) -> Schema:
        """Allows items beyond `prefixItems` only if the schema describes them, or `minItems` needs them."""
        prefix = list(map(self._rewrite, node.pop("prefixItems", ())))[: node.get("maxItems")]
        needs_more_items = not prefix or node.get("minItems", 0) > len(prefix)
        items = node.get("items", needs_more_items)
        node["items"] = False if items is False else self._rewrite(items)
        if prefix:
            node["prefixItems"] = prefix
        return node

    def _rewrite_object(self, node: Schema) -> Schema:
        """Allows keys that the schema does not declare only if it says that they may be there, or declares none."""
        declared = node.pop("properties", {})
        required = node.get("required", [])
        patterns = node.pop("patternProperties", {})
        key_schema = node.pop("propertyNames", None)
        num_key_rules = len(patterns)
        if key_schema is not None:
            num_key_rules += 1
        if num_key_rules > 1 or (num_key_rules and (declared or required)):
            raise _unsupported("patternProperties or propertyNames beside another rule for keys")
        additional = node.get("additionalProperties", True)
        properties = {name: schema for name, schema in declared.items() if schema is not False}
        properties |= {name: declared.get(name, additional) for name in required}
        is_open = additional is not False and not patterns and ("additionalProperties" in node or not declared)
        if (is_open or patterns) and node.get("minProperties", 0) > len(required) + 1:
            raise _unsupported("minProperties that free keys must reach, since a key might be written twice")
        if is_open and properties.keys() < declared.keys():
            raise _unsupported("a property that is false beside additionalProperties")
        node["additionalProperties"] = self._rewrite(additional) if is_open else False
        if properties:
            node["properties"] = {name: self._rewrite(schema) for name, schema in properties.items()}
        if patterns:
            node["patternProperties"] = {
                self._rewrite_pattern(pattern): self._rewrite(schema) for pattern, schema in patterns.items()
            }
        if key_schema is not None and is_open:
            node["propertyNames"] = self._rewrite(_merge({"type": "string"}, self._assertions(key_schema)))
        return node


def _check_number(node: Schema) -> None:
    if "multipleOf" in node:
        raise _unsupported("multipleOf for a number that is no integer")
    low = max(node.get(name, -math.inf) for name in _LOWER_BOUNDS)
    high = min(node.get(name, math.inf) for name in _UPPER_BOUNDS)
    if high - low < _MIN_RANGE:
        raise _unsupported(f"a range of numbers narrower than {_MIN_RANGE:.5f}", "Widen it, or use const.")


def _allowed_types(node: Schema) -> list[str]:
    types = node.get("type", list(_KEYWORDS_BY_TYPE))
    return [types] if isinstance(types, str) else types


def _json_types(node: Schema) -> set[str]:
    """Returns the allowed types, counting an integer as a number."""
    return {"number" if type_name == "integer" else type_name for type_name in _allowed_types(node)}


def _stated_or_implied_types(node: Schema) -> list[str]:
    """Returns the node's `type`, or else the first type that one of its keywords belongs to, if there is any."""
    if "type" in node:
        return _allowed_types(node)
    for type_name, keywords in _KEYWORDS_BY_TYPE.items():
        if node.keys() & keywords:
            return [type_name]
    return []


def _enum_values(node: Schema) -> list[Any] | None:
    if "const" in node:
        return [node["const"]]
    return node.get("enum")


def _merge(first: Schema, second: Schema) -> Schema:
    """Returns one schema that says what both do."""
    _check_interdependent(first, second)
    merged = first | second
    for name in first.keys() & second.keys():
        one = first[name]
        other = second[name]
        if name == "required":
            merged[name] = list(dict.fromkeys(one + other))
        elif name == "properties":
            in_both = {key: {"allOf": [one[key], other[key]]} for key in one.keys() & other.keys()}
            merged[name] = one | other | in_both
        elif name == "type" and (shared_types := _shared_types(first, second)):
            merged[name] = shared_types
        elif one != other:
            raise _unsupported(f"two values of {name} for one value, through allOf, anyOf, oneOf or $ref", "Join them.")
    return merged


def _shared_types(first: Schema, second: Schema) -> list[str]:
    return [type_name for type_name in _allowed_types(first) if type_name in _allowed_types(second)]


def _check_interdependent(first: Schema, second: Schema) -> None:
    """Refuses to merge keywords that would change each other's meaning."""
    for keywords in _INTERDEPENDENT_KEYWORDS:
        in_first = {name: first[name] for name in keywords & first.keys()}
        in_second = {name: second[name] for name in keywords & second.keys()}
        only_properties = in_first.keys() == in_second.keys() == {"properties"}
        if in_first and in_second and in_first != in_second and not only_properties:
            raise _unsupported(f"{min(in_first)} and {min(in_second)} in two schemas for one value", "Join them.")


def _unsupported(what: str, hint: str = "Leave it out.") -> InputError:
    return InputError(f"The schema uses {what}, which a grammar cannot enforce. {hint}")
