"""Compiles CUDA kernels with NVRTC, which needs no GPU, so that loading a library needs no compiler.

Without a driver TVM stores a library's CUDA source, and compiles it at every load. So the "source" that it is handed is
the finished cubin in base64, and "compiling" that only decodes it.
"""

import base64
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tvm_ffi

from engine_worker.errors import NoCompilerError

_replacing = threading.RLock()


@contextmanager
def cuda_as_cubins() -> Iterator[None]:
    """Wraps the building or loading of a library."""

    def encode(source: str, target: Any) -> str:
        return base64.b64encode(compile_to_cubin(source, str(target.attrs["arch"]))).decode()

    with _callback("tvm_callback_cuda_postproc", encode), _callback("tvm_callback_cuda_compile", base64.b64decode):
        yield


@contextmanager
def _callback(name: str, ours: Callable[..., Any]) -> Iterator[None]:
    """Overrides a process-wide TVM callback for this thread only. Other callers still get the host program's."""

    def dispatch(source: str, *rest: Any) -> Any:
        if threading.get_ident() == owner:
            return ours(source, *rest)
        return theirs(source, *rest) if theirs else source

    with _replacing:
        owner = threading.get_ident()
        theirs = tvm_ffi.get_global_func(name, allow_missing=True)
        tvm_ffi.register_global_func(name, dispatch, override=True)
        try:
            yield
        finally:
            tvm_ffi.register_global_func(name, theirs, override=True) if theirs else tvm_ffi.remove_global_func(name)


def compile_to_cubin(source: str, arch: str, *more_options: str) -> bytes:
    """Replaces TVM's own call to NVRTC, which needs a whole CUDA toolkit and turns on fast math."""
    nvrtc = _nvrtc()
    from cuda import pathfinder

    folders = {pathfinder.find_nvidia_header_directory(library) for library in ("cudart", "cccl")} - {None}
    # Kernels say where they want a fused multiply-add, so that every copy of a loop's body rounds alike.
    options = [f"--gpu-architecture={arch}", "--fmad=false", *(f"--include-path={folder}" for folder in folders)]
    options += more_options
    # NVRTC has no host headers, and kernels need none.
    source = source.replace("#include <cuda.h>", "")
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            # Generated code has unused variables, and the warnings about those would bury the errors.
            errors = "\n".join(line for line in log.decode().splitlines() if "error" in line.lower())
            raise RuntimeError(f"NVRTC cannot compile the kernels for {arch}: {errors[:2000] or status.name}")
        cubin = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def nvrtc_version() -> str:
    return ".".join(map(str, checked(_nvrtc().nvrtcVersion())))


def _nvrtc() -> Any:
    try:
        from cuda import pathfinder
        from cuda.bindings import nvrtc

        pathfinder.load_nvidia_dynamic_lib("nvrtc")
    except (ImportError, RuntimeError) as error:
        remedy = 'install the extra with pip install ".[cuda]"'
        raise NoCompilerError("compiling for a GPU needs NVRTC", remedy) from error
    return nvrtc


def checked(reply: tuple[Any, ...]) -> Any:
    """Unpacks the (status, *results) that CUDA's bindings return, and raises on an error."""
    status, *results = reply
    if status:
        raise RuntimeError(f"CUDA failed with {status.name}")
    return tuple(results) if len(results) > 1 else next(iter(results), None)
