"""Turns an OpenAI request into one for the engine."""

import uuid

from deployments.openai.answer import Answer
from deployments.openai.chat_template import ChatTemplate
from deployments.openai.requests import ChatRequest, RequestBody
from engine_worker.checkpoints.source import Checkpoint
from engine_worker.data import Request, TokenData, check_prompt, context_exceeded
from engine_worker.generation_config import GenerationConfig
from engine_worker.tokenizer import Tokenizer

RANDOM_SEED = -1
# Some tokenizers drop the space before the first word, so a completion is decoded after the end of its prompt.
DECODING_CONTEXT = 4
COUNTING_PART = 100_000  # characters


def new_request_id(kind: type[RequestBody]) -> str:
    return f"{'chatcmpl' if kind is ChatRequest else 'cmpl'}-{uuid.uuid4().hex}"


class ServedModel:
    """The text side of a model."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._tokenizer, self._template = Tokenizer(checkpoint.folder), ChatTemplate(checkpoint.folder)

    def prepare(self, request_id: str, body: RequestBody, context: int) -> Answer:
        """Raises `RequestError` for anything that the engine would refuse."""
        prompt, is_chat = self._prompt(body, context), isinstance(body, ChatRequest)
        check_prompt(prompt, self._checkpoint.model.vocab_size, context, "messages" if is_chat else "prompt")
        request = Request(request_id, [TokenData(prompt)], self._generation_config(body))
        return Answer(request, len(prompt), self._tokenizer, [] if is_chat else prompt[-DECODING_CONTEXT:], body.stop)

    def _prompt(self, body: RequestBody, context: int) -> list[int]:
        if isinstance(body, ChatRequest):
            text = self._template.render([message.for_template() for message in body.messages])
            self._refuse_if_far_too_long(text, context, "messages")
            return self._tokenizer.encode(text, add_special_tokens=False)  # the template writes its own
        if isinstance(body.prompt, list):
            return body.prompt
        self._refuse_if_far_too_long(body.prompt, context, "prompt")
        return self._tokenizer.encode(body.prompt, add_special_tokens=True) if body.prompt else []

    def _refuse_if_far_too_long(self, text: str, context: int, param: str) -> None:
        """Tokenizing megabytes at once takes seconds and gigabytes, so long text is first counted in parts."""
        if len(text) > COUNTING_PART:
            counted = 0
            for start in range(0, len(text), COUNTING_PART):
                counted += len(self._tokenizer.encode(text[start : start + COUNTING_PART], add_special_tokens=False))
                if counted > 2 * context:
                    raise context_exceeded(context, f"more than {2 * context}", param)

    def _generation_config(self, body: RequestBody) -> GenerationConfig:
        values = self._checkpoint.default_generation.model_dump(exclude={"seed"})
        values |= body.model_dump(include={"n", "max_tokens", "temperature", "top_p", "ignore_eos"}, exclude_none=True)
        if body.seed not in (None, RANDOM_SEED):
            values["seed"] = body.seed
        if isinstance(body, ChatRequest):
            max_tokens = body.max_completion_tokens or body.max_tokens
            values |= {"max_tokens": max_tokens, "logprobs": body.logprobs, "top_logprobs": body.top_logprobs}
        elif body.logprobs is not None:
            values |= {"logprobs": True, "top_logprobs": body.logprobs}
        return GenerationConfig(**values)
