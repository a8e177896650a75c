"""Turns float weights into integer codes with one scale for each group."""

import numpy as np

from engine_worker.models.layout import GROUP

Q8_ZERO = 128


def quantize_q8(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes [outputs, groups, GROUP] and float16 scales [outputs, groups]: `weight = (code - Q8_ZERO) * scale`."""
    groups = matrix.reshape(len(matrix), -1, GROUP)
    # A group that is not finite gets a scale that is not finite, and fails only the requests that read it.
    with np.errstate(all="ignore"):
        scales = (np.abs(groups).max(axis=-1) / 127).astype(np.float16)
        divisors = np.where(scales == 0, 1, scales).astype(np.float32)[..., None]
        codes = np.rint(groups / divisors).clip(-127, 127) + Q8_ZERO
        return codes.astype(np.uint8), scales
