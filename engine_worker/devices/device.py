"""The interface between a shard and its CPU or GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import tvm_ffi
from tvm_ffi import Tensor

from engine_worker.compiler.library import Libraries, Library, LibrarySpec
from engine_worker.constants import MAX_STEP_TOKENS
from engine_worker.coord import ShardCoord
from engine_worker.distributed.communicator import Rendezvous
from engine_worker.distributed.sockets import Host
from engine_worker.kernels.parameters import Parameter
from engine_worker.kernels.target import CompileTarget
from engine_worker.runtime import empty
from engine_worker.sampling.sampler import Sample, SampleRequest
from engine_worker.scheduling.limits import CacheCapacity


class Device(ABC):
    name: str
    targets: Sequence[CompileTarget]  # the targets whose code it can run, fastest first
    tvm_device: tvm_ffi.Device
    threads: int | None = None  # in a CPU's thread pool; None on a GPU
    prefill_beside_decoding = MAX_STEP_TOKENS  # prefill tokens that a step can add without stalling its decodes
    patience: int  # heartbeats (one a second) for which a step may run while no shard's `work_done` grows

    @abstractmethod
    def check_weights_fit(self, own_bytes: int, host_bytes: int) -> None:
        """`host_bytes` is for all the group's shards on this host."""

    @abstractmethod
    def cache_capacity(self, own_bytes_per_token: int, host_bytes_per_token: int) -> CacheCapacity: ...

    def load_library(self, spec: LibrarySpec, libraries: Libraries) -> Library:
        return libraries.load(spec, self.tvm_device)

    @abstractmethod
    def load_weights(self, parameters: list[Parameter], path: Path) -> list[Tensor]: ...

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        """An uninitialized tensor."""
        return empty(shape, dtype, self.tvm_device)

    @abstractmethod
    def rendezvous(self, coord: ShardCoord, hosts: Sequence[Host]) -> Rendezvous: ...

    def work_done(self, thread_clock: int) -> int:
        """A counter that grows while the thread with this CPU clock computes, but not while it waits for a peer."""
        return 0

    def in_use(self) -> AbstractContextManager[object]:
        """Every thread must enter this context before it gives work to the device."""
        return nullcontext()

    def padded_batch(self, sequences: int) -> int:
        """The padded row count for a decode step of this many sequences, each with one token."""
        return sequences

    def decode(self, forward: Callable[[], object], result: Tensor, sequences: int) -> None:
        """Runs a decode step. For a given padded size, `forward` always uses the same buffers."""
        forward()

    def forget_decodes(self) -> None:  # noqa: B027
        """Drops any captured graphs, because the buffers that they use are about to be replaced."""

    @abstractmethod
    def wait(self) -> None:
        """Returns when the work given so far is done."""

    @abstractmethod
    def sample(
        self, vm: tvm_ffi.Module, logits: list[Tensor], vocab_size: int, requests: list[SampleRequest], table: Tensor
    ) -> list[Sample | None]:
        """`logits` has each rank's [rows, vocabulary slice]. `table` holds the sample requests on the device."""
