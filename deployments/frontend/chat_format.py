"""Renders a chat as a prompt, and says what the model may write after it."""

import logging
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import Literal

from deployments.frontend.chat_template import IMAGE_MARK, ChatTemplate
from deployments.frontend.conventions import thinking
from deployments.frontend.conventions.calls import GENERIC
from deployments.frontend.mlc_template import MlcTemplate
from deployments.frontend.output_format import OutputFormat
from deployments.frontend.remarks import with_remarks, without_remarks
from deployments.frontend.request import Chat, ChatMessage, Json
from deployments.frontend.roles import arrangements, with_one_opening_system
from deployments.frontend.template_tools import template_tool
from deployments.frontend.template_traits import ToolTraits, find_tool_traits
from deployments.frontend.tool_history import with_calls_shown, with_thought_shown, with_tools_described
from engine_worker.checkpoints.mlc_config import MLC_CONFIG
from engine_worker.errors import RequestError, loading
from engine_worker.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_PART_BREAK = IMAGE_MARK.replace("<", "</")
_PROBE = str(secrets.randbits(128))  # digits, which no filter of a template changes
_CUT = str(secrets.randbits(128))  # marks the end of a message that the model continues


class ChatFormat:
    def __init__(
        self,
        folder: Path,
        replacement: str | None,
        image_placeholder: str | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        with loading("tokenizer"):
            is_mlc = replacement is None and (folder / MLC_CONFIG).exists()
            self.template = MlcTemplate(folder) if is_mlc else ChatTemplate(folder, replacement, image_placeholder)
        shows_image_parts = image_placeholder is not None and self._shows(IMAGE_MARK, _as_parts(f"{IMAGE_MARK}?"))
        self._takes_parts = shows_image_parts or (
            not self._shows(_PROBE, _PROBE) and self._shows(_PROBE, _as_parts(_PROBE))
        )
        source = self.template.source
        self._thinking = next(each for each in thinking.CONVENTIONS if each.signature in source)
        added_tokens = tokenizer.added_tokens if tokenizer else None
        # MLC-LLM's templates never mention thoughts, so its folders go by their tokenizer.
        self._thinks = self._thinking.closing in (added_tokens or ()) if is_mlc else self._thinking.is_expected(source)
        self._traits = ToolTraits() if is_mlc else find_tool_traits(self._render, source, added_tokens)
        markup = "\n".join(_strings((astuple(self._thinking), astuple(self._traits.convention))))
        silent = tokenizer.silent_tokens_by_text if tokenizer else {}
        self._special_tokens = {text: token for text, token in silent.items() if text in markup}

    def log_conventions(self) -> None:
        thoughts = self._thinking.name if self._thinks else f"{self._thinking.name}, if asked for"
        logger.info("Tool calls: %s. Thoughts: %s.", self._traits.convention.name, thoughts)

    def render(self, chat: Chat) -> str:
        """The prompt's text, with `IMAGE_MARK` in place of each image."""
        traits = self._traits
        tools = [] if chat.tool_choice == "none" else [template_tool(tool, traits) for tool in chat.tools]
        messages = [with_thought_shown(self._template_message(message), self._thinking) for message in chat.messages]
        if chat.continue_final_message:
            messages[-1]["content"] += _CUT
        messages = with_tools_described(with_calls_shown(with_one_opening_system(messages), traits), tools, traits)
        if traits.convention is GENERIC and not isinstance(self.template, MlcTemplate):
            tools = []  # or the template might ask for a form of its own
        variables: Json = {"add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message}
        if chat.reasoning_effort is not None:
            is_on = chat.reasoning_effort != "none"
            variables |= {"reasoning_effort": chat.reasoning_effort, "enable_thinking": is_on, "thinking": is_on}
        messages, remarks = without_remarks(messages, traits)
        prompt = self._render_whole(messages, tools, variables | chat.template_variables)
        prompt = with_remarks(prompt, remarks, traits).replace(_PART_BREAK, "\n") if remarks else prompt
        if not chat.continue_final_message:
            return prompt
        if prompt.count(_CUT) != 1:
            raise RequestError(
                "The model's chat template does not show the last message once.", "continue_final_message"
            )
        return prompt.partition(_CUT)[0]

    def output_format(self, chat: Chat, schema: Json | None, prompt: str) -> OutputFormat:
        ending = prompt[-100:].rstrip()
        # Where a grammar bars what it wanted to say, a model that does not think would often stray into a thought.
        may_think = self._thinks or chat.reasoning_effort is not None
        thought: Literal["unwanted", "may begin", "has begun"] = "may begin" if may_think else "unwanted"
        if chat.continue_final_message:
            thought = "has begun" if self._has_open_thought(chat.messages[-1]) else "unwanted"
        elif ending.endswith(self._thinking.openings):
            thought = "has begun"
        elif chat.reasoning_effort == "none" or (
            ending.endswith(self._thinking.closing) and not self._thinking.has_channels
        ):
            thought = "unwanted"
        return OutputFormat(
            schema=schema,
            tools=tuple(chat.callable_tools),
            must_call=chat.tool_choice == "required",
            several_calls=chat.parallel_tool_calls and chat.required_tool is None,
            calls=self._traits.convention,
            thinking=self._thinking,
            thought=thought,
            special_tokens=self._special_tokens,
            has_answer_begun=chat.continue_final_message and thought == "unwanted",
        )

    def _has_open_thought(self, message: ChatMessage) -> bool:
        text = "".join(part for part in message.content if isinstance(part, str))
        return text.lstrip().startswith(self._thinking.openings) and self._thinking.closing not in text

    def _template_message(self, message: ChatMessage) -> Json:
        """The content is joined into one string, which `_render` splits again if the template wants a list of parts."""
        texts = (part if isinstance(part, str) else IMAGE_MARK for part in message.content)
        content = (_PART_BREAK if self._takes_parts else "\n").join(filter(None, texts))
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
        optional = {"name": message.name, "tool_call_id": message.tool_call_id, "tool_calls": calls}
        # Templates test for the presence of a key, so what is unset is left out.
        given = {name: value for name, value in (optional | {"reasoning_content": message.reasoning}).items() if value}
        return {"role": "system" if message.role == "developer" else message.role, "content": content} | given

    def _render_whole(self, messages: list[Json], tools: list[Json], variables: Json) -> str:
        """Takes the first arrangement that the template accepts, and for which it shows tools and system messages."""
        tried, refusals = [], []
        for arranged in arrangements(messages):
            if arranged not in tried:
                tried.append(arranged)
                try:
                    if self._keeps_everything(arranged, tools, variables):
                        return self._render(arranged, tools, variables)
                except RequestError as refusal:
                    refusals.append(refusal)
        # The last arrangement has no system message to lose.
        raise refusals[0] if refusals else RequestError("The model's chat template leaves out the tools.", "tools")

    def _keeps_everything(self, messages: list[Json], tools: list[Json], variables: Json) -> bool:
        """Looks for stand-ins, since a template may edit the real text, and other messages may repeat it."""
        probes = {
            n: f"{_PROBE}{n:05}" for n, each in enumerate(messages) if each["role"] == "system" and each["content"]
        }
        probed = [each | {"content": probes[n]} if n in probes else each for n, each in enumerate(messages)]
        if tools and self._traits.shows_tools:  # Mistral's templates show them only before a user's message
            probes[-1] = f"{_PROBE}{len(messages):05}"
            tools = [tools[0] | {"function": tools[0]["function"] | {"name": probes[-1]}}]
        if not probes:
            return True
        return set(re.findall(rf"{_PROBE}\d{{5}}", self._render(probed, tools, variables))) >= set(probes.values())

    def _render(self, messages: list[Json], tools: list[Json], variables: Json | None = None) -> str:
        if self._takes_parts:
            messages = [message | {"content": _as_parts(message["content"])} for message in messages]
        return self.template.render(messages, tools, variables or {})

    def _shows(self, text: str, content: str | list[Json]) -> bool:
        with suppress(RequestError):
            return text in self.template.render(
                [{"role": "user", "content": content}], [], {"add_generation_prompt": True}
            )
        return False


def _as_parts(text: str) -> list[Json]:
    parts = [part for part in re.split(f"({IMAGE_MARK})|{_PART_BREAK}", text) if part] or [""]
    return [{"type": "image"} if part == IMAGE_MARK else {"type": "text", "text": part} for part in parts]


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for part in value:
            yield from _strings(part)
