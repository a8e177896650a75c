"""The JSON of chat and completion replies, whole and streamed."""

from abc import abstractmethod
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import ClassVar

from deployments.frontend.delta import Delta, ScoredToken, ToolCallDelta, token_text
from deployments.frontend.output_processor import OutputProcessor
from deployments.frontend.request import Json
from deployments.frontend.workers import check_job
from deployments.protocols.adapter import Reply
from deployments.protocols.openai.prompt_fields import prompt_fields
from engine_worker.data.stream_output import usage_fields


def error_object(message: str, status: int, param: str | None = None, code: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclass
class ChoicesReply(Reply):
    streams_usage: bool = False
    engine_metrics: Json | None = None  # for `query_engine_metrics`, which generates nothing
    has_usage_in_every_chunk: bool = False
    _begun: set[int] = field(default_factory=set)  # choices that have had a chunk

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def whole(self, choices: list[Delta]) -> Json:
        written = [self._choice(delta, self._whole_content(delta)) for delta in choices]
        return self._with_prompts(self._envelope(self.whole_object, written)) | {"usage": self._usage()}

    def events_for(self, delta: Delta) -> list[Json]:
        chunk = self._envelope(self.chunk_object, [self._choice(delta, self._chunk_content(delta))])
        if delta.index not in self._begun:
            self._begun.add(delta.index)
            chunk = self._with_prompts(chunk)
        return [chunk | {"usage": self._usage()} if self.has_usage_in_every_chunk else chunk]

    def closing(self) -> list[Json]:
        return [self._envelope(self.chunk_object, []) | {"usage": self._usage()}] if self.streams_usage else []

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        header = {"id": self.id, "object": kind, "created": self.created, "model": self.frontend.name}
        adapter = f"_{self.frontend.adapter.digest[:8]}" if self.frontend.adapter else ""
        return header | self.stream.provenance(adapter) | {"choices": choices}

    def _choice(self, delta: Delta, content: Json) -> Json:
        check_job()
        logprobs = self._logprobs(delta.tokens) if self.stream.configs[0].logprobs else None
        choice = {"index": delta.index, **content, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        if delta.finish_reason:
            choice["stop_reason"] = delta.stop_reason
        return choice | {"token_ids": delta.token_ids} if self._processors[0].asked.return_token_ids else choice

    @cached_property
    def _processors(self) -> list[OutputProcessor]:
        return list(self.stream.processors.values())

    def _usage(self) -> Json:
        counts = self.stream.usage
        usage = usage_fields(counts["prompt_tokens"], counts["completion_tokens"], counts["cached_tokens"])
        timings = [processor.timings for processor in self.stream.processors.values()]
        extra = timings[0] if self.frontend.shows_timings and len(timings) == 1 else self.engine_metrics
        return usage | {"extra": extra} if extra else usage

    @abstractmethod
    def _with_prompts(self, envelope: Json) -> Json:
        """Adds what the request has asked to know about its prompts."""

    @abstractmethod
    def _whole_content(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _chunk_content(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: list[ScoredToken]) -> Json: ...


class ChatReply(ChoicesReply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _with_prompts(self, envelope: Json) -> Json:
        return envelope | prompt_fields(self._processors[0]) if self._processors else envelope

    def _whole_content(self, delta: Delta) -> Json:
        message = {"role": "assistant", "content": delta.text or (None if delta.calls else ""), **_reasoning(delta)}
        return {"message": message | ({"tool_calls": list(map(_call, delta.calls))} if delta.calls else {})}

    def _chunk_content(self, delta: Delta) -> Json:
        message: Json = {} if delta.index in self._begun else {"role": "assistant"}
        if delta.calls:
            message["tool_calls"] = [{"index": call.index, **_call(call)} for call in delta.calls]
        return {"delta": {**message, "content": delta.text, **_reasoning(delta)}}

    def _logprobs(self, tokens: list[ScoredToken]) -> Json:
        def entry(content: bytes, logprob: float | None) -> Json:
            return {"token": token_text(content), "logprob": logprob, "bytes": list(content)}

        def with_alternatives(token: ScoredToken) -> Json:
            top = [entry(*alternative) for alternative in token.alternatives]
            return entry(token.content, token.logprob) | {"top_logprobs": top}

        return {"content": list(map(with_alternatives, tokens))}


class CompletionReply(ChoicesReply):
    whole_object = chunk_object = "text_completion"

    def _with_prompts(self, envelope: Json) -> Json:
        of_prompt = cache(lambda number: prompt_fields(self._processors[number]))
        for choice in envelope["choices"]:
            choice |= of_prompt(choice["index"] // self.stream.configs[0].n)
        return envelope

    def _whole_content(self, delta: Delta) -> Json:
        return {"text": delta.text}

    _chunk_content = _whole_content

    def _logprobs(self, tokens: list[ScoredToken]) -> Json:
        def top(token: ScoredToken) -> Json | None:
            pairs = [*token.alternatives, (token.content, token.logprob)]
            return None if token.logprob is None else {token_text(content): value for content, value in pairs}

        return {
            "tokens": [token_text(token.content) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": list(map(top, tokens)),
            "text_offset": [token.offset for token in tokens],
        }


def _reasoning(delta: Delta) -> Json:
    """Some clients read one key, and some the other."""
    return {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning} if delta.reasoning else {}


def _call(call: ToolCallDelta) -> Json:
    if call.id is None:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
