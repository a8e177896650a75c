"""Renders messages with the conversation template of an MLC-LLM model folder."""

import json
from pathlib import Path

from pydantic import BaseModel, Field

from deployments.frontend.request import Json
from engine_worker.checkpoints.json_files import read_settings
from engine_worker.checkpoints.mlc_config import MLC_CONFIG
from engine_worker.errors import RequestError


class _Roles(BaseModel):
    user: str
    assistant: str


class _Conversation(BaseModel):
    roles: _Roles
    seps: list[str] = Field(min_length=1, max_length=2)
    system_template: str = "{system_message}"
    system_message: str = ""
    system_prefix_token_ids: tuple[int, ...] = ()
    add_role_after_system_message: bool = True
    role_templates: dict[str, str] = {}
    role_content_sep: str = ""
    role_empty_sep: str = ""
    strip_reasoning_in_history: bool = False


class _File(BaseModel):
    conv_template: _Conversation


class MlcTemplate:
    """Never sees the role `tool`, because `ChatFormat` rewrites tool results as user messages."""

    eos_text = bos_text = ""  # the template has its own stops and prefix tokens

    def __init__(self, folder: Path) -> None:
        self._form = read_settings(folder / MLC_CONFIG, _File).conv_template
        self.prefix_tokens = self._form.system_prefix_token_ids
        self.source = self._form.model_dump_json()
        self._knows_thinking = self._form.strip_reasoning_in_history or "<think>" in self._form.role_empty_sep

    def render(self, messages: list[Json], tools: list[Json], variables: Json) -> str:
        form = self._form
        has_system = messages[0]["role"] == "system"
        turns = messages[has_system:]
        if any(turn["role"] == "system" for turn in turns):
            raise RequestError("This model takes one system message, which must come first.", "messages")
        last_user = max((number for number, turn in enumerate(turns) if turn["role"] == "user"), default=0)

        # Each section is (template, placeholder, content). Filling them separately leaves users' own text as it is.
        system = messages[0]["content"] if has_system else form.system_message
        sections = [(form.system_template, "{system_message}", system)]
        opens_with_role = form.add_role_after_system_message or not form.system_template.replace(*sections[0][1:])
        for number, turn in enumerate(turns):
            role, content = turn["role"], turn["content"]
            placeholder = f"{{{role}_message}}"
            if role == "assistant" and form.strip_reasoning_in_history and number < last_user and "</think>" in content:
                content = content.rpartition("</think>")[2].lstrip("\n")
            opening = getattr(form.roles, role) + form.role_content_sep if number or opens_with_role else ""
            separator = form.seps[-1 if role == "assistant" else 0]
            sections.append((opening + form.role_templates.get(role, placeholder) + separator, placeholder, content))

        texts = []
        functions = json.dumps(tools, ensure_ascii=False) if tools else ""
        for template, placeholder, content in reversed(sections):
            *earlier, last = (part.replace(placeholder, content) for part in template.split("{function_string}"))
            texts.append("".join(earlier) + functions + last if earlier else last)
            functions = "" if earlier else functions  # only the last {function_string} gets the tools
        ending = form.roles.assistant + form.role_empty_sep if variables["add_generation_prompt"] else ""
        if ending and self._knows_thinking and variables.get("enable_thinking") is False and "<think>" not in ending:
            ending += "<think>\n\n</think>\n\n"
        return "".join(reversed(texts)) + ending
