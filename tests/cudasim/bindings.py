"""Replacements for the functions of `cuda.bindings`.

Its `runtime` module has a CUDA runtime linked in, which needs the driver's undocumented tables, so loading another
library under that name does not reach it.
"""

import ctypes
import re
from dataclasses import dataclass

from tests.cudasim import native
from tests.cudasim.ptx import translate_asm

# By function: its results, and how many arguments it has.
_SIGNATURES = {
    "cudaDeviceGetAttribute": (["int"], 2),
    "cudaDeviceSynchronize": ([], 0),
    "cudaDriverGetVersion": (["int"], 0),
    "cudaEventCreate": (["cudaEvent_t"], 0),
    "cudaEventCreateWithFlags": (["cudaEvent_t"], 1),
    "cudaEventDestroy": ([], 1),
    "cudaEventElapsedTime": (["float"], 2),
    "cudaEventQuery": ([], 1),
    "cudaEventRecord": ([], 2),
    "cudaEventSynchronize": ([], 1),
    "cudaFree": ([], 1),
    "cudaFreeHost": ([], 1),
    "cudaGetDevice": (["int"], 0),
    "cudaGetDeviceCount": (["int"], 0),
    "cudaGetDeviceProperties": (["cudaDeviceProp"], 1),
    "cudaGetLastError": ([], 0),
    "cudaGraphDestroy": ([], 1),
    "cudaGraphExecDestroy": ([], 1),
    "cudaGraphInstantiate": (["cudaGraphExec_t"], 2),
    "cudaGraphLaunch": ([], 2),
    "cudaHostAlloc": (["size"], 2),
    "cudaMalloc": (["size"], 1),
    "cudaMallocHost": (["size"], 1),
    "cudaMemGetInfo": (["size", "size"], 0),
    "cudaMemcpy": ([], 4),
    "cudaMemcpyAsync": ([], 5),
    "cudaMemset": ([], 3),
    "cudaMemsetAsync": ([], 4),
    "cudaPeekAtLastError": ([], 0),
    "cudaProfilerStart": ([], 0),
    "cudaProfilerStop": ([], 0),
    "cudaRuntimeGetVersion": (["int"], 0),
    "cudaSetDevice": ([], 1),
    "cudaStreamBeginCapture": ([], 2),
    "cudaStreamCreate": (["cudaStream_t"], 0),
    "cudaStreamCreateWithFlags": (["cudaStream_t"], 1),
    "cudaStreamDestroy": ([], 1),
    "cudaStreamEndCapture": (["cudaGraph_t"], 1),
    "cudaStreamIsCapturing": (["cudaStreamCaptureStatus"], 1),
    "cudaStreamQuery": ([], 1),
    "cudaStreamSynchronize": ([], 1),
    "cudaStreamWaitEvent": ([], 3),
}
_RESULTS_LAST = {"cudaStreamEndCapture", "cudaStreamIsCapturing"}
_NUMBERS = {"int": ctypes.c_int, "size": ctypes.c_size_t, "float": ctypes.c_float}


def runtime_functions(runtime):
    """A replacement for every function of `cuda.bindings.runtime`."""
    names = [name for name, value in vars(runtime).items() if name.startswith("cuda") and _is_function(value)]
    return {name: _forwarded(runtime, name) if name in _SIGNATURES else _not_modelled(name) for name in names}


def _is_function(value):
    return callable(value) and not isinstance(value, type)


def _not_modelled(name):
    def call(*arguments):
        raise NotImplementedError(f"the simulator does not model {name}")

    return call


def _forwarded(runtime, name):
    kinds, count = _SIGNATURES[name]
    function = native.library()[name]
    function.argtypes = [ctypes.c_void_p] * (len(kinds) + count)  # integers and pointers share the same registers
    statuses = {int(status): status for status in runtime.cudaError_t}

    def call(*arguments):
        if len(arguments) != count:
            raise TypeError(f"{name} takes {count} arguments")
        results = [_result(runtime, kind) for kind in kinds]
        given, addresses = list(map(_word, arguments)), [address for address, _ in results]
        status = function(*(given + addresses if name in _RESULTS_LAST else addresses + given))
        return statuses[status], *(None if status else read() for _, read in results)

    return call


def _result(runtime, kind):
    """Where C writes a result, and a function that reads it."""
    if kind in _NUMBERS:
        number = _NUMBERS[kind]()
        return ctypes.addressof(number), lambda: number.value
    if hasattr(python_type := getattr(runtime, kind), "getPtr"):
        value = python_type()
        return value.getPtr(), lambda: value
    address, read = _result(runtime, "int")
    return address, lambda: python_type(read())


def _word(argument):
    """A number, an enumeration's member, a handle, or the address of a buffer."""
    if hasattr(argument, "__array_interface__") and argument.ndim:
        return argument.__array_interface__["data"][0]
    return 0 if argument is None else int(argument)


@dataclass
class _Program:
    source: bytes
    image: bytes = b""


def nvrtc_functions(nvrtc):
    """With these, a "cubin" is the source itself, below a line that runtime/driver.cc looks for."""
    success = nvrtc.nvrtcResult.NVRTC_SUCCESS

    def compile_program(program, count, options):
        translate_asm(program.source.decode())  # so that an unknown instruction fails now
        arch = re.search(rb"sm_\d+", b" ".join(options))[0]
        program.image = b"cudasim %s\n%s\0" % (arch, program.source)
        return (success,)

    def get_cubin(program, buffer):
        # NVRTC's bindings write into a `bytes`.
        ctypes.memmove(buffer, program.image, len(program.image))
        return (success,)

    return {
        "nvrtcCreateProgram": lambda source, *rest: (success, _Program(source)),
        "nvrtcCompileProgram": compile_program,
        "nvrtcGetCUBINSize": lambda program: (success, len(program.image)),
        "nvrtcGetCUBIN": get_cubin,
        "nvrtcDestroyProgram": lambda program: (success,),
    }
