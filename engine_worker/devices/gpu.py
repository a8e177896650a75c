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
from engine_worker.devices.device import Device, Sampler
from engine_worker.devices.gpu_sampler import GpuSampler
from engine_worker.errors import FixableError
from engine_worker.kernels.gpu.hardware import Gpu
from engine_worker.kernels.parameters import Parameter
from engine_worker.runtime import tensor_of
from engine_worker.scheduling.cache_cost import CacheCost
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

    def cache_capacity(self, own: CacheCost, on_host: CacheCost) -> CacheCapacity:
        free, total = self.memory()
        allowed = max(0, int(free - total * (1 - self._config.gpu_memory_utilization)))
        return CacheCapacity(allowed, allowed, own)

    def load_library(self, spec: LibrarySpec, libraries: Libraries) -> Library:
        for check in self_checks(spec.target, spec.model):
            check.run(libraries.load(check.library(spec), self.tvm_device).vm, self.tvm_device)
        return super().load_library(spec, libraries)

    def load_weights(self, parameters: list[Parameter], path: Path) -> list[Tensor]:
        views = split_parameters(parameters, np.memmap(path, mode="r"))
        return [tensor_of(view, self.tvm_device) for view in views]

    def sampler(self, vm: tvm_ffi.Module, vocab_size: int, ranks: int) -> Sampler:
        return GpuSampler(self, vm, vocab_size, ranks)
