"""Puts request bodies in the OpenAPI document. FastAPI does not know them, because it does not parse them."""

from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from deployments.protocols.body import Body

REFERENCE = "#/components/schemas/{model}"


def takes(*kinds: type[Body]) -> dict[str, Any]:
    first, *others = references = [{"$ref": REFERENCE.format(model=kind.__name__)} for kind in kinds]
    schema = {"anyOf": references} if others else first
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def streams(whole: Any = dict) -> dict[int | str, dict[str, Any]]:
    return {200: {"model": whole, "content": {"text/event-stream": {}}}}


def add_schemas(app: FastAPI, kinds: list[type[Body]]) -> None:
    default_document = app.openapi

    def document() -> dict[str, Any]:
        if app.openapi_schema is None:
            _, schemas = models_json_schema([(kind, "validation") for kind in kinds], ref_template=REFERENCE)
            default_document()["components"]["schemas"] |= schemas["$defs"]
        return default_document()

    app.openapi = document  # type: ignore[method-assign]
