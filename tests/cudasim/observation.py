"""A log of what a program asks of the GPU."""

import ctypes
from contextlib import contextmanager
from dataclasses import dataclass, fields

from tests.cudasim import native


@dataclass(frozen=True)
class Call:
    """Work that is captured is logged at each replay, and not at its capture."""

    api: str  # such as cuLaunchKernelEx, cudaGraphLaunch or ncclSend
    kernel: str | None
    time_ns: int  # of the call, by `time.monotonic_ns`
    device: int
    stream: int
    grid: tuple[int, int, int]
    threads: int  # in a block
    shared_bytes: int  # static and dynamic
    bytes: int  # allocated, copied or filled, or that NCCL sends to other ranks
    waits: bool  # the host waits for the GPU, or would if it were busy
    in_graph: bool
    # These are counted as a kernel runs.
    cp_async_bytes: int  # read from global memory
    mmas: int  # one for a whole warp
    mma_blocks: int  # blocks that ran any

    @property
    def blocks(self):
        return self.grid[0] * self.grid[1] * self.grid[2]


_C_TYPES = {"api": ctypes.c_char_p, "kernel": ctypes.c_char_p, "grid": ctypes.c_int64 * 3}


class _Call(ctypes.Structure):
    """As in runtime/log.h."""

    _fields_ = tuple((field.name, _C_TYPES.get(field.name, ctypes.c_int64)) for field in fields(Call))


@contextmanager
def record():
    """Gives a list, which is filled with this process's calls at the end, once all queued work has run."""
    library, calls, count = native.library(), [], ctypes.c_int64()
    library.cudasim_stop_log.restype = ctypes.POINTER(_Call)
    library.cudasim_start_log()
    try:
        yield calls
        library.cudasim_drain()
    finally:
        entries = library.cudasim_stop_log(ctypes.byref(count))
    calls += map(_read, entries[: count.value])


def _read(entry):
    values = {field.name: getattr(entry, field.name) for field in fields(Call)}
    texts = {"api": entry.api.decode(), "kernel": entry.kernel and entry.kernel.decode()}
    flags = {"waits": bool(entry.waits), "in_graph": bool(entry.in_graph)}
    return Call(**values | texts | flags | {"grid": tuple(entry.grid)})
