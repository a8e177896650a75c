"""The interface between a shard and its CPU or GPU."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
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
from engine_worker.scheduling.cache_cost import CacheCost
from engine_worker.scheduling.limits import CacheCapacity


class Event(Protocol):
    """A point in the work that a device has been given."""

    def wait(self) -> None:
        """Returns when the device has reached it."""

    def is_done(self) -> bool: ...


class PendingSamples(Protocol):
    @property
    def tokens(self) -> Tensor | None:
        """On an asynchronous device, an int32 for each request: its token, or -1. The next sampling overwrites them."""

    def result(self) -> list[Sample | None]:
        """Waits for the device. A sample is None where the logits are not finite."""


class Sampler(Protocol):
    def start(self, logits: list[Tensor], requests: list[SampleRequest]) -> PendingSamples:
        """`logits` has each rank's [rows, vocabulary slice]. Later work may overwrite them."""


@dataclass
class FinishedSamples:
    """Implements `PendingSamples`."""

    samples: list[Sample | None]
    tokens: Tensor | None = None

    def result(self) -> list[Sample | None]:
        return self.samples


class Device(ABC):
    """It does its work in the order given: a CPU during each call, and a GPU later."""

    name: str
    targets: Sequence[CompileTarget]  # the targets whose code it can run, fastest first
    tvm_device: tvm_ffi.Device
    threads: int | None = None  # in a CPU's thread pool; None on a GPU
    is_asynchronous = False  # whether it works while the host goes on, and so gains from being given steps ahead
    uses_graphs = False
    cuts_runs_at_pages = True  # whether its kernels need the rows of a run to fall in one page
    step_tokens = MAX_STEP_TOKENS  # the default of `prefill_chunk_size`
    prefill_beside_decoding = MAX_STEP_TOKENS  # prefill tokens that a step can add without stalling its decodes
    patience: int  # heartbeats (one a second) for which a step may run while no shard's `work_done` grows

    @abstractmethod
    def check_weights_fit(self, own_bytes: int, host_bytes: int) -> None:
        """`host_bytes` is for all the group's shards on this host."""

    @abstractmethod
    def cache_capacity(self, own: CacheCost, on_host: CacheCost) -> CacheCapacity:
        """`on_host` is for all the group's shards on this host."""

    def load_library(self, spec: LibrarySpec, libraries: Libraries) -> Library:
        return libraries.load(spec, self.tvm_device)

    @abstractmethod
    def load_weights(self, parameters: list[Parameter], path: Path) -> list[Tensor]: ...

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        """An uninitialized tensor."""
        return empty(shape, dtype, self.tvm_device)

    @abstractmethod
    def pinned(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        """An uninitialized array in host memory, for `upload` and `download`."""

    @abstractmethod
    def upload(self, array: np.ndarray, tensor: Tensor) -> None:
        """Copies a contiguous part of a pinned array to the start of the tensor. Change it only once done."""

    @abstractmethod
    def download(self, tensor: Tensor, array: np.ndarray) -> None:
        """Fills a contiguous part of a pinned array from the start of the tensor. Read it only once that is done."""

    @abstractmethod
    def record(self) -> Event:
        """The end of the work given so far."""

    @abstractmethod
    def times(self, events: Sequence[Any]) -> list[int]:
        """When it reached these events, as `time.monotonic_ns`. Pass them in order, once the last is done."""

    @abstractmethod
    def rendezvous(self, coord: ShardCoord, hosts: Sequence[Host]) -> Rendezvous: ...

    def work_done(self, thread_clock: int) -> int:
        """A counter that grows while the thread with this CPU clock computes, but not while it waits for a peer."""
        return 0

    def in_use(self) -> AbstractContextManager[object]:
        """Every thread must enter this context before it gives work to the device."""
        return nullcontext()

    def capture(self, forward: Callable[[], object]) -> Callable[[], object]:
        """Returns a function that does what `forward` does, with the same buffers. It does not run it."""
        return forward

    @abstractmethod
    def wait(self) -> None:
        """Returns when the work given so far is done."""

    @abstractmethod
    def sampler(self, vm: tvm_ffi.Module, vocab_size: int, ranks: int) -> Sampler:
        """`vm` is the leader's library."""


def copy_size(array: np.ndarray, tensor: Tensor) -> int:
    """The bytes of a copy between two buffers of one type. Copies go by address, so nothing else checks their sizes."""
    if not array.flags.c_contiguous or array.size > math.prod(tensor.shape):
        raise ValueError(f"an array of {array.shape} is not contiguous, or is larger than a tensor of {tensor.shape}")
    return array.nbytes
