"""The JSON of replies, whole and streamed."""

import time
from abc import ABC, abstractmethod
from typing import Any

from deployments.openai.answer import Answer, Piece, ScoredToken

Json = dict[str, Any]


def error_object(message: str, status: int, param: str | None = None, code: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Reply(ABC):
    whole_object: str
    chunk_object: str

    def __init__(self, answer: Answer, model: str, fingerprint: str) -> None:
        self.answer = answer
        self._header = {
            "id": answer.request.id,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": fingerprint,
        }

    def whole(self, pieces: list[Piece]) -> Json:
        joined = [Piece(index) for index in range(self.answer.request.generation_config.n)]
        for piece in pieces:
            joined[piece.index].extend(piece)
        choices = [self._choice(piece, self._whole_text(piece)) for piece in joined]
        return {**self._header, "object": self.whole_object, "choices": choices, "usage": self.answer.usage}

    def chunk(self, piece: Piece) -> Json:
        return {**self._header, "object": self.chunk_object, "choices": [self._choice(piece, self._chunk_text(piece))]}

    def usage_chunk(self) -> Json:
        return {**self._header, "object": self.chunk_object, "choices": [], "usage": self.answer.usage}

    def _choice(self, piece: Piece, text: Json) -> Json:
        logprobs = self._logprobs(piece.tokens) if self.answer.request.generation_config.logprobs else None
        return {"index": piece.index, **text, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    @abstractmethod
    def _whole_text(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _chunk_text(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: list[ScoredToken]) -> Json: ...


class ChatReply(Reply):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, answer: Answer, model: str, fingerprint: str) -> None:
        super().__init__(answer, model, fingerprint)
        self._begun: set[int] = set()

    def _whole_text(self, piece: Piece) -> Json:
        return {"message": {"role": "assistant", "content": piece.text}}

    def _chunk_text(self, piece: Piece) -> Json:
        role = {} if piece.index in self._begun else {"role": "assistant"}
        self._begun.add(piece.index)
        return {"delta": {**role, "content": piece.text}}

    def _logprobs(self, tokens: list[ScoredToken]) -> Json:
        def entry(content: bytes, logprob: float) -> Json:
            return {"token": _token_text(content), "logprob": logprob, "bytes": list(content)}

        return {
            "content": [
                entry(token.content, token.logprob) | {"top_logprobs": [entry(*other) for other in token.alternatives]}
                for token in tokens
            ]
        }


class CompletionReply(Reply):
    whole_object = chunk_object = "text_completion"

    def _whole_text(self, piece: Piece) -> Json:
        return {"text": piece.text}

    _chunk_text = _whole_text

    def _logprobs(self, tokens: list[ScoredToken]) -> Json:
        return {
            "tokens": [_token_text(token.content) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [
                {
                    _token_text(content): value
                    for content, value in [*token.alternatives, (token.content, token.logprob)]
                }
                for token in tokens
            ],
            "text_offset": [token.offset for token in tokens],
        }


def _token_text(content: bytes) -> str:
    """Parts of characters are written as `\\xe2`, which keeps different tokens different."""
    return content.decode(errors="backslashreplace")
