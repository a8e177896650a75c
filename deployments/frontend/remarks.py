"""Keeps the text that came with a message's calls before them, where the model wrote it.

Mistral Nemo's template drops it. Gemma 4's puts it after the results and ends the turn, so the model cannot go on.
"""

import re
import secrets

from deployments.frontend.conventions.patterns import example
from deployments.frontend.request import Json
from deployments.frontend.template_traits import ToolTraits

_MARK = secrets.token_hex(16)


def without_remarks(messages: list[Json], traits: ToolTraits) -> tuple[list[Json], dict[str, str]]:
    """Takes the texts out, and leaves a mark in the name of each one's first call. Returns them by their marks."""
    rewritten, remarks = [], {}
    for number, message in enumerate(messages):
        if not (traits.misplaces_remarks and "tool_calls" in message and message["content"]):
            rewritten.append(message)
        elif traits.convention.follows_text:
            remarks[mark := f"{_MARK}{number}_"] = message["content"]
            first, *later = message["tool_calls"]
            first = first | {"function": first["function"] | {"name": mark + first["function"]["name"]}}
            rewritten.append(message | {"content": "", "tool_calls": [first, *later]})
        else:
            rewritten += [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
    return rewritten, remarks


def with_remarks(prompt: str, remarks: dict[str, str], traits: ToolTraits) -> str:
    """Puts each text before the opening of its calls. A template may repeat a marked name in the result."""
    waiting, parts = dict(remarks), re.split(rf"({_MARK}\d+_)", prompt)
    for place in range(1, len(parts), 2):
        before, opening, head = parts[place - 1].rpartition(example(traits.convention.openings[0]))
        parts[place - 1 : place + 1] = before + waiting.pop(parts[place], "") + opening + head, ""
    return "".join(parts)
