"""Finds the types that a tool's schema gives an argument, however the schema is composed. It may be malformed."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import islice
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from deployments.frontend.conventions.schemas import TYPES, ToolSchema, listed_values, type_of
from deployments.frontend.request import Json

# A schema that is not enforced may have any size.
MAX_DEPTH = 32
MAX_PATTERNS = 16

Types = frozenset[str]  # empty where a schema says nothing


def argument_types(schema: ToolSchema, key: str) -> Types:
    of_value = _Composition(schema, _own_types).types
    of_argument = _Composition(schema, lambda object_: _common(map(of_value, _schemas_of(key, object_)))).types
    return of_argument(schema.root) or TYPES


class _Composition:
    """Combines what `own` says of a schema and of those that it is composed of."""

    def __init__(self, schema: ToolSchema, own: Callable[[Json], Types]) -> None:
        self._resolve, self._own = schema.resolve, own
        self._known: dict[int, Types] = {}

    def types(self, schema: Any, depth: int = 0) -> Types:
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            return Types()
        if id(schema) not in self._known:
            self._known[id(schema)] = Types()  # which ends a cycle of references

            def of_each(parts: Any) -> list[Types]:
                return [self.types(part, depth + 1) for part in parts] if isinstance(parts, list) else []

            needed = of_each([self._resolve(schema.get("$ref"))]) + of_each(schema.get("allOf"))
            unions = [Types().union(*of_each(schema.get(keyword))) for keyword in ("anyOf", "oneOf")]
            self._known[id(schema)] = _common([self._own(schema), *needed, *unions])
        return self._known[id(schema)]


def _own_types(schema: Json) -> Types:
    given = schema.get("type")
    named = TYPES & {*map(str, given if isinstance(given, list) else [given])}
    named |= {"integer"} if "number" in named else set()
    return _common([named, Types(map(type_of, listed_values(schema)))]) or TYPES


def _common(constraints: Iterable[Types]) -> Types:
    given = [*filter(None, constraints)]
    return TYPES.intersection(*given) if given else Types()


def _schemas_of(key: str, object_: Json) -> list[Any]:
    listed, patterns = object_.get("properties"), object_.get("patternProperties")
    found = [listed[key]] if isinstance(listed, dict) and key in listed else []
    if isinstance(patterns, dict):
        found += [schema for pattern, schema in islice(patterns.items(), MAX_PATTERNS) if _matcher(pattern)(key)]
    return found or [object_.get("additionalProperties")]


@lru_cache(256)
def _matcher(pattern: str) -> Callable[[str], bool]:
    """Pydantic's regexes take linear time. With `re`, a client's pattern could stall every stream."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
    except SchemaError:
        return lambda key: False
