"""The CPU device. All shards on a host share its cores and memory."""

import ctypes
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tvm_ffi
from tvm_ffi import Tensor

from engine_worker.compiler.library import Libraries, Library, LibrarySpec
from engine_worker.compiler.weights import split_parameters
from engine_worker.coord import ShardCoord
from engine_worker.devices import host
from engine_worker.devices.device import Device, FinishedSamples, copy_size
from engine_worker.distributed.communicator import Rendezvous
from engine_worker.distributed.cpu import CpuRendezvous
from engine_worker.distributed.sockets import Host
from engine_worker.errors import FixableError
from engine_worker.kernels.cpu.processors import usable_processors
from engine_worker.kernels.parameters import Parameter
from engine_worker.runtime import CPU
from engine_worker.sampling.sampler import SampleRequest, sample, without_padding
from engine_worker.scheduling.cache_cost import CacheCost
from engine_worker.scheduling.limits import CacheCapacity

# Prefix caching eventually fills the whole KV cache, so leave memory for the host's other work.
SHARE_OF_FREE_MEMORY = 0.5


class CpuEvent:
    """Implements `Event`. Kernels are synchronous, so it is done when it is made."""

    def __init__(self) -> None:
        self.at = time.monotonic_ns()

    def wait(self) -> None:
        pass

    def is_done(self) -> bool:
        return True


class CpuSampler:
    """Implements `Sampler`."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def start(self, logits: list[Tensor], requests: list[SampleRequest]) -> FinishedSamples:
        parts = without_padding([np.from_dlpack(part) for part in logits], self._vocab_size)
        return FinishedSamples([sample([part[request.row] for part in parts], request) for request in requests])


class CpuDevice(Device):
    name = "cpu"
    tvm_device = CPU
    step_tokens = 512
    prefill_beside_decoding = 64
    patience = 10

    def __init__(self, threads: int, groups: int = 1, kind: str | None = None) -> None:
        """`groups` is how many engine groups may share this host's memory."""
        self._cache_share = SHARE_OF_FREE_MEMORY / groups
        self.targets = usable_processors(kind)
        self.threads = threads

    def check_weights_fit(self, own_bytes: int, host_bytes: int) -> None:
        if host_bytes > (free := host.free_memory()):
            sizes = f"its weights take {host_bytes / 1e9:.1f} GB, and only {free / 1e9:.1f} GB is free"
            remedy = "use a smaller quantization or model, or spread shards over more nodes with cpus_per_shard"
            raise FixableError(f"the model is too large for memory: {sizes}", remedy)

    def cache_capacity(self, own: CacheCost, on_host: CacheCost) -> CacheCapacity:
        free = host.free_memory()
        return CacheCapacity(free, int(free * self._cache_share), on_host)

    def load_library(self, spec: LibrarySpec, libraries: Libraries) -> Library:
        library = super().load_library(spec, libraries)
        tvm_ffi.get_global_func("shardserve.attach_thread_pool")(str(library.path), self.threads)
        return library

    def load_weights(self, parameters: list[Parameter], path: Path) -> list[Tensor]:
        content = host.allocate((path.stat().st_size,), "uint8", huge_pages=True)
        with path.open("rb") as file:
            file.readinto(content.data)
        return [tvm_ffi.from_dlpack(view) for view in split_parameters(parameters, content)]

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return tvm_ffi.from_dlpack(host.allocate(shape, dtype))

    def pinned(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        return host.allocate(shape, dtype)

    def upload(self, array: np.ndarray, tensor: Tensor) -> None:
        ctypes.memmove(tensor.data_ptr(), array.ctypes.data, copy_size(array, tensor))

    def download(self, tensor: Tensor, array: np.ndarray) -> None:
        ctypes.memmove(array.ctypes.data, tensor.data_ptr(), copy_size(array, tensor))

    def record(self) -> CpuEvent:
        return CpuEvent()

    def times(self, events: Sequence[CpuEvent]) -> list[int]:
        return [event.at for event in events]

    def rendezvous(self, coord: ShardCoord, hosts: Sequence[Host]) -> Rendezvous:
        return CpuRendezvous(coord, hosts)

    def work_done(self, thread_clock: int) -> int:
        return time.clock_gettime_ns(thread_clock)

    def wait(self) -> None:
        """CPU kernels are synchronous."""

    def sampler(self, vm: tvm_ffi.Module, vocab_size: int, ranks: int) -> CpuSampler:
        return CpuSampler(vocab_size)
