"""TVM's runtime, reached through tvm-ffi alone. `import tvm` would load the compiler too, which only building needs."""

import ctypes
from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import tvm_ffi
from tvm_ffi import Device, Module, Tensor

_TVM = distribution("apache-tvm")
TVM_VERSION = _TVM.version
CPU = tvm_ffi.device("cpu", 0)
POOLED_ALLOCATOR = 2  # `AllocatorType::kPooled`


def load_tvm_library(name: str, mode: int = ctypes.RTLD_LOCAL) -> None:
    """Its functions register themselves with tvm-ffi."""
    ctypes.CDLL(str(_TVM.locate_file(f"tvm/lib/lib{name}.so")), mode)


load_tvm_library("tvm_runtime", ctypes.RTLD_GLOBAL)  # compiled libraries link to its symbols

# TVM's Python package wraps the same functions. Check their arguments when TVM is upgraded.
_allocate = tvm_ffi.get_global_func("runtime.TVMTensorAllocWithScope")
_create_view = tvm_ffi.get_global_func("runtime.TVMTensorCreateView")
_with_zero_offset = tvm_ffi.get_global_func("vm.builtin.ensure_zero_offset")
_copy_from_bytes = tvm_ffi.get_global_func("runtime.TVMTensorCopyFromBytes")
_copy_to_bytes = tvm_ffi.get_global_func("runtime.TVMTensorCopyToBytes")


def virtual_machine(library: Module, device: Device) -> Module:
    """A module whose functions are the library's Relax functions, run on the device."""
    vm = library["vm_load_executable"]()
    devices = dict.fromkeys([(device.dlpack_device_type(), device.index), (CPU.dlpack_device_type(), 0)])
    vm["vm_initialization"](*(int(field) for each in devices for field in (*each, POOLED_ALLOCATOR)))
    return vm


def load_module(path: Path) -> Module:
    return tvm_ffi.load_module(str(path.resolve()), keep_module_alive=False)


def empty(shape: Sequence[int], dtype: str, device: Device) -> Tensor:
    return _allocate(tvm_ffi.Shape(shape), tvm_ffi.dtype(dtype), device, None)


def tensor_of(array: np.ndarray, device: Device) -> Tensor:
    """A copy on the device."""
    tensor = empty(array.shape, str(array.dtype), device)
    copy_into(tensor, array)
    return tensor


def tensor_view(tensor: Tensor, shape: Sequence[int], first_word: int = 0, dtype: str = "float32") -> Tensor:
    """A view into a tensor of 32-bit elements. Kernels take no byte offset, so it is folded into the pointer."""
    view = _create_view(tensor, tvm_ffi.Shape(shape), tvm_ffi.dtype(dtype), 4 * first_word)
    return _with_zero_offset(view) if first_word else view


def copy_into(tensor: Tensor, array: np.ndarray) -> None:
    """Copies the array's bytes. On a GPU, it waits for the work given so far."""
    array = np.ascontiguousarray(array)
    _copy_from_bytes(tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)


def to_numpy(tensor: Tensor) -> np.ndarray:
    """A copy on the host. On a GPU, it waits for the work given so far."""
    array = np.empty(tensor.shape, str(tensor.dtype))
    _copy_to_bytes(tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)
    return array
