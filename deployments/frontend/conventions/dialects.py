"""Rewrites a JSON schema, as Zod, pydantic and MCP servers write it, in the terms that llguidance has.

Unless it is told to skip what it cannot enforce, every value of the result is also a value of the original.
"""

from collections.abc import Callable
from itertools import count
from typing import Any

from deployments.frontend.conventions.regexes import has_inner_anchor, portable_regex
from deployments.frontend.request import Json
from deployments.frontend.workers import check_job
from engine_worker.errors import RequestError

LARGEST_BOUND = 2**63 - 1024  # the largest that both a double and a 64-bit integer hold
LARGEST_COUNT = 2**31 - 1
MAX_SUBSCHEMAS = 50_000  # each dictionary lists its keys anew, though many may refer to one `enum` of them

# The keywords under which there are schemas: one or a list, or else by name.
_SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_COUNTS = [side + what for side in ("min", "max") for what in ("Length", "Items", "Properties")]
_PYTHON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}

_KNOWN_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")
_FREE_FORMATS = ("binary", "password", "path")  # any string has these
_NARROWER_FORMATS = {"url": "uri", "uri-reference": "uri", "iri": "uri", "idn-email": "email", "name-email": "email"}
_UUID_PATTERNS = {f"uuid{version}": f"^.{{14}}{version}.{{4}}[89ab]" for version in range(1, 9)}
# Zod spells these formats out with look-aheads, which the formats themselves make needless.
_ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)"
_ZOD_FORMATS = {"duration": r"^P(?:(\d+W)|(?!.*W)", "hostname": r"^(?=.{1,253}\.?$)"}
_PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)"


def enforceable(root: Json, is_strict: bool) -> Json:
    """What is malformed in another way is left for llguidance to name."""
    shared: Json = {}
    numbers = count()

    def define(schema: Any) -> Json:
        """A reference to it. Copies would multiply at every depth."""
        rewritten = rewrite(schema)
        shared[name := f"shardserve{len(shared)}"] = rewritten
        return {"$ref": f"#/$defs/{name}"}

    def rewrite(schema: Any) -> Any:
        check_job()
        if next(numbers) > MAX_SUBSCHEMAS:
            raise RequestError(f"A schema may have up to {MAX_SUBSCHEMAS} subschemas, with the keys of propertyNames.")
        if isinstance(schema, list):
            return [*map(rewrite, schema)]
        if not isinstance(schema, dict):
            return schema
        if schema.get("not") in ({}, True) and schema is not root:
            return False
        schema = {key: value for key, value in schema.items() if value is not None or key == "const"}
        for step in (_drop_idle, _name_types, _narrow_bounds, _spell_format, _prefer_numbers):
            step(schema)
        _list_names(schema, root, define)
        _port_patterns(schema, is_strict)
        return _with_subschemas(schema, rewrite)

    result: Json = rewrite(root)
    if shared and isinstance(defined := result.get("$defs", {}), dict):
        result["$defs"] = defined | shared
    return result


def _with_subschemas(schema: Json, rewrite: Callable[[Any], Any]) -> Json:
    schema |= {key: rewrite(schema[key]) for key in _SUBSCHEMAS if key in schema}
    for key in _NAMED_SUBSCHEMAS:
        if isinstance(named := schema.get(key), dict):
            schema[key] = {name: rewrite(each) for name, each in named.items()}
    return schema


def _drop_idle(schema: Json) -> None:
    schema.pop("$schema", None)  # llguidance would look for it under the exact address
    # PHP and Lua write an empty object as `[]` or an empty list as `{}`, and draft 3 had a boolean for `required`.
    idle = {"uniqueItems": (False,), "properties": ([],), "required": ({}, True, False), "type": ("any",)}
    for key, values in idle.items():
        if key in schema and schema[key] in values:
            del schema[key]


def _name_types(schema: Json) -> None:
    def name(kind: Any) -> Any:
        return _PYTHON_TYPES.get(kind, kind.lower()) if isinstance(kind, str) else kind

    if "type" in schema:
        schema["type"] = [*map(name, kinds)] if isinstance(kinds := schema["type"], list) else name(kinds)


def _narrow_bounds(schema: Json) -> None:
    for keys, narrow, limit in [
        (("minimum", "exclusiveMinimum"), max, -LARGEST_BOUND),
        (("maximum", "exclusiveMaximum"), min, LARGEST_BOUND),
    ]:
        schema |= {key: narrow(schema[key], limit) for key in keys if type(schema.get(key)) in (int, float)}
    for key in _COUNTS:
        if type(size := schema.get(key, "")) in (int, float) and size % 1 == 0:
            schema[key] = min(int(size), LARGEST_COUNT)


def _spell_format(schema: Json) -> None:
    name, pattern = schema.get("format"), str(schema.get("pattern", ""))
    if not isinstance(name, str):
        return
    if name == "email" and pattern.startswith(_ZOD_EMAIL):
        schema["pattern"] = "^" + pattern.removeprefix(_ZOD_EMAIL)
    elif name in _ZOD_FORMATS and pattern.startswith(_ZOD_FORMATS[name]):
        del schema["pattern"]
    elif name in _NARROWER_FORMATS:
        schema["format"] = _NARROWER_FORMATS[name]
    elif name in _FREE_FORMATS or (pattern and name not in _KNOWN_FORMATS):  # Zod defines its own by their patterns
        del schema["format"]
    elif name in _UUID_PATTERNS:
        schema |= {"format": "uuid", "pattern": _UUID_PATTERNS[name]}


def _prefer_numbers(schema: Json) -> None:
    """In some releases of pydantic, `Decimal` is a number, or a string whose pattern has look-aheads."""
    options = schema.get("anyOf")
    if isinstance(options, list) and all(isinstance(each, dict) for each in options):
        others = [each for each in options if not str(each.get("pattern")).startswith(_PYDANTIC_DECIMAL)]
        schema["anyOf"] = others if any(each.get("type") == "number" for each in others) else options


def _list_names(schema: Json, root: Json, define: Callable[[Any], Json]) -> None:
    """A dictionary's keys are described by `propertyNames`, which llguidance lacks."""
    if not isinstance(names := schema.get("propertyNames"), dict):
        return
    if "$ref" in names and len(names) == 1 and isinstance(defined := root.get("$defs"), dict):
        names = (
            target if isinstance(target := defined.get(str(names["$ref"]).removeprefix("#/$defs/")), dict) else names
        )
    limits = {key: value for key, value in names.items() if key not in ("type", "title", "description")}
    values = schema.get("additionalProperties", True)
    if limits and (len(limits) > 1 or "properties" in schema or "patternProperties" in schema):
        return
    if isinstance(listed := limits.get("enum"), list):
        schema |= {"properties": dict.fromkeys(map(str, listed), define(values)), "additionalProperties": False}
    elif isinstance(pattern := limits.get("pattern"), str):
        schema |= {"patternProperties": {pattern: values}, "additionalProperties": False}
    elif limits:
        return
    del schema["propertyNames"]


def _port_patterns(schema: Json, is_strict: bool) -> None:
    """In lenient mode llguidance skips the keywords that it lacks, but it still fails on a regex."""

    def ported(pattern: str) -> str | None:
        try:
            return None if not is_strict and has_inner_anchor(pattern) else portable_regex(pattern)
        except ValueError:
            return pattern if is_strict else None

    if isinstance(pattern := schema.get("pattern"), str):
        schema["pattern"] = ported(pattern)
        if schema["pattern"] is None:
            del schema["pattern"]
    if isinstance(by_pattern := schema.get("patternProperties"), dict):
        schema["patternProperties"] = {ported(pattern): each for pattern, each in by_pattern.items()}
        if None in schema["patternProperties"] or (not is_strict and len(by_pattern) > 1):  # they may overlap
            del schema["patternProperties"]
            schema["additionalProperties"] = True
