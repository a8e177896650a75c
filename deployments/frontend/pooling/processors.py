"""Turns a request's inputs into engine requests, and the engine's rows into vectors or scores."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from deployments.frontend.delta import Delta
from deployments.frontend.output_format import OutputFormat
from deployments.frontend.output_processor import OutputProcessor
from deployments.frontend.pooling.prompt import Pairs, Texts
from deployments.frontend.pooling.tokens import Limit, PoolingTokenizer
from deployments.frontend.request import GenerationRequest
from engine_worker.data import Request
from engine_worker.data.output import RequestOutput
from engine_worker.data.request import PoolingInput
from engine_worker.errors import RequestError
from engine_worker.models.blocks.pooling import PoolingConfig
from engine_worker.text.tokenizer import Tokenizer

MAX_TOKENS = 2**20  # in a request
# A request goes to the engines in parts. Each is one call, so it is what a replica takes and what a lost shard loses.
PART_INPUTS, PART_TOKENS = 64, 8192


@dataclass(frozen=True)
class Finish:
    """What is done to each row that the engine gives. A row's bits depend on no other."""

    dimensions: int
    normalizes: bool
    has_sigmoid: bool

    def apply(self, rows: np.ndarray) -> np.ndarray:
        values = rows[:, : self.dimensions].astype(np.float64)
        if self.normalizes:
            values /= np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)
        return (np.exp(-np.logaddexp(0, -values)) if self.has_sigmoid else values).astype(np.float32)


@dataclass(eq=False, repr=False, kw_only=True)
class VectorProcessor(OutputProcessor):
    """For one part. It is a prompt with one choice, which ends at once and has vectors in place of text."""

    finish: Finish

    def process(self, output: RequestOutput) -> list[Delta]:
        (delta,) = super().process(output)
        rows = np.frombuffer(output.vectors, np.float32).reshape(len(self.request.inputs), -1)
        return [replace(delta, vectors=list(self.finish.apply(rows)))]


class PoolingInputs:
    def __init__(self, config: PoolingConfig, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._tokens = PoolingTokenizer(config, tokenizer, vocab_size)

    def prepare(
        self, request_id: str, request: GenerationRequest, given: Texts | Pairs, context: int
    ) -> list[OutputProcessor]:
        """Raises `RequestError`."""
        finish = self._finish(given)
        limit = Limit(context, request.truncation, given.param, self._tokenizer.cuts_from_left)
        inputs = self._tokens.texts(given, limit) if isinstance(given, Texts) else self._tokens.pairs(given, limit)
        processors: list[OutputProcessor] = []
        asked = replace(request, prompt=[])
        for number, part in enumerate(_in_parts(inputs, given.param)):
            own_id = f"{request_id}.{number}" if number else request_id
            sent = Request(own_id, part, continues_prompt=False, owner=request.owner)
            tokens = [token for each in part for token in each.token_ids]
            processors.append(
                VectorProcessor(sent, tokens, self._tokenizer, OutputFormat(), asked, number, finish=finish)
            )
        return processors

    def _finish(self, given: Texts | Pairs) -> Finish:
        config, asked = self._config, given.use_activation
        if isinstance(given, Pairs):
            return Finish(1, normalizes=False, has_sigmoid=config.has_sigmoid if asked is None else asked)
        if (given.dimensions or 0) > config.width:
            raise RequestError(f"This model's vectors have at most {config.width} dimensions.", "dimensions")
        dimensions = given.dimensions or config.dimensions or config.width
        return Finish(dimensions, normalizes=config.normalizes if asked is None else asked, has_sigmoid=False)


def _in_parts(inputs: Iterable[PoolingInput], param: str) -> Iterator[list[PoolingInput]]:
    part: list[PoolingInput] = []
    total = begun_at = 0
    for each in inputs:
        if len(part) == PART_INPUTS or total - begun_at >= PART_TOKENS:
            yield part
            part, begun_at = [], total
        part.append(each)
        if (total := total + len(each.token_ids)) > MAX_TOKENS:
            raise RequestError(f"A request's inputs may have up to {MAX_TOKENS} tokens in all.", param)
    yield part
