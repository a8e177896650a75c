"""What all GPUs have in common: their own memory, and sampling on the device."""

from abc import abstractmethod
from pathlib import Path

import numpy as np
import tvm_ffi
from tvm_ffi import Tensor

from engine_worker.compiler.library import Libraries, Library, LibrarySpec
from engine_worker.compiler.self_check.checks import self_checks
from engine_worker.compiler.weights import split_parameters
from engine_worker.config import EngineConfig
from engine_worker.constants import MAX_STEP_SEQUENCES, NOT_FINITE, SAMPLE_FIELDS
from engine_worker.devices.device import Device, FinishedSamples, Sampler
from engine_worker.errors import FixableError
from engine_worker.kernels.gpu.hardware import Gpu
from engine_worker.kernels.parameters import Parameter
from engine_worker.runtime import copy_into, tensor_of, tensor_view, to_numpy
from engine_worker.sampling.sampler import Sample, SampleRequest, sample, without_padding
from engine_worker.scheduling.limits import CacheCapacity


class GpuDevice(Device):
    # A GPU that waits for a peer spins, and so looks as busy as one that computes. Only a finished step shows progress.
    patience = 120
    is_asynchronous = True
    cuts_runs_at_pages = False

    def __init__(self, gpu: Gpu, config: EngineConfig) -> None:
        self.targets = [gpu]
        self._config = config
        self.uses_graphs = config.cuda_graphs

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""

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
        for check in self_checks(spec.target, spec.model):
            check.run(libraries.load(check.library(spec), self.tvm_device).vm, self.tvm_device)
        return super().load_library(spec, libraries)

    def load_weights(self, parameters: list[Parameter], path: Path) -> list[Tensor]:
        views = split_parameters(parameters, np.memmap(path, mode="r"))
        return [tensor_of(view, self.tvm_device) for view in views]

    def sampler(self, vm: tvm_ffi.Module, vocab_size: int) -> Sampler:
        return _WaitingSampler(self, vm, vocab_size)


class _WaitingSampler:
    """Implements `Sampler`."""

    def __init__(self, device: Device, vm: tvm_ffi.Module, vocab_size: int) -> None:
        self._device = device
        self._sample = vm["sample"]
        self._vocab_size = vocab_size
        self._table = device.allocate((MAX_STEP_SEQUENCES, SAMPLE_FIELDS), "float32")
        self._tokens = device.allocate((MAX_STEP_SEQUENCES,), "int32")

    def start(self, logits: list[Tensor], requests: list[SampleRequest]) -> FinishedSamples:
        """Only the request decides whether the device or the host samples it, because they round differently."""
        table = tensor_view(self._table, (len(requests), SAMPLE_FIELDS))
        copy_into(table, np.array([request.fields() for request in requests], np.float32))
        samples = read_samples(to_numpy(self._sample(logits, table)), requests)
        for number, request in enumerate(requests):
            if request.needs_host:
                parts = without_padding([_row(part, request.row) for part in logits], self._vocab_size)
                samples[number] = sample(parts, request)
        tokens = tensor_view(self._tokens, (len(requests),), dtype="int32")
        copy_into(tokens, np.array([each.token_id if each else NOT_FINITE for each in samples], np.int32))
        return FinishedSamples(samples, tokens)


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
