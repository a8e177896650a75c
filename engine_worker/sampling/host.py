"""Samples from logits that lie in host memory."""

import numpy as np
from tvm_ffi import Tensor

from engine_worker.sampling.sampler import Draw, Sample, sample


def sample_on_host(logits: list[Tensor], vocab_size: int, draws: list[Draw]) -> list[Sample | None]:
    """`logits` has each rank's columns."""
    parts = [np.from_dlpack(part) for part in logits]
    return [sample(np.concatenate([part[draw.row] for part in parts])[:vocab_size], draw) for draw in draws]
