"""Launches hand-written kernels through CUDA's own bindings, with nothing of the engine's in between."""

import ctypes

import numpy as np
from cuda.bindings import driver, nvrtc, runtime

from tests import cudasim

DEFAULT = runtime.cudaMemcpyKind.cudaMemcpyDefault
THREAD_LOCAL = runtime.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
FOR_EVER_US = 10**9  # as `delay_us`, it leaves work queued until someone waits for it


def checked(reply):
    status, *results = reply
    if status:
        raise RuntimeError(status.name)
    return results[0] if results else None


class Array:
    """A copy of a NumPy array on the device."""

    def __init__(self, values):
        values = np.ascontiguousarray(values)
        self.shape, self.dtype, self.bytes = values.shape, values.dtype, values.nbytes
        self.address = checked(runtime.cudaMalloc(values.nbytes))
        checked(runtime.cudaMemcpy(self.address, values.ctypes.data, values.nbytes, DEFAULT))

    def read(self):
        """It goes on the default stream, so it does not wait for a non-blocking one."""
        values = np.empty(self.shape, self.dtype)
        checked(runtime.cudaMemcpy(values.ctypes.data, self.address, self.bytes, DEFAULT))
        return values


def zeros(*shape, dtype=np.int32):
    return Array(np.zeros(shape, dtype))


def pinned(length):
    address = checked(runtime.cudaMallocHost(4 * length))
    return np.ctypeslib.as_array((ctypes.c_int32 * length).from_address(address))


def new_stream(flags=runtime.cudaStreamDefault):
    return checked(runtime.cudaStreamCreateWithFlags(flags))


def capture(stream, work):
    checked(runtime.cudaStreamBeginCapture(stream, THREAD_LOCAL))
    try:
        work()
    finally:
        graph = checked(runtime.cudaStreamEndCapture(stream))
    return checked(runtime.cudaGraphInstantiate(graph, 0))


class Kernel:
    """In `body`, `t` is the thread's index."""

    def __init__(self, parameters, body, helpers="", bounds="", arch="sm_90"):
        source = (
            f'{helpers}\nextern "C" __global__ void {bounds} tested({parameters}) {{ int t = threadIdx.x; {body} }}'
        )
        program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"tested.cu", 0, [], []))
        checked(nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture={arch}".encode()]))
        image = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, image))
        self.function = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(image)), b"tested"))

    def __call__(self, *arguments, blocks=1, threads=32, shared_bytes=0, stream=0):
        words = np.array([getattr(each, "address", each) for each in arguments], np.int64)
        addresses = words.ctypes.data + 8 * np.arange(len(words))
        sizes = blocks, 1, 1, threads, 1, 1, shared_bytes
        checked(driver.cuLaunchKernel(self.function, *sizes, int(stream), addresses.ctypes.data, 0))


def fault_of(kernel, *arguments, **sizes):
    """The message, after checking that a wait reports the fault as well."""
    kernel(*arguments, **sizes)
    (status,) = runtime.cudaDeviceSynchronize()
    message = cudasim.take_fault()
    assert bool(status) == (message is not None)
    return message
