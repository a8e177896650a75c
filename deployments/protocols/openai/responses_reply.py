"""A chat's output as the items and events of /v1/responses."""

import uuid
from dataclasses import dataclass, field

from deployments.frontend.delta import Delta, ToolCallDelta
from deployments.frontend.request import Json
from deployments.protocols.adapter import Reply
from deployments.protocols.openai.responses_tools import CustomInput, ShownTool

# For each type of item: the start of its id, and the name of its events.
ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
EVENTS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


@dataclass
class _Item:
    type: str
    call: Json  # for a call, its id, name and any namespace
    text: str = ""
    status: str = "in_progress"

    def __post_init__(self) -> None:
        self.id = f"{ID_PREFIXES[self.type]}_{uuid.uuid4().hex}"
        self.custom_input = CustomInput() if self.type == "custom_tool_call" else None

    def part(self) -> Json:
        annotations: Json = {"annotations": []} if self.type == "message" else {}
        return {"type": EVENTS[self.type], "text": self.text, **annotations}

    def json(self) -> Json:
        item: Json = {"id": self.id, "type": self.type, "status": self.status}
        if self.call:
            return item | self.call | {"input" if self.custom_input else "arguments": self.text}
        item["content"] = [] if self.status == "in_progress" else [self.part()]
        return {**item, "role": "assistant"} if self.type == "message" else {**item, "summary": []}


@dataclass
class ResponsesReply(Reply):
    has_named_events = True

    repeated_fields: Json  # fields of the request that the response repeats
    tools: dict[str, ShownTool]  # by the names that the model calls
    _items: list[_Item] = field(default_factory=list)
    _status: str = "in_progress"
    _sequence_number: int = 0

    def whole(self, choices: list[Delta]) -> Json:
        self.events_for(choices[0])
        return self._response()

    def opening(self) -> list[Json]:
        return [self._event(name, response=self._response()) for name in ("created", "in_progress")]

    def events_for(self, delta: Delta) -> list[Json]:
        events = []
        for kind, text in (("reasoning", delta.reasoning), ("message", delta.text)):
            if text:
                events += [] if self._items and self._items[-1].type == kind else self._open(kind, {})
                events.append(self._delta(text))
        for call in delta.calls:
            events += self._open_call(call) if call.id else []
            custom_input = self._items[-1].custom_input
            text = custom_input.add(call.arguments) if custom_input else call.arguments
            events += [self._delta(text)] if text else []
        if delta.finish_reason:
            self._status = "incomplete" if delta.finish_reason == "length" else "completed"
            events += [] if self._items else self._open("message", {})
            events += self._close(self._status)
        return events

    def closing(self) -> list[Json]:
        return [self._event(self._status, response=self._response())]

    def failure(self, error: Json) -> list[Json]:
        self._status = "failed"
        cause = {"code": "server_error", "message": error["error"]["message"]}
        return [self._event("failed", response=self._response() | {"error": cause})]

    def _open_call(self, call: ToolCallDelta) -> list[Json]:
        tool = self.tools[str(call.name)]
        fields = {"call_id": call.id, "name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        return self._open("custom_tool_call" if tool.is_custom else "function_call", fields)

    def _open(self, kind: str, call: Json) -> list[Json]:
        events = self._close("completed") if self._items else []
        self._items.append(item := _Item(kind, call))
        events.append(self._event("output_item.added", output_index=len(self._items) - 1, item=item.json()))
        return events if call else [*events, self._item_event("content_part.added", part=item.part())]

    def _delta(self, text: str) -> Json:
        self._items[-1].text += text
        return self._item_event(f"{EVENTS[self._items[-1].type]}.delta", delta=text)

    def _close(self, status: str) -> list[Json]:
        item = self._items[-1]
        item.status = status
        done = f"{EVENTS[item.type]}.done"
        if item.custom_input:
            events = [self._item_event(done, input=item.text)]
        elif item.call:
            events = [self._item_event(done, name=item.call["name"], arguments=item.text)]
        else:
            events = [self._item_event(done, text=item.text), self._item_event("content_part.done", part=item.part())]
        return [*events, self._event("output_item.done", output_index=len(self._items) - 1, item=item.json())]

    def _item_event(self, name: str, /, **fields: object) -> Json:
        item = self._items[-1]
        fields |= {} if item.call else {"content_index": 0}
        fields |= {"logprobs": []} if name.startswith("output_text") else {}
        return self._event(name, item_id=item.id, output_index=len(self._items) - 1, **fields)

    def _event(self, name: str, /, **fields: object) -> Json:
        self._sequence_number += 1
        return {"type": f"response.{name}", "sequence_number": self._sequence_number - 1, **fields}

    def _response(self) -> Json:
        (config,) = self.stream.configs
        counts = self.stream.usage
        usage = {
            "input_tokens": counts["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": counts["cached_tokens"], "cache_write_tokens": 0},
            "output_tokens": counts["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": counts["reasoning_tokens"]},
            "total_tokens": counts["prompt_tokens"] + counts["completion_tokens"],
        }
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.frontend.name,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": [item.json() for item in self._items],
            "usage": None if self._status == "in_progress" else usage,
            "temperature": config.temperature,
            "top_p": config.top_p,
            "store": False,
            **self.repeated_fields,
        }
