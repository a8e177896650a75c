"""Loads the simulator's library in place of CUDA's and NCCL's, and holds its settings."""

import ctypes
import os
import platform
import traceback
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from tests.cudasim.build import ALIASES, LIBRARY, build_kernel, build_runtime
from tests.cudasim.translation import kernel_as_cpp

# By compute capability: the KiB of shared memory that a block may opt in to, and one such card's multiprocessors.
CHIPS = {75: (64, 40), 80: (163, 108), 86: (99, 84), 89: (99, 128), 90: (227, 132), 100: (227, 148), 120: (99, 170)}
# Each can also be set in the environment, as CUDASIM_CAPABILITY and so on.
DEFAULTS = {"capability": 90, "devices": 8, "memory_bytes": 4 << 30, "delay_us": 5000, "skip_kernels": 0}

_Compile = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)


class _Settings(ctypes.Structure):
    """As in runtime/settings.h."""

    _numbers = "capability", "shared_bytes", "multiprocessors", "devices", "memory_bytes", "delay_us", "skip_kernels"
    _fields_ = (*((name, ctypes.c_int64) for name in _numbers), ("compile", _Compile))


def why_unavailable():
    """None if this process can run the simulator."""
    if platform.machine() != "x86_64":
        return "the simulator needs x86-64"
    mapped = {Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    for path in mapped:
        if path.name.startswith(("libcuda.so", "libcudart.so")) and not path.with_name("versions").exists():
            return f"this process has loaded {path}; start it with `python -m tests.cudasim COMMAND`"
    return None


@cache
def library():
    if reason := why_unavailable():
        raise RuntimeError(reason)
    folder = build_runtime()
    # Whoever asks for one of these names later gets the library that is already loaded.
    loaded, *_ = (ctypes.CDLL(str(folder / name), ctypes.RTLD_GLOBAL) for name in (LIBRARY, *ALIASES))
    loaded.cudasim_take_fault.restype = ctypes.c_char_p
    settings = _Settings.in_dll(loaded, "cudasim_settings")
    settings.compile = _compile
    _apply(settings, _initial_settings())
    return loaded


def current_settings():
    return {name: getattr(_settings(), name) for name in DEFAULTS}


def configure(**changes):
    """Changes any of `DEFAULTS`. Work that is queued keeps waiting."""
    if unknown := changes.keys() - DEFAULTS.keys():
        raise TypeError(f"the simulator has no setting {unknown.pop()}")
    _apply(_settings(), changes)
    library().cudasim_wake_streams()


@contextmanager
def configured(**changes):
    earlier = current_settings()
    configure(**changes)
    try:
        yield
    finally:
        configure(**earlier)


def take_fault():
    """Finishes all queued work, and returns the message of the first fault, or None. The GPUs then work again."""
    library().cudasim_drain()
    message = library().cudasim_take_fault()
    return message and message.decode()


def _settings():
    return _Settings.in_dll(library(), "cudasim_settings")


def _initial_settings():
    return {name: int(os.environ.get(f"CUDASIM_{name.upper()}", value)) for name, value in DEFAULTS.items()}


def _apply(settings, values):
    shared_kib, settings.multiprocessors = CHIPS[values.get("capability", settings.capability)]
    settings.shared_bytes = 1024 * shared_kib
    for name, value in values.items():
        setattr(settings, name, int(value))


@cache
def _c_string(path):
    """Cached, so that it outlives the callback that returns it."""
    return ctypes.create_string_buffer(bytes(path))


@_Compile
def _compile(source, name):
    try:
        path = build_kernel(kernel_as_cpp(source.decode(), name.decode()), _settings().capability)
    except Exception:  # it cannot pass through the driver, which returns an error instead
        traceback.print_exc()
        return None
    return ctypes.addressof(_c_string(path))
