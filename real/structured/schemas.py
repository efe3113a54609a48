"""Rewrites a JSON Schema into one that xgrammar keeps to, or refuses it.

xgrammar passes over many keywords and combinations in silence. What comes out here holds only those that it enforces,
and any value that fits it fits the original.
"""

import math
from collections.abc import Callable
from itertools import combinations
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from testbed.errors import InputError

Schema = dict[str, Any]
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_OF_TYPE = {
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
_ASSERTING = {
    *("type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", *_UNSUPPORTED),
    *(name for names in _OF_TYPE.values() for name in names),
}
# Each of these means something else once it stands beside one of the others.
_LINKED = ({"properties", "patternProperties", "additionalProperties"}, {"items", "prefixItems"})
_FORMATS = (
    *("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"),
    *("uri", "uri-reference", "uri-template", "json-pointer", "relative-json-pointer"),
)
# xgrammar writes a bounded number with at most six decimals.
_NARROWEST_RANGE = 1e-5


class SchemaRewriter:
    """`fit_pattern` spells a pattern as xgrammar needs it, or raises `InputError`."""

    def __init__(self, root: Any, fit_pattern: Callable[[str], str]) -> None:
        try:
            Draft202012Validator.check_schema(root)
        except SchemaError as error:
            raise InputError(f"The schema is not valid at {error.json_path}: {error.message[:200]}.") from None
        self._root, self._fit_pattern = root, fit_pattern
        # With a registry of its own, it never fetches a reference.
        self._validator = Draft202012Validator(root, registry=Registry())
        self._resolver = Registry().resolver_with_root(DRAFT202012.create_resource(root))
        self._names: dict[str, str] = {}
        self._definitions: Schema = {}
        self.bounds_a_string = False

    def tightened(self) -> Schema:
        schema = self._tighten(self._root)
        return schema | ({"$defs": self._definitions} if self._definitions else {})

    def _tighten(self, given: Any) -> Schema:
        node = self._asserting(given)
        if node.keys() == {"$ref"}:
            if (reference := node["$ref"]) not in self._names:
                self._names[reference] = name = f"d{len(self._names)}"
                self._definitions[name] = self._tighten(self._target(reference))
            return {"$ref": f"#/$defs/{self._names[reference]}"}
        node = self._flat(node)
        if "enum" in node or "const" in node:
            if values := self._values(node):
                return {"enum": values}
            raise InputError("In the schema, no value of an enum or const fits the keywords beside it.")
        for name in node.keys() & _UNSUPPORTED:
            raise _unsupported(name)
        for name in sorted(node.keys() & {"anyOf", "oneOf"}):
            rest = {key: value for key, value in node.items() if key != name}
            branches = [_merged(rest, self._asserting(own)) for own in node[name]]
            if name == "oneOf" and not all(self._disjoint(*pair) for pair in combinations(branches, 2)):
                raise _unsupported("oneOf with branches that one value might both fit", "Use anyOf.")
            return {"anyOf": list(map(self._tighten, branches))}
        implied = [kind for kind, names in _OF_TYPE.items() if node.keys() & names][:1]
        typed = [self._typed(kind, node) for kind in (_types(node) if "type" in node else implied)]
        return {"anyOf": typed} if len(typed) > 1 else typed[0] if typed else {}

    def _asserting(self, given: Any) -> Schema:
        if given is False:
            raise InputError("The schema has false in a place where it leaves no value to write.")
        if given is True:
            return {}
        if "$id" in given and given is not self._root:
            raise _unsupported("$id below its root")
        idle = {"uniqueItems"} if given.get("uniqueItems") is False else set()
        return {name: value for name, value in given.items() if name in _ASSERTING and name not in idle}

    def _target(self, reference: str) -> Any:
        try:
            if reference.startswith("#"):
                return self._resolver.lookup(reference).contents
        except Unresolvable:
            pass
        raise InputError(f"The schema's $ref {reference[:80]} names no part of the schema itself.")

    def _flat(self, node: Schema) -> Schema:
        """With what `$ref` and `allOf` add written out."""
        parts = [*node.get("allOf", ()), *([self._target(node["$ref"])] if "$ref" in node else ())]
        node = {name: value for name, value in node.items() if name not in ("allOf", "$ref")}
        for part in parts:
            node = _merged(node, self._flat(self._asserting(part)))
        return node

    def _values(self, node: Schema) -> list[Any]:
        return list(filter(self._validator.evolve(schema=node).is_valid, _listed(node) or ()))

    def _disjoint(self, first: Schema, second: Schema) -> bool:
        """Whether no value fits both, as far as their types, their values or those of a required property show."""
        first, second = self._flat(first), self._flat(second)
        for one, other in ((first, second), (second, first)):
            if (values := _listed(one)) is not None:
                return not any(map(self._validator.evolve(schema=other).is_valid, values))
        kinds = [{"number" if kind == "integer" else kind for kind in _types(own)} for own in (first, second)]
        if (shared := kinds[0] & kinds[1]) != {"object"}:
            return not shared
        for name in {*first.get("required", ())} & {*second.get("required", ())}:
            tags = [self._flat(self._asserting(own.get("properties", {}).get(name, {}))) for own in (first, second)]
            if any(map(_listed, tags)) and self._disjoint(*tags):
                return True
        return False

    def _typed(self, kind: str, node: Schema) -> Schema:
        own = {name: node[name] for name in _OF_TYPE[kind] if name in node}
        if kind in ("number", "integer"):
            return _numeric(kind, own)
        tighten = {"object": self._object, "array": self._array, "string": self._string}.get(kind, dict)
        return {"type": kind, **tighten(own)}

    def _string(self, node: Schema) -> Schema:
        shaping = [name for name in node if name != "maxLength" or "minLength" not in node]
        if len(shaping) > 1:
            raise _unsupported(f"{shaping[0]} beside {shaping[1]}", "Say all of it in a pattern.")
        if node.get("format", _FORMATS[0]) not in _FORMATS:
            raise _unsupported(f"the format {node['format'][:40]}", f"The formats are {', '.join(_FORMATS)}.")
        if "pattern" in node:
            node["pattern"] = self._fit_pattern(node["pattern"])
        self.bounds_a_string |= "minLength" in node or "maxLength" in node
        return node

    def _array(self, node: Schema) -> Schema:
        prefix = list(map(self._tighten, node.pop("prefixItems", ())))[: node.get("maxItems")]
        items = node.get("items", not prefix or node.get("minItems", 0) > len(prefix))
        return (
            node | {"items": items is not False and self._tighten(items)} | ({"prefixItems": prefix} if prefix else {})
        )

    def _object(self, node: Schema) -> Schema:
        """Keys other than those that it declares are written only if it says that they may be, or declares none."""
        declared, required = node.pop("properties", {}), node.get("required", [])
        patterns, names = node.pop("patternProperties", {}), node.pop("propertyNames", None)
        if (keyed := len(patterns) + (names is not None)) and (keyed > 1 or declared or required):
            raise _unsupported("patternProperties or propertyNames beside another rule for keys")
        others = node.get("additionalProperties", True)
        properties = {name: own for name, own in declared.items() if own is not False}
        properties |= {name: declared.get(name, others) for name in required}
        is_open = others is not False and not patterns and ("additionalProperties" in node or not declared)
        if (is_open or patterns) and node.get("minProperties", 0) > len(required) + 1:
            raise _unsupported("minProperties that free keys must reach, since a key might be written twice")
        if is_open and properties.keys() < declared.keys():
            raise _unsupported("a property that is false beside additionalProperties")
        node["additionalProperties"] = is_open and self._tighten(others)
        if properties:
            node["properties"] = {name: self._tighten(own) for name, own in properties.items()}
        for pattern, own in patterns.items():
            node["patternProperties"] = {self._fit_pattern(pattern): self._tighten(own)}
        if names is not None and is_open:
            node["propertyNames"] = self._tighten(_merged({"type": "string"}, self._asserting(names)))
        return node


def _numeric(kind: str, node: Schema) -> Schema:
    if kind == "integer":
        roundings = zip(_BOUNDS, (math.ceil, math.floor, math.floor, math.ceil), strict=True)
        return {"type": kind, **node} | {name: rounded(node[name]) for name, rounded in roundings if name in node}
    if "multipleOf" in node:
        raise _unsupported("multipleOf for a number that is no integer")
    low = max(node.get(name, -math.inf) for name in _BOUNDS[:2])
    high = min(node.get(name, math.inf) for name in _BOUNDS[2:])
    if high - low < _NARROWEST_RANGE:
        raise _unsupported(f"a range of numbers narrower than {_NARROWEST_RANGE:.5f}", "Widen it, or use const.")
    return {"type": kind, **node}


def _types(node: Schema) -> list[str]:
    kinds = node.get("type", list(_OF_TYPE))
    return [kinds] if isinstance(kinds, str) else kinds


def _listed(node: Schema) -> list[Any] | None:
    return [node["const"]] if "const" in node else node.get("enum")


def _merged(first: Schema, second: Schema) -> Schema:
    """One schema that says what both do."""
    merged = first | second
    for linked in _LINKED:
        own, theirs = ({name: each[name] for name in linked & each.keys()} for each in (first, second))
        if own and theirs and own != theirs and not own.keys() == theirs.keys() == {"properties"}:
            raise _unsupported(f"{min(own)} and {min(theirs)} in two schemas for one value", "Join them.")
    for name in first.keys() & second.keys():
        one, other = first[name], second[name]
        if name == "required":
            merged[name] = list(dict.fromkeys(one + other))
        elif name == "properties":
            merged[name] = one | other | {key: {"allOf": [one[key], other[key]]} for key in one.keys() & other.keys()}
        elif name == "type" and (kinds := [kind for kind in _types(first) if kind in _types(second)]):
            merged[name] = kinds
        elif one != other:
            raise _unsupported(f"two values of {name} for one value, through allOf, anyOf, oneOf or $ref", "Join them.")
    return merged


def _unsupported(what: str, mend: str = "Leave it out.") -> InputError:
    return InputError(f"The schema uses {what}, which a grammar cannot enforce. {mend}")
