"""Follows the engine's outputs for one request, and gives them as text."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from deployments.openai.detokenizer import Detokenizer
from engine_worker.data import Request, RequestStreamOutput, SingleRequestStreamOutput
from engine_worker.sampling.sampler import Sample
from engine_worker.tokenizer import Tokenizer


class GenerationError(RuntimeError):
    """The request was sound, but could not be finished."""


@dataclass(frozen=True)
class ScoredToken:
    content: bytes
    logprob: float
    alternatives: list[tuple[bytes, float]]
    offset: int  # of its first character in the choice's text


@dataclass
class Piece:
    """Some or all of one choice."""

    index: int
    text: str = ""
    tokens: list[ScoredToken] = field(default_factory=list)  # only if logprobs were asked for
    finish_reason: str | None = None

    def extend(self, later: "Piece") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.finish_reason = later.finish_reason


class Answer:
    """The engine does not see stop strings and may run past one, so usage is counted here."""

    def __init__(
        self, request: Request, prompt_tokens: int, tokenizer: Tokenizer, context: Sequence[int], stops: Sequence[str]
    ) -> None:
        self.request, self._tokenizer = request, tokenizer
        self._open = {index: Detokenizer(tokenizer, context, stops) for index in range(request.generation_config.n)}
        self._prompt_tokens, self._completion_tokens = prompt_tokens, 0
        self._running_in_engine = set(self._open)

    @property
    def engine_has_finished(self) -> bool:
        return not self._running_in_engine

    @property
    def is_complete(self) -> bool:
        return not self._open

    @property
    def usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }

    def read(self, output: RequestStreamOutput) -> list[Piece]:
        self._running_in_engine -= {index for index, delta in enumerate(output.outputs) if delta.finish_reason}
        pieces = [self._read_choice(index, output.outputs[index]) for index in list(self._open)]
        return [piece for piece in pieces if piece.text or piece.tokens or piece.finish_reason]

    def _read_choice(self, index: int, delta: SingleRequestStreamOutput) -> Piece:
        if delta.finish_reason in ("error", "abort"):
            raise GenerationError(delta.error or "The server aborted the request.")
        piece, text = Piece(index, finish_reason=delta.finish_reason), self._open[index]
        for number, token in enumerate(delta.delta_token_ids, start=1):
            self._completion_tokens += 1
            if delta.finish_reason == "stop" and number == len(delta.delta_token_ids):
                break  # the stop token counts, but is not part of the answer
            if delta.delta_logprob_json_strs:
                piece.tokens.append(self._scored(delta.delta_logprob_json_strs[number - 1], text.characters))
            piece.text += text.add(token)
            if text.stopped:
                break
        if piece.finish_reason or text.stopped:
            piece.text += self._open.pop(index).finish()
        if text.stopped:
            piece.finish_reason = "stop"
        return piece

    def _scored(self, logprob_json: str, offset: int) -> ScoredToken:
        scores, content = msgspec.json.decode(logprob_json, type=Sample), self._tokenizer.token_bytes
        assert scores.logprob is not None
        alternatives = [(content(token), logprob) for token, logprob in scores.top_logprobs]
        return ScoredToken(content(scores.token_id), scores.logprob, alternatives, offset)
