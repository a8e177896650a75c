"""Describes sample requests to a GPU's kernels."""

from operator import attrgetter
from typing import Any

import numpy as np

from engine_worker.sampling.gpu_layout import Field
from engine_worker.sampling.sampler import MIN_TEMPERATURE, SampleRequest

# These fields are named after the attributes of a request, and of its logits processor.
_read_settings = attrgetter(*(field.name.lower() for field in Field if Field.ROW <= field <= Field.UNIFORM))
_read_lists = attrgetter(*(field.name.lower() for field in Field if Field.SEEN <= field <= Field.MASK))


def describe(requests: list[SampleRequest], vocab_size: int) -> tuple[np.ndarray, list[tuple[Any, ...]]]:
    """The table for the kernels, and the lists of each request's logits processor."""
    table = np.zeros((len(requests), len(Field)))
    table[:, Field.NUMBER] = np.arange(len(requests))
    settings = table[:, Field.ROW : Field.UNIFORM + 1]
    settings[:] = [*map(_read_settings, requests)]
    settings[np.isnan(settings)] = -1  # these were None
    _, top_logprobs, known_token, temperature, top_k, top_p, _, _ = settings.T
    np.minimum(top_logprobs, vocab_size, out=top_logprobs)
    np.minimum(temperature, 1 / MIN_TEMPERATURE, out=temperature)
    draws_nothing = (known_token >= 0) | [request.is_greedy for request in requests]
    temperature[draws_nothing], top_p[draws_nothing] = 0, 1
    top_k[draws_nothing | (top_k < 0) | (top_k >= vocab_size)] = 0

    lists: list[tuple[Any, ...]] = [()] * len(requests)
    if processors := {number: each.process_logits for number, each in enumerate(requests) if each.process_logits}:
        for number, processor in processors.items():
            lists[number] = _read_lists(processor)
        numbers = np.fromiter(processors, np.intp)
        table[numbers, Field.REPETITION_PENALTY : Field.SEEN] = [each.penalties for each in processors.values()]
        bounds = table[:, Field.SEEN :]
        bounds[numbers, 1:] = np.reshape([len(words) for each in lists for words in each], (len(numbers), -1))
        bounds[:] = bounds.cumsum().reshape(bounds.shape)
    return table, lists
