"""Looks into a tool's JSON schema, for conventions whose arguments are not JSON. The schema may be malformed."""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

from deployments.frontend.conventions.dialects import enforceable
from deployments.frontend.request import ChatTool, Json

TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
OBJECT_KEYWORDS = frozenset({"type", "properties", "required", "additionalProperties"})
# The keywords that can make a value invalid. Any other is an annotation.
_KEYWORD = re.compile(
    "type|enum|const|format|pattern|multipleOf|required|not|if|then|else|(all|any|one)Of|[$](r|dynamicR|recursiveR)ef"
    "|(m|exclusiveM)(in|ax)imum|(min|max)(Length|Items|Contains|Properties)|items|(prefix|additional|unique)Items"
    "|contains|properties|(additional|pattern)Properties|propertyNames|unevaluated.*|dependen(cies|tRequired|tSchemas)"
)


class Member(NamedTuple):
    key: str
    schema: Any
    is_required: bool


@dataclass(frozen=True)
class ToolSchema:
    """Its methods take the root or any schema inside it."""

    root: Json
    is_strict: bool = False

    @classmethod
    def enforced(cls, tool: ChatTool, must_call: bool) -> Self:
        """Enforcing a schema fixes the order of its properties, so only strict tools and forced calls get theirs."""
        if not (tool.strict or must_call):
            return cls({"type": "object"})
        schema = enforceable((tool.parameters or {"properties": {}}) | {"type": "object"}, tool.strict)
        # With additional properties allowed, the model would invent arguments that the function does not take.
        return cls({"additionalProperties": False} | schema if _lists_every_argument(schema) else schema, tool.strict)

    @property
    def arguments(self) -> Json:
        """The root, or what it merely refers to."""
        is_reference = keywords(self.root) - {"type"} == {"$ref"}
        return target if is_reference and isinstance(target := self.resolve(self.root["$ref"]), dict) else self.root

    def branches(self, schema: Any) -> list[Json]:
        """Schemas of one type each, of which a value must fit any."""
        found: list[Json] = []
        waiting, seen = [schema], set()
        while waiting:
            if id(each := waiting.pop()) in seen or each is False:
                continue
            seen.add(id(each))
            each = each if isinstance(each, dict) else {}
            if parts := self._alternatives(each):
                waiting += reversed(parts)
            elif isinstance(kinds := each.get("type"), list):
                found += [each | {"type": kind} for kind in kinds]
            else:
                found.append(each)
        return found

    def standalone(self, schema: Any) -> Json:
        """The schema with whatever it refers to."""
        if schema is self.root or '"$ref"' not in json.dumps(schema):
            return schema if isinstance(schema, dict) else {"allOf": [schema]}
        return {"allOf": [_rebased(schema)], "$defs": {"root": _rebased(self.root)}}

    def resolve(self, reference: Any) -> Any:
        """None if it does not point into the root."""
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        target: Any = self.root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(target, list):
                target = target[int(step)] if re.fullmatch("[0-9]{1,9}", step) and int(step) < len(target) else None
            else:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return target

    def _alternatives(self, schema: Json) -> list[Any]:
        if len(keywords(schema)) != 1:
            return []
        if (target := self.resolve(schema.get("$ref"))) is not None:
            return [target]
        return options if isinstance(options := schema.get("anyOf"), list) else []


def keywords(schema: Json) -> set[str]:
    return set(filter(_KEYWORD.fullmatch, schema))


def members(schema: Json) -> list[Member]:
    """The properties that an object's schema lists or requires, in its order."""
    listed, required = schema.get("properties"), schema.get("required")
    needed = dict.fromkeys(map(str, required if isinstance(required, list) else ()))
    listed = listed if isinstance(listed, dict) else {}
    other = schema.get("additionalProperties", True)
    return [Member(key, listed.get(key, other), key in needed) for key in listed | needed]


def choices(branch: Json) -> list[Any]:
    """All the values of a branch that does nothing but list them. Empty for any other."""
    if keywords(branch) - {"type"} not in ({"enum"}, {"const"}):
        return [None] if keywords(branch) == {"type"} and branch["type"] == "null" else []
    allowed = {str(branch["type"])} if "type" in branch else TYPES
    return [value for value in listed_values(branch) if has_type(value, allowed)]


def type_of(value: Any) -> str:
    names = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
    return names.get(type(value), "null")


def has_type(value: Any, types: set[str] | frozenset[str]) -> bool:
    return type_of(value) in types or (type_of(value) == "integer" and "number" in types)


def listed_values(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else values if isinstance(values := schema.get("enum"), list) else []


def _rebased(schema: Any) -> Any:
    """Makes references point into a copy of the root under `$defs`."""
    if isinstance(schema, list):
        return [*map(_rebased, schema)]
    if not isinstance(schema, dict):
        return schema
    rebased = {key: _rebased(value) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        rebased["$ref"] = "#/$defs/root" + reference[1:]
    return rebased


def _lists_every_argument(schema: Json) -> bool:
    listed, required = schema.get("properties"), schema.get("required", [])
    is_composed = {"$ref", "allOf", "anyOf", "oneOf"} & set(schema)
    if is_composed or not (isinstance(listed, dict) and isinstance(required, list)):
        return False
    return all(str(name) in listed for name in required)
