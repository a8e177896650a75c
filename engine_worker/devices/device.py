"""What a shard needs from the thing that it computes on."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Protocol

import tvm
from tvm_ffi import Tensor

from engine_worker.checkpoints.library import Libraries, Library, Recipe
from engine_worker.config import Quantization
from engine_worker.kernels.operations import Kernels
from engine_worker.models.config import ModelConfig
from engine_worker.models.decoder import Decoder
from engine_worker.models.layout import Place
from engine_worker.sampling.sampler import Draw, Sample
from engine_worker.scheduling.limits import CacheRoom
from engine_worker.scheduling.step import MAX_STEP_TOKENS


class Communicator(Protocol):
    """Shards are numbered by `Place.index`. Compiled models also pass it to their backend's `all_gather`."""

    def send(self, shard: int, tensor: Tensor) -> None: ...

    def receive(self, shard: int, tensor: Tensor) -> None: ...


class Target(ABC):
    """A kind of hardware to compile for, which this machine need not have."""

    name: str

    @abstractmethod
    def default_quantization(self, model: ModelConfig) -> Quantization: ...

    @abstractmethod
    def kernels(self, quantization: Quantization) -> Kernels: ...

    def self_checks(self, quantization: Quantization) -> list[Recipe]:
        """The libraries that such a device needs besides the model's."""
        return []


class Device(ABC):
    name: str
    targets: list[Target]  # those whose code it can run, fastest first
    tvm_device: tvm.runtime.Device
    threads: int | None = None  # that share out a kernel's work, on a CPU
    prefill_beside_decoding = MAX_STEP_TOKENS  # prompt tokens that a step can take on without a pause in the streams

    @abstractmethod
    def check_weights_fit(self, own_bytes: int, group_bytes: int) -> None: ...

    @abstractmethod
    def cache_room(self, own_bytes_per_token: int, group_bytes_per_token: int) -> CacheRoom: ...

    def load_library(self, model: Decoder, libraries: Libraries) -> Library:
        return libraries.load(Recipe.of_model(model))

    @abstractmethod
    def load_weights(self, model: Decoder, path: Path) -> list[Tensor]: ...

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        """Its content is undefined."""
        return tvm.runtime.empty(shape, dtype, self.tvm_device)

    @abstractmethod
    def host_meeting(self) -> str:
        """On the leader: an address for every shard to `join`."""

    @abstractmethod
    def join(self, meeting: str, place: Place) -> Communicator: ...

    def in_use(self) -> AbstractContextManager[object]:
        """Work is given to the device only inside this, on whichever thread."""
        return nullcontext()

    def padded_batch(self, sequences: int) -> int:
        """The row count for a step of this many single tokens."""
        return sequences

    def decode(self, forward: Callable[[], object], result: Tensor, sequences: int) -> None:
        """Runs such a step. For one padded size, `forward` always uses the same buffers."""
        forward()

    def wait(self) -> None:
        """Returns when the work given so far is done."""
        self.tvm_device.sync()

    @abstractmethod
    def sample(
        self, vm: tvm.relax.VirtualMachine, logits: list[Tensor], vocab_size: int, draws: list[Draw], table: Tensor
    ) -> list[Sample | None]:
        """`logits` has each rank's columns. `table` holds the draws on the device."""
