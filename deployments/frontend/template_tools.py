"""Gives a template each tool in a form that it accepts, and with no parameter left unseen."""

import re
from typing import Any

from deployments.frontend.conventions.arguments import to_json
from deployments.frontend.request import ChatTool, Json
from deployments.frontend.template_traits import ToolTraits

UNSEEN_PARAMETERS = "More about its parameters, as a JSON schema: {schema}"


def template_tool(tool: ChatTool, traits: ToolTraits) -> Json:
    function: Json = {"name": tool.name}
    if traits.needs_whole_tools:
        function |= {"description": "", "parameters": {"type": "object", "properties": {}}}
    description, parameters = tool.description, tool.parameters
    if parameters and (unseen := _unseen_part(parameters, traits)):
        description = " ".join(filter(None, [description, UNSEEN_PARAMETERS.format(schema=to_json(unseen))]))
    if parameters and traits.needs_text_defaults and (listed := _properties(parameters)):
        parameters = parameters | {"properties": {key: _with_text_default(each) for key, each in listed.items()}}
    given = {"description": description, "parameters": parameters}
    function |= {name: value for name, value in given.items() if value is not None}
    return {"type": "function", "function": function}


def _unseen_part(parameters: Json, traits: ToolTraits) -> Json | None:
    """The schema without the properties that the template shows whole. None if it shows everything."""
    if not (traits.skipped_keywords or traits.skipped_names):
        return None
    listed = _properties(parameters)
    unseen = {key: each for key, each in listed.items() if key in traits.skipped_names or _hides_fields(each, traits)}
    rest = {keyword: value for keyword, value in parameters.items() if keyword not in ("properties", "required")}
    if unseen:
        return rest | {"properties": unseen}
    return rest if _hides_fields(rest, traits) else None


def _hides_fields(schema: Any, traits: ToolTraits) -> bool:
    if isinstance(schema, list):
        return any(_hides_fields(each, traits) for each in schema)
    if not isinstance(schema, dict):
        return False
    skipped = {keyword: schema[keyword] for keyword in traits.skipped_keywords & schema.keys()}
    if traits.skipped_names & _properties(schema).keys() or re.search(r'"(\$ref|properties|enum)":', to_json(skipped)):
        return True
    return _hides_fields([*schema.values()], traits)


def _with_text_default(schema: Any) -> Any:
    """Harmony's template writes other defaults as JSON itself."""
    has_choices = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if has_choices and not isinstance(schema.get("default", ""), str):
        return schema | {"default": to_json(schema["default"])}
    return schema


def _properties(schema: Json) -> Json:
    return listed if isinstance(listed := schema.get("properties"), dict) else {}
