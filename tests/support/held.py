"""What becomes of weights in the kernels' formats."""

import numpy as np

from engine_worker.quantization.quantize import as_floats, quantize


def as_held(values, kind):
    return as_floats(quantize(values, kind).map(lambda each: each.astype(np.float16)))


def relative_error(values, expected):
    return np.linalg.norm(values - expected) / np.linalg.norm(expected)
