"""Rewrites a chat's tools, calls, results and thoughts so that the model sees them as it was trained to."""

from itertools import groupby

from deployments.frontend.conventions.arguments import JsonArguments, to_json
from deployments.frontend.conventions.calls import GENERIC, CallConvention
from deployments.frontend.conventions.ids import id_in_prompt
from deployments.frontend.conventions.thinking import ThinkingConvention
from deployments.frontend.request import Json
from deployments.frontend.template_traits import ToolTraits

TOOL_LIST = "You can call these tools:\n<tools>{tools}</tools>\n\n"
HOW_TO_CALL = """To call one or more of them, answer in this form and no other:
{example}
Once you have the results, or if no tool is needed, answer in plain words."""


def with_tools_described(messages: list[Json], tools: list[Json], traits: ToolTraits) -> list[Json]:
    if traits.shows_tools or not tools:
        return messages
    has_system = messages[0]["role"] == "system"
    system = messages[0] if has_system else {"role": "system", "content": ""}
    instructions = HOW_TO_CALL.format(example=traits.convention.write([("tool name", {"argument name": "value"})]))
    if traits.takes_tools_in_system_message:
        system = system | {"tools": to_json([tool["function"] for tool in tools])}
        instructions = f"You have some tools. {instructions}"
    else:
        instructions = TOOL_LIST.format(tools=to_json(tools)) + instructions
    return [system | {"content": "\n\n".join(filter(None, [system["content"], instructions]))}, *messages[has_system:]]


def with_calls_shown(messages: list[Json], traits: ToolTraits) -> list[Json]:
    convention = traits.convention
    messages = _with_ids(messages, convention)
    if traits.shows_results and not traits.shows_lone_results:
        messages = _lone_results_as_text(messages)
    if not traits.writes_calls:
        messages = [_calls_as_text(message, convention) for message in messages]
    elif convention.separator is None:
        messages = _each_call_before_its_result(messages)
    elif not traits.writes_several_calls:
        messages = [each for message in messages for each in _one_call_each(message)]
    if not traits.shows_results:
        return _results_as_text(messages, padding="" if convention is GENERIC else "\n")
    return [each | {"role": convention.result_role} if each["role"] == "tool" else each for each in messages]


def with_thought_shown(message: Json, thinking: ThinkingConvention) -> Json:
    if not (thought := message.get("reasoning_content")):
        return message
    if thinking.history_key is None:
        rest = {key: value for key, value in message.items() if key != "reasoning_content"}
        return rest | {"content": f"{thinking.openings[0]}{thought}{thinking.closing}{message['content']}"}
    if thinking.has_channels and message["content"] and "tool_calls" in message:  # the template has room for one
        return message | {"content": "", thinking.history_key: f"{thought}\n{message['content']}"}
    return message | {thinking.history_key: thought}


def _with_ids(messages: list[Json], convention: CallConvention) -> list[Json]:
    """Gives each call an id in the convention's form, and each result that of its call."""
    rewritten = []
    unanswered: list[tuple[str, str]] = []  # each id as given and as shown
    number = 0
    for message in messages:
        if "tool_calls" in message:
            calls, unanswered = [], []
            for call in message["tool_calls"]:
                unanswered.append((call["id"], id_in_prompt(convention, call["id"], call["function"]["name"], number)))
                calls.append(_whole_call(call, convention) | {"id": unanswered[-1][1]})
                number += 1
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and convention.ids != "any":
            given = message.get("tool_call_id", "")
            place = next((place for place, pair in enumerate(unanswered) if pair[0] == given), 0)
            shown = unanswered.pop(place)[1] if unanswered else id_in_prompt(convention, given, "unknown", number)
            message = message | {"tool_call_id": shown}
        rewritten.append(message)
    return rewritten


def _whole_call(call: Json, convention: CallConvention) -> Json:
    """A call that was cut short has text for its arguments, which only JSON's conventions can show."""
    if isinstance(call["function"]["arguments"], dict) or isinstance(convention.arguments, JsonArguments):
        return call
    return call | {"function": call["function"] | {"arguments": {}}}


def _calls_as_text(message: Json, convention: CallConvention) -> Json:
    if "tool_calls" not in message:
        return message
    calls = convention.write(
        [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
    )
    content = ("" if convention is GENERIC else "\n").join(filter(None, [message["content"], calls]))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}


def _one_call_each(message: Json) -> list[Json]:
    if "tool_calls" not in message:
        return [message]
    first, *later = message["tool_calls"]
    return [
        message | {"tool_calls": [first]},
        *({"role": "assistant", "content": "", "tool_calls": [c]} for c in later),
    ]


def _each_call_before_its_result(messages: list[Json]) -> list[Json]:
    """Harmony's template takes a result to be that of the latest call."""
    ordered: list[Json] = []
    waiting: list[Json] = []  # calls whose results have not come yet
    for message in messages:
        if message["role"] != "tool":
            ordered += waiting
            waiting = _one_call_each(message)
            continue
        ids = [each.get("tool_calls", [{}])[0].get("id") for each in waiting]
        place = ids.index(given) if (given := message.get("tool_call_id")) in ids else 0
        ordered += [*waiting[place : place + 1], message]
        del waiting[place : place + 1]
    return ordered + waiting


def _lone_results_as_text(messages: list[Json]) -> list[Json]:
    """A client that trims a history may cut off a call and keep its result."""
    rewritten: list[Json] = []
    for is_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        follows_calls, part = bool(rewritten) and "tool_calls" in rewritten[-1], [*run]
        rewritten += _results_as_text(part, padding="\n") if is_results and not follows_calls else part
    return rewritten


def _results_as_text(messages: list[Json], padding: str) -> list[Json]:
    rewritten: list[Json] = []
    for is_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_results:
            results = (f"<tool_response>{padding}{message['content']}{padding}</tool_response>" for message in run)
            rewritten.append({"role": "user", "content": "\n".join(results)})
        else:
            rewritten += run
    return rewritten
