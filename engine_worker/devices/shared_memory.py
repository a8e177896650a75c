"""How the shards of one host exchange tensors."""

import os
from pathlib import Path

import tvm_ffi

import engine_worker.native  # noqa: F401
from engine_worker.models.layout import Place


class SharedMemory:
    """Memory without a name, so nothing of it outlasts the processes that use it. Others open `path`."""

    def __init__(self) -> None:
        self._file = os.fdopen(os.memfd_create("shardserve"), "r+b")
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"


@tvm_ffi.register_object("shardserve.Communicator")
class SharedMemoryCommunicator(tvm_ffi.Object):
    """Implements `device.Communicator` in `native/collectives.cc`."""

    def __init__(self, memory_path: str, place: Place) -> None:
        with Path(memory_path).open("r+b") as file:
            self.__ffi_init__(file.fileno(), place.stages, place.ranks, place.index)
