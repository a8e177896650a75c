"""The ids of tool calls. Some templates refuse an id of another form, or show it to a model that expects its own."""

import hashlib
import re
import uuid

from deployments.frontend.conventions.calls import CallConvention


def new_id(convention: CallConvention) -> str:
    digits = uuid.uuid4().hex
    return digits[:9] if convention.ids == "nine characters" else f"call_{digits[:24]}"


def id_in_prompt(convention: CallConvention, given: str, name: str, number: int) -> str:
    """The id to show for a chat's call of this number. It is the same in every turn, to keep the prefix cached."""
    if convention.ids == "name and number":
        return f"functions.{name}:{number}"
    if convention.ids == "nine characters" and not re.fullmatch("[A-Za-z0-9]{9}", given):
        return hashlib.sha256(f"{number} {given}".encode()).hexdigest()[:9]
    return given
