"""An NVIDIA GPU. Importing this needs the `cuda` extra."""

import ctypes
import gc
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import numpy as np
import tvm_ffi
from cuda import pathfinder
from cuda.bindings import runtime
from tvm_ffi import Tensor

from engine_worker.compiler.cubins import checked
from engine_worker.config import EngineConfig
from engine_worker.coord import ShardCoord
from engine_worker.devices.cuda_events import CudaEvent, EventClock
from engine_worker.devices.device import copy_size
from engine_worker.devices.gpu import GpuDevice
from engine_worker.distributed.communicator import Rendezvous
from engine_worker.distributed.sockets import Host
from engine_worker.kernels.gpu.hardware import cuda_gpu
from engine_worker.runtime import load_tvm_library

OLDEST_DRIVER = 13000  # TVM's wheel is built with CUDA 13


class CudaDevice(GpuDevice):
    """All work goes on one stream. TVM copies on the default stream, which synchronizes with it.

    A process must not step two engines on one GPU at once: they would share TVM's pool of buffers.
    """

    def __init__(self, number: int, config: EngineConfig) -> None:
        _check_driver()
        reply = runtime.cudaGetDeviceCount()
        count = 0 if reply[0] == runtime.cudaError_t.cudaErrorNoDevice else checked(reply)
        if number >= count:
            raise RuntimeError(f"there is no cuda:{number}: this process sees {count} GPU(s)")
        # The loader would not find a libcudart that is only in a Python package.
        pathfinder.load_nvidia_dynamic_lib("cudart")
        load_tvm_library("tvm_runtime_cuda")

        properties = checked(runtime.cudaGetDeviceProperties(number))
        capability = 10 * properties.major + properties.minor
        super().__init__(cuda_gpu(capability, tensor_cores=config.tensor_cores), config)
        self.name = f"cuda:{number}"
        self.tvm_device = tvm_ffi.device("cuda", number)
        self._number = number
        checked(runtime.cudaSetDevice(number))
        self._stream = checked(runtime.cudaStreamCreate())
        self._spare_events: list[runtime.cudaEvent_t] = []
        self._clock = EventClock()

        register = partial(tvm_ffi.register_global_func, override=True)
        register("shardserve.cuda_profiler_start", lambda: checked(runtime.cudaProfilerStart()))
        register("shardserve.cuda_profiler_stop", lambda: checked(runtime.cudaProfilerStop()))

    def in_use(self) -> AbstractContextManager[object]:
        # Both the current device and TVM's current stream belong to the calling thread.
        checked(runtime.cudaSetDevice(self._number))
        return tvm_ffi.use_raw_stream(self.tvm_device, int(self._stream))

    def pinned(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        address = int(checked(runtime.cudaHostAlloc(size, runtime.cudaHostAllocDefault)))
        memory = (ctypes.c_byte * size).from_address(address)
        weakref.finalize(memory, runtime.cudaFreeHost, address).atexit = False
        return np.frombuffer(memoryview(memory), dtype).reshape(shape)

    def upload(self, array: np.ndarray, tensor: Tensor) -> None:
        size, kind = copy_size(array, tensor), runtime.cudaMemcpyKind.cudaMemcpyHostToDevice
        checked(runtime.cudaMemcpyAsync(tensor.data_ptr(), array.ctypes.data, size, kind, self._stream))

    def download(self, tensor: Tensor, array: np.ndarray) -> None:
        size, kind = copy_size(array, tensor), runtime.cudaMemcpyKind.cudaMemcpyDeviceToHost
        checked(runtime.cudaMemcpyAsync(array.ctypes.data, tensor.data_ptr(), size, kind, self._stream))

    def record(self) -> CudaEvent:
        return CudaEvent(self._stream, self._spare_events)

    def times(self, events: Sequence[CudaEvent]) -> list[int]:
        return self._clock.times(events)

    def wait(self) -> None:
        checked(runtime.cudaStreamSynchronize(self._stream))

    def memory(self) -> tuple[int, int]:
        return checked(runtime.cudaMemGetInfo())

    def capture(self, forward: Callable[[], object]) -> Callable[[], object]:
        # In the global mode, a CUDA call on any other thread, NCCL's included, would spoil the capture.
        mode = runtime.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        with _no_garbage_collection():
            checked(runtime.cudaStreamBeginCapture(self._stream, mode))
            try:
                try:
                    forward()
                finally:
                    graph = checked(runtime.cudaStreamEndCapture(self._stream))
            except RuntimeError as error:
                raise RuntimeError(f"a step could not be captured ({error}); turn cuda_graphs off") from error
        executable = checked(runtime.cudaGraphInstantiate(graph, 0))
        checked(runtime.cudaGraphDestroy(graph))
        return _Graph(executable, self._stream, forward)

    def rendezvous(self, coord: ShardCoord, hosts: Sequence[Host]) -> Rendezvous:
        from engine_worker.distributed.nccl import NcclRendezvous  # one GPU needs no NCCL

        return NcclRendezvous(coord, hosts, int(self._stream))


class _Graph:
    def __init__(self, executable: runtime.cudaGraphExec_t, stream: runtime.cudaStream_t, forward: object) -> None:
        self._executable = executable
        self._stream = stream
        self._forward = forward  # it holds the buffers that the graph points into
        weakref.finalize(self, runtime.cudaGraphExecDestroy, executable).atexit = False

    def __call__(self) -> None:
        checked(runtime.cudaGraphLaunch(self._executable, self._stream))


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Collecting an old tensor would free its memory, which spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _check_driver() -> None:
    version = checked(runtime.cudaDriverGetVersion())
    if version == 0:
        raise RuntimeError("no NVIDIA driver was found; install one, or set the device to cpu")
    if version < OLDEST_DRIVER:
        supported = f"{version // 1000}.{version % 1000 // 10}"
        raise RuntimeError(
            f"the NVIDIA driver supports CUDA {supported}, and 13 is needed; install version 580 or later"
        )
