"""Renders messages with a model's own Jinja template, as Transformers does."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import BaseModel

from engine_worker.checkpoints.json_files import read_settings
from engine_worker.errors import RequestError, loading


class _AddedToken(BaseModel):
    content: str


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _TokenizerSettings(BaseModel):
    chat_template: str | list[_NamedTemplate] | None = None
    bos_token: str | _AddedToken | None = None
    eos_token: str | _AddedToken | None = None
    unk_token: str | _AddedToken | None = None
    pad_token: str | _AddedToken | None = None


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        with loading("tokenizer"):
            settings: dict[str, Any] = {}
            for path in (folder / "special_tokens_map.json", folder / "tokenizer_config.json"):
                if path.exists():
                    settings |= {name: value for name, value in read_settings(path, _TokenizerSettings) if value}
            source = settings.pop("chat_template", None)
            if (folder / "chat_template.jinja").exists():
                source = (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
            elif isinstance(source, list):
                source = next((each.template for each in source if each.name == "default"), None)
            self._tokens = {name: getattr(token, "content", token) for name, token in settings.items()}
            self._template = _compile(source) if source else None

    def render(self, messages: list[dict[str, str]]) -> str:
        if self._template is None:
            raise RequestError("This model has no chat template. Use /v1/completions.", "messages")
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, tools=None, **self._tokens)
        except (jinja2.TemplateError, TypeError) as error:
            raise RequestError(f"The model's chat template refused these messages: {error}", "messages") from None


def _compile(source: str) -> jinja2.Template:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # Jinja's own tojson escapes for HTML.
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno} of the chat template: {error.message}") from error
