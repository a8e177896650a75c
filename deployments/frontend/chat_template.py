"""Renders messages with a model's own Jinja template, as Transformers does."""

import io
import json
import secrets
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import BaseModel

from deployments.frontend.request import Json
from deployments.frontend.workers import check_job
from engine_worker.checkpoints.json_files import read_settings, validate_settings
from engine_worker.errors import RequestError
from engine_worker.text.tokenizer_settings import read_tokenizer_settings

# Replaces the image placeholder in a template's source. It is random, so a user's text cannot contain it.
IMAGE_MARK = f"<{secrets.token_hex(16)}>"
MAX_INDENTED_GROWTH = 16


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
    prefix_tokens: tuple[int, ...] = ()

    def __init__(self, folder: Path, replacement: str | None = None, image_placeholder: str | None = None) -> None:
        given = validate_settings(read_tokenizer_settings(folder), _TokenizerSettings, folder / "tokenizer_config.json")
        settings: dict[str, Any] = {name: value for name, value in given if value}
        source = settings.pop("chat_template", None)
        if replacement is not None:
            source = replacement
        else:
            source = _template_files(folder) or source
            # This one is a multimodal processor's, but a text model may have kept no other.
            if (image_placeholder or not source) and (folder / "chat_template.json").exists():
                source = read_settings(folder / "chat_template.json", _TokenizerSettings).chat_template
        named = {each.name: each.template for each in source} if isinstance(source, list) else {"default": source}
        used = {name: text for name in ("default", "tool_use") if (text := named.get(name))}
        self._tokens = {name: getattr(token, "content", token) for name, token in settings.items()}
        self.eos_text: str = self._tokens.get("eos_token", "")
        self.bos_text: str = self._tokens.get("bos_token", "")
        if image_placeholder:
            used = {name: text.replace(image_placeholder, IMAGE_MARK) for name, text in used.items()}
            self._tokens["image_token"] = IMAGE_MARK
        self._templates = {name: compile_template(text) for name, text in used.items()}
        self.source = "\n".join(used.values())

    def render(self, messages: list[Json], tools: list[Json], variables: Json) -> str:
        template = (self._templates.get("tool_use") if tools else None) or self._templates.get("default")
        if template is None:
            advice = "Use /v1/completions, or start the server with a chat_template."
            raise RequestError(f"This model has no chat template. {advice}", "messages")
        try:
            return template.render(self._tokens | variables | {"messages": messages, "tools": tools or None})
        except Exception as error:  # a template is a program, and can fail in any way
            check_job()
            cause = str(error).replace(IMAGE_MARK, "")
            raise RequestError(f"The model's chat template refused these messages: {cause}", "messages") from None


def _template_files(folder: Path) -> list[_NamedTemplate]:
    paths = [("default", folder / "chat_template.jinja")]
    paths += [(path.stem, path) for path in folder.glob("additional_chat_templates/*.jinja")]
    found = [(name, path) for name, path in paths if path.exists()]
    return [_NamedTemplate(name=name, template=path.read_text(encoding="utf-8-sig")) for name, path in found]


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. It does not affect the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Some templates take time in the square of the messages, so they are stopped when the job is."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        check_job()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        check_job()
        return super().getitem(obj, argument)


def _to_json(value: Any, indent: int | str | None = None, ensure_ascii: bool = False, **options: Any) -> str:
    text = json.dumps(value, ensure_ascii=ensure_ascii, **options)
    if indent is None:
        return text
    # Indenting a deep value can make it hundreds of times as long.
    indented, most = io.StringIO(), MAX_INDENTED_GROWTH * len(text) + 2**16
    for part in json.JSONEncoder(indent=indent, ensure_ascii=ensure_ascii, **options).iterencode(value):
        check_job()
        indented.write(part)
        if indented.tell() > most:
            raise ValueError(f"JSON is nested so deeply that indenting makes it {MAX_INDENTED_GROWTH} times as long")
    return indented.getvalue()


def compile_template(source: str) -> jinja2.Template:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag])
    environment.filters["tojson"] = _to_json  # Jinja's own escapes for HTML
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno} of the chat template: {error.message}") from error
