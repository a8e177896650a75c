"""Turns each group of a matrix's inputs by a Hadamard matrix, which leaves the products the same.

An encoder's special tokens have a few activations that are far larger than the rest. Turned, such a value is spread
over its group, and so no longer sets a scale that is too coarse for its neighbours.
"""

import numpy as np

from engine_worker.constants import GROUP

STRIDES = tuple(2**stage for stage in range(GROUP.bit_length() - 1))
SCALE = GROUP**-0.5


def rotated(weights: np.ndarray) -> np.ndarray:
    values = weights * np.float32(SCALE)
    for stride in STRIDES:
        low, high = values.reshape(-1, 2, stride).swapaxes(0, 1)
        values = np.stack([low + high, low - high], axis=1)
    return values.reshape(weights.shape)
