"""The libraries of the start-up checks. `checks.py` runs them."""

from dataclasses import replace
from types import SimpleNamespace

from tvm.ir import IRModule
from tvm.relax.frontend import nn

from engine_worker.compiler.graph import RelaxFunction, export
from engine_worker.constants import GROUP, RUN_FIELDS, TILE
from engine_worker.kernels import ir
from engine_worker.kernels.gpu import rows
from engine_worker.kernels.gpu.floats import FLOAT32
from engine_worker.kernels.gpu.formats import format_for
from engine_worker.kernels.gpu.hardware import Gpu
from engine_worker.kernels.gpu.matmul.epilogues import Linear
from engine_worker.kernels.gpu.matmul.pipelined import matmul_in_tiles
from engine_worker.kernels.gpu.matmul.plain import plain_matmul
from engine_worker.kernels.gpu.matmul.tiles import tiles_for
from engine_worker.kernels.gpu.ops import GpuOps
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.parameters import Matrix
from engine_worker.quantization.formats import WeightType


def export_matmul(gpu: Gpu, matrix: Matrix) -> IRModule:
    """`fast` gives a result for each tile, and `plain` gives one."""
    format = format_for(matrix.format.type)
    tiles, groups, _ = matrix.shape

    def function(*kernels: tuple[ir.Kernel, ir.Options]) -> RelaxFunction:
        def multiply(ops: GpuOps, x: nn.Tensor) -> list[nn.Tensor]:
            shape = x.shape[0], groups * format.input_words
            inputs = [ir.call(rows.convert, (format.floats,), [x], shape, format.floats.dtype), ops.weights[matrix]]
            out = x.shape[0], tiles * TILE
            return [ir.call(kernel, (*options, format, Linear(FLOAT32)), inputs, out) for kernel, options in kernels]

        return RelaxFunction(multiply, {"x": nn.spec.Tensor(["rows", groups * GROUP], "float32")}, [matrix])

    fast = function(*((matmul_in_tiles, (gpu, tile)) for tile in tiles_for(gpu, format)))
    return export(gpu, {"fast": fast, "plain": function((plain_matmul, ()))})


def export_attention(gpu: Gpu, heads: Heads, weights: WeightType) -> IRModule:
    """`fast` and `plain` take float16 queries as words, and give the words that a matmul with such weights reads."""
    extras = {"sinks": nn.spec.Tensor([heads.queries], "float32")} if heads.has_sinks else {}
    if heads.is_gated:
        extras["gates"] = nn.spec.Tensor(["rows", heads.queries * heads.size], "float32")

    def function(target: Gpu) -> RelaxFunction:
        def attend(ops: GpuOps, queries: nn.Tensor, cache: nn.Tensor, **others: nn.Tensor) -> nn.Tensor:
            paging, floats = SimpleNamespace(**others), format_for(weights).floats
            given = [others[name] for name in extras]
            return replace(ops, target=target).attend_to_cache(queries, heads, cache, paging, floats, *given)

        inputs = {
            "queries": nn.spec.Tensor(["rows", heads.queries * heads.size // 2], "int32"),
            "cache": nn.spec.Tensor(["pages", *heads.page_shape], "float16"),
            "runs": nn.spec.Tensor(["runs", RUN_FIELDS], "int32"),
            "page_table": nn.spec.Tensor(["entries"], "int32"),
        }
        return RelaxFunction(attend, inputs | extras)

    return export(gpu, {"fast": function(gpu), "plain": function(replace(gpu, has_tensor_cores=False))})
