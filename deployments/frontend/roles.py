"""Rearranges a chat for a template that refuses its order of roles, or drops its system messages."""

from collections.abc import Iterator
from itertools import groupby, takewhile

from deployments.frontend.request import Json


def with_one_opening_system(messages: list[Json]) -> list[Json]:
    """Many templates show only the first system message."""
    count = sum(1 for _ in takewhile(lambda message: message["role"] == "system", messages))
    return _join_neighbours(messages[:count]) + messages[count:]


def arrangements(messages: list[Json]) -> Iterator[list[Json]]:
    """The chat as it is, and then ever further from that. All have the whole text, in its order."""
    yield messages
    yield (messages := [_not_empty(message) for message in messages])
    yield _join_neighbours(messages)
    for kept in (1, 0):  # whether an opening system message keeps its role
        turns = [each | {"role": "user"} if each["role"] == "system" else each for each in messages[kept:]]
        yield (joined := _join_neighbours(messages[:kept] + turns))
        yield _alternating(joined)


def _join_neighbours(messages: list[Json]) -> list[Json]:
    """Merges consecutive messages of the same role, except tool calls and results."""
    joined: list[Json] = []
    for role, run in groupby(messages, _turn):
        first, *later = run
        text = "\n\n".join(message["content"] for message in (first, *later))
        joined += [first | {"content": text}] if role else [first, *later]
    return joined


def _not_empty(message: Json) -> Json:
    """Mistral's templates refuse an empty turn, though a model may well have answered with nothing."""
    return message | {"content": " "} if _turn(message) == "assistant" and not message["content"] else message


def _alternating(messages: list[Json]) -> list[Json]:
    """Adds a blank turn wherever one is missing."""
    filled = []
    expected, other = "user", "assistant"
    for message in messages:
        if _turn(message) == other or ("tool_calls" in message and expected == "user"):
            filled.append({"role": expected, "content": " "})
            expected, other = other, expected
        if _turn(message) == expected:
            expected, other = other, expected
        filled.append(message)
    return filled


def _turn(message: Json) -> str | None:
    """The role, unless the message is a call or a result, which templates do not count as turns."""
    return (
        message["role"] if message["role"] in ("system", "user", "assistant") and "tool_calls" not in message else None
    )
