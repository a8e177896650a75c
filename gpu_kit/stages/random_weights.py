"""Random weights of any size, with no file: the host packs a few rows, and the GPU repeats them."""

from functools import cache

import numpy as np
from tvm_ffi import Tensor

from engine_worker.constants import GROUP, TILE
from engine_worker.executor.model_runner import ModelRunner
from engine_worker.kernels.parameters import Parameter, Vector
from engine_worker.quantization.formats import WeightFormat
from engine_worker.quantization.quantize import as_floats, quantize
from engine_worker.runtime import tensor_of
from gpu_kit.stages.gpu import KitDevice

PERIOD = 11 * TILE  # no tile shape divides it, so a kernel that reads the wrong rows gives wrong sums


@cache
def random_rows(format: WeightFormat, inputs: int) -> tuple[np.ndarray, np.ndarray]:
    """Their values as the format holds them, and the same packed. They keep the size of what they multiply."""
    drawn = np.random.default_rng(0).standard_normal((PERIOD, inputs), np.float32) / np.float32(inputs**0.5)
    held = drawn.astype(format.type) if isinstance(format.type, str) else as_floats(quantize(drawn, format.type))
    return held.astype(np.float32), format.pack(drawn)


class RandomRunner(ModelRunner):
    device: KitDevice

    def _load_weights(self) -> tuple[list[Tensor], str]:
        return [self._random(each) for each in self.model.parameters], "random"

    def _random(self, parameter: Parameter) -> Tensor:
        if isinstance(parameter, Vector):
            return tensor_of(np.ones(parameter.shape, np.float32), self.device.tvm_device)
        tiles, groups, _ = parameter.shape
        return self.device.repeated(random_rows(parameter.format, groups * GROUP)[1], tiles)
