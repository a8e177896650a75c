"""A chat's output as Anthropic's message, whole and as events."""

from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
import pydantic_core

from deployments.frontend.delta import Delta
from deployments.frontend.request import Json
from deployments.protocols.adapter import Reply


@dataclass
class MessageReply(Reply):
    has_named_events = True

    max_tokens: int | None
    stop_sequences: list[str]
    _blocks: list[str] = field(default_factory=list)  # the types of those that have been opened
    _stop: Json = field(default_factory=lambda: {"stop_reason": None, "stop_sequence": None})

    def whole(self, choices: list[Delta]) -> Json:
        (answer,) = choices
        self._stop = self._stop_of(answer)
        content = [self._thinking(answer.reasoning, self.id)] if answer.reasoning else []
        if answer.text or not (content or answer.calls):
            content.append({"type": "text", "text": answer.text})
        for call in answer.calls:
            is_whole = answer.finish_reason == "tool_calls" or call is not answer.calls[-1]
            arguments = msgspec.Raw(call.arguments) if is_whole else _finished_part(call.arguments)
            content.append({"type": "tool_use", "id": call.id, "name": call.name, "input": arguments})
        return self._message(content)

    def opening(self) -> list[Json]:
        return [{"type": "message_start", "message": self._message([])}]

    def events_for(self, delta: Delta) -> list[Json]:
        events = []
        if delta.reasoning:
            events += [] if self._blocks[-1:] == ["thinking"] else self._open(self._thinking("", ""))
            events.append(self._delta("thinking_delta", thinking=delta.reasoning))
        if delta.text or (delta.finish_reason and not (self._blocks or delta.calls)):
            events += [] if self._blocks[-1:] == ["text"] else self._open({"type": "text", "text": ""})
            events.append(self._delta("text_delta", text=delta.text))
        for call in delta.calls:
            events += self._open({"type": "tool_use", "id": call.id, "name": call.name, "input": {}}) if call.id else []
            events += [self._delta("input_json_delta", partial_json=call.arguments)] if call.arguments else []
        if delta.finish_reason:
            self._stop = self._stop_of(delta)
            events += self._close()
        return events

    def closing(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._stop, "usage": self._usage()}, {"type": "message_stop"}]

    def _open(self, block: Json) -> list[Json]:
        events = self._close() if self._blocks else []
        self._blocks.append(block["type"])
        return [*events, {"type": "content_block_start", "index": len(self._blocks) - 1, "content_block": block}]

    def _delta(self, kind: str, **fields: str) -> Json:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": {"type": kind, **fields}}

    def _close(self) -> list[Json]:
        events = [self._delta("signature_delta", signature=self.id)] if self._blocks[-1] == "thinking" else []
        return [*events, {"type": "content_block_stop", "index": len(self._blocks) - 1}]

    @staticmethod
    def _thinking(text: str, signature: str) -> Json:
        """Nothing checks the signature, but some clients send back only thoughts that have one."""
        return {"type": "thinking", "thinking": text, "signature": signature}

    def _stop_of(self, last: Delta) -> Json:
        if last.finish_reason == "tool_calls":
            reason = "tool_use"
        elif last.stop_reason in self.stop_sequences:  # and not one of the model's own
            reason = "stop_sequence"
        elif last.finish_reason == "stop":
            reason = "end_turn"
        elif last.stop_reason is None and self.stream.usage["completion_tokens"] != self.max_tokens:
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": last.stop_reason if reason == "stop_sequence" else None}

    def _message(self, content: list[Json]) -> Json:
        header = {"id": self.id, "type": "message", "role": "assistant", "model": self.frontend.name}
        return {**header, "content": content, **self._stop, "usage": self._usage()}

    def _usage(self) -> Json:
        """Unlike OpenAI's, the count of input tokens leaves out those that were cached."""
        counts = self.stream.usage
        return {
            "input_tokens": counts["prompt_tokens"] - counts["cached_tokens"],
            "cache_read_input_tokens": counts["cached_tokens"],
            "cache_creation_input_tokens": 0,
            "output_tokens": counts["completion_tokens"],
            "output_tokens_details": {"thinking_tokens": counts["reasoning_tokens"]},
        }


def _finished_part(arguments: str) -> Json:
    """Of a call that was cut short. Anthropic's client makes the same of it from a stream."""
    with suppress(ValueError):
        return pydantic_core.from_json(arguments, allow_partial=True)
    return {}
