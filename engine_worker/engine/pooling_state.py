"""The engine's state for one request to a pooling model."""

import operator
import time

import numpy as np

from engine_worker.constants import SECOND_SEGMENT
from engine_worker.data import Request
from engine_worker.data.output import ChoiceOutput, FinalUsage
from engine_worker.data.request import Data, PoolingInput, check_tokens
from engine_worker.engine.metrics import RequestMetrics
from engine_worker.errors import RequestError
from engine_worker.models.architectures.base import Architecture
from engine_worker.scheduling.sequence import Sequence


class PoolingState:
    """Each input is a sequence, whose `choice` is its place in the request."""

    def __init__(self, request: Request, model: Architecture, width: int, longest: int) -> None:
        if not request.inputs:
            raise RequestError("The request has no input.", "input")
        inputs = [_step_tokens(each, model, longest) for each in request.inputs]
        self.request_id = request.id
        self.sequences = [
            Sequence(request.id, number, tokens, len(tokens), owner=request.owner)
            for number, tokens in enumerate(inputs)
        ]
        self.metrics = RequestMetrics(sum(map(len, inputs)), choices=1)
        self.vectors = np.empty((len(inputs), width), np.float32)
        self.unfinished = len(inputs)

    def outcome(self) -> ChoiceOutput:
        """Once every input has its vector."""
        if not np.isfinite(self.vectors).all():
            return ChoiceOutput(finish_reason="error", error="The model gave values that are not finite.")
        computing = time.monotonic() - (self.metrics.scheduled_at or self.metrics.added_at)
        return ChoiceOutput(finish_reason="stop", cached_tokens=0, prefill_s=computing)

    def usage(self) -> FinalUsage:
        return FinalUsage(self.metrics.prompt_tokens, 0, 0, self.metrics.report())


def _step_tokens(given: Data, model: Architecture, longest: int) -> list[int]:
    if not isinstance(given, PoolingInput):
        raise RequestError("This model gives vectors or scores, so each input must be a PoolingInput.", "input")
    tokens = [*map(operator.index, given.token_ids)]
    if not 0 < len(tokens) <= longest:
        raise RequestError(f"An input has {len(tokens)} tokens, and this model takes 1 to {longest}.", "input")
    check_tokens(tokens, model.vocab_size, "input")
    if given.second_segment is not None and model.segments > 1:
        tokens[given.second_segment :] = [SECOND_SEGMENT + token for token in tokens[given.second_segment :]]
    return tokens
