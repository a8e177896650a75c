"""Compares the tensor-core kernels with the plain ones, on the GPU that will run them, at each start.

The kernels are tested on a simulator, which could share a mistake with them. Such a mistake must stop the server
rather than change its text. The checks also confirm that this GPU gives a row the same bits in every kernel shape.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from tvm_ffi import Device, Module

from engine_worker.compiler.library import LibrarySpec
from engine_worker.constants import PAGE, RUN_FIELDS
from engine_worker.errors import FixableError
from engine_worker.kernels.gpu.hardware import Gpu
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.parameters import Matrix, WeightSlice
from engine_worker.kernels.target import CompileTarget
from engine_worker.models.shard_model import ShardModel
from engine_worker.quantization.formats import WeightFormat, WeightType
from engine_worker.runtime import tensor_of, to_numpy

MOST_QUERY_HEADS = 16  # that read a key together. More only repeat the same work.


class SelfCheck(ABC):
    name: ClassVar[str]
    tolerance: ClassVar[float]  # on results of about 1

    def library(self, model: LibrarySpec) -> LibrarySpec:
        def export() -> Any:
            from engine_worker.compiler.self_check import graphs

            return self.export(graphs, model.target)

        return LibrarySpec(f"{self.name} self-check", model.target, model.model, self, __name__, export)

    def run(self, vm: Module, device: Device) -> None:
        """`vm` has this check's library."""
        fast, plain = self.results(vm, device, np.random.default_rng(0))
        remedy = "turn tensor_cores off, and please report it"
        if not np.allclose(fast[0][-len(plain) :], plain, rtol=self.tolerance, atol=self.tolerance):
            raise FixableError(f"the tensor-core {self.name} disagrees with the plain one on this GPU", remedy)
        if not all(np.array_equal(fast[0], other) for other in fast[1:]):
            raise FixableError(f"the tensor-core {self.name} gives bits that depend on the batch on this GPU", remedy)

    @abstractmethod
    def export(self, graphs: Any, gpu: CompileTarget) -> Any: ...

    @abstractmethod
    def results(self, vm: Module, device: Device, random: np.random.Generator) -> tuple[list[np.ndarray], np.ndarray]:
        """The same rows from each shape of the fast kernel, and the last of them from the plain kernel."""


@dataclass(frozen=True)
class MatmulCheck(SelfCheck):
    format: WeightFormat

    name = "matmul"
    tolerance = 1e-3  # only the order and the rounding of float32 additions differ
    # Every tile has a last band of rows and of outputs that is not full, and goes round all its stages.
    ROWS, OUTPUTS, INPUTS = 131, 288, 2336
    PLAIN_ROWS = 11

    def export(self, graphs: Any, gpu: CompileTarget) -> Any:
        whole = WeightSlice.of_rows(self.name, (self.OUTPUTS, self.INPUTS), range(self.OUTPUTS))
        return graphs.export_matmul(gpu, Matrix((whole,), self.format))

    def results(self, vm: Module, device: Device, random: np.random.Generator) -> tuple[list[np.ndarray], np.ndarray]:
        x, weights = (random.standard_normal((rows, self.INPUTS), np.float32) for rows in (self.ROWS, self.OUTPUTS))
        matrix = [tensor_of(self.format.pack(weights / self.INPUTS**0.5), device)]
        fast = [to_numpy(each) for each in vm["fast"](tensor_of(x, device), matrix)]
        (plain,) = vm["plain"](tensor_of(x[-self.PLAIN_ROWS :], device), matrix)
        return fast, to_numpy(plain)


@dataclass(frozen=True)
class AttentionCheck(SelfCheck):
    heads: Heads
    weights: WeightType  # of the matmul that reads the result

    name = "attention"
    tolerance = 2e-2  # the weights of the keys, and the result, are rounded to 16 bits
    # A prefill over three segments of keys. Some of its rows are then decoded, with their segments split.
    START, ROWS = 270, 260
    DECODED = range(0, ROWS, 23)

    def export(self, graphs: Any, gpu: CompileTarget) -> Any:
        return graphs.export_attention(gpu, self.heads, self.weights)

    def results(self, vm: Module, device: Device, random: np.random.Generator) -> tuple[list[np.ndarray], np.ndarray]:
        heads = self.heads
        pages = random.permutation((self.START + self.ROWS) // PAGE + 1).astype(np.int32)
        cache = random.standard_normal((len(pages), *heads.page_shape)).astype(np.float16)
        # Large enough for a few keys to outweigh the rest, so that a misplaced key shows.
        queries = (3 * random.standard_normal((self.ROWS, heads.queries * heads.size))).astype(np.float16)

        def attend(function: str, rows: np.ndarray, runs: list[tuple[int, int, int]]) -> np.ndarray:
            table = np.pad(np.array(runs, np.int32), [(0, 0), (0, RUN_FIELDS - 3)])
            words = vm[function](*(tensor_of(each, device) for each in (rows.view(np.int32), cache, table, pages)))
            return to_numpy(words).view("float16" if self.weights == "float16" else "bfloat16").astype(np.float32)

        prefilled = attend("fast", queries, [(0, self.ROWS, self.START)])[self.DECODED]
        singles = queries[self.DECODED], [(n, 1, self.START + row) for n, row in enumerate(self.DECODED)]
        return [prefilled, attend("fast", *singles)], attend("plain", *singles)


def self_checks(target: CompileTarget, model: ShardModel) -> list[SelfCheck]:
    """One for each format of the model's weights, and for each shape of its heads."""
    if not isinstance(target, Gpu) or not target.has_tensor_cores:
        return []
    checks: list[SelfCheck] = [MatmulCheck(each.format) for each in model.parameters if isinstance(each, Matrix)]
    if model.formats.cache_dtype == "float16":
        for heads in filter(None, (block.heads for block in model.all_blocks)):
            # One KV head is as good as many, and a short window as a long one.
            queries, window = min(max(heads.queries_per_kv), MOST_QUERY_HEADS), heads.window and 300
            shape = Heads(heads.size, (queries,), None, heads.size**-0.5, window, latent=heads.latent)
            checks.append(AttentionCheck(shape, model.formats.weights().type))
    return list(dict.fromkeys(checks))
