"""The engine's own GPU device, and what the stages do with it besides running the engine."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from cuda.bindings import runtime
from tvm_ffi import Module, Tensor

from engine_worker.compiler.cubins import checked, cuda_as_cubins
from engine_worker.compiler.library import Libraries, Library, LibrarySpec
from engine_worker.config import EngineConfig
from engine_worker.devices.cuda import CudaDevice
from engine_worker.runtime import load_module, tensor_view, to_numpy, virtual_machine
from gpu_kit.contents import Contents
from gpu_kit.results import Unavailable
from gpu_kit.timing import time_replays


class KitDevice(CudaDevice):
    def __init__(self, config: EngineConfig | None = None, number: int = 0) -> None:
        super().__init__(number, config or EngineConfig())
        self.target = self.targets[0]
        if self.target.name not in Contents.read().targets:
            raise Unavailable(f"this GPU needs a kit from `make gpu-kit TARGETS={self.target.name}`")

    def load_library(self, spec: LibrarySpec, libraries: Libraries) -> Library:
        """The self-checks have their own stage. If one fails, what the others show is all the more useful."""
        return libraries.load(spec, self.tvm_device)

    def functions(self, library: Path) -> Module:
        with cuda_as_cubins():
            return virtual_machine(load_module(library), self.tvm_device)

    def repeated(self, block: np.ndarray, length: int) -> Tensor:
        """The block over and over, to this length of its first axis. The GPU does the copying."""
        tensor = self.allocate((length, *block.shape[1:]), str(block.dtype))
        block, start, size = np.ascontiguousarray(block[:length]), tensor.data_ptr(), _bytes(tensor)
        checked(runtime.cudaMemcpy(start, block.ctypes.data, block.nbytes, runtime.cudaMemcpyKind.cudaMemcpyDefault))
        done = block.nbytes
        while done < size:
            self.copy(start, start + done, min(done, size - done))
            done *= 2
        return tensor

    def copy(self, source: int, target: int, size: int) -> None:
        kind = runtime.cudaMemcpyKind.cudaMemcpyDeviceToDevice
        checked(runtime.cudaMemcpyAsync(target, source, size, kind, self._stream))

    def poison(self, tensor: Tensor) -> None:
        """Fills it with NaNs, so that a value which no kernel writes shows."""
        checked(runtime.cudaMemsetAsync(tensor.data_ptr(), 0xFF, _bytes(tensor), self._stream))

    def time_graph(self, work: Callable[[], object], calls: int, repeats: int) -> dict:
        """`work` must have run once, since a capture may neither load kernels nor allocate."""
        return self.time(self.capture(work), calls, repeats)

    def time(self, work: Callable[[], object], calls: int, repeats: int) -> dict:
        return time_replays(work, lambda: _Event(self), calls, repeats)


class _Event:
    def __init__(self, device: CudaDevice) -> None:
        self.event = device.record()

    def synchronize(self) -> None:
        self.event.wait()

    def elapsed_time(self, end: "_Event") -> float:
        return checked(runtime.cudaEventElapsedTime(self.event.handle, end.event.handle))


def bfloat16_row(words: Tensor, row: int) -> np.ndarray:
    width = words.shape[1]
    return to_numpy(tensor_view(words, (width,), row * width, "int32")).view("bfloat16").astype(np.float32)


def relative_error(ours: np.ndarray, expected: np.ndarray) -> float:
    """Of the worst row."""
    return float(np.max(np.linalg.norm(ours - expected, axis=-1) / np.linalg.norm(expected, axis=-1)))


def _bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize
