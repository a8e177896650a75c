"""Describes sample requests to a GPU's kernels."""

import struct
from operator import attrgetter
from typing import Any

import numpy as np

from engine_worker.sampling.gpu_layout import Field
from engine_worker.sampling.sampler import MIN_TEMPERATURE, SampleRequest

MAX_TEMPERATURE = 1 / MIN_TEMPERATURE
_SETTINGS = struct.Struct(f"{Field.UNIFORM + 1}d{8 * (len(Field) - Field.UNIFORM - 1)}x")  # a row, with the rest zero
# These fields are named after the attributes of a logits processor.
_read_lists = attrgetter(*(field.name.lower() for field in Field if Field.SEEN <= field <= Field.MASK))


def describe(requests: list[SampleRequest], vocab_size: int) -> tuple[np.ndarray, list[tuple[Any, ...]]]:
    """The table for the kernels, and the lists of each request's logits processor."""
    packed = bytearray()
    for number, each in enumerate(requests):
        top = -1 if each.top_logprobs is None else min(each.top_logprobs, vocab_size)
        if each.known_token is None and not each.is_greedy:
            temperature = each.temperature if each.temperature < MAX_TEMPERATURE else MAX_TEMPERATURE
            known, top_k, top_p = -1, each.top_k if 0 < each.top_k < vocab_size else 0, each.top_p
        else:
            known, temperature, top_k, top_p = -1 if each.known_token is None else each.known_token, 0, 0, 1
        packed += _SETTINGS.pack(number, each.row, top, known, temperature, top_k, top_p, each.min_p, each.uniform)
    table = np.frombuffer(packed).reshape(len(requests), len(Field))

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
