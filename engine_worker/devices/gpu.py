"""What all GPUs have in common: their own memory, sampling on the device, and replayed decode steps."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tvm_ffi
from tvm_ffi import Tensor

from engine_worker.compiler.library import Libraries, Library, LibrarySpec
from engine_worker.compiler.self_check import check_tensor_cores, self_check_spec
from engine_worker.compiler.weights import split_parameters
from engine_worker.config import EngineConfig
from engine_worker.constants import NOT_FINITE
from engine_worker.devices.device import Device
from engine_worker.errors import FixableError
from engine_worker.kernels.gpu.hardware import Gpu
from engine_worker.kernels.parameters import Parameter
from engine_worker.runtime import tensor_of, tensor_view, to_numpy
from engine_worker.sampling.sampler import Sample, SampleRequest, sample, without_padding
from engine_worker.scheduling.limits import CacheCapacity


@dataclass
class _Graph:
    replay: Callable[[], None]
    is_checked: bool = False


class GpuDevice(Device):
    # A GPU that waits for a peer spins, and so looks as busy as one that computes. Only a finished step shows progress.
    patience = 120

    def __init__(self, gpu: Gpu, config: EngineConfig) -> None:
        self.targets = [gpu]
        self._config = config
        self._graphs: dict[tuple[int, int], _Graph] = {}  # by the result's address (one for each model) and size

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""

    @abstractmethod
    def capture(self, forward: Callable[[], object]) -> Callable[[], None]:
        """Records the work of `forward` without running it. Returns a function that replays it."""

    def check_weights_fit(self, own_bytes: int, host_bytes: int) -> None:
        if own_bytes > (free := self.memory()[0]):
            sizes = f"a shard takes {own_bytes / 1e9:.1f} GB, and only {free / 1e9:.1f} GB is free on {self.name}"
            remedy = "use more shards or a smaller quantization"
            raise FixableError(f"the model is too large for memory: {sizes}", remedy)

    def cache_capacity(self, own_bytes_per_token: int, host_bytes_per_token: int) -> CacheCapacity:
        free, total = self.memory()
        allowed = max(0, int(free - total * (1 - self._config.gpu_memory_utilization)))
        return CacheCapacity(allowed // own_bytes_per_token, allowed // own_bytes_per_token)

    def load_library(self, spec: LibrarySpec, libraries: Libraries) -> Library:
        if check := self_check_spec(spec.target, spec.formats):
            check_tensor_cores(spec.formats, libraries.load(check, self.tvm_device).vm, self.tvm_device)
        return super().load_library(spec, libraries)

    def load_weights(self, parameters: list[Parameter], path: Path) -> list[Tensor]:
        views = split_parameters(parameters, np.memmap(path, mode="r"))
        return [tensor_of(view, self.tvm_device) for view in views]

    def padded_batch(self, sequences: int) -> int:
        """Few sizes, so few graphs: powers of two up to 16, and then multiples of 16."""
        if not self._config.cuda_graphs:
            return sequences
        return min(1 << (sequences - 1).bit_length(), -(-sequences // 16) * 16)

    def decode(self, forward: Callable[[], object], result: Tensor, sequences: int) -> None:
        """Captures the first step of each size. The second is both replayed and run plainly, to check the graph."""
        key = result.data_ptr(), self.padded_batch(sequences)
        if (graph := self._graphs.get(key)) is None:
            # This also loads the kernels and fills TVM's pool of buffers, neither of which a capture allows.
            forward()
            if self._config.cuda_graphs:
                self._graphs[key] = _Graph(self.capture(forward))
            return
        graph.replay()
        if not graph.is_checked:
            replayed = to_numpy(result)[:sequences]
            forward()
            if not np.array_equal(replayed, to_numpy(result)[:sequences], equal_nan=True):
                raise RuntimeError("a replayed step gave other values than a plain one; turn cuda_graphs off")
            graph.is_checked = True

    def forget_decodes(self) -> None:
        self._graphs.clear()

    def sample(
        self, vm: tvm_ffi.Module, logits: list[Tensor], vocab_size: int, requests: list[SampleRequest], table: Tensor
    ) -> list[Sample | None]:
        """Only the request decides whether the device or the host samples it, because they round differently."""
        samples = read_samples(to_numpy(vm["sample"](logits, table)), requests)
        for number, request in enumerate(requests):
            if request.needs_host:
                parts = without_padding([_row(part, request.row) for part in logits], vocab_size)
                samples[number] = sample(parts, request)
        return samples


def _row(logits: Tensor, row: int) -> np.ndarray:
    columns = logits.shape[1]
    return to_numpy(tensor_view(logits, (columns,), row * columns))


def read_samples(results: np.ndarray, requests: list[SampleRequest]) -> list[Sample | None]:
    samples: list[Sample | None] = []
    for ((token, logprob), *top), request in zip(results.tolist(), requests, strict=True):
        ranked = [(int(other), value) for other, value in top[: request.top_logprobs or 0]]
        scored = request.top_logprobs is not None
        samples.append(None if token == NOT_FINITE else Sample(int(token), logprob if scored else None, ranked))
    return samples
